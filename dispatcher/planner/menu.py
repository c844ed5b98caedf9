"""The ranking: which instance types to launch for a shape, best first, and why not the others."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from dispatcher.model.hardware import Hardware, Measurement
from dispatcher.model.rules import PoolRules, Rules
from dispatcher.model.shape import Shape
from dispatcher.model.states import Reason
from dispatcher.model.units import count
from dispatcher.planner.fit import Misfit, fits, misfits
from drivers.contract import InstanceType, Offer, Tenure

NEAREST_MISSES = 3
_SHAPES_REMEMBERED = 10_000


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    """One instance type of one pool in one market, with its offers, cheapest first."""

    pool: PoolRules
    offers: tuple[Offer, ...]
    hardware: Hardware
    corrected: bool = False
    """A measurement has overruled its listing, in whole or in part."""

    @property
    def name(self) -> str:
        return self.offers[0].instance_type.name

    @property
    def price(self) -> float:
        return self.offers[0].price

    @property
    def tenure(self) -> Tenure:
        return self.offers[0].tenure

    @property
    def spot(self) -> bool:
        return self.offers[0].spot

    @property
    def label(self) -> str:
        notes = [f"pool {self.pool.name}", self.spot and "spot", self.corrected and "as measured"]
        return f"{self.name} ({', '.join(note for note in notes if note)})"

    def misfits(self, shape: Shape) -> list[Misfit]:
        return list(misfits(shape, self.hardware, self.pool, self.offers[0]))


class Menu:
    """Every instance type, as well as it is known. It is replaced when that knowledge changes."""

    def __init__(
        self,
        rules: Rules,
        offers: Mapping[str, Sequence[Offer]],
        measurements: Iterable[Measurement] = (),
    ) -> None:
        """A pool that is missing from `offers` has not listed them yet: its config stands in."""
        self._factor = rules.max_price_factor
        by_age = sorted(measurements, key=lambda measurement: measurement.taken_at)
        self.choices = sorted(
            (
                choice
                for pool in rules.pools.values()
                for choice in _choices(pool, offers.get(pool.name), by_age, self._factor)
            ),
            key=_rank,
        )
        self.eligible = lru_cache(_SHAPES_REMEMBERED)(self._eligible)

    def _eligible(self, shape: Shape) -> Sequence[Choice]:
        fitting = self._fitting(shape)
        passed_over = self._passed_over(shape, fitting)
        return [choice for choice in fitting if choice not in passed_over]

    def rejected(self, shape: Shape) -> Iterator[tuple[Choice, Reason]]:
        """Every choice that is not eligible, with the first reason."""
        passed_over = self._passed_over(shape, self._fitting(shape))
        for choice in self.choices:
            if found := choice.misfits(shape):
                yield choice, Reason(found[0].code, found[0].detail)
            elif choice in passed_over:
                yield choice, passed_over[choice]

    def refusal(self, shape: Shape) -> str:
        """For a shape that nothing fits: the nearest misses."""
        # The other market would only repeat each miss.
        in_market = [choice for choice in self.choices if choice.spot == (shape.spot == "only")]
        misses = sorted(
            ((choice, choice.misfits(shape)) for choice in in_market or self.choices),
            key=lambda miss: sum(1 + misfit.gap for misfit in miss[1]),
        )
        sentences = [found[0].sentence(choice.label) for choice, found in misses[:NEAREST_MISSES]]
        if further := len(misses[NEAREST_MISSES:]):
            sentences.append(f"{count(further, 'other type')} fit no better")
        return ". ".join(["No instance type can run this job", *sentences]) + "."

    def _fitting(self, shape: Shape) -> list[Choice]:
        return [c for c in self.choices if fits(shape, c.hardware, c.pool, c.offers[0])]

    def _passed_over(self, shape: Shape, fitting: list[Choice]) -> dict[Choice, Reason]:
        """The choices that fit but are not worth launching. Owned machines are there anyway."""
        passed_over = {}
        plain = next((choice for choice in fitting if not choice.hardware.gpus), None)
        # By market, so that a job that prefers spot can always fall back on demand.
        lowest: dict[bool, Choice] = {}
        for choice in fitting:
            if choice.tenure is Tenure.OWNED:
                continue
            cheapest = lowest.get(False) or lowest.get(choice.spot)
            if plain and choice.hardware.gpus and not shape.gpu:
                message = f"has GPUs that the job does not need, and {plain.name} fits"
                passed_over[choice] = Reason("gpu_not_needed", message)
            elif cheapest and choice.price > cheapest.price * self._factor + 1e-9:
                passed_over[choice] = Reason(
                    "price",
                    f"costs ${choice.price:g}/h, over {self._factor:g} times (max_price_factor) "
                    f"the ${cheapest.price:g}/h of {cheapest.name}",
                )
            elif choice.price:
                lowest.setdefault(choice.spot, choice)
        return passed_over


def _rank(choice: Choice) -> tuple[float, int, int, int, int, bool, str, str]:
    """By price, and at equal price the larger. By the listing, so measuring reorders nothing."""
    listed = Hardware.listed(choice.offers[0].instance_type)
    size = -len(listed.gpus), -listed.memory, -listed.millicpus, -(listed.disk or 0)
    return choice.price, *size, choice.spot, choice.name, choice.pool.name


def _choices(
    pool: PoolRules,
    offers: Sequence[Offer] | None,
    measurements: Sequence[Measurement],
    max_price_factor: float,
) -> Iterator[Choice]:
    groups: dict[tuple[str, bool], list[Offer]] = {}
    offers = listed_offers(pool.instance_types) if offers is None else offers
    for offer in sorted(offers, key=lambda offer: offer.price):
        group = groups.setdefault((offer.instance_type.name, offer.spot), [])
        if not group or offer.price <= group[0].price * max_price_factor:
            group.append(offer)
    ours = [m for m in measurements if (m.pool, m.boot_digest) == (pool.name, pool.boot_digest)]
    measured = {(_machine(m.instance_type), m.image): m.hardware for m in ours}
    # The GPU driver comes with the image, so one type's reading of it holds for the others.
    drivers = {m.image: m.hardware for m in ours if m.hardware.gpus and m.hardware.cuda}
    for group in groups.values():
        offer = group[0]
        listed = Hardware.listed(offer.instance_type)
        hardware = measured.get((_machine(offer.instance_type), offer.image), listed)
        if hardware is listed and listed.gpus and (seen := drivers.get(offer.image)):
            hardware = replace(listed, cuda=seen.cuda, driver_version=seen.driver_version)
        corrected = hardware is not listed
        if offer.max_disk:
            hardware = replace(hardware, disk=offer.max_disk)
        yield Choice(pool, tuple(group), hardware, corrected)


def _machine(listed: InstanceType) -> InstanceType:
    """A change of price makes no measurement stale."""
    return replace(listed, price=0, spot_price=None)


def listed_offers(instance_types: Iterable[InstanceType]) -> list[Offer]:
    """What a config promises, before any driver has been asked."""
    return [
        Offer(instance_type=listed, price=price, spot=spot)
        for listed in instance_types
        for spot, price in ((False, listed.price), (True, listed.spot_price))
        if price is not None
    ]
