"""Lists what a pool could launch: each type, in each zone, on demand and as spot."""

import functools
import re
from collections.abc import Sequence

from drivers.azure import blueprints, images
from drivers.azure.api import Api
from drivers.azure.boot import boot_facts
from drivers.azure.options import AzureOptions
from drivers.contract import BadConfiguration, InstanceType, Offer, PoolContext


def survey(
    api: Api, options: AzureOptions, context: PoolContext, types: Sequence[InstanceType]
) -> list[Offer]:
    find = functools.cache(lambda source: images.find(api, source, options.location))
    configured = {listed.name for listed in context.instance_types}
    offers: list[Offer] = []
    problems: list[BadConfiguration] = []
    for listed in types:
        image = find(images.source_of(listed, options))
        try:
            offers += _offers_of(listed, image, options)
        except BadConfiguration as problem:
            # Nobody chose a catalog's types, so some are expected not to suit the pool.
            if listed.name in configured:
                raise
            problems.append(problem)
    if problems and not offers:
        raise problems[0]
    return offers


def _offers_of(listed: InstanceType, image: images.Image, options: AzureOptions) -> list[Offer]:
    if image.arch not in (None, listed.arch):
        raise BadConfiguration(
            f"image {image.id} is for {image.arch}, and {listed.name} is {listed.arch}; "
            "give that type an image of its own"
        )
    prices = {False: listed.price, True: listed.spot_price}
    return [
        Offer(
            instance_type=listed,
            price=price,
            zone=zone,
            spot=spot,
            # All spot VMs of a region draw on one quota.
            quota_group="spot" if spot else _family(listed.name),
            image=image.id,
            max_disk=blueprints.largest_disk(image.gib) if listed.disk is None else None,
            boot=boot_facts(options, spot=spot),
            details=blueprints.details(options, image),
        )
        for spot, price in prices.items()
        if price is not None
        for zone in options.zones or (None,)
    ]


def _family(size: str) -> str:
    """A size without its CPUs: Standard_E8-4ds_v5 and Standard_E16ds_v5 are both of eds_v5."""
    return re.sub(r"\d+(-\d+)?", "", size.lower().removeprefix("standard_"), count=1)
