"""The offer catalog: every pool's instance types by price, and which are worth launching."""

import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import accumulate, compress

from dispatcher.model import expiry
from dispatcher.model.disks import NO_SHORTFALL
from dispatcher.model.hardware import Hardware, Host, Measurement
from dispatcher.model.rules import PoolRules, Rules
from dispatcher.model.shape import GpuNeed, Shape
from dispatcher.model.states import Reason
from dispatcher.model.units import count, format_duration
from dispatcher.model.worker import Worker
from dispatcher.planner.offers.feasibility import MachineClass, Mismatch, class_of, mismatches
from dispatcher.planner.offers.measured import MeasuredHardware
from dispatcher.planner.offers.sites import SiteSize, site_sizes
from dispatcher.planner.usage import too_large_for_limit
from drivers.contract import InstanceType, Offer, Prepaid, Tenure

NEAREST_MISSES = 3
"""How many instance types a refusal names."""

ALL_TYPES = -1
"""The bit set that holds every entry."""

_MEMO_SIZE = 10_000


@dataclass(frozen=True, slots=True, eq=False)
class CatalogEntry:
    """One instance type of one pool in one market, with its offers, cheapest first."""

    pool: PoolRules
    offers: tuple[Offer, ...]
    hardware: Hardware
    host: Host
    name: str
    price: float
    tenure: Tenure
    spot: bool
    corrected: bool = False
    """Whether a measurement has overruled the listing, in whole or in part."""
    bit: int = 0
    """The entry's bit. A set of entries is an integer, with bits in the order of the catalog."""

    @property
    def is_allocation(self) -> bool:
        """Whether its instances first wait in a batch scheduler's queue."""
        return self.offers[0].allocation is not None

    @property
    def prepaid(self) -> Prepaid | None:
        """The prepaid capacity that all its offers are in. Each has entries of its own."""
        return self.offers[0].prepaid

    @property
    def label(self) -> str:
        """The entry's name in messages, such as "g5.xlarge (pool aws, spot)"."""
        notes = [f"pool {self.pool.name}"]
        if self.spot:
            notes.append("spot")
        if self.prepaid:
            notes.append(self.prepaid.id)
        if self.corrected:
            notes.append("as measured")
        return f"{self.name} ({', '.join(notes)})"

    def mismatches(self, shape: Shape) -> list[Mismatch]:
        """Return every way in which the type falls short of the shape."""
        found = list(mismatches(shape, self.hardware, self.pool, self.offers[0]))
        if (longest := self.longest_run(shape)) < (least := expiry.least_run(shape)):
            has = f"has a lifetime that lets a job run for {format_duration(max(0, longest))}"
            needs = f"{format_duration(least)}, or a checkpoint that is saved sooner"
            if shape.outlasted:
                needs += f", since it had not ended after {format_duration(shape.outlasted)}"
            found.append(Mismatch("lifetime", has, needs))
        return found

    def longest_run(self, shape: Shape) -> float:
        """Return the most seconds for which any offer's lifetime lets such a job run."""
        return max(expiry.longest_run(offer, shape) for offer in self.offers)


