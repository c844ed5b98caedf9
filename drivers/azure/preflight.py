"""Tries every call of a pool that only reads."""

from collections.abc import Callable, Sequence

from drivers.azure.api import DISKS, NICS, VMS, Api
from drivers.azure.options import AzureOptions
from drivers.contract import BadConfiguration, Finding, Offer


def run(api: Api, options: AzureOptions, offers: Callable[[], Sequence[Offer]]) -> list[Finding]:
    def group() -> str:
        vms, nics, disks = (len(api.every(kind)) for kind in (VMS, NICS, DISKS))
        return f"{options.resource_group} holds VMs: {vms}, interfaces: {nics}, disks: {disks}"

    def power_states() -> str:
        api.call(VMS, "list_all", status_only="true")
        return "they can be read"

    def subnet() -> str:
        home = options.network_resource_group or options.resource_group
        return str(api.call("network.subnets", "get", home, options.network, options.subnet)["id"])

    def images() -> str:
        return ", ".join(sorted({str(offer.image) for offer in offers()}))

    checks = {
        "resource group": group,
        "power states": power_states,
        "subnet": subnet,
        "images": images,
    }
    return [_finding(subject, check) for subject, check in checks.items()]


def _finding(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(True, subject, check())
    except BadConfiguration as error:
        return Finding(False, subject, str(error))
