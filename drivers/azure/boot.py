"""Tells the boot script about Azure's metadata service."""

import shlex
from urllib.parse import urlsplit

from drivers.azure.options import AzureOptions
from drivers.contract import BootFacts


def boot_facts(options: AzureOptions, *, spot: bool) -> BootFacts:
    endpoint = options.metadata_endpoint
    return BootFacts(
        ssh_user=options.ssh_user,
        metadata_addresses=(str(urlsplit(endpoint).hostname),),
        notice_command=_notice_command(endpoint) if spot else None,
    )


def _notice_command(endpoint: str) -> str:
    """A VM that is in no availability set or scale set hears only of its own events."""
    url = shlex.quote(f"{endpoint}/metadata/scheduledevents?api-version=2020-07-01")
    return (
        f"curl -q -fsg --noproxy '*' --max-time 8 -H Metadata:true {url} | "
        'grep -Eq \'"EventType" *: *"Preempt"\''
    )
