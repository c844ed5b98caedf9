"""The one object through which estimates are read and observations are recorded."""

import math
from collections.abc import Iterable, Mapping

from dispatcher.estimate.apps import AppHistories, AppHistory
from dispatcher.estimate.arrivals import NO_ARRIVALS, Arrivals
from dispatcher.estimate.interruptions import Interruptions
from dispatcher.estimate.lognormal import SHORTEST_RUN, Moments, RunTime
from dispatcher.estimate.parameters import DEFAULT_BOOT_TIME
from dispatcher.estimate.run_times import JobClass, RunTimes
from dispatcher.estimate.writes import Writes
from dispatcher.model.hardware import Host
from dispatcher.model.records import Attempt
from dispatcher.model.shape import DEFAULT_VARIANT, Shape, Size
from dispatcher.model.states import Outcome

_MOST_SIZES = 20_000


class Estimates:
    """How long jobs run, how soon more come, how long a boot takes, and how long spot lasts.

    Only `apps` is stored. The rest is learned anew after a restart.
    """

    def __init__(self, apps: Mapping[str, AppHistory] | None = None) -> None:
        self.apps = AppHistories(apps or {})
        self._stored_apps = frozenset(self.apps)
        self._run_times = RunTimes(self._run_time_before_restart)
        self.interruptions = Interruptions()
        self.writes = Writes()
        self._arrivals: dict[Size, Arrivals] = {}
        self._boot_times: dict[str, Moments] = {}

    # Reading

    def pace(self, shape: Shape, host: Host | None) -> float:
        """Return the log of the factor by which a job takes longer there than its class does."""
        history = self.apps.of(shape)
        if history is None or host is None:
            return shape.declared_pace
        return shape.declared_pace + history.speeds.slowness(shape, host)

    def run_time(self, shape: Shape, host: Host | None = None) -> RunTime:
        """Return the run time of a whole job, on that host or else at its declared speed."""
        return self._run_times.of(shape).scaled(self.pace(shape, host))

    def run_time_of_attempt(self, attempt: Attempt) -> RunTime:
        """Return the run time of the attempt's whole job, to compare with `attempt.work_done`."""
        return self._run_times.of(attempt.shape).scaled(attempt.pace)

    def projection(self, shape: Shape, host: Host) -> float | None:
        """Return a job's mean seconds on that host, or None if that would be a mere guess.

        Jobs without an app may have nothing in common, so their history alone is such a guess.
        """
        if not (shape.app or shape.expected_runtime):
            return None
        run_time = self.run_time(shape, host)
        return run_time.mean if run_time.known or shape.expected_runtime else None

    @property
    def busy_classes(self) -> Iterable[JobClass]:
        """The classes of jobs that have attempts running."""
        return self._run_times.busy_classes

    def running_like(self, shape: Shape) -> int:
        """Return how many attempts of the shape's app and size are running."""
        return self._run_times.running_like(shape)

    def arrivals(self, size: Size) -> Arrivals:
        """Return when containers of that size have lately arrived."""
        return self._arrivals.get(size, NO_ARRIVALS)

    def boot_time(self, pool: str) -> float:
        """Return the seconds from the launch of one of the pool's workers until it is ready."""
        boots = self._boot_times.get(pool)
        return max(0.1, boots.mean) if boots else DEFAULT_BOOT_TIME

    def has_booted(self, pool: str) -> bool:
        """Return whether the pool's `boot_time` rests on any boot."""
        return pool in self._boot_times

    def _run_time_before_restart(self, shape: Shape) -> RunTime | None:
        if shape.app is None or shape.app not in self._stored_apps:
            return None
        return self.apps[shape.app].speeds.typical_run_time(shape)

    # Recording, which only the core does

    def refresh(self, now: float) -> None:
        """Take the ages of running attempts into account. Call it before each plan."""
        self._run_times.refresh(now)

    def job_arrived(self, shape: Shape, now: float) -> None:
        """Record that a container of this variant has joined the queue."""
        if shape.app and (shape.gpu or shape.variant != DEFAULT_VARIANT):
            self.apps.ensure(shape.app)  # Its trials need not wait for a first result.
        arrivals = self.arrivals(shape.size)
        if not arrivals.includes(now):
            if len(self._arrivals) > _MOST_SIZES:
                self._arrivals.clear()
            self._arrivals[shape.size] = arrivals.plus(now, self.run_time(shape).mean)

    def attempt_began(self, attempt: Attempt, host: Host, progress: float = 0) -> None:
        """Record a running attempt. `progress` is its container's, from earlier attempts."""
        attempt.pace = self.pace(attempt.shape, host)
        attempt.head_start = progress * math.exp(attempt.pace)
        self._run_times.began(attempt)

    def attempt_ended(self, attempt: Attempt, host: Host, connected_at: float) -> None:
        """Learn from an attempt that has ended, if it ran its job to the end.

        `connected_at` is when its worker's link last came up.
        """
        shape = attempt.shape
        seconds = (
            None if _may_have_waited(attempt, connected_at) else _seconds_of_whole_job(attempt)
        )
        if shape.app:
            self.apps.ensure(shape.app).spent += attempt.cost
        if attempt.outcome is Outcome.SUCCEEDED:
            self.writes.learn(shape, attempt.written)
        if seconds is None:
            self._run_times.ended(attempt, None)
            return
        log_seconds = math.log(max(seconds, SHORTEST_RUN))
        # A job that fails may do so at any point, which says nothing about the hardware.
        if shape.app and attempt.outcome is Outcome.SUCCEEDED:
            self.apps.learn(shape.app, shape, host, log_seconds - shape.declared_pace)
        self._run_times.ended(attempt, log_seconds - self.pace(shape, host))

    def judge_hardware(self, attempt: Attempt, now: float) -> None:
        """Count an ended attempt's outcome for or against its variant and model."""
        if (history := self.apps.of(attempt.shape)) is None:
            return
        if attempt.outcome is Outcome.SUCCEEDED:
            history.backoff.succeeded(attempt)
        elif attempt.outcome in (Outcome.FAILED, Outcome.SETUP_FAILED):
            history.backoff.failed(attempt, history.speeds.models(attempt.variant), now)

    def trial_ended(self, app: str, extra_dollars: float) -> None:
        """Charge the app's exploration budget for a trial."""
        self.apps.ensure(app).spent_exploring += extra_dollars

    def worker_booted(self, pool: str, seconds: float) -> None:
        """Record how long a new worker took to become ready."""
        self._boot_times.setdefault(pool, Moments()).add_recent(seconds)


def _may_have_waited(attempt: Attempt, connected_at: float) -> bool:
    """Return whether an outage ended during its staging or its upload, which need the daemon."""
    phases = (attempt.assigned_at, attempt.started_at), (attempt.exited_at, attempt.ended_at)
    return any(began and ended and began < connected_at < ended for began, ended in phases)


def _seconds_of_whole_job(attempt: Attempt) -> float | None:
    """Return the job's run time including earlier attempts' saved work, if that is known."""
    assert attempt.outcome and attempt.ended_at is not None
    cut_short = Outcome.CANCELLED, Outcome.IDLE, Outcome.GPU_IDLE, Outcome.SETUP_FAILED
    if attempt.outcome.fault or attempt.outcome in cut_short:
        return None
    if attempt.shape.asked and attempt.outcome is not Outcome.SUCCEEDED:
        return None  # It may have failed only for having been given less.
    if attempt.resumed and not attempt.head_start:
        return None  # Its checkpoint holds another job's work, of which the amount is unknown.
    if attempt.shape.has_setup and attempt.started_at is None:
        return None
    return attempt.work_without_setup(attempt.ended_at)