class OfferCatalog:
    """Every instance type, as well as it is known. A new catalog is made when that changes."""

    def __init__(
        self,
        rules: Rules,
        offers: Mapping[str, Sequence[Offer]],
        measurements: Iterable[Measurement] = (),
    ) -> None:
        """For a pool that is missing from `offers`, the types in its config stand in."""
        self._rules = rules
        self._factor = rules.max_price_factor
        self._has_limits = bool(rules.app_limits) or any(u.limits for u in rules.users.values())
        by_age = sorted(measurements, key=lambda measurement: measurement.taken_at)
        unranked = (
            entry
            for pool in rules.pools.values()
            for entry in _entries(pool, offers.get(pool.name), by_age, self._factor)
        )
        ranked = sorted(unranked, key=_rank)
        self.entries = [replace(entry, bit=1 << index) for index, entry in enumerate(ranked)]
        self.owned = [entry for entry in self.entries if entry.tenure is Tenure.OWNED]
        """The lab's own machines."""
        self.expiring = [e for e in self.entries if any(map(expiry.expires, e.offers))]
        """The entries that have offers whose instances end by themselves."""
        self._prepaid = [entry for entry in self.entries if entry.prepaid]
        self.launching_pools = list(
            dict.fromkeys(e.pool.name for e in self.entries if e.tenure is not Tenure.OWNED)
        )
        """The pools that launch workers when jobs need them."""
        self._build_indexes()
        self._feasible_by_traits: dict[object, int] = {}
        self._gang_types: dict[object, int] = {}
        self._eligible = lru_cache(_MEMO_SIZE)(self._find_eligible)
        self._larger = lru_cache(_MEMO_SIZE)(self._find_larger)

    def _build_indexes(self) -> None:
        entries, cap = self.entries, self._rules.max_hourly_cost or 0
        self._bits = {(e.pool.name, *_key(e.offers[0])): e.bit for e in entries}
        self._within_cap = sum(e.bit for e in entries if not e.pool.capped or e.price <= cap)
        self._by_class: dict[MachineClass, int] = defaultdict(int)
        self._by_cpu_model: dict[str, int] = defaultdict(int)
        self._by_gpu_model: dict[str, int] = defaultdict(int)
        self._by_name: dict[str, int] = defaultdict(int)
        self.by_region: dict[str, int] = defaultdict(int)
        """The bit set of the entries in each region."""
        for entry in entries:
            self.by_region[entry.pool.region] |= entry.bit
            self._by_name[entry.name] |= entry.bit
            self._by_cpu_model[entry.host.cpu] |= entry.bit
            self._by_gpu_model[entry.host.gpu or entry.host.cpu] |= entry.bit
            self._by_class[class_of(entry.pool, entry.offers[0], entry.hardware)] |= entry.bit
        self._cpus = _AtLeast(entries, lambda hardware: hardware.millicpus)
        self._memory = _AtLeast(entries, lambda hardware: hardware.usable_memory)
        self._disk = _AtLeast(entries, lambda h: float("inf") if h.disk is None else h.disk)

    def bit_of(self, worker: Worker) -> int:
        """Return the bit of the worker's entry, or 0 if its type is no longer offered."""
        return self._bits.get((worker.pool, *_key(worker.offer)), 0)

    def named(self, pool: str, name: str) -> list[CatalogEntry]:
        """Return the entries of one instance type of one pool, in both markets, prepaid last."""
        bits = (self._bits.get((pool, name, spot, ""), 0) for spot in (False, True))
        prepaid = [e for e in self._prepaid if (e.pool.name, e.name) == (pool, name)]
        return [self.entries[bit.bit_length() - 1] for bit in bits if bit] + prepaid

    def next_start(self, now: float) -> float:
        """Return the time at which the next prepaid capacity begins."""
        starts = (e.prepaid.starts_at or 0 for e in self._prepaid if e.prepaid)
        return min((start for start in starts if start > now), default=float("inf"))

    def types_for(self, shape: Shape) -> int:
        """Return the bit set of the entries that can run the shape, as any of its variants.

        For a gang those are the entries of which its pool could have enough workers. Any other
        must not count, or it might outdo one that the gang could have had.
        """
        if shape.variants:
            return reduce(operator.or_, map(self.types_for, shape.runnable_variants))
        types = self._types_for_one_node(shape)
        if shape.nodes == 1:
            return types
        key = types, shape.nodes, bool(shape.gpu)
        if key not in self._gang_types:
            if len(self._gang_types) > _MEMO_SIZE:
                self._gang_types.clear()
            sizes = self._site_sizes(shape, None).items()
            self._gang_types[key] = sum(e.bit for e, size in sizes if size.workers >= shape.nodes)
        return self._gang_types[key]

    def _site_sizes(self, variant: Shape, cost_cap: float | None) -> dict[CatalogEntry, SiteSize]:
        return site_sizes(self._among(self._types_for_one_node(variant)), variant, cost_cap)

    def too_few_nodes(self, shape: Shape) -> str | None:
        """Return why no site could have enough workers for a gang whose ranks some type fits."""
        if shape.nodes == 1:
            return None
        cap, variants = self._rules.max_hourly_cost, shape.runnable_variants
        sizes = (size for each in variants for size in self._site_sizes(each, cap).values())
        most, limit = max(sizes, key=lambda size: size.workers, default=(shape.nodes, ""))
        if most >= shape.nodes:
            return None
        return f"It needs {shape.nodes} nodes, and could have at most {most}: {limit}."

    def _types_for_one_node(self, shape: Shape) -> int:
        if self._has_limits and too_large_for_limit(shape, self._rules):
            return 0
        if (feasible := self._feasible_by_traits.get(shape.traits)) is None:
            if len(self._feasible_by_traits) > _MEMO_SIZE:
                self._feasible_by_traits.clear()
            feasible = sum(bits for each, bits in self._by_class.items() if each.admits(shape))
            self._feasible_by_traits[shape.traits] = feasible
        if shape.same_as and shape.same_as[1]:
            feasible &= self.models(shape).get(shape.same_as[1], 0)
        if shape.types:
            feasible &= sum(self._by_name.get(name, 0) for name in shape.types)
        for entry in self.expiring:
            if entry.bit & feasible and entry.longest_run(shape) < expiry.least_run(shape):
                feasible &= ~entry.bit
        large_enough = (
            self._cpus[shape.millicpus] & self._memory[shape.memory] & self._disk[shape.disk]
        )
        return feasible & large_enough

    def models(self, shape: Shape) -> Mapping[str, int]:
        """Return the bit set of each model of GPU if the shape needs one, or else of CPU."""
        return self._by_gpu_model if shape.gpu else self._by_cpu_model

    def eligible(self, shape: Shape, among: int = ALL_TYPES) -> Sequence[CatalogEntry]:
        """Return the entries that by their price are worth launching for one such container."""
        return self._eligible(self.types_for(shape) & among, bool(shape.gpu))

    def larger(self, shape: Shape, among: int = ALL_TYPES) -> Sequence[CatalogEntry]:
        """Return for each number of such containers the cheapest entry of each market for them."""
        # Memory is rounded up to four significant bits, so that similar shapes share the answer.
        step = max(0, shape.memory.bit_length() - 4)
        memory = -(-shape.memory >> step) << step
        return self._larger(self.types_for(shape) & among, shape.millicpus, memory, shape.gpu)

    def rejected(self, shape: Shape) -> Iterator[tuple[CatalogEntry, Reason]]:
        """Yield every entry that is not eligible for the shape, with the first reason."""
        outdone = self._outdone(bool(shape.gpu), self._among(self.types_for(shape)))
        sizes = self._site_sizes(shape, None)
        for entry in self.entries:
            if found := entry.mismatches(shape):
                yield entry, Reason(found[0].code, found[0].detail)
            elif too_large := too_large_for_limit(shape, self._rules):
                yield entry, too_large
            elif (size := sizes.get(entry)) and size.workers < shape.nodes:
                yield entry, Reason("nodes", f"allows at most {size.workers} nodes: {size.limit}")
            elif not (better := outdone.get(entry)):
                continue
            elif entry.hardware.gpus and not better.hardware.gpus:
                message = f"has GPUs that the job does not need, and {better.name} fits"
                yield entry, Reason("gpu_not_needed", message)
            else:
                message = (
                    f"costs ${entry.price:g}/h, over {self._factor:g} times (max_price_factor)"
                )
                yield entry, Reason("price", f"{message} the ${better.price:g}/h of {better.name}")

    def over_cost_cap(self, shape: Shape) -> str | None:
        """Return why the cost cap could never allow a worker for a shape that some type fits.

        A cap of 0 only holds work back, so that an operator can stop all spending.
        """
        if not (cap := self._rules.max_hourly_cost):
            return None
        if not (types := self.types_for(shape)) or types & self._within_cap:
            return None
        cheapest = self._among(types)[0]
        return (
            f"The cheapest instance type that can run this job is {cheapest.label}, at "
            f"${cheapest.price:g}/h, and all workers together may cost ${cap:g}/h. "
            "An admin can raise scheduling.max_hourly_cost."
        )

    def refusal(self, shape: Shape) -> str:
        """Return the message for a shape that no type fits, which names the nearest misses."""
        if too_few := self.too_few_nodes(shape):
            return too_few
        sentences = ["No instance type can run this job."]
        if not shape.variants:
            sentences.append(self._misses(shape, NEAREST_MISSES))
        else:
            for variant in shape.runnable_variants:
                sentences.append(f"As variant {variant.variant}: {self._misses(variant, 1)}")
        return " ".join(sentences)

    def _among(self, types: int) -> list[CatalogEntry]:
        lowest_bit_first = map(int, bin(types)[:1:-1])
        return list(compress(self.entries, lowest_bit_first))

    def _find_eligible(self, types: int, needs_gpu: bool) -> Sequence[CatalogEntry]:
        fitting = self._among(types)
        outdone = self._outdone(needs_gpu, fitting)
        return [entry for entry in fitting if entry not in outdone]

    def _find_larger(
        self, types: int, millicpus: int, memory: int, gpu: GpuNeed | None
    ) -> list[CatalogEntry]:
        shape = Shape(millicpus, memory, gpu=gpu)
        fitting = [entry for entry in self._among(types) if entry.tenure is not Tenure.OWNED]
        without_needless_gpus = [entry for entry in fitting if gpu or not entry.hardware.gpus]
        most_in_market = {False: 1, True: 1}
        found = []
        for entry in without_needless_gpus or fitting:
            if entry.prepaid:
                found.append(entry)  # It may be full, so it must hide no other type.
                continue
            if entry.hardware.millicpus <= most_in_market[entry.spot] * millicpus:
                continue  # Most have too few CPUs, which is quicker to see.
            if (copies := entry.hardware.copies(shape)) > most_in_market[entry.spot]:
                most_in_market[entry.spot] = copies
                found.append(entry)
        return found

    def _misses(self, shape: Shape, shown: int) -> str:
        if too_large := too_large_for_limit(shape, self._rules):
            return f"It {too_large.message}."
        # The other market would only repeat each miss.
        in_market = [entry for entry in self.entries if entry.spot == (shape.spot == "only")]
        misses = sorted(
            ((entry, entry.mismatches(shape)) for entry in in_market or self.entries),
            key=lambda miss: sum(1 + mismatch.gap for mismatch in miss[1]),
        )
        sentences = [found[0].sentence(entry.label) for entry, found in misses[:shown]]
        if further := len(misses[shown:]):
            verb = "fits" if further == 1 else "fit"
            sentences.append(f"{count(further, 'other type')} {verb} no better")
        return ". ".join(sentences) + "." if sentences else "No pool has any."

    def _outdone(
        self, needs_gpu: bool, fitting: list[CatalogEntry]
    ) -> dict[CatalogEntry, CatalogEntry]:
        """Map each entry that fits but is not worth launching to the entry that is better."""
        outdone = {}
        without_gpu = next((entry for entry in fitting if not entry.hardware.gpus), None)
        # Prices are compared by market, so that a job that prefers spot can fall back on demand.
        cheapest_in_market: dict[bool, CatalogEntry] = {}
        for entry in fitting:
            if entry.tenure is Tenure.OWNED:
                continue
            cheapest = cheapest_in_market.get(False) or cheapest_in_market.get(entry.spot)
            if without_gpu and entry.hardware.gpus and not needs_gpu:
                outdone[entry] = without_gpu
            elif cheapest and entry.price > cheapest.price * self._factor + 1e-9:
                outdone[entry] = cheapest
            elif entry.price and not (entry.prepaid or entry.is_allocation):
                cheapest_in_market.setdefault(entry.spot, entry)
        return outdone


