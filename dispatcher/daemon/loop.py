"""The asyncio shell around the core: take events, commit what they changed, and only then act.

Events that arrive during a commit are taken together, so commits group themselves under load.
"""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NoReturn

from dispatcher import clock
from dispatcher.config import Config
from dispatcher.core import events
from dispatcher.core.changes import Changes
from dispatcher.core.core import Core
from dispatcher.core.effects import (
    Effect,
    LaunchInstances,
    LogEvent,
    StartAttempt,
    TerminateInstances,
)
from dispatcher.core.events import Refused
from dispatcher.core.queries import Queries
from dispatcher.daemon.gc_tuning import GcTuner
from dispatcher.daemon.telemetry import Telemetry
from dispatcher.daemon.watchers import Watchers
from dispatcher.data.denials import find_denials
from dispatcher.data.services import DataServices
from dispatcher.fleet.fleet import Fleet
from dispatcher.fleet.link import Link
from dispatcher.fleet.log_ingest import LogIngest
from dispatcher.fleet.meetings import Meetings
from dispatcher.fleet.services import Services
from dispatcher.model.notifications import Alert
from dispatcher.notify import alerts
from dispatcher.notify.notifier import Notifier
from dispatcher.store.errors import CommitOutcomeUnknown, StoreError
from dispatcher.store.history import History
from dispatcher.store.logs import LogStorage
from dispatcher.store.store import Store
from dispatcher.store.work import Work

TICK = 0.5
"""The seconds between two `Tick` events."""
EFFECTS_AT_ONCE = 200
"""How many effects are performed before other tasks get to run."""
FIRST_MEASUREMENT_WAIT = 20.0
"""The most seconds for which `Loop.workers_measured` waits after a start or a reload."""

_CLOUD_CHANGES = (LaunchInstances, TerminateInstances)


@dataclass(slots=True)
class _PendingEvent:
    """An event in the inbox. Its answer is held back until the commit."""

    event: events.Event
    reply: asyncio.Future[object] | None = None
    config: Config | None = None
    answer: object = None

    def deliver(self, answer: object) -> None:
        """Give the answer, or raise the exception, to the sender if one still waits."""
        if self.reply and not self.reply.done():
            if isinstance(answer, Exception):
                self.reply.set_exception(answer)
            else:
                self.reply.set_result(answer)


