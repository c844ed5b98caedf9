"""Runs a supervisor's slow work in threads, so that its main thread can notice a stop."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from . import processes
from .attempt_dir import AttemptDir
from .failures import Failure, TransientFailure

MAX_CONCURRENCY = 8
_JOIN_TIMEOUT = 2.0
"""Seconds after which a stuck thread, as in a DNS lookup or on NFS, is abandoned."""

T = TypeVar("T")


class TaskCancelled(Exception):
    """Raised in a thread whose task was cancelled, to unwind it."""


class CancellableTask:
    """Work that runs in one or more threads, and that its owner can cancel.

    The owner calls `start`, `result` and `cancel_and_join`. The other methods are for the work
    itself.
    """

    def __init__(self, attempt_dir: AttemptDir) -> None:
        self.attempt_dir = attempt_dir
        self.transfer_slots = threading.Semaphore(MAX_CONCURRENCY)
        """Limits concurrent transfers: one slot is held for each piece of a file in transit."""
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._interrupts: list[Callable[[], object]] = []
        self._threads: list[threading.Thread] = []
        self._waiters: set[int] = set()
        self._thread_local = threading.local()
        self._value: Any = None
        self._error: Exception | None = None
        self.done = -1
        """A descriptor that turns readable when the work has finished. It is -1 before `start`."""

    def start(self, work: Callable[[CancellableTask], object]) -> CancellableTask:
        """Call `work` with this task in a new thread, and return the task."""
        self.done, write_end = os.pipe()

        def run() -> None:
            try:
                self._value = work(self)
            except Exception as error:
                self._error = error
            finally:
                os.close(write_end)

        self._spawn(run)
        return self

    def result(self) -> Any:
        """Return what the finished work returned, or raise what it raised."""
        if self._error:
            raise self._error
        return self._value

    def cancel_and_join(self) -> None:
        """Cancel whatever is still running, and wait briefly for its threads to exit."""
        self._cancel()
        deadline = time.monotonic() + _JOIN_TIMEOUT
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        if self.done >= 0:
            os.close(self.done)
            self.done = -1

    @contextlib.contextmanager
    def subtask(self) -> Iterator[CancellableTask]:
        """Yield a subtask, which is cancelled with this task or at the end of the block.

        Use it for work whose threads must end when it fails, while this task goes on.
        """
        subtask = CancellableTask(self.attempt_dir)
        subtask._waiters = self._waiters
        try:
            with self.interrupted_by(subtask._cancel):
                yield subtask
        finally:
            subtask.cancel_and_join()

    @property
    def is_waiting(self) -> bool:
        """Whether a thread of the task is blocked on the dispatcher or on another attempt."""
        return bool(self._waiters)

    def check(self) -> None:
        """Raise `TaskCancelled` if the task was cancelled."""
        if self._cancelled.is_set():
            raise TaskCancelled

    def sleep(self, seconds: float) -> None:
        """Sleep, and raise `TaskCancelled` as soon as the task is cancelled."""
        self._cancelled.wait(seconds)
        self.check()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a block as waiting on others, so that its time does not count towards timeouts."""
        began = time.monotonic()
        self._waiters.add(threading.get_ident())
        try:
            yield
        finally:
            self._waiters.discard(threading.get_ident())
            self._thread_local.waited = (
                getattr(self._thread_local, "waited", 0) + time.monotonic() - began
            )

    def clock(self) -> float:
        """Return a monotonic time that excludes what this thread has spent `waiting`."""
        return time.monotonic() - getattr(self._thread_local, "waited", 0.0)

    @contextlib.contextmanager
    def interrupted_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Make a blocking call cancellable: the cancelling thread calls `interrupt` to end it."""
        with self._lock:
            self.check()
            self._interrupts.append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                self._interrupts.remove(interrupt)

    def retry(
        self, timeout: float, action: Callable[[], T], progress: Callable[[], int] = lambda: 0
    ) -> T:
        """Call `action`, and retry it with exponential backoff on each `TransientFailure`.

        Raises `Failure` after `timeout` seconds of failures in which `progress` has not risen.
        """
        best_progress = -1
        failing_since = 0.0
        backoff = 0.0
        while True:
            try:
                return action()
            except TransientFailure as failure:
                if progress() > best_progress:
                    best_progress = progress()
                    failing_since = self.clock()
                    backoff = 0.1
                if self.clock() - failing_since >= timeout:
                    reason = str(failure).rstrip(".")
                    raise Failure(f"{reason} (it was tried for {timeout:g} s)") from None
            self.sleep(backoff * random.uniform(0.5, 1.5))
            backoff = min(2 * backoff, timeout / 8)

    def run_concurrently(self, items: Iterable[T], work: Callable[[T], object]) -> None:
        """Call `work` on every item, in up to `MAX_CONCURRENCY` threads.

        The first failure is raised at once. Calls that are still running stop at `cancel_and_join`.
        """
        rest = iter(items)
        first = list(itertools.islice(rest, MAX_CONCURRENCY))
        if len(first) == 1:
            self.check()
            work(first[0])
            return
        items_lock = threading.Lock()
        finished = threading.Semaphore(0)
        errors: list[Exception] = []

        def run(batch: list[T]) -> None:
            try:
                while batch and not errors:
                    self.check()
                    work(batch[0])
                    with items_lock:
                        batch = list(itertools.islice(rest, 1))
            except Exception as error:
                errors.append(error)
            finally:
                finished.release()

        for item in first:
            self._spawn(run, [item])
        for _ in first:
            finished.acquire()
            if errors:
                raise errors[0]

    @contextlib.contextmanager
    def child(
        self, argv: list[str], env: dict[str, str] | None = None, stdin: int | None = None
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Run a subprocess, which is killed on cancellation or at the end of the block.

        Use this only while no step runs, since the step monitor reaps every child.
        """
        with processes.spawn(argv, "/", env, stdin) as child:

            def kill() -> None:
                if child.returncode is None:
                    processes.send_signal([-child.pid], signal.SIGKILL)

            try:
                self.attempt_dir.note_child(child.pid, processes.moment())
                with self.interrupted_by(kill):
                    yield child
            finally:
                kill()
        self.check()

    def _cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
            for interrupt in self._interrupts:
                with contextlib.suppress(OSError):
                    interrupt()

    def _spawn(self, run: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=run, args=arguments, daemon=True)
        with self._lock:
            self.check()
            try:
                thread.start()
            except RuntimeError:
                raise Failure("the worker cannot start another thread") from None
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
