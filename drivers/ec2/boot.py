"""Tells the boot script about EC2's metadata service and instance storage."""

import shlex
from urllib.parse import urlsplit

from drivers.contract import BootFacts
from drivers.ec2.options import METADATA_ENDPOINT, Ec2Options

_METADATA_IPV6 = "fd00:ec2::254"
_SCRATCH_DEVICES = "/dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_*"
_USABLE_PERCENT = 90


def boot_facts(options: Ec2Options, *, nvme_size: int, spot: bool) -> BootFacts:
    endpoint = options.metadata_endpoint
    host = str(urlsplit(endpoint).hostname)
    return BootFacts(
        ssh_user=options.ssh_user,
        metadata_addresses=(host, _METADATA_IPV6) if endpoint == METADATA_ENDPOINT else (host,),
        notice_command=_notice_command(endpoint) if spot else None,
        scratch_devices=_SCRATCH_DEVICES if nvme_size else None,
        scratch_size=nvme_size * _USABLE_PERCENT // 100,
    )


def _notice_command(endpoint: str) -> str:
    """The path is a 404 until there is a notice."""
    curl = "curl -q -fsg --noproxy '*' --max-time 2"
    token, notice = (
        shlex.quote(f"{endpoint}/latest/{path}")
        for path in ("api/token", "meta-data/spot/instance-action")
    )
    return (
        f"token=$({curl} -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' {token}) && "
        f'{curl} -H "X-aws-ec2-metadata-token: $token" {notice} | grep -q \'"action"\''
    )
