"""The daemon's side of the agent protocol, for the life of one connection to one agent."""

import asyncio
import contextlib
from typing import NoReturn

from pydantic import ValidationError

from dispatcher import clock
from dispatcher.agent import protocol
from dispatcher.core import effects, events
from dispatcher.data.contract import DataError, NotReady, Transient
from dispatcher.data.rpc_handlers import RpcHandlers
from dispatcher.fleet import attempt_specs, messages
from dispatcher.fleet.line_reader import LineReader, parse
from dispatcher.fleet.rate_limit import TokenBucket
from dispatcher.fleet.services import Services
from dispatcher.fleet.streams import LinkError, Stream
from dispatcher.fleet.transfers import failure_message
from dispatcher.model.data import Origin
from dispatcher.model.records import Attempt, Usage, UsageSeries
from dispatcher.model.states import Outcome
from dispatcher.model.traffic import Transfer
from dispatcher.store.errors import StoreError
from dispatcher.store.work import Work

READ_TIMEOUT = 60.0
"""The seconds without data from the agent after which the link counts as broken."""
MAX_CONCURRENT_RPCS = 32
"""The RPC requests of one worker that are served at once. One more stops the link's reading until a
slot is free."""

MESSAGE_BURST = 1000
"""The messages that a worker may send at once before `MESSAGE_RATE` applies."""
MESSAGE_RATE = 1000
"""The messages a second that are read from one worker, so that a flood slows only its own link.
Results, logs and RPC requests are not counted: the daemon either waits for those or limits them in
another way."""
_BYTES_PER_TOKEN = 4096
"""A message counts as one more against the rate limit for each so many bytes."""


