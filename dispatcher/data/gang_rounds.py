"""Leads the ranks of a gang through the rounds in which they save their checkpoint together.

Every rank scans its directory before the ranks meet, and finds it unchanged afterwards. So the
parts all show the moment of that meeting. Nothing here is stored: after a restart the daemon knows
no round, and the ranks begin another.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dispatcher.agent.rpc import ROUND_STEPS, Meeting, MeetingState
from dispatcher.data.gang_checkpoints import GangCheckpoint, Offer, PartGone
from dispatcher.data.rpc_requests import RpcRequest
from dispatcher.store import origins

_HOLD_SECONDS = 1.0
"""How long a request waits for the other ranks, before its rank is told to send it again."""

T = TypeVar("T")


@dataclass(slots=True)
class _Round:
    """One try at a save."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    arrived: dict[str, dict[int, Offer]] = field(
        default_factory=lambda: {step: {} for step in ROUND_STEPS}
    )
    """By step, what each rank has said there."""
    members: set[int] | None = None
    """The ranks that take part, once all that run have joined."""
    is_abandoned: bool = False
    commit: asyncio.Task[None] | None = None

    def has_met(self, step: str) -> bool:
        """Return whether every member has reached a step."""
        return self.members is not None and self.members <= self.arrived[step].keys()


@dataclass(slots=True)
class _Gang:
    """What is known of one run of a gang."""

    round: _Round = field(default_factory=_Round)
    succeeded: set[int] = field(default_factory=set)
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)

    async def wait_for(self, condition: Callable[[], bool]) -> None:
        """Wake the other ranks' requests, and wait a short while for a condition."""
        async with self.changed:
            self.changed.notify_all()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_SECONDS):
                    await self.changed.wait_for(condition)


class Rounds:
    """Answers the `part` requests of all workers."""

    def __init__(self) -> None:
        self._gangs: dict[tuple[str, int], _Gang] = {}
        """By container and run."""
        self._tasks: set[asyncio.Task[Any]] = set()

    async def answer(self, checkpoint: GangCheckpoint, request: RpcRequest) -> Any:
        """Serve one request of the rank that `checkpoint` is for."""
        attempt = checkpoint.attempt
        key = attempt.container, attempt.run
        if key not in self._gangs:
            await self._forget_ended(checkpoint)
        gang = self._gangs.setdefault(key, _Gang())
        offer = Offer(attempt.id, request.upload, request.version, request.is_new)
        match request.step:
            case "wrote":
                return await asyncio.shield(self._start(checkpoint.note_writer()))
            case "left":
                return await asyncio.shield(self._start(checkpoint.leave(offer)))
            case "succeeded":
                gang.succeeded.add(attempt.rank)
                await gang.wait_for(lambda: len(gang.succeeded) == attempt.shape.nodes)
                return len(gang.succeeded) == attempt.shape.nodes
            case "joined":
                return await self._join(gang, checkpoint, offer)
            case _ if request.name != gang.round.id:
                return _meeting("abandoned", gang.round)
            case "quit":
                gang.round.is_abandoned = True
                await gang.wait_for(lambda: True)
                return None
            case step:
                return await self._meet(gang, checkpoint, step, offer)

    async def _forget_ended(self, checkpoint: GangCheckpoint) -> None:
        known = list(self._gangs)
        running = await checkpoint.threads(
            checkpoint.history.ask, origins.with_unended_attempts, [each for each, _ in known]
        )
        for container, run in known:
            if container not in running:
                self._gangs.pop((container, run), None)

    def _start(self, change: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a change to a store. It keeps its lock until it is done, even if a link drops."""
        task = asyncio.create_task(change)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _join(self, gang: _Gang, checkpoint: GangCheckpoint, offer: Offer) -> Meeting:
        rank = checkpoint.attempt.rank
        running = await checkpoint.running_ranks()
        if len(running) < checkpoint.attempt.shape.nodes:
            await asyncio.shield(self._start(checkpoint.require_last_parts(running)))
        if gang.round.is_abandoned or rank in gang.round.arrived["scanned"]:
            gang.round.is_abandoned = True
            gang.round = _Round()
        round = gang.round
        round.arrived["joined"][rank] = offer
        if round.members is None and running <= round.arrived["joined"].keys():
            round.members = running | {rank}
        await gang.wait_for(lambda: round.members is not None)
        return _meeting("waiting" if round.members is None else "met", round)

    async def _meet(
        self, gang: _Gang, checkpoint: GangCheckpoint, step: str, offer: Offer
    ) -> Meeting:
        round = gang.round
        arrived = round.arrived[step]
        arrived[checkpoint.attempt.rank] = offer
        await gang.wait_for(lambda: round.has_met(step) or round.is_abandoned)
        if not round.has_met(step):
            running = await checkpoint.running_ranks()
            if (round.members or set()) - running - arrived.keys():
                round.is_abandoned = True
            return _meeting("abandoned" if round.is_abandoned else "waiting", round)
        if step == "uploaded":
            round.commit = round.commit or self._start(checkpoint.commit(dict(arrived)))
            try:
                await asyncio.shield(round.commit)
            except PartGone:  # Its rank has ended meanwhile, and has staged its last part.
                return _meeting("abandoned", round)
        return _meeting("met", round)


def _meeting(state: MeetingState, round: _Round) -> Meeting:
    news = [rank for rank, offer in round.arrived["scanned"].items() if offer.is_new]
    return {"state": state, "round": round.id, "news": news}
