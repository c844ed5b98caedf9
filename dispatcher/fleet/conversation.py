"""Talks to one agent for the life of one connection."""

import asyncio
import contextlib
from typing import NoReturn

from pydantic import ValidationError

from dispatcher.agent import protocol
from dispatcher.core import effects, events
from dispatcher.fleet import messages
from dispatcher.fleet.services import Services
from dispatcher.fleet.streams import LinkError, Stream
from dispatcher.store.history import Work

SILENCE_LIMIT = 60.0


class Conversation:
    def __init__(self, worker: str, stream: Stream, services: Services) -> None:
        self._worker = worker
        self._stream = stream
        self._services = services
        self._unsent = bytearray()
        self._received = bytearray()
        self._errors = b""
        self._hello: messages.Hello | None = None
        self.established = False
        self._followed: dict[str, bool] = {}
        """Attempts, and whether we take their logs. A worker can write to no other log."""
        self._unsealed: set[str] = set()

    def send(self, order: effects.AgentOrder, work: Work | None) -> None:
        """Before the link is up an order is dropped: the core then derives it anew."""
        match order:
            case _ if not self.established:
                pass
            case effects.StartAttempt(attempt=attempt) if work:
                self._followed[attempt] = True
                self._write("start", attempt=attempt, order=messages.order_for(order, *work))
            case effects.FollowAttempt(attempt=attempt):
                self._followed[attempt] = order.logs
                self._unsealed.add(attempt)
                sizes = {name: self._services.logs.size(attempt, name) for name in protocol.STREAMS}
                self._write("follow", attempt=attempt, offsets=sizes if order.logs else None)
            case effects.StopAttempt():
                self._write("stop", attempt=order.attempt)
            case effects.ForgetAttempt():
                self._followed.pop(order.attempt, None)
                self._unsealed.discard(order.attempt)
                self._write("forget", attempt=order.attempt)
            case effects.SetHold():
                self._write("hold", held=order.held)
            case effects.Measure():
                self._write("measure", engine_wait=0)

    async def hold(self, engine_wait: float, ping_interval: float) -> NoReturn:
        """Ends only by an exception."""
        identity = self._services.identity
        hello = {"protocol": protocol.VERSION, "store": identity.store_id, "epoch": identity.epoch}
        self._write("hello", **hello)
        self._write("measure", engine_wait=engine_wait)
        try:
            async with asyncio.TaskGroup() as tasks:
                errors = tasks.create_task(self._collect_errors())
                tasks.create_task(self._ping(ping_interval))
                while line := await self._read_line():
                    await self._hear(line)
                await asyncio.wait([errors], timeout=1)
                last = self._errors.decode(errors="replace").strip().rpartition("\n")[2]
                raise LinkError(f"the agent ended: {last}" if last else "the connection closed")
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _write(self, op: str, **fields: object) -> None:
        """The orders of one turn go out together, since each packet costs as much as many."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += protocol.encode(op, **fields)

    def _flush(self) -> None:
        data, self._unsent = bytes(self._unsent), bytearray()
        # If the agent has ended, the reading side finds that out, and why.
        with contextlib.suppress(OSError):
            self._stream.writer.write(data)

    async def _collect_errors(self) -> None:
        while self._stream.errors and (data := await self._stream.errors.read(4096)):
            self._errors = (self._errors + data)[-1000:]

    async def _ping(self, interval: float) -> NoReturn:
        while True:
            await asyncio.sleep(interval)
            self._write("ping")

    async def _read_line(self) -> bytes | None:
        while (end := self._received.find(b"\n")) < 0:
            if len(self._received) > protocol.LONGEST_LINE:
                raise LinkError("the agent sent a line that is too long")
            try:
                async with asyncio.timeout(SILENCE_LIMIT):
                    data = await self._stream.reader.read(2**18)
            except TimeoutError:
                raise LinkError(f"the agent was silent for {SILENCE_LIMIT:g}s") from None
            if not data:
                return None
            self._received += data
        line = bytes(self._received[: end + 1])
        del self._received[: end + 1]
        return line

    async def _hear(self, line: bytes) -> None:
        try:
            message = messages.MESSAGE.validate_json(line)
        except ValidationError:
            raise LinkError(f"the agent sent what is not a message: {line[:100]!r}") from None
        tell, logs = self._services.tell, self._services.logs
        match message:
            case messages.Refused():
                raise LinkError(f"the agent refuses: {message.message}")
            case messages.Hello():
                self._hello = message
            case messages.Measured():
                self._take_measurement(message)
            case messages.Notice():
                tell(events.PreemptionNotice(self._worker))
            case messages.Started() if message.attempt in self._followed:
                tell(events.AttemptStarted(self._worker, message.attempt, message.ago))
            case messages.Log() if self._followed.get(message.attempt):
                self._unsealed.add(message.attempt)
                await logs.write(message.attempt, message.stream, message.offset, message.data)
            case messages.Ended() if message.attempt in self._followed:
                await self._finish(message)

    def _take_measurement(self, message: messages.Measured) -> None:
        if self.established:
            if message.machine:
                self._services.tell(events.Measured(self._worker, message.machine.hardware()))
        elif self._hello and message.machine:
            self.established = True
            hardware = message.machine.hardware()
            self._services.tell(events.LinkUp(self._worker, hardware, self._hello.claims()))
        else:
            raise LinkError(f"the agent could not measure its machine: {message.error}")

    async def _finish(self, end: messages.Ended) -> None:
        del self._followed[end.attempt]
        if end.attempt in self._unsealed:
            await self._services.logs.seal(end.attempt)
        self._services.tell(
            events.AttemptEnded(
                self._worker, end.attempt, end.outcome, end.exit_code, end.message, end.ago
            )
        )
