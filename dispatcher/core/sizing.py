"""Right-sizing: gives a waiting job what its kind has needed, with its request as the ceiling.

A container is sized when it joins the queue, and again whenever a job of its kind has taught
something, so the size that it starts with rests on all that is known by then.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from dispatcher.core.state import State
from dispatcher.estimate.needs import FEWEST_JOBS, MEMORY_STEP, Needs, Sample
from dispatcher.model.records import Attempt, Container
from dispatcher.model.shape import Allocation, Shape, combine_variants
from dispatcher.model.states import Outcome
from dispatcher.model.units import MILLICPUS, approximate_size
from dispatcher.model.waste import has_failed_with_less

MOST_KINDS = 20_000
"""How many kinds of job are remembered. The one that has run least lately is forgotten first."""

_RESIZED_PER_RESULT = 1000
"""How many waiting containers one result may resize, on average."""

_STARVED_ABOVE = 0.5
"""The share of its time for which a job may be throttled before its CPUs count as too few."""

_SHORTEST_RUN = 3
"""The seconds that an attempt must run before its use of CPUs is believed.

A shorter one is mostly its engine's start, or has found nothing to do. From this age on, the jobs
that began with it and are still at work report what they use.
"""


def applies_to(state: State, shape: Shape) -> bool:
    """Return whether the job is right-sized.

    One that could not simply run again never is, and a deadline may leave no time for that.
    """
    is_on = shape.right_size
    if is_on is None:
        is_on = shape.app in state.rules.right_sized_apps
    is_exempt = shape.is_interactive or shape.replicas or shape.nodes > 1
    return is_on and not is_exempt and shape.deadline is None


def may_have_less(state: State, container: Container) -> bool:
    """Return whether the container is right-sized, or still has the size from when it was."""
    shapes = *container.shape.runnable_variants, *(each.shape for each in container.wanted)
    return applies_to(state, container.shape) or any(each.asked for each in shapes)


def _all_jobs_allow_less(state: State, container: Container) -> bool:
    """Return whether all the container's jobs are right-sized, which a reload may change."""
    needs = container.sharing.needs.values() if container.sharing else ()
    return applies_to(state, container.shape) and all(applies_to(state, n.shape) for n in needs)


@lru_cache(1024)
def kind_of(variant: Shape) -> str:
    """Return the key under which a variant's usage is learned. Each user's jobs have their own."""
    return json.dumps([variant.user, variant.app, variant.step, variant.variant, *variant.size])


def as_asked(shape: Shape) -> Shape:
    """Return the shape with the whole request, in all its variants."""
    return _with_allocations(shape, tuple(each.request for each in shape.variants or (shape,)))


def resize(state: State, container: Container) -> None:
    """Give a container that is about to join the queue its size, and keep that up to date."""
    shape = container.shape
    if not (shape.asked or shape.variants or applies_to(state, shape)):
        return
    forget(state, container)
    if container.displaced:
        return
    shape = as_asked(shape)
    if not shape.failed_with and _all_jobs_allow_less(state, container):
        key = shape, _rounded_up(container.input_size)
        for variant in shape.variants or (shape,):
            cohorts = state.sizing.cohorts.setdefault(kind_of(variant), {})
            cohorts.setdefault(key, {})[container] = None
        state.sizing.cohort_of[container] = key
        shape = _sized(state, *key)
    container.shape = shape


def forget(state: State, container: Container) -> None:
    """Stop resizing a container that has left the queue."""
    if (key := state.sizing.cohort_of.pop(container, None)) is None:
        return
    shape, _ = key
    for kind in map(kind_of, shape.variants or (shape,)):
        cohorts = state.sizing.cohorts[kind]
        del cohorts[key][container]
        if not cohorts[key]:
            del cohorts[key]
        if not cohorts:
            del state.sizing.cohorts[kind]


