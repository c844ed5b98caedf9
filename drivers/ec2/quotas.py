"""The vCPU quotas that types draw on."""

import re
from collections.abc import Sequence

from drivers.contract import DriverError, Finding, InstanceType
from drivers.ec2.api import Api
from drivers.ec2.errors import is_denial

_CODES = {
    "standard": ("L-1216C47A", "L-34B43A08"),
    "g": ("L-DB2E81BA", "L-3819A6DF"),
    "p": ("L-417A185B", "L-7212CCBC"),
    "x": ("L-7295265B", "L-E3A00192"),
    "f": ("L-74FC7D96", "L-88CF9481"),
    "inf": ("L-1945791B", "L-B5D1601B"),
    "trn": ("L-2C3B7624", "L-6B0D517C"),
    "dl": ("L-6E869C2A", "L-85EED4F7"),
    "hpc": ("L-F7808C92",),
    "u": ("L-43DA4232",),
}
"""By group: the code in Service Quotas for on-demand, and for spot where there is spot."""


def quota_group(instance_type: str) -> str:
    """The family whose vCPU quota a type draws on."""
    letters = re.split("[^a-z]", instance_type)[0]
    for prefix in ("inf", "trn", "dl", "hpc", "mac"):
        if letters.startswith(prefix):
            return prefix
    first = "g" if letters == "vt" else letters[:1]
    return "standard" if first in "acdhimrtz" else first


def check(api: Api, region: str, instance_types: Sequence[InstanceType]) -> list[Finding]:
    smallest: dict[str, InstanceType] = {}
    for listed in sorted(instance_types, key=lambda listed: listed.cpus):
        smallest.setdefault(quota_group(listed.name), listed)
    findings = [
        _check(api, region, f"{market} quota for {group} types", code, listed)
        for group, listed in sorted(smallest.items())
        for market, code in zip(("on-demand", "spot"), _CODES.get(group, ()), strict=False)
    ]
    return list(dict.fromkeys(findings))


def _check(api: Api, region: str, subject: str, code: str, smallest: InstanceType) -> Finding:
    page = f"https://{region}.console.aws.amazon.com/servicequotas/home/services/ec2/quotas/{code}"
    try:
        reply = api.call("get_service_quota", "service-quotas", ServiceCode="ec2", QuotaCode=code)
    except DriverError as error:
        if is_denial(error):
            action = "servicequotas:GetServiceQuota"
            advice = f"allow {action} in the IAM policy"
            return Finding(False, action, f"denied, and needed to check quotas; {advice}")
        return Finding(False, subject, f"{error}; look it up at {page}")
    vcpus = reply["Quota"]["Value"]
    if vcpus >= smallest.cpus:
        return Finding(True, subject, f"{vcpus:.0f} vCPUs")
    shortfall = f"{vcpus:.0f} vCPUs, and {smallest.name} needs {smallest.cpus:g}"
    return Finding(False, subject, f"{shortfall}; ask for more at {page}")
