"""Serves one connection from a dispatcher. The agent exits with it, while attempts keep running."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import math
import os
import resource
import select
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from . import machine, protocol
from .attempt import Attempt
from .base import expiry, guard, processes, systemd
from .base.attempt_dir import AttemptDir, JsonDir
from .base.boot_mark import BootMark
from .base.handshake import check_epoch, check_protocol, take_over, validate_id
from .base.walking import remove_tree
from .data.cache import CacheReporter, holding_off_pulls
from .engine.supported import ENGINES
from .gpu.reports import GpuReports
from .protocol import Refused, encode
from .rpc_relay import RpcRelay
from .shell import visits
from .spare_directories import SpareDirectories
from .spec import AttemptSpec
from .supervisor import disk
from .supervisor_pool import SupervisorPool

_INPUT = 0
_OUTPUT = 1
_NOTICE_INTERVAL = 0.5
_STALLED_BYTES = 8 * protocol.LOG_CHUNK
"""The unsent bytes at which the link counts as stalled. Logs alone never queue this much."""


def serve(base: Path) -> None:
    """Serve one connection on stdin and stdout, keeping state under `base`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children report through pipes, not exit codes.
    # Each running attempt takes two descriptors here, and jobs are better off with more too.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        try:
            received = b""
            while b"\n" not in received:
                if not (more := os.read(_INPUT, 2**18)):
                    return
                received += more
            line, _, rest = received.partition(b"\n")
            first = json.loads(line)
            if first["op"] in visits.OPS:
                _serve_visit(base, first, rest)
            else:
                systemd.leave_login_session()
                Session(base).run(received)
        except Refused as refusal:
            os.write(_OUTPUT, encode("refused", message=str(refusal)))


def _serve_visit(base: Path, request: dict[str, Any], received: bytes) -> None:
    """Serve an `exec`, `attach` or `forward` connection. `received` followed its request."""
    check_protocol(request)
    home = base / validate_id(request["store"])
    check_epoch(JsonDir(home), request["epoch"])
    attempt = request["attempt"]
    attempt_dir = AttemptDir(home / "attempts" / validate_id(attempt)) if attempt else None
    visits.serve(
        request, received, attempt_dir, lambda: check_epoch(JsonDir(home), request["epoch"])
    )


def _discard(attempt_dir: AttemptDir) -> None:
    """Delete an attempt's directory.

    A job may have left millions of files. The link must not wait for those, so a child removes
    them.
    """
    if attempt_dir.has("scratch"):
        with contextlib.suppress(OSError):
            processes.fork(lambda: remove_tree(attempt_dir.path))
            return
    remove_tree(attempt_dir.path)


