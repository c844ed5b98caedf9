"""A pool's offers: each instance type, in each subnet, on demand, as spot and in reservations."""

from collections.abc import Iterator, Sequence
from itertools import chain

from drivers.contract import BadConfiguration, InstanceType, Offer, PoolContext
from drivers.ec2 import clustering, disks, launches, market, prices, reservations
from drivers.ec2.api import Api
from drivers.ec2.boot import boot_facts
from drivers.ec2.images import Image, ImageResolver
from drivers.ec2.network import Subnet
from drivers.ec2.options import Ec2Options
from drivers.ec2.quotas import quota_group

_SLOW_BOOT_SECONDS = 20 * 60
"""The time that EC2's user guide allows a metal instance for checking its hardware."""
_LARGE_MEMORY = 768 * 2**30


class OfferBuilder:
    """A builder of offers from EC2's current zones, spot prices and storage for some types.

    It makes only a few calls for any number of types, and all of them are reads.
    """

    def __init__(
        self,
        api: Api,
        options: Ec2Options,
        context: PoolContext,
        instance_types: Sequence[InstanceType],
        subnets: Sequence[Subnet],
        gp3: prices.Gp3Prices,
    ) -> None:
        self._gp3 = gp3
        self._options = options
        self._context = context
        self._types = instance_types
        self._subnets = subnets
        self._zones = sorted({subnet.zone for subnet in subnets})
        self._configured = {instance_type.name for instance_type in context.instance_types}
        self._images = ImageResolver(api, options.image)
        names = [instance_type.name for instance_type in instance_types]
        self._offered_zones = market.offered_zones(api, names, self._zones)
        self._spot_prices = market.spot_prices(api, names)
        self._described = market.described_types(api, sorted(set(names)))
        self.reservations = reservations.find(api, options.capacity_reservations)

    def offers(self, groups: Sequence[str]) -> list[Offer]:
        """Return the offers, whose instances will be in the security groups `groups`.

        A catalog's type that cannot be launched is skipped. `BadConfiguration` is raised for such a
        type if the config names it, or if no offer remains.
        """
        pool = launches.pool_details(self._options, self._context, groups)
        offers: list[Offer] = []
        problems: list[BadConfiguration] = []
        for instance_type in self._types:
            try:
                offers += self._offers_of(instance_type, pool)
            except BadConfiguration as problem:
                # Nobody chose a catalog's types, so some are expected not to suit the pool.
                if instance_type.name in self._configured:
                    raise
                problems.append(problem)
        if problems and not offers:
            raise problems[0]
        # `cloud-test` asks for one of the pool's types. A reservation for another is no mistake.
        asked_for = {instance_type.name for instance_type in self._types}
        prepaid = [
            reservations.prepaid_offers(reservation, offers)
            for reservation in self.reservations
            if reservation.instance_type in asked_for
            or not self._context.has_type(reservation.instance_type)
        ]
        return list(chain(offers, *prepaid))

    def _offers_of(self, instance_type: InstanceType, pool: launches.Details) -> Iterator[Offer]:
        image = self._images.resolve(instance_type)
        subnets = self._subnets_with(instance_type)
        described = self._described.get(instance_type.name, {})
        storage = (
            disks.described_storage(described) if described else disks.listed_storage(instance_type)
        )
        # If another program shares the instances, its config decides CPU credits and boot time.
        exclusive = not self._context.foreign_marks
        unlimited = exclusive and prices.is_burstable(instance_type.name)
        slow = exclusive and _may_boot_slowly(instance_type)
        per_type = launches.type_details(image, storage, unlimited_credits=unlimited)
        max_disk = disks.max_disk(image.root.gib) if instance_type.disk is None else None
        disk_prices = self._disk_prices(image, storage) if max_disk else ()
        for spot in (False, True):
            boot = boot_facts(self._options, nvme_size=storage.nvme_size, spot=spot)
            extras = self._volume_price(image, storage, instance_type.disk or 0, boot.scratch_size)
            if unlimited:
                extras += prices.surplus_credit_price(instance_type)
            for subnet in subnets:
                price = (
                    self._spot_price(instance_type, subnet.zone) if spot else instance_type.price
                )
                if price is None:
                    continue
                if is_public := launches.has_public_address(self._options, subnet):
                    price += prices.PUBLIC_ADDRESS_PRICE
                if_clustered = clustering.details(
                    self._options, self._context, described, subnet, is_public=is_public
                )
                yield Offer(
                    instance_type=instance_type,
                    price=round(price + extras, 6),
                    zone=subnet.zone,
                    subnet=subnet.id,
                    spot=spot,
                    quota_group=quota_group(instance_type.name, spot=spot),
                    image=image.id,
                    max_disk=max_disk,
                    disk_prices=disk_prices,
                    extra_boot_seconds=_SLOW_BOOT_SECONDS if slow else 0,
                    boot=boot,
                    details=launches.details(pool, per_type + if_clustered, subnet.id),
                )

    def _volume_price(
        self, image: Image, storage: disks.Storage, disk: int, scratch_size: int = 0
    ) -> float:
        volume = disks.root_volume(image.root, disk, scratch_size, storage.max_throughput)
        return self._gp3.hourly(volume)

    def _disk_prices(self, image: Image, storage: disks.Storage) -> tuple[tuple[int, float], ...]:
        base_price = self._volume_price(image, storage, 0)
        return tuple(
            (disk, round(self._volume_price(image, storage, disk) - base_price, 6))
            for disk in disks.price_breakpoints(image.root, storage.max_throughput)
        )

    def _subnets_with(self, instance_type: InstanceType) -> Sequence[Subnet]:
        if self._offered_zones is None:
            return self._subnets
        found = [
            each for each in self._subnets if (instance_type.name, each.zone) in self._offered_zones
        ]
        if found:
            return found
        raise BadConfiguration(
            f"EC2 has no {instance_type.name} in {', '.join(self._zones)}; "
            "correct or remove that instance type, or add a subnet in a zone that has it"
        )

    def _spot_price(self, instance_type: InstanceType, zone: str) -> float | None:
        if self._spot_prices is None:
            return instance_type.spot_price
        return self._spot_prices.get((instance_type.name, zone))


def _may_boot_slowly(instance_type: InstanceType) -> bool:
    """Return whether a type gets extra time to boot.

    EC2 documents a time only for metal. P types and those with the most memory get the same time,
    to be safe.
    """
    return (
        "metal" in instance_type.name
        or instance_type.name.startswith("p")
        or instance_type.memory >= _LARGE_MEMORY
    )
