"""The config's keys for traffic: which region things are in, and what it costs to leave one."""

import re
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, Field

from dispatcher.model import fields
from dispatcher.model.fields import Section, ShortText
from dispatcher.model.traffic import LIST_PRICES, OUTSIDE, EgressPrices, TrafficRules
from dispatcher.model.units import quote

_REGION_NAMES = {
    "aws": (r"[a-z]{2,4}(-[a-z]+)+-\d+", "us-east-1"),
    "azure": (r"[a-z][a-z0-9]+", "eastus2"),
}
"""The pattern of each cloud's regions, and an example. A misspelt one would be far from all."""


def _region(text: str) -> str:
    region = text.strip().lower()
    if region == "none":
        return OUTSIDE
    if not re.fullmatch(r"[\w-]+/[\w-]+", region):
        raise ValueError(f"{quote(text)} is not a region; write one such as aws/us-east-1, or none")
    cloud, name = region.split("/")
    if cloud in _REGION_NAMES and not re.fullmatch(_REGION_NAMES[cloud][0], name):
        example = f"{cloud}/{_REGION_NAMES[cloud][1]}"
        raise ValueError(f"{quote(text)} is not a region; write one such as {example}")
    return region


def _bucket_pattern(text: str) -> str:
    if "/" in text:
        raise ValueError(
            f"{quote(text)} is not a bucket's name; write one such as lab-data or lab-*"
        )
    return text


Region = Annotated[str, fields.scalar(_region)]
_Price = Annotated[fields.Number, Field(ge=0)]


class EgressSection(Section):
    """The dollars that one cloud charges for a GiB that leaves a region."""

    between_regions: _Price
    """The dollars for a GiB that goes to another region of the same cloud."""
    internet: _Price
    """The dollars for a GiB that leaves the cloud."""


class TrafficSection(Section):
    """Where the daemon and buckets are, and the prices of moving data."""

    region: Region = OUTSIDE
    """The region of the daemon's own host, such as `aws/us-east-1`. By default it is `none`, which
    is outside any cloud."""
    buckets: dict[Annotated[ShortText, AfterValidator(_bucket_pattern)], Region] = Field(
        default_factory=dict
    )
    """The regions of buckets by pattern, as in `{"lab-*": aws/eu-west-1}`. By default S3 is
    asked."""
    prices: dict[Annotated[fields.Name, fields.Lowercase], EgressSection] = Field(
        default_factory=dict
    )
    """The prices of traffic, by cloud. Those of `aws` and `azure` are their list prices by
    default."""

    def region_of_bucket(self, bucket: str) -> str | None:
        """Return the region that the config gives the bucket, if it gives one."""
        matching = (region for name, region in self.buckets.items() if fnmatchcase(bucket, name))
        return next(matching, None)

    def rules(self, home: str | None) -> TrafficRules:
        """Return the settings for the planner and the core, given `storage.home`."""
        own = {cloud: EgressPrices(**dict(each)) for cloud, each in self.prices.items()}
        return TrafficRules(self.region, LIST_PRICES | own, (home or "").startswith("s3:"))