class _AtLeast:
    """An index from an amount of one resource to the entries that have at least that much."""

    def __init__(
        self, entries: Sequence[CatalogEntry], amount: Callable[[Hardware], float]
    ) -> None:
        bits: defaultdict[float, int] = defaultdict(int)
        for entry in entries:
            is_unknown = entry.tenure is Tenure.OWNED and not entry.hardware.measured
            bits[float("inf") if is_unknown else amount(entry.hardware)] |= entry.bit
        self._amounts = sorted(bits)
        largest_first = (bits[each] for each in reversed(self._amounts))
        self._bits = list(accumulate(largest_first, initial=0))
        self._bits.reverse()

    def __getitem__(self, wanted: float) -> int:
        return self._bits[bisect_left(self._amounts, wanted)]


def _key(offer: Offer) -> tuple[str, bool, str]:
    """Return what the offers of one entry have in common, besides their pool."""
    return offer.instance_type.name, offer.spot, offer.prepaid_id


def _rank(entry: CatalogEntry) -> tuple[float, int, int, int, int, bool, str, str]:
    """Order by price, then larger first. Sizes are as listed, so measuring reorders nothing.

    Of allocations the smaller comes first, since it starts sooner and leaves more to others.
    """
    listed = Hardware.listed(entry.offers[0].instance_type)
    sign = 1 if entry.is_allocation else -1
    gpus, disk = len(listed.gpus), listed.disk or 0
    size = sign * gpus, sign * listed.memory, sign * listed.millicpus, sign * disk
    return entry.price, *size, entry.spot, entry.name, entry.pool.name


