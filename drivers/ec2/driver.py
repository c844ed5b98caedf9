"""Launches, lists and terminates EC2 instances."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from drivers.contract import (
    CLUSTER_TAG,
    POOL_TAG,
    BadConfiguration,
    DriverError,
    DriverOptions,
    Instance,
    InstanceState,
    InstanceType,
    Launch,
    Offer,
    PoolContext,
    SshEndpoint,
)
from drivers.ec2 import images, network
from drivers.ec2.api import Api, code_of, filters, tag_list
from drivers.ec2.boot import boot_facts
from drivers.ec2.options import Ec2Options

_STATES = {
    "pending": InstanceState.RUNNING,
    "running": InstanceState.RUNNING,
    "shutting-down": InstanceState.TERMINATING,
    "terminated": InstanceState.TERMINATED,
}
_LARGEST_BATCH = 1000


def quota_group(instance_type: str) -> str:
    """The family whose vCPU quota a type draws on."""
    letters = re.split("[^a-z]", instance_type)[0]
    for prefix in ("inf", "trn", "dl", "hpc", "mac"):
        if letters.startswith(prefix):
            return prefix
    first = "g" if letters == "vt" else letters[:1]
    return "standard" if first in "acdhimrtz" else first


class Ec2Driver:
    Options: ClassVar[type[DriverOptions]] = Ec2Options
    cloud: ClassVar[bool] = True
    listing_delay: ClassVar[float] = 300
    rate_limits: ClassVar[Mapping[str, tuple[int, float]]] = {
        "launch": (5, 2),
        "instances": (100, 20),
        "terminate": (100, 5),
        "tag": (100, 10),
    }

    def __init__(self, options: Ec2Options, context: PoolContext) -> None:
        self._options = options
        self._context = context
        self._api = Api(options)

    @property
    def location(self) -> str:
        options = self._options
        place = " ".join(filter(None, [options.region, options.profile, options.endpoint_url]))
        return f"{place}, cluster {self._context.cluster}"

    def offers(self, instance_types: Sequence[InstanceType]) -> Sequence[Offer]:
        api, options = self._api, self._options
        subnets = network.find_subnets(api, options)
        groups = options.security_groups or [
            network.ensure_group(api, options, self._context, subnets[0].vpc)
        ]
        names = {each: images.image_name(each, options.image) for each in instance_types}
        found = {name: images.find_image(api, name) for name in set(names.values())}
        offers = []
        for listed, name in names.items():
            image = found[name]
            if image.arch != listed.arch:
                raise BadConfiguration(
                    f"{listed.name} is {listed.arch}, but image {name} is {image.arch}; "
                    "give that instance type its own image"
                )
            offers += [
                Offer(
                    instance_type=listed,
                    price=listed.price,
                    zone=subnet.zone,
                    quota_group=quota_group(listed.name),
                    image=image.id,
                    boot=boot_facts(options, nvme_size=0, spot=False),
                    details=(
                        ("subnet", subnet.id),
                        ("groups", " ".join(groups)),
                        ("root_device", image.root_device),
                        ("image_gib", str(image.root_gib)),
                    ),
                )
                for subnet in subnets
            ]
        return offers

    def launch(self, launch: Launch) -> Sequence[Instance]:
        options, offer, details = self._options, launch.offer, dict(launch.offer.details)
        name = f"{self._context.cluster}-{self._context.pool}"
        tags = tag_list({"Name": name, **options.tags, **launch.tags})
        interface = {
            "DeviceIndex": 0,
            "SubnetId": details["subnet"],
            "Groups": details["groups"].split(),
            "DeleteOnTermination": True,
            # Otherwise the subnet decides: its workers may need a public address to pull images.
            **({"AssociatePublicIpAddress": True} if options.public else {}),
        }
        volume = {
            "VolumeSize": images.volume_gib(int(details["image_gib"]), launch.disk),
            "VolumeType": "gp3",
            "DeleteOnTermination": True,
        }
        optional: dict[str, Any] = {}
        if profile := options.instance_profile:
            optional["IamInstanceProfile"] = {
                "Arn" if profile.startswith("arn:") else "Name": profile
            }
        reply = self._api.call(
            "run_instances",
            ClientToken=launch.token,
            MinCount=1,
            MaxCount=launch.count,
            InstanceType=offer.instance_type.name,
            ImageId=offer.image,
            UserData=launch.boot_script or "",
            NetworkInterfaces=[interface],
            BlockDeviceMappings=[{"DeviceName": details["root_device"], "Ebs": volume}],
            # One hop keeps bridged containers from the user data and the instance's role.
            MetadataOptions={
                "HttpEndpoint": "enabled",
                "HttpTokens": "required",
                "HttpPutResponseHopLimit": 1,
            },
            InstanceInitiatedShutdownBehavior="terminate",
            TagSpecifications=[
                {"ResourceType": kind, "Tags": tags} for kind in ("instance", "volume")
            ],
            **optional,
        )
        return [self._instance(each) for each in reply["Instances"]]

    def instances(self) -> Sequence[Instance]:
        ours = {f"tag:{CLUSTER_TAG}": self._context.cluster, f"tag:{POOL_TAG}": self._context.pool}
        reservations = self._api.pages(
            "describe_instances",
            "Reservations",
            Filters=filters(ours),
            PaginationConfig={"PageSize": _LARGEST_BATCH},
        )
        return [self._instance(each) for group in reservations for each in group["Instances"]]

    def tag(self, instance: str, tags: Mapping[str, str]) -> None:
        self._api.call("create_tags", Resources=[instance], Tags=tag_list(dict(tags)))

    def terminate(self, instances: Sequence[str]) -> None:
        failures: list[DriverError] = []
        batches = [
            list(instances[start : start + _LARGEST_BATCH])
            for start in range(0, len(instances), _LARGEST_BATCH)
        ]
        for batch in batches:
            try:
                self._api.call("terminate_instances", InstanceIds=batch)
            except BadConfiguration as error:
                # One id that is unknown or protected fails its whole batch.
                if len(batch) > 1:
                    batches += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
                elif code_of(error) != "InvalidInstanceID.NotFound":
                    failures.append(error)
        if failures:
            raise failures[0]

    def _instance(self, described: Mapping[str, Any]) -> Instance:
        address = described.get("PublicIpAddress" if self._options.public else "PrivateIpAddress")
        return Instance(
            id=described["InstanceId"],
            state=_STATES.get(described["State"]["Name"], InstanceState.STOPPED),
            tags={tag["Key"]: tag["Value"] for tag in described.get("Tags", ())},
            endpoint=SshEndpoint(address, self._options.ssh_port) if address else None,
        )
