"""Finds the subnets to launch in, and makes the security group that lets SSH in."""

from dataclasses import dataclass

from drivers.contract import CLUSTER_TAG, POOL_TAG, BadConfiguration, PoolContext
from drivers.ec2.api import Api, code_of, filters, tag_list
from drivers.ec2.options import Ec2Options


@dataclass(frozen=True, slots=True)
class Subnet:
    id: str
    zone: str
    vpc: str


def find_subnets(api: Api, options: Ec2Options) -> list[Subnet]:
    if options.subnets:
        found = api.pages("describe_subnets", "Subnets", SubnetIds=list(options.subnets))
        found.sort(key=lambda subnet: options.subnets.index(subnet["SubnetId"]))
    else:
        found = api.pages(
            "describe_subnets", "Subnets", Filters=filters({"default-for-az": "true"})
        )
        found.sort(key=lambda subnet: subnet["AvailabilityZone"])
    if not found:
        raise BadConfiguration(f"{options.region} has no default VPC; set options.subnets")
    if len({subnet["VpcId"] for subnet in found}) > 1:
        raise BadConfiguration("options.subnets span several VPCs; give each VPC its own pool")
    return [Subnet(each["SubnetId"], each["AvailabilityZone"], each["VpcId"]) for each in found]


def ensure_group(api: Api, options: Ec2Options, context: PoolContext, vpc: str) -> str:
    """The pool's own group, with exactly the SSH rule that the options ask for."""
    name = f"dispatcher {context.cluster}/{context.pool}"
    wanted = filters({"vpc-id": vpc, "group-name": name})
    found = api.pages("describe_security_groups", "SecurityGroups", Filters=wanted)
    if found:
        group, rules = found[0]["GroupId"], found[0]["IpPermissions"]
    else:
        tags = {**options.tags, CLUSTER_TAG: context.cluster, POOL_TAG: context.pool}
        created = api.call(
            "create_security_group",
            GroupName=name,
            Description="SSH from the dispatcher to its workers",
            VpcId=vpc,
            TagSpecifications=[{"ResourceType": "security-group", "Tags": tag_list(tags)}],
        )
        group, rules = created["GroupId"], []
    present = {
        (rule["FromPort"], source["CidrIp"])
        for rule in rules
        for source in rule["IpRanges"]
        if source.get("Description") == _OURS
    }
    needed = {(options.ssh_port, source) for source in _sources(api, options, vpc)}
    _change(api, "authorize_security_group_ingress", group, needed - present)
    _change(api, "revoke_security_group_ingress", group, present - needed)
    return str(group)


_OURS = "dispatcher"
"""Marks our rules, so that any that an operator has added are left alone."""


def _sources(api: Api, options: Ec2Options, vpc: str) -> list[str]:
    if options.ssh_from:
        return list(options.ssh_from)
    if options.public:
        return ["0.0.0.0/0"]  # We cannot know the address that we come from.
    blocks = api.call("describe_vpcs", VpcIds=[vpc])["Vpcs"][0]["CidrBlockAssociationSet"]
    return [each["CidrBlock"] for each in blocks if each["CidrBlockState"]["State"] == "associated"]


def _change(api: Api, operation: str, group: str, rules: set[tuple[int, str]]) -> None:
    for port, source in sorted(rules):
        ranges = [{"CidrIp": source, "Description": _OURS}]
        rule = {"IpProtocol": "tcp", "FromPort": port, "ToPort": port, "IpRanges": ranges}
        try:
            api.call(operation, GroupId=group, IpPermissions=[rule])
        except BadConfiguration as error:
            if code_of(error) not in ("InvalidPermission.Duplicate", "InvalidPermission.NotFound"):
                raise