class AgentSession:
    """One connection to an agent.

    It sends the core's commands, turns the agent's messages into events, stores logs and serves RPC
    requests.
    """

    def __init__(self, worker: str, pool: str, stream: Stream, services: Services) -> None:
        self._worker = worker
        self._pool = pool
        self._rpc_handlers = RpcHandlers(
            services.data_services, pool, self._wanted, self._unended, self._report_traffic
        )
        self._rpc_slots = asyncio.Semaphore(MAX_CONCURRENT_RPCS)
        self._stream = stream
        self._services = services
        self._send_buffer = bytearray()
        self._lines = LineReader(stream.reader, READ_TIMEOUT)
        self._stderr_tail = b""
        self._hello: messages.Hello | None = None
        self.established = False
        """Whether the agent has said hello and measured its machine, so that the core has been sent
        `LinkUp`."""
        self._preempted = False
        self._pending_measurements = 0
        self._rate_limit = TokenBucket(MESSAGE_BURST, MESSAGE_RATE)
        self._followed: dict[str, bool] = {}
        """The attempts being followed, and whether each one's logs are stored. A worker can write
        to no other attempt's log."""
        self._unsealed: set[str] = set()
        """The attempts whose logs must be sealed when they end."""
        self._stored_log_sizes: dict[str, dict[str, int]] = {}
        """The bytes already stored, by attempt and stream, for the attempts that the agent listed
        in its hello."""

    def send(self, command: effects.AgentCommand, work: Work | None) -> None:
        """Queue a command for the agent. `StartAttempt` needs its `work`.

        A command is dropped until the session is established, because the core derives it again
        when the link comes up.
        """
        match command:
            case _ if not self.established:
                pass
            case effects.StartAttempt() if work:
                self._start(command, work)
            case effects.FollowAttempt(attempt=attempt):
                self._followed[attempt] = command.logs
                self._unsealed.add(attempt)
                sizes = self._stored_log_sizes.pop(attempt, None) or dict.fromkeys(
                    protocol.STREAMS, 0
                )
                self._write("follow", attempt=attempt, offsets=sizes if command.logs else None)
            case effects.StopAttempt():
                self._write("close" if command.keep_outputs else "stop", attempt=command.attempt)
            case effects.ForgetAttempt():
                self._followed.pop(command.attempt, None)
                self._unsealed.discard(command.attempt)
                self._rpc_handlers.forget(command.attempt)
                self._write("forget", attempt=command.attempt)
            case effects.SetHold():
                self._write("hold", held=command.held)
            case effects.SetExpiry():
                left = command.at - clock.now()
                self._write("expiry", left=left, saving_time=command.saving_time)
            case effects.Measure():
                self._measure(command.retest)

    def _start(self, start: effects.StartAttempt, work: Work) -> None:
        data_services = self._services.data_services
        try:
            pool = data_services.rules.pools[self._pool]
            spec = attempt_specs.attempt_spec_for(
                start, work, pool, data_services.settings, data_services.rules
            )
        except DataError as error:
            ended = events.AttemptEnded(
                self._worker,
                start.attempt,
                Outcome.SETUP_FAILED,
                message=str(error),
                transfer_failed=True,
            )
            self._services.tell(ended)
        else:
            self._followed[start.attempt] = True
            self._write("start", attempt=start.attempt, order=spec, again=start.again)

    def _measure(self, retest: bool = False) -> None:
        volumes = attempt_specs.volumes_of(self._services.data_services.rules.pools[self._pool])
        self._pending_measurements += 1
        self._write("measure", volumes=volumes, retest=retest)

    def _wanted(self, id: str) -> Attempt | None:
        """Return the attempt if it is this worker's and its result is still wanted."""
        attempt = self._services.wanted(id)
        return attempt if attempt and attempt.worker == self._worker else None

    def _unended(self, id: str) -> Attempt | None:
        """Return the attempt if it is this worker's and has not ended, even if it is cancelled."""
        attempt = self._services.unended(id)
        return attempt if attempt and attempt.worker == self._worker else None

    def _report_traffic(self, attempt: str, transfer: Transfer) -> None:
        self._services.tell(events.DataMoved(self._worker, attempt, transfer))

    async def _answer(self, rpc: messages.Ask) -> object:
        if rpc.question.about == "gang":
            return await self._services.meetings.meet(self._worker, rpc.attempt)
        return await self._rpc_handlers.answer(rpc.attempt, rpc.question)

    async def _serve_rpc(self, rpc: messages.Ask) -> None:
        """Reply to one RPC request, and release the slot that the caller acquired for it."""
        try:
            reply: protocol.Reply = {"answer": await self._answer(rpc)}
        except NotReady:
            reply = {"later": True}
        except Exception as error:
            reply = {
                "error": failure_message(error),
                "retry": isinstance(error, Transient | StoreError),
            }
        self._write("answer", serial=rpc.serial, **reply)
        self._flush()
        with contextlib.suppress(OSError):
            await self._stream.writer.drain()
        self._rpc_slots.release()

    async def run(self, ping_interval: float) -> NoReturn:
        """Send the hello, then handle the agent's messages until the connection ends.

        This never returns. A connection that closes or times out raises `LinkError`.
        """
        identity = self._services.identity
        self._write(
            "hello", protocol=protocol.VERSION, store=identity.store_id, epoch=identity.epoch
        )
        self._measure()
        try:
            async with asyncio.TaskGroup() as tasks:
                stderr_task = tasks.create_task(self._collect_stderr())
                tasks.create_task(self._ping(ping_interval))
                while line := await self._lines.read():
                    await self._handle_line(line, tasks)
                await asyncio.wait([stderr_task], timeout=1)
                last = self._stderr_tail.decode(errors="replace").strip().rpartition("\n")[2]
                raise LinkError(f"the agent ended: {last}" if last else "the connection closed")
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _write(self, op: str, **fields: object) -> None:
        """Buffer a message until the event loop's next iteration.

        Messages are sent in batches, since a packet costs as much for one as for many.
        """
        if not self._send_buffer:
            asyncio.get_running_loop().call_soon(self._flush)
        self._send_buffer += protocol.encode(op, **fields)

    def _flush(self) -> None:
        data = bytes(self._send_buffer)
        self._send_buffer = bytearray()
        # If the agent has ended, the reading side finds that out, and why.
        with contextlib.suppress(OSError):
            self._stream.writer.write(data)

    async def _collect_stderr(self) -> None:
        while self._stream.errors and (data := await self._stream.errors.read(4096)):
            self._stderr_tail = (self._stderr_tail + data)[-1000:]

    async def _ping(self, interval: float) -> NoReturn:
        while True:
            await asyncio.sleep(interval)
            self._write("ping")

    async def _handle_line(self, line: bytes, tasks: asyncio.TaskGroup) -> None:
        try:
            message = messages.MESSAGE.validate_json(line)
        except ValidationError as error:
            await self._rate_limit.take(1 + len(line) // _BYTES_PER_TOKEN)
            await self._handle_malformed(parse(messages.MALFORMED, line), error)
            return
        match message:
            case messages.Ask():
                await self._rpc_slots.acquire()
                tasks.create_task(self._serve_rpc(message))
            case messages.Log() if self._followed.get(message.attempt):
                self._unsealed.add(message.attempt)
                await self._services.logs.write(
                    message.attempt, message.stream, message.offset, message.data
                )
            case messages.Ended() if message.attempt in self._followed:
                await self._finish(message)
            case _:
                await self._rate_limit.take(1 + len(line) // _BYTES_PER_TOKEN)
                await self._handle_status(message)

    async def _handle_malformed(self, message: messages.Malformed, error: ValidationError) -> None:
        """Fail the RPC request or the attempt that an invalid message is about, and keep the link.

        These messages hold a job's own paths and text, so the job may be at fault and not the
        worker.
        """
        first = error.errors(include_input=False)[0]
        why = f"{first['loc'][-1]}: {first['msg']}"
        if message.op == "ask":
            refusal = f"The dispatcher cannot accept a value in the job's request ({why})."
            self._write("answer", serial=message.serial, error=refusal)
        elif message.op == "ended" and message.attempt in self._followed:
            text = f"The worker's report of the attempt's result is not valid ({why})."
            fields = {"op": "ended", "attempt": message.attempt, "outcome": Outcome.LOST}
            await self._finish(messages.Ended.model_validate({**fields, "message": text}))

    async def _handle_status(self, message: messages.Message) -> None:
        tell = self._services.tell
        match message:
            case messages.Refused():
                raise LinkError(f"the agent refuses: {message.message}")
            case messages.Hello() if not self._hello:
                self._hello = message
                wanted = [id for id in message.claims() if self._wanted(id)]
                self._stored_log_sizes = await self._services.logs.sizes(wanted)
            case messages.Measured() if self._pending_measurements:
                self._pending_measurements -= 1
                self._handle_measurement(message)
            case messages.PreemptionNotice() if not self._preempted:
                self._preempted = True
                tell(events.PreemptionNotice(self._worker))
            case messages.Started() if message.attempt in self._followed:
                tell(events.AttemptStarted(self._worker, message.attempt, message.ago))
            case messages.Origins() if message.attempt in self._followed:
                origins = [Origin(**dict(each)) for each in message.origins]
                tell(events.AttemptOrigins(self._worker, message.attempt, message.first, origins))
            case messages.UsageReport() if message.attempt in self._followed:
                usage = Usage(**dict(message.usage)) if message.usage else None
                series = UsageSeries(**dict(message.series)) if message.series else None
                tell(events.AttemptUsage(self._worker, message.attempt, usage, series))
            case messages.Uploading() if message.attempt in self._followed:
                tell(events.AttemptUploading(self._worker, message.attempt, message.ago))
            case messages.Idle() if message.attempt in self._followed:
                tell(events.AttemptIdle(self._worker, message.attempt, message.message))
            case messages.GpuIdle() if message.attempt in self._followed:
                flag = dict(message.flag) if message.flag else {}
                tell(events.AttemptGpuIdle(self._worker, message.attempt, **flag))
            case messages.Gpus():
                readings = {gpu.uuid: (gpu.utilisation, gpu.memory_used) for gpu in message.gpus}
                tell(events.GpusRead(self._worker, [gpu.gpu() for gpu in message.gpus], readings))
            case messages.Cached():
                tell(events.Cached(self._worker, message.marks))

    def _handle_measurement(self, message: messages.Measured) -> None:
        if message.machine:
            addresses = [str(each) for each in message.machine.addresses or ()]
            self._services.meetings.note_addresses(self._worker, addresses)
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
        """Seal the attempt's logs, then tell the core that it has ended."""
        del self._followed[end.attempt]
        now = clock.now()
        steps = tuple(step.as_of(now) for step in end.steps) or None
        if end.attempt in self._unsealed:
            await self._services.logs.seal(end.attempt)
        usage = Usage(**dict(end.usage)) if end.usage else None
        ended = events.AttemptEnded(
            worker=self._worker,
            attempt=end.attempt,
            outcome=end.outcome,
            exit_code=end.exit_code,
            message=end.message,
            ago=end.ago,
            uploaded=end.uploaded,
            transfer_failed=end.transfer_failed,
            digest=end.digest,
            usage=usage,
            steps=steps,
            own_setup_failed=end.own_setup_failed,
            resume_failed=end.resume_failed,
            blameless=end.blameless,
            checkpoint_saved=end.checkpoint_saved,
            after_exit=end.after_exit,
        )
        self._services.tell(ended)
