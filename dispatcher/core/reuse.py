"""Finds a container for a job that is ready: an earlier success, one under way, or a new one."""

from math import inf

from dispatcher.core import accounts, jobs, sizing, traffic
from dispatcher.core.changes import JobStatus
from dispatcher.core.effects import Deliver, Resolve
from dispatcher.core.events import Delivered, Published, Resolved
from dispatcher.core.state import State
from dispatcher.model.records import Container, Delivery, Need
from dispatcher.model.shape import Shape
from dispatcher.model.states import JobState, Outcome, Reason
from dispatcher.model.steps import REPORTED_FAILURE
from dispatcher.model.traffic import for_planning

MOST_SHARED_FAILURES = 2
"""How often a shared container may end over another job's URLs before a job runs by itself.

Without this limit, a sweep whose URLs are all wrong would fail one job at a time.
"""


def ready(state: State, job: str, need: Need) -> str | None:
    """Bind a job that waits for no other to a new container, and return the container's id.

    For a job that asks for reuse, or whose inputs must be measured, start the lookup instead, and
    return None.
    """
    if not (need.reuse or _must_measure(state, need.shape)):
        return jobs.bind(state, job, need)
    resolve(state, job, need)
    return None


def _must_measure(state: State, shape: Shape) -> bool:
    if not shape.input_schemes:
        return False
    return sizing.applies_to(state, shape) or traffic.may_sway_placement(state, shape)


def resolve(state: State, job: str, need: Need) -> None:
    """Leave the job unbound, and ask for its lookup unless it lacks a grant."""
    need.gate = None
    state.jobs.unbound[job] = need
    if job not in state.jobs.denials:
        state.reuse.resolving[job] = state.reuse.successes
        party, measure = hash((need.shape, need.priority)), _must_measure(state, need.shape)
        also_free = sizing.applies_to(state, need.shape)
        state.effects.append(Resolve(job, party, need.reuse, measure, also_free, need.cache_keys))


def resolve_again(state: State, job: str, need: Need) -> None:
    """Unbind a job from the container that it shared, and look for another."""
    state.changes.bindings[job] = None
    state.changes.jobs[job] = JobStatus(JobState.QUEUED, need.priority)
    resolve(state, job, need)


def note_success(state: State, key: str) -> None:
    """Remember a success for as long as a lookup that is in flight may have missed it.

    Lookups run outside the core, so an answer may be older than this success.
    """
    state.reuse.successes += 1
    state.reuse.succeeded[key] = state.reuse.successes
    state.reuse.succeeded.move_to_end(key)
    oldest = next(iter(state.reuse.resolving.values()), state.reuse.successes)
    while state.reuse.succeeded and next(iter(state.reuse.succeeded.values())) <= oldest:
        state.reuse.succeeded.popitem(last=False)


def resolved(state: State, event: Resolved) -> None:
    """Act on a lookup's answer: reuse a success, join a container, or bind to a new one."""
    job, key = event.job, event.key
    if (asked := state.reuse.resolving.pop(job, None)) is None:
        return
    if event.pin:
        state.changes.pins[job] = event.pin
    need = state.jobs.unbound.pop(job)
    need.input_size = sum(each.size for each in event.inputs)
    if transfers := for_planning(event.inputs):
        need.shape = need.shape.with_changes(transfers=transfers)
    if not need.reuse:
        state.changes.bindings[job] = jobs.bind(state, job, need)
    elif not need.priority or job in state.jobs.denials:
        state.jobs.unbound[job] = need  # It is pinned, but while it is held nothing may end it.
    elif event.failure:
        jobs.end(
            state, job, JobStatus(JobState.FAILED, need.priority, state.now, None, event.failure)
        )
        state.log("job failed", job=job, reason=event.failure.message)
    elif key and not event.success and state.reuse.succeeded.get(key, 0) > asked:
        resolve(state, job, need)
    elif event.success:
        container, saved = event.success.container, event.success.cost
        state.changes.bindings[job] = container
        deliver(state, job, Delivery(need, container, JobState.SUCCEEDED, 0, None, saved))
        state.log("job resolved", job=job, result="success", container=container)
    elif found := _container_to_join(state, key, need):
        state.changes.bindings[job] = found.id
        jobs.join(state, found, job, need)
        state.log("job resolved", job=job, result="shared", container=found.id)
    else:
        state.changes.bindings[job] = container = jobs.bind(state, job, need, key)
        result = "miss" if key else "unpinned"
        state.log("job resolved", job=job, result=result, container=container)


