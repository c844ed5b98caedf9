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
from drivers.contract import Offer, Tenure

NEAREST_MISSES = 3
_SHAPES_REMEMBERED = 10_000


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    """One instance type of one pool, with its offers, cheapest first."""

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
    def label(self) -> str:
        return f"{self.name} (pool {self.pool.name}{', as measured' if self.corrected else ''})"

    def misfits(self, shape: Shape) -> list[Misfit]:
        return list(misfits(shape, self.hardware, self.pool, self.tenure))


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
                for choice in _choices(pool, offers.get(pool.name), by_age)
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
        misses = sorted(
            ((choice, choice.misfits(shape)) for choice in self.choices),
            key=lambda miss: sum(1 + misfit.gap for misfit in miss[1]),
        )
        sentences = [found[0].sentence(choice.label) for choice, found in misses[:NEAREST_MISSES]]
        if further := len(misses[NEAREST_MISSES:]):
            sentences.append(f"{count(further, 'other type')} fit no better")
        return ". ".join(["No instance type can run this job", *sentences]) + "."

    def _fitting(self, shape: Shape) -> list[Choice]:
        return [c for c in self.choices if fits(shape, c.hardware, c.pool, c.tenure)]

    def _passed_over(self, shape: Shape, fitting: list[Choice]) -> dict[Choice, Reason]:
        """The choices that fit but are not worth launching. Owned machines are there anyway."""
        passed_over = {}
        plain = next((choice for choice in fitting if not choice.hardware.gpus), None)
        cheapest: Choice | None = None
        for choice in fitting:
            if choice.tenure is Tenure.OWNED:
                continue
            if plain and choice.hardware.gpus and not shape.gpu:
                message = f"has GPUs that the job does not need, and {plain.name} fits"
                passed_over[choice] = Reason("gpu_not_needed", message)
            elif cheapest and choice.price > cheapest.price * self._factor + 1e-9:
                passed_over[choice] = Reason(
                    "price",
                    f"costs ${choice.price:g}/h, over {self._factor:g} times (max_price_factor) "
                    f"the ${cheapest.price:g}/h of {cheapest.name}",
                )
            elif cheapest is None and choice.price:
                cheapest = choice
        return passed_over


def _rank(choice: Choice) -> tuple[float, int, int, int, int, str, str]:
    """By price, and at equal price the larger. By the listing, so measuring reorders nothing."""
    listed = Hardware.listed(choice.offers[0].instance_type)
    size = -len(listed.gpus), -listed.memory, -listed.millicpus, -(listed.disk or 0)
    return choice.price, *size, choice.name, choice.pool.name


def _choices(
    pool: PoolRules, offers: Sequence[Offer] | None, measurements: Sequence[Measurement]
) -> Iterator[Choice]:
    if offers is None:
        offers = [Offer(instance_type=listed, price=listed.price) for listed in pool.instance_types]
    by_type: dict[str, list[Offer]] = {}
    for offer in sorted(offers, key=lambda offer: offer.price):
        by_type.setdefault(offer.instance_type.name, []).append(offer)
    ours = [measurement for measurement in measurements if measurement.pool == pool.name]
    measured = {(m.instance_type, m.image): m.hardware for m in ours}
    # The GPU driver comes with the image, so one type's reading of it holds for the others.
    drivers = {m.image: m.hardware for m in ours if m.hardware.gpus and m.hardware.cuda}
    for same_type in by_type.values():
        listed, image = same_type[0].instance_type, same_type[0].image
        hardware = Hardware.listed(listed)
        if (listed, image) in measured:
            yield Choice(pool, tuple(same_type), measured[listed, image], corrected=True)
        elif hardware.gpus and (seen := drivers.get(image)):
            hardware = replace(hardware, cuda=seen.cuda, driver_version=seen.driver_version)
            yield Choice(pool, tuple(same_type), hardware, corrected=True)
        else:
            yield Choice(pool, tuple(same_type), hardware)
