"""The `options` of an EC2 pool, and their validation."""

import ipaddress
import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from drivers.contract import DriverOptions
from drivers.validators import OneOrMore, matching

METADATA_ENDPOINT = "http://169.254.169.254"
IMAGE_PATTERN = r"ami-[0-9a-f]+|/\S+"


def _network(text: str) -> str:
    try:
        return str(ipaddress.IPv4Network(text, strict=False))
    except ValueError:
        raise ValueError(f"{text[:60]!r} is not an IPv4 range such as 203.0.113.0/24") from None


def _ip_address_url(text: str) -> str:
    """Require a URL whose host is an IP address, because a firewall rule cannot use a name."""
    try:
        if re.fullmatch(r"https?://[0-9a-fA-F.:\[\]]+/?", text) and urlsplit(text).port != 0:
            ipaddress.ip_address(urlsplit(text).hostname or "")
            return text.rstrip("/")
    except ValueError:
        pass
    raise ValueError(f"{text[:60]!r} is not valid here; write it like http://192.0.2.1:8080")


def _tag_key(key: str) -> str:
    if not 0 < len(key) <= 127 or key.lower().startswith(("aws:", "dispatcher-")):
        raise ValueError("a tag has up to 127 characters, and no prefix aws: or dispatcher-")
    return key


_Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

Subnet = Annotated[str, matching(r"subnet-[0-9a-f]+", "subnet-0123abcd")]
Group = Annotated[str, matching(r"sg-[0-9a-f]+", "sg-0123abcd")]
Reservation = Annotated[str, matching(r"cr-[0-9a-f]+", "cr-0123abcd")]
Image = Annotated[str, matching(IMAGE_PATTERN, "ami-0123abcd, or an SSM parameter's /path")]
Tags = dict[Annotated[str, AfterValidator(_tag_key)], Annotated[str, Field(max_length=256)]]


class Ec2Options(DriverOptions):
    """The `options` of an EC2 pool. Only `region` is required."""

    region: Annotated[str, _Lowercase, matching(r"[a-z]{2,4}(-[a-z]+)+-\d+", "us-east-1")]
    """The AWS region, such as `us-east-1`."""
    profile: str | None = None
    """The name of the AWS profile whose credentials are used."""
    endpoint_url: Annotated[str, matching(r"https?://\S+", "https://host:port")] | None = None
    """The URL of an emulator, to which the calls to every AWS service then go."""
    metadata_endpoint: Annotated[str, AfterValidator(_ip_address_url)] = METADATA_ENDPOINT
    """The URL at which workers find the metadata service, for an emulator. Its host must be an IP
    address."""
    image: Image | None = None
    """An AMI's id, or the `/path` of an SSM parameter that holds one. A type's own `image` comes
    first. By default it is ECS-optimized Amazon Linux 2023."""
    # Root is refused, because the firewall would let root's jobs reach the metadata service.
    ssh_user: Annotated[str, matching(r"(?!root$)[a-z_][a-z0-9_-]{0,31}", "ec2-user")] = "ec2-user"
    """The account that runs jobs, which is made if the image lacks it. It cannot be `root`."""
    ssh_port: Annotated[int, Field(ge=1, le=65535)] = 22
    """The port on which the image's sshd listens."""
    ssh_from: Annotated[tuple[Annotated[str, AfterValidator(_network)], ...], OneOrMore] = ()
    """The IPv4 ranges that the driver's own security group lets in. By default that is the VPC for
    private addresses, and the daemon's own address for public ones."""
    subnets: Annotated[tuple[Subnet, ...], OneOrMore] = ()
    """The subnets to launch in, all in one VPC. When one is out of stock the next is tried. By
    default they are those of the default VPC."""
    security_groups: Annotated[tuple[Group, ...], OneOrMore] = ()
    """The workers' security groups, which must let the daemon's SSH in. By default the driver makes
    its own."""
    multi_node_security_group: Group | None = None
    """A further security group for the workers of multi-node jobs. By default the driver makes its
    own, unless `security_groups` is set."""
    efa: bool = True
    """Whether the workers of multi-node jobs get an Elastic Fabric Adapter."""
    capacity_reservations: Annotated[tuple[Reservation, ...], OneOrMore] = ()
    """The ids of the capacity reservations and Capacity Blocks to launch in."""
    address: Annotated[Literal["private", "private-only", "public"], _Lowercase] | None = None
    """The address at which the daemon reaches workers. `private-only` also refuses a public address
    that the subnet would give. By default it is `private` with `subnets`, and otherwise
    `public`."""
    instance_profile: str | None = None
    """The name or ARN of the workers' instance profile. By default they have none."""
    blank_volume_type: Annotated[str, matching(r"[a-z0-9]+", "gp3")] = "gp3"
    """The type of the second volume that Arvados's `AddedScratch` asks for. It cannot be `io1` or
    `io2`, which need an IOPS figure. `st1` and `sc1` start at 125 GiB."""
    # EC2 allows 50 tags, and the dispatcher adds its own.
    tags: Annotated[Tags, Field(max_length=40)] = Field(default_factory=dict)
    """Further tags for instances, their volumes, spot requests and the security groups."""

    @property
    def public(self) -> bool:
        """Whether the daemon reaches workers at their public addresses.

        Without `address`, this is true unless subnets are named: a daemon usually runs inside the
        subnets that it names, but reaches the default VPC from outside.
        """
        if self.address:
            return self.address == "public"
        return not self.subnets
