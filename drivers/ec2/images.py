"""Finds the image for an instance type, and sizes its root volume."""

import math
from dataclasses import dataclass

from drivers.contract import BadConfiguration, InstanceType
from drivers.ec2.api import Api

_ECS = "/aws/service/ecs/optimized-ami/amazon-linux-2023"
_DEEP_LEARNING = "/aws/service/deeplearning/ami"

STOCK_IMAGES = {
    ("amd64", False): f"{_ECS}/recommended/image_id",
    ("arm64", False): f"{_ECS}/arm64/recommended/image_id",
    ("amd64", True): f"{_ECS}/gpu/recommended/image_id",
    ("arm64", True): (
        f"{_DEEP_LEARNING}/arm64/base-oss-nvidia-driver-gpu-amazon-linux-2023/latest/ami-id"
    ),
}
"""By architecture and whether there are GPUs. Each has Python, Docker, and any GPU driver."""

_ARCHITECTURES = {"x86_64": "amd64", "arm64": "arm64"}
_FILE_SYSTEM_OVERHEAD = 1.05


@dataclass(frozen=True, slots=True)
class Image:
    id: str
    arch: str
    root_device: str
    root_gib: int


def volume_gib(image_gib: int, disk: int) -> int:
    return image_gib + math.ceil(disk * _FILE_SYSTEM_OVERHEAD / 2**30)


def image_name(instance_type: InstanceType, pool_image: str | None) -> str:
    stock = STOCK_IMAGES[instance_type.arch, instance_type.gpu is not None]
    return instance_type.image or pool_image or stock


def find_image(api: Api, name: str) -> Image:
    """`name` is an AMI's id, or the path of an SSM parameter that holds one."""
    try:
        id = name
        if name.startswith("/"):
            id = api.call("get_parameter", "ssm", Name=name)["Parameter"]["Value"]
        found = api.call("describe_images", ImageIds=[id])["Images"]
    except BadConfiguration as error:
        raise BadConfiguration(f"image {name}: {error}") from error
    if not found:
        raise BadConfiguration(f"image {name} does not exist in this region; set image to another")
    image = found[0]
    sizes = (
        mapping["Ebs"]["VolumeSize"]
        for mapping in image["BlockDeviceMappings"]
        if mapping["DeviceName"] == image["RootDeviceName"] and "Ebs" in mapping
    )
    if (size := next(sizes, None)) is None:
        raise BadConfiguration(f"image {name} has no EBS root volume; set image to another")
    arch = _ARCHITECTURES.get(image["Architecture"], image["Architecture"])
    return Image(id, arch, image["RootDeviceName"], size)