class Session:
    """The event loop of a `hello` connection, which controls all of the worker's attempts."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._home: Path | None = None
        self._attempts: dict[str, Attempt] = {}
        self._waiting: dict[str, dict[str, Any]] = {}
        """The `start` of each attempt that waits for its turn, or for a pull to free the disk."""
        self._next_turn = math.inf
        """When, on the monotonic clock, a waiting attempt gets its turn at the latest."""
        self._with_updates: dict[str, Attempt] = {}
        """The attempts that may have messages to send, in round-robin order."""
        self._idle_warnings: dict[str, str | None] = {}
        """The warning that was last reported of each attempt that may have an `idle_timeout`."""
        self._gpu_idle_flags: dict[str, protocol.GpuIdleFlag | None] = {}
        """The flag that was last reported of each attempt that may have GPUs."""
        self._supervisor_pool = SupervisorPool()
        self._spares: SpareDirectories | None = None
        self._boot_mark: BootMark | None = None
        self._measurement_pipe: int | None = None
        self._measures: list[dict[str, Any]] = []
        """The `measure` messages whose measurements have not begun."""
        self._retesting = False
        self._gpus: GpuReports | None = None
        self._rpc_relay: RpcRelay | None = None
        self._cache_reporter: CacheReporter | None = None
        self._preemption_reported = False
        self._received = bytearray()
        self._unsent = bytearray()

    def run(self, received: bytes) -> None:
        """Serve until the dispatcher disconnects. `received` is the input that was already read."""
        os.set_blocking(_OUTPUT, False)
        try:
            self._receive(received)
            self._serve()
        finally:
            for attempt in self._attempts.values():
                attempt.sync_result()

    def _serve(self) -> None:
        while True:
            self._sync_uncommitted_results()
            self._report_preemption()
            self._start_waiting()
            self._queue_messages()
            self._begin_measurement()
            self._report_gpus()
            # A full buffer may have more behind it, so it stays unsent to end the poll at once.
            if 0 < len(self._unsent) < protocol.LOG_CHUNK:
                self._send()
            by_status_fifo = {
                attempt.status_fifo: attempt
                for attempt in self._attempts.values()
                if attempt.status_fifo is not None
            }
            ready = self._poll(by_status_fifo)
            self._supervisor_pool.trim()
            if self._spares:
                self._spares.trim()
            if self._rpc_relay:
                self._rpc_relay.serve(ready)
            for descriptor in ready.intersection(self._supervisor_pool.busy):
                self._supervisor_pool.reclaim(descriptor)
            for descriptor in ready & by_status_fifo.keys():
                attempt = by_status_fifo[descriptor]
                attempt.drain_status_fifo()
                self._with_updates[attempt.attempt_dir.attempt] = attempt
            if self._measurement_pipe in ready:
                self._report_measurement()
            if _OUTPUT in ready:
                self._send()
            if _INPUT in ready and not self._receive(os.read(_INPUT, 2**18)):
                return

    def _send(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: os.write(_OUTPUT, self._unsent)]

    def _poll(self, status_fifos: Iterable[int]) -> set[int]:
        """Return the ready descriptors, waiting at most until the next turn or preemption check."""
        readers = [_INPUT, *status_fifos, *self._supervisor_pool.busy]
        if self._measurement_pipe:
            readers.append(self._measurement_pipe)
        if self._gpus:
            readers += self._gpus.descriptors
        poller = select.poll()
        for descriptor in readers:
            poller.register(descriptor, select.POLLIN)
        if self._rpc_relay:
            for descriptor, events in self._rpc_relay.poll_events().items():
                poller.register(descriptor, events)
        if self._unsent:
            poller.register(_OUTPUT, select.POLLOUT)
        wait = max(0, min(self._next_turn - time.monotonic(), _NOTICE_INTERVAL))
        return {descriptor for descriptor, _ in poller.poll(wait * 1000)}

    def _sync_uncommitted_results(self) -> None:
        now = time.monotonic()
        for attempt in self._attempts.values():
            if attempt.sync_at and attempt.sync_at <= now:
                attempt.sync_result()

    def _report_preemption(self) -> None:
        if self._home and not self._preemption_reported and guard.has_notice(self._home):
            self._preemption_reported = True
            self._unsent += encode("notice")

    def _report_gpus(self) -> None:
        # A fault from before a retest would put its device straight back in quarantine.
        retesting = self._retesting or any(request.get("retest") for request in self._measures)
        if self._gpus:
            self._unsent += self._gpus.next_message(
                not retesting and len(self._unsent) < _STALLED_BYTES
            )

    def _queue_messages(self) -> None:
        """Queue RPC requests and attempts' messages in turn, no faster than the link sends them."""
        while len(self._unsent) < protocol.LOG_CHUNK:
            rpc_request = self._rpc_relay.next_request() if self._rpc_relay else None
            if rpc_request:
                caller, ask_message = rpc_request
                self._unsent += self._attempts[caller].milestone_messages() + ask_message
            elif not self._with_updates:
                return
            if id := next(iter(self._with_updates), None):
                attempt = self._with_updates.pop(id)
                if messages := self._messages_of(attempt):
                    self._unsent += messages
                    self._with_updates[id] = attempt

    def _messages_of(self, attempt: Attempt) -> bytes:
        """Return the attempt's next messages. Broken records lose this attempt and no other."""
        try:
            idle = self._idle_message(attempt) or self._gpu_idle_message(attempt)
            return idle or attempt.next_messages(self._before_ending)
        except Exception as error:
            return attempt.report_lost(error)

    def _idle_message(self, attempt: Attempt) -> bytes:
        id = attempt.attempt_dir.attempt
        if id not in self._idle_warnings or not attempt.is_followed:
            return b""
        warning = attempt.attempt_dir.read("idle.json")
        if warning == self._idle_warnings[id]:
            return b""
        self._idle_warnings[id] = warning
        return encode("idle", attempt=id, message=warning)

    def _gpu_idle_message(self, attempt: Attempt) -> bytes:
        id = attempt.attempt_dir.attempt
        if id not in self._gpu_idle_flags or not attempt.is_followed:
            return b""
        flag = attempt.attempt_dir.read("gpu_idle.json")
        if flag == self._gpu_idle_flags[id]:
            return b""
        self._gpu_idle_flags[id] = flag
        return encode("gpu_idle", attempt=id, flag=flag)

    def _before_ending(self, gpu_readings: list[protocol.GpuReading] | None) -> bytes:
        messages = self._cache_message()
        if gpu_readings and self._gpus:
            messages += self._gpus.report_readings(gpu_readings)
        return messages

    def _cache_message(self) -> bytes:
        sizes = self._cache_reporter.if_changed() if self._cache_reporter else None
        return b"" if sizes is None else encode("cached", marks=sizes)

    def _is_followed(self, id: str) -> bool:
        return id in self._attempts and self._attempts[id].is_followed

    def _receive(self, data: bytes) -> bool:
        """Handle each message that `data` completes. Returns False at the end of the input."""
        self._received += data
        lines: list[bytearray] = []
        if b"\n" in data:  # An RPC reply may be many reads long.
            *lines, self._received = self._received.split(b"\n")
        for line in lines:
            try:
                self._handle(json.loads(line))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                why = protocol.shortened(repr(error))
                raise Refused(f"the agent could not handle a message: {why}") from None
        if data and self._home:
            guard.note_contact(self._home)
        return bool(data)

    def _handle(self, message: dict[str, Any]) -> None:
        op = message["op"]
        attempt = self._attempts.get(message.get("attempt", ""))
        if self._home is None:
            self._handle_hello(message)
        elif op == "ping":
            self._unsent += encode("pong")
        elif op == "measure":
            self._measures.append(message)
        elif op == "answer" and self._rpc_relay:
            self._rpc_relay.answer(message["serial"], cast(protocol.Reply, message))
        elif op == "hold":
            guard.hold(self._home, message["held"])
        elif op == "expiry":
            expiry.record(self._home, expiry.Expiry(message["left"], message["saving_time"]))
        elif op in ("stop", "close", "forget") and message["attempt"] in self._waiting:
            self._withdraw(message["attempt"], report=op != "forget")
        elif op == "start" and not attempt:
            self._accept(message)
        elif op == "follow" and attempt:
            self._follow(attempt, message["offsets"])
        elif op == "stop" and attempt:
            attempt.attempt_dir.ask_to_stop()
        elif op == "close" and attempt:
            attempt.attempt_dir.ask_to_close()
        elif op == "forget" and attempt:
            self._forget(attempt)

    def _handle_hello(self, hello: dict[str, Any]) -> None:
        check_protocol(hello)
        self._home = home = self._base / validate_id(hello["store"])
        self._base.mkdir(parents=True, exist_ok=True)
        home.mkdir(mode=0o700, exist_ok=True)
        (home / "attempts").mkdir(exist_ok=True)
        take_over(home, hello["epoch"])
        disk.prepare(home)
        self._spares = SpareDirectories(home)
        self._boot_mark = BootMark(home)
        self._rpc_relay = RpcRelay(home, self._is_followed)
        self._cache_reporter = CacheReporter(home)
        self._gpus = GpuReports(home)
        for path in sorted((home / "attempts").iterdir()):
            if attempt := Attempt.adopt(AttemptDir(path)):
                self._attempts[path.name] = attempt
                self._idle_warnings[path.name] = None
                self._gpu_idle_flags[path.name] = None
            else:
                _discard(AttemptDir(path))
        summaries = {id: attempt.summary() for id, attempt in self._attempts.items()}
        self._unsent += encode("hello", protocol=protocol.VERSION, attempts=summaries)

    def _begin_measurement(self) -> None:
        if self._home and self._measures and not self._measurement_pipe:
            home = self._home
            request = self._measures.pop(0)
            volumes = request.get("volumes") or []
            busy = any(attempt.status_fifo is not None for attempt in self._attempts.values())
            self._retesting = retest = bool(request.get("retest"))
            measure = functools.partial(
                machine.measure, home, busy, volumes, home=home, retest=retest
            )
            _, self._measurement_pipe = processes.fork_call(measure)

    def _report_measurement(self) -> None:
        assert self._measurement_pipe and self._gpus
        reply = self._measurement_pipe
        self._measurement_pipe = None
        self._retesting = False
        try:
            found = processes.read_reply(reply)
        except processes.ChildFailed as error:
            self._unsent += encode("measured", error=str(error))
            return
        engines = {name: ENGINES[name](**facts) for name, facts in found["engines"].items()}
        self._supervisor_pool.use_engines(engines)
        self._gpus.measured(found["gpus"])
        self._unsent += encode("measured", machine=found) + self._cache_message()

    def _accept(self, start: dict[str, Any]) -> None:
        assert self._boot_mark
        # Decided now, since the mark may be renewed while the attempt waits.
        start["may_have_run"] = start.get("again") and self._boot_mark.is_of_earlier_boot
        is_next = not (self._waiting or self._supervisor_pool.delay())
        self._waiting.setdefault(validate_id(start["attempt"]), start)
        if is_next:
            self._start(start)

    def _start(self, start: dict[str, Any]) -> None:
        """Start an attempt. If the disk is full, it waits for as long as images are pulled."""
        assert self._home
        id = start["attempt"]
        attempt_dir = AttemptDir(f"{self._home}/attempts/{id}")
        error = self._try_to_start(attempt_dir, start)
        if error and error.errno in (errno.ENOSPC, errno.EDQUOT):
            with holding_off_pulls(self._home) as is_quiet:
                if not is_quiet:
                    return
                error = self._try_to_start(attempt_dir, start)  # A pull may have ended just now.
        del self._waiting[id]
        if error:
            message = f"The worker could not start the attempt: {error}."
            self._unsent += encode("ended", attempt=id, outcome="lost", message=message)

    def _start_waiting(self) -> None:
        self._next_turn = math.inf
        for start in list(self._waiting.values()):
            if delay := self._supervisor_pool.delay():
                self._next_turn = time.monotonic() + delay
                return
            self._start(start)

    def _withdraw(self, id: str, report: bool) -> None:
        del self._waiting[id]
        if report:
            message = "It was cancelled."
            self._unsent += encode("ended", attempt=id, outcome="cancelled", message=message)

    def _try_to_start(self, attempt_dir: AttemptDir, start: dict[str, Any]) -> OSError | None:
        assert self._spares and self._boot_mark
        id = attempt_dir.attempt
        spec: AttemptSpec = start["order"]
        try:
            if start["may_have_run"]:
                attempt = Attempt.presume_lost(attempt_dir, spec)
                self._with_updates[id] = attempt
            else:
                self._boot_mark.renew()
                attempt = Attempt.start(attempt_dir, spec, self._supervisor_pool, self._spares)
        except OSError as error:
            remove_tree(attempt_dir.path)
            return error
        self._attempts[id] = attempt
        if spec.get("idle_timeout"):
            self._idle_warnings[id] = None
        if spec.get("gpus"):
            self._gpu_idle_flags[id] = None
        attempt.follow({})
        return None

    def _follow(self, attempt: Attempt, offsets: dict[str, int] | None) -> None:
        attempt.follow(offsets)
        self._with_updates[attempt.attempt_dir.attempt] = attempt

    def _forget(self, attempt: Attempt) -> None:
        del self._attempts[attempt.attempt_dir.attempt]
        self._with_updates.pop(attempt.attempt_dir.attempt, None)
        self._idle_warnings.pop(attempt.attempt_dir.attempt, None)
        self._gpu_idle_flags.pop(attempt.attempt_dir.attempt, None)
        has_finished = attempt.status_fifo is None
        attempt.close()
        # A supervisor that is still running kills its job when this file disappears.
        with contextlib.suppress(OSError):
            os.unlink(attempt.attempt_dir.file("claimed"))
        if not (has_finished and self._spares and self._spares.keep(attempt.attempt_dir)):
            _discard(attempt.attempt_dir)