class Loop:
    """The core with its store and its fleet, for one epoch of leadership."""

    def __init__(
        self,
        config: Config,
        store: Store,
        history: History,
        logs: LogStorage,
        telemetry: Telemetry,
        watchers: Watchers,
        clock_step: float = 0,
    ) -> None:
        """Load the queue from the store. This blocks, so call it in a thread."""
        self.store, self._history = store, history
        self._telemetry, self._watchers = telemetry, watchers
        self._ended: str | None = None
        self.ticked_at = 0.0
        """The time of the last tick, on the monotonic clock."""
        self._inbox: list[_PendingEvent] = []
        self._has_events = asyncio.Event()
        self._workers_measured = asyncio.Event()
        self._writer = ThreadPoolExecutor(1, "commits")  # Slow reads must not hold up a commit.
        self._log_ingest = LogIngest(logs, lambda id: watchers.wake([id]))
        self.data_services = DataServices(config, store, history)
        self._gc_tuner = GcTuner(time.monotonic())
        with self._gc_tuner.paused():
            stored = replace(store.load(), denials=find_denials(config, history))
            self._core = Core(stored, config.rules, clock.now(), clock_step)
            self.queries: Queries = self._core.queries
            self._note_size()
        services = Services(
            identity=store.identity,
            logs=self._log_ingest,
            data_services=self.data_services,
            meetings=Meetings(self.queries.ranks_with),
            wanted=self.queries.wanted_attempt,
            unended=self.queries.attempt_that_may_save,
            awaits_copies=self.queries.awaits_copies,
            awaits_lookup=self.queries.awaits_lookup,
            tell=self.tell,
            ask=self.ask,
            count_call=telemetry.count_call,
        )
        self._fleet = Fleet(services)
        self.notifier = Notifier(
            store, history, logs, self.queries, telemetry.notifications, config.cluster
        )
        self._apply_config(config)

    @property
    def storage_error(self) -> str | None:
        """The error of the store or the logs for which new work is refused, if there is one."""
        return self._ended or self._log_ingest.error

    def link_to(self, worker: str) -> Link | None:
        """Return the fleet's link to the worker, if it has one."""
        return self._fleet.link_to(worker)

    def tell(self, event: events.Event) -> None:
        """Queue an event for the core, without waiting for its answer."""
        self._post(_PendingEvent(event))

    async def ask(self, event: events.Event) -> object:
        """Return the core's answer once it is committed, or raise `Refused` or `StoreError`."""
        return await self._await_reply(_PendingEvent(event))

    async def reconfigure(self, config: Config) -> None:
        """Give the core and the fleet a reloaded config, or raise `Refused` or `StoreError`."""
        denials = await asyncio.to_thread(find_denials, config, self._history)
        await self._await_reply(
            _PendingEvent(events.Configured(config.rules, denials), config=config)
        )

    async def workers_measured(self) -> None:
        """Wait a little for the lab's machines to be measured, so jobs are checked against them."""
        await self._workers_measured.wait()

    async def _await_reply(self, pending: _PendingEvent) -> object:
        if self._ended:
            raise StoreError(self._ended)
        pending.reply = asyncio.get_running_loop().create_future()
        self._post(pending)
        return await pending.reply

    def _post(self, pending: _PendingEvent) -> None:
        self._inbox.append(pending)
        self._has_events.set()

    def _apply_config(self, config: Config) -> None:
        self._fleet.configure(config)
        self._telemetry.add_pools(config.drivers)
        self._workers_measured.clear()
        self._measurement_deadline = time.monotonic() + FIRST_MEASUREMENT_WAIT

    async def run(self) -> NoReturn:
        """Process events until cancelled, or raise `StoreError` if a commit fails.

        The core is then ahead of the store, and must not be used again.
        """
        batch: list[_PendingEvent] = []
        try:
            while True:
                if time.monotonic() >= self.ticked_at + TICK:
                    self._tick()
                batch, self._inbox = self._inbox, []
                self._has_events.clear()
                await self._turn(batch)
                timeout = min(
                    self.ticked_at + TICK - time.monotonic(), self._core.wake_at - clock.now()
                )
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await self._has_events.wait()
        except StoreError as error:
            self._ended = str(error)
            for pending in batch:
                pending.deliver(type(error)(self._ended))
            raise
        finally:
            await self._end(batch)

    async def _end(self, batch: list[_PendingEvent]) -> None:
        self._ended = self._ended or "this dispatcher no longer leads"
        for pending in batch:
            pending.deliver(CommitOutcomeUnknown(self._ended))
        for pending in self._inbox:
            pending.deliver(StoreError(self._ended))
        self._workers_measured.set()
        self.data_services.digests.close()
        await self._fleet.abandon()
        await asyncio.to_thread(self._writer.shutdown)
        self._gc_tuner.release()

    def _tick(self) -> None:
        self.ticked_at = time.monotonic()
        self._gc_tuner.collect_if_due(self.ticked_at)
        self.tell(events.Tick())

    def _note_size(self) -> None:
        self._gc_tuner.note_queue_size(
            self.queries.container_count + self.queries.unbound_job_count
        )

    async def _turn(self, batch: list[_PendingEvent]) -> None:
        """Handle the events, plan, commit, answer the senders, and only then perform effects."""
        now = clock.now()
        for pending in batch:
            try:
                pending.answer = self._core.begin(pending.event, now)
                if pending.config:
                    self._apply_config(pending.config)
            except Refused as refusal:
                pending.answer = refusal
            while self._core.work():
                self._note_size()
                await asyncio.sleep(0)
        self._note_size()
        with self._telemetry.plan_times.time():
            changes, effects = self._core.settle(now)
        starting = [effect.container for effect in effects if isinstance(effect, StartAttempt)]
        # A cloud cannot tell which daemon leads, so check the leadership before changing anything.
        changes_cloud = self.store.shared and any(
            isinstance(each, _CLOUD_CHANGES) for each in effects
        )
        raised = alerts.of_effects(effects, self.queries.rules, now)
        work: dict[str, Work] = {}
        if changes or raised or starting or changes_cloud:
            # Shielded, so that a stop does not drop what the core has already shown to readers.
            event_loop = asyncio.get_running_loop()
            work = await asyncio.shield(
                event_loop.run_in_executor(self._writer, self._commit, changes, raised, starting)
            )
        for pending in batch:
            pending.deliver(pending.answer)
        await self._perform(effects, work)
        # The links send before the log is written, unless a reply would then precede its entries.
        if not any(pending.reply for pending in batch):
            await asyncio.sleep(0)
        await self._log(effects)
        self._watchers.wake(changes.jobs)
        self._watchers.wake(changes.attempts)
        if not self._workers_measured.is_set() and (
            self.queries.has_measured_machines() or time.monotonic() > self._measurement_deadline
        ):
            self._workers_measured.set()

    async def _perform(self, effects: list[Effect], work: dict[str, Work]) -> None:
        """Perform the actions. `work` has the starting containers' specs, which the core lacks."""
        actions = (effect for effect in effects if not isinstance(effect, LogEvent))
        for count, action in enumerate(actions, 1):
            to_start = work[action.container] if isinstance(action, StartAttempt) else None
            self._fleet.perform(action, to_start)
            if not count % EFFECTS_AT_ONCE:
                await asyncio.sleep(0)

    async def _log(self, effects: list[Effect]) -> None:
        entries = (effect for effect in effects if isinstance(effect, LogEvent))
        for count, entry in enumerate(entries, 1):
            self._telemetry.observe(entry)
            if not count % EFFECTS_AT_ONCE:
                await asyncio.sleep(0)

    def _commit(
        self, changes: Changes, raised: list[Alert], starting: list[str]
    ) -> dict[str, Work]:
        """Commit the changes and alerts, and return the specs of the containers that start."""
        if changes or raised or starting:
            return self.store.commit(changes, self._core.last_id, raised, starting)
        self.store.check()
        return {}
