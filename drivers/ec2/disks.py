"""Sizes root volumes, and finds the instance storage that can stand in for them."""

import math
from collections.abc import Sequence

from drivers.contract import InstanceType
from drivers.ec2.api import Api, type_filters
from drivers.ec2.errors import if_permitted

GB = 10**9
_GIB = 2**30
_LARGEST_GIB = 65_536
_SPARE_GIB = 4
_PERCENT_WITH_OVERHEAD = 105

# A catalog does not say how storage is attached. It is NVMe on every family since these.
_BEFORE_NVME = frozenset(
    {"c1", "c3", "cc2", "cr1", "d2", "g2", "h1", "hs1", "i2", "m1", "m2", "m3", "r3", "x1", "x1e"}
)


def volume_gib(image_gib: int, disk: int, scratch_size: int) -> int:
    on_root = disk if disk > scratch_size else 0
    return image_gib + max(_SPARE_GIB, math.ceil(on_root * _PERCENT_WITH_OVERHEAD / (100 * _GIB)))


def largest_disk(image_gib: int) -> int:
    return (_LARGEST_GIB - image_gib) * _GIB * 100 // _PERCENT_WITH_OVERHEAD


def listed_nvme_size(listed: InstanceType) -> int:
    return 0 if listed.name.partition(".")[0] in _BEFORE_NVME else listed.local_disk


def described_nvme_sizes(api: Api, names: Sequence[str]) -> dict[str, int]:
    described = []
    if names:
        with if_permitted():
            wanted = type_filters(names)
            described = api.pages("describe_instance_types", "InstanceTypes", Filters=wanted)
    return {
        each["InstanceType"]: storage["TotalSizeInGB"] * GB
        for each in described
        if (storage := each.get("InstanceStorageInfo"))
        and storage.get("NvmeSupport") in ("required", "supported")
    }