def outdated(state: State, kind: str, at_once: bool = False) -> Iterator[Container]:
    """Yield the waiting containers of that kind whose size is no longer the best.

    A large cohort is looked at only after some results, unless it is wanted `at_once`.
    """
    results = needs.results if (needs := state.sizing.needs.get(kind)) else 0
    at_once = at_once or results <= FEWEST_JOBS
    for key, members in list(state.sizing.cohorts.get(kind, {}).items()):
        is_due = at_once or not results % (1 + len(members) // _RESIZED_PER_RESULT)
        if is_due and members and next(iter(members)).shape != _sized(state, *key):
            yield from (each for each in list(members) if each in members)


def explanation(attempt: Attempt) -> str:
    """Return the message of an attempt that has failed with less than its job asked for."""
    shape = attempt.shape
    given = f"cpus {shape.millicpus / MILLICPUS:g} and memory {approximate_size(shape.memory)}"
    why = "" if attempt.outcome is Outcome.OUT_OF_MEMORY else attempt.message or ""
    cut = f"was right-sized to {given}"
    if shape.allocation == shape.request:
        cut = "began after the backup and may have been right-sized"
    return f"{why} It {cut}, so it runs again with its whole request.".lstrip()


def after_failure(state: State, shape: Shape, attempt: Attempt) -> Shape:
    """Return the shape for the next attempt: after any failure, that has the whole request."""
    assert attempt.outcome
    has_failed = (
        attempt.outcome.is_own_failure
        or attempt.outcome is Outcome.LOST
        or has_failed_with_less(attempt, attempt.outcome)
    )
    if not has_failed or shape.failed_with or not (attempt.shape.asked or applies_to(state, shape)):
        return shape
    return as_asked(shape).with_changes(failed_with=attempt.shape.allocation)


def learn(state: State, container: Container, attempt: Attempt) -> str | None:
    """Learn from an ended attempt, and return its kind if that has changed."""
    shape = attempt.shape
    if not applies_to(state, shape):
        return None
    sample = _sample(attempt, container.input_size)
    has_failed = attempt.outcome is Outcome.FAILED and not shape.asked
    if not (sample or has_failed):
        return None
    kind = kind_of(shape)
    needs = _needs_of(state, kind)
    if has_failed or attempt.outcome is Outcome.SUCCEEDED:
        needs.count_result(has_failed)
    if sample:
        needs.add(sample)
    needs.results += 1
    state.sizing.unsaved[kind] = None
    return kind


def note_running(state: State, attempt: Attempt) -> str | None:
    """Count the CPUs that a running attempt has reached, and return its kind if that needs more.

    The jobs that end first are the lightest, and too few CPUs cause no failure to set that right.
    """
    if not (applies_to(state, attempt.shape) and attempt.usage and attempt.usage.cpus is not None):
        return None
    kind, millicpus = kind_of(attempt.shape), _millicpus_needed(attempt)
    needs = _needs_of(state, kind)
    before = needs.usual_millicpus()
    forget_running(state, attempt)
    state.sizing.running[attempt.id] = needs, millicpus
    needs.count_running(millicpus, 1)
    after = needs.usual_millicpus()
    return kind if before and after and after > before else None


def forget_running(state: State, attempt: Attempt) -> None:
    """Stop counting the attempt among those that run."""
    if counted := state.sizing.running.pop(attempt.id, None):
        needs, millicpus = counted
        needs.count_running(millicpus, -1)


def _needs_of(state: State, kind: str) -> Needs:
    """Return what is known of the kind, and make it the last to be forgotten."""
    sizing = state.sizing
    needs = sizing.needs[kind] = sizing.needs.pop(kind, Needs())
    if len(sizing.needs) > MOST_KINDS:
        del sizing.needs[oldest := next(iter(sizing.needs))]
        sizing.unsaved[oldest] = None
    return needs


def _millicpus_needed(attempt: Attempt) -> int:
    """Return the CPUs that the attempt has needed, or 0 if it ended too soon to tell."""
    usage, given, request = attempt.usage, attempt.shape.allocation, attempt.shape.request
    if usage and (usage.throttled or 0) > _STARVED_ABOVE:
        return min(2 * given.millicpus, request.millicpus)
    steps = attempt.steps
    if steps and sum(step.ended_at - step.started_at for step in steps) < _SHORTEST_RUN:
        return 0
    if usage is None or usage.cpus is None:
        return request.millicpus
    return max(1, round(usage.cpus * MILLICPUS))


def _sample(attempt: Attempt, input_size: int) -> Sample | None:
    """Return what the attempt shows that its job needs, if it shows anything."""
    shape, usage = attempt.shape, attempt.usage
    given, request = shape.allocation, shape.request
    millicpus = _millicpus_needed(attempt)
    if attempt.outcome is Outcome.OUT_OF_MEMORY:
        return Sample(given.memory, millicpus, input_size)
    if attempt.outcome is not Outcome.SUCCEEDED or not (usage and usage.memory):
        return None
    memory, too_little = usage.memory, shape.failed_with
    if too_little and too_little != given and memory <= too_little.memory:
        # Its peak does not explain the failure, as with a tool that refuses a small limit.
        memory = 2 * too_little.memory
        millicpus = max(millicpus, min(2 * too_little.millicpus, request.millicpus))
    elif attempt.resumed:
        return None  # It has done only part of its job, perhaps the lesser part.
    return Sample(memory, millicpus, input_size)


def _rounded_up(size: int) -> int:
    return size and round(MEMORY_STEP ** math.ceil(math.log(size, MEMORY_STEP)))


def _sized(state: State, shape: Shape, input_size: int) -> Shape:
    def allocation(variant: Shape) -> Allocation:
        needs = state.sizing.needs.get(kind_of(variant))
        return needs.allocation_for(variant, input_size) if needs else variant.request

    return _with_allocations(shape, tuple(map(allocation, shape.variants or (shape,))))


@lru_cache(1024)
def _with_allocations(shape: Shape, allocations: tuple[Allocation, ...]) -> Shape:
    variants = shape.variants or (shape,)
    if all(each.allocation == given for each, given in zip(variants, allocations, strict=True)):
        return shape
    sized = tuple(
        replace(
            each,
            millicpus=given.millicpus,
            memory=given.memory,
            asked=None if given == each.request else each.request,
        )
        for each, given in zip(variants, allocations, strict=True)
    )
    return combine_variants(sized) if shape.variants else sized[0]