def _entries(
    pool: PoolRules,
    offers: Sequence[Offer] | None,
    measurements: Sequence[Measurement],
    max_price_factor: float,
) -> Iterator[CatalogEntry]:
    if offers is None:
        offers = listed_offers(pool.instance_types)
    by_type: dict[tuple[str, bool, str], list[Offer]] = {}
    for offer in sorted(offers, key=lambda offer: offer.price):
        kept = by_type.setdefault(_key(offer), [])
        if not kept or offer.price <= kept[0].price * max_price_factor:
            kept.append(offer)
    measured = MeasuredHardware(pool, measurements)
    for kept in by_type.values():
        listed = Hardware.listed(kept[0].instance_type)
        hardware = measured.expected(kept[0], listed)
        corrected = hardware is not listed
        if hardware.disk_shortfall != NO_SHORTFALL:
            kept[:] = map(hardware.disk_shortfall.corrected, kept)
        cheapest = kept[0]
        if cheapest.max_disk:
            hardware = replace(hardware, disk=cheapest.max_disk)
        yield CatalogEntry(
            pool=pool,
            offers=tuple(kept),
            hardware=hardware,
            host=hardware.host(cheapest),
            name=cheapest.instance_type.name,
            price=cheapest.price,
            tenure=cheapest.tenure,
            spot=cheapest.spot,
            corrected=corrected,
        )


def listed_offers(instance_types: Iterable[InstanceType]) -> list[Offer]:
    """Return the offers that a config's instance types stand for, before any driver is asked."""
    return [
        Offer(instance_type=listed, price=price, spot=spot)
        for listed in instance_types
        for spot, price in ((False, listed.price), (True, listed.spot_price))
        if price is not None
    ]