def _container_to_join(state: State, key: str | None, need: Need) -> Container | None:
    """Return the best container that the job may join: a running one, or the next in the queue."""
    if not key or need.shared_failures >= MOST_SHARED_FAILURES:
        return None
    allowed = (each for each in state.reuse.sharable.get(key, ()) if _may_join(state, need, each))
    return min(allowed, key=lambda c: (c.state is JobState.QUEUED, c.rank()), default=None)


def _may_join(state: State, need: Need, container: Container) -> bool:
    """Return whether the container gives the job all it asked for, even if the others leave."""
    ours, theirs = need.shape, container.shape
    running = container.state is JobState.RUNNING
    if container.denied or (running and not container.priority):
        return False  # The container may never start another attempt.
    if any(each.outcome not in (None, Outcome.SUCCEEDED) for each in container.wanted):
        return False  # It has failed, and is publishing what it left.
    payer = state.rules.user(theirs.user)
    if not running and ours.user != theirs.user and (payer.budget or payer.limits):
        return False  # The job would be held up by another user's budget or limits.
    if not running and theirs.array_limit and (ours.user != theirs.user or not ours.array_limit):
        return False  # The job would be held up by a max_running that its user did not give it.
    if theirs.interruptible and (not ours.interruptible or (ours.deadline and not theirs.deadline)):
        return False  # The job could be stopped in a way that it does not allow.
    if sizing.may_have_less(state, container) and not sizing.applies_to(state, ours):
        return False  # The job could be given less than it asked for.
    if ours.urgent and not theirs.urgent and (theirs.interruptible or not running):
        return False  # The job would wait for its turn, or could lose its room to others.
    flexible = ours.spot == "prefer" and (running or theirs.spot == "never")
    return (
        (ours.spot == theirs.spot or flexible)
        and (ours.max_runtime, ours.extra_grace) == (theirs.max_runtime, theirs.extra_grace)
        and ours.gpu_idle_timeout == theirs.gpu_idle_timeout
        and _requirements(ours) == _requirements(theirs)
        and all(
            a.arch in (None, b.arch)
            for a, b in zip(_sorted_variants(ours), _sorted_variants(theirs), strict=True)
        )
        and (
            running
            or (
                theirs.optimize_time >= ours.optimize_time
                and (theirs.deadline or inf) <= (ours.deadline or inf)
            )
        )
    )


def _sorted_variants(shape: Shape) -> list[Shape]:
    return sorted(shape.variants, key=lambda each: each.variant) or [shape]


def _requirements(shape: Shape) -> list[object]:
    return [
        (each.pools, each.labels, each.cpu_flags, each.beta) for each in _sorted_variants(shape)
    ]


def deliver(state: State, job: str, delivery: Delivery) -> None:
    """Ask for the job's copies of a container's outputs.

    Meanwhile the job's stored status holds how it will end, so that a restart finds that.
    """
    state.jobs.deliveries[job] = delivery
    state.changes.jobs[job] = JobStatus(
        JobState.RUNNING,
        delivery.need.priority,
        exit_code=delivery.exit_code,
        reason=delivery.reason,
    )
    state.effects.append(Deliver(job, delivery.container))


def cancel_delivery(state: State, job: str) -> None:
    """Cancel a job that waits for copies of another job's outputs."""
    priority = state.jobs.deliveries.pop(job).need.priority
    state.jobs.storage_errors.pop(job, None)
    jobs.end(state, job, JobStatus(JobState.CANCELLED, priority, state.now, None, jobs.CANCELLED))


def not_published(event: Published | Delivered) -> Reason:
    """Return the reason for a job whose outputs could not be put at their destinations."""
    return Reason("output_conflict" if event.conflict else "publish_failed", str(event.error))


def delivered(state: State, event: Delivered) -> None:
    """End a job whose copies are made or have failed, or look again if their source is gone."""
    job = event.job
    state.jobs.storage_errors.pop(job, None)
    if (delivery := state.jobs.deliveries.pop(job, None)) is None:
        return
    final, reason = delivery.final, delivery.reason
    if final is JobState.SUCCEEDED:
        if event.error:
            final, reason = JobState.FAILED, not_published(event)
            state.log("job failed", job=job, reason=event.error)
        elif event.files is None:
            resolve_again(state, job, delivery.need)
            return
        else:
            state.log("job reused", job=job, container=delivery.container, saved=delivery.saved)
            accounts.record_reuse_saving(state, job, delivery)
    elif reason and reason.code == REPORTED_FAILURE and not event.files:
        reason = Reason(Outcome.FAILED, f"{reason.message} Its outputs could not be copied.")
    if event.files:
        state.changes.outputs[job] = event.files
    priority = delivery.need.priority
    jobs.end(state, job, JobStatus(final, priority, state.now, delivery.exit_code, reason))
