"""Restores a job's checkpoint directory, and saves it when it holds something new and complete."""

from __future__ import annotations

import contextlib
import functools
import itertools
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ..base import allocation, rpc_client
from ..base.cancellable_task import CancellableTask
from ..base.failures import Failure, TransferFailed, describe_error, reported_as
from ..base.safe_files import SafePath
from ..base.writers import ListWriters
from ..protocol import Origin
from ..rpc import Listing
from ..spec import Checkpoint
from . import archives, uploads
from .at_signal import AtSignal
from .cache import Cache
from .checkpoint_directory import CheckpointDirectory, DirectoryBusy, FileInfo, Scan
from .downloads import Download
from .http_client import HttpClient
from .open_files import FileFingerprint, OpenFiles
from .view import JobView

RESUME_FAILURE_WINDOW = 600.0
"""Seconds after its start in which a job that fails without progress has failed to resume."""
_RETRY_SECONDS = 1.0
_SETTLE_SECONDS = 2.0
"""Seconds within which a supervisor learns that its job has died.

A dying job closes its files, so half-written ones look complete for this long.
"""
_WARN_IF_BUSY_FOR = 60.0
_WARN_IF_EMPTY_FOR = 3600.0

T = TypeVar("T")


class Snapshot(NamedTuple):
    """A scan of the directory, and what a save would take of it."""

    scan: Scan
    packed: Scan
    """The scan without the files that are left out."""
    logs: set[str]
    left_out: set[str]
    is_new: bool
    """Whether a file has been finished, replaced or deleted since the last save."""
    began: float


class Checkpoints:
    """Restores one attempt's checkpoint, saves it periodically, and saves it at the end."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        view: JobView,
        scratch: str,
        add_remark: Callable[[str], object],
        grant_access: Callable[[SafePath], bool],
    ) -> None:
        self._checkpoint = checkpoint
        self._directory = CheckpointDirectory(view, checkpoint["path"])
        self._scratch = SafePath(scratch, mode=0o700)
        self._add_remark = add_remark
        self._grant_access = grant_access
        self._open_files = OpenFiles(self._directory, checkpoint["every"])
        self._numbers = itertools.count()
        self._saved = Scan({}, set())
        """The contents of the last save, or before any save, what the job started with."""
        self._saved_files: dict[str, FileFingerprint] = {}
        self._at_signal: AtSignal | None = None
        self._busy_file: str | None = None
        """The open file that held up the last save, if one did."""
        self._left_out: set[str] = set()
        """Possibly half-written files that the final save must omit."""
        self._is_as_restored = False
        self._stopped = threading.Event()
        self._stopped_at = float("inf")
        self.list_writers: ListWriters = list
        """Lists the processes of the step that is running."""
        self.has_fallback = False
        """Whether the dispatcher has an older checkpoint to try if the restored one is bad."""
        self.has_saved = False
        """Whether this attempt has saved a checkpoint that differs from the one before."""

    def restore(
        self, task: CancellableTask, http_client: HttpClient, cache: Cache
    ) -> Origin | None:
        """Download and unpack the job's checkpoint. Return its origin, or None if there is none."""
        path = self._checkpoint["path"]
        prefix = f"The checkpoint {path} could not be restored"
        with reported_as(TransferFailed, prefix):
            listing: Listing | None = rpc_client.call_with_retries(task, "input", path=None)
        if listing and (note := listing.get("note")):
            self._add_remark(note)
        if not listing or not listing["files"]:
            return None
        download = Download(task, http_client, None, listing)
        archive = self._new_archive()
        prefix += f" from {listing['url']}"
        with reported_as(TransferFailed, prefix), cache.reserving(task, 2 * download.size):
            download.save_to(archive)
            digest = self._unpack(task, archive, listing)
            archive.discard()
        self._is_as_restored = True
        self.has_fallback = listing.get("has_fallback", False)
        return {
            "kind": "checkpoint",
            "name": path,
            "url": listing["url"],
            "digest": digest,
            "size": download.size,
        }

    def _unpack(self, task: CancellableTask, downloaded: SafePath, listing: Listing) -> str | None:
        """Fill the directory from what was downloaded, and return the checkpoint's digest."""
        with open(str(downloaded), "rb") as stream:
            archives.unpack(stream, self._directory.safe_path, task.check)
        return listing["files"][0]["sha256"]

    def note_start(self, task: CancellableTask) -> None:
        """Record the directory's initial contents, so that they alone never trigger a save."""
        with contextlib.suppress(DirectoryBusy, Failure, OSError):
            self._saved = self._directory.scan(running=False)
            self._saved_files = self._fingerprints(self._saved)

    def keep_saving(self, task: CancellableTask) -> None:
        """Save at each interval until `stop_periodic_saves`, retrying sooner while busy."""
        every = self._checkpoint["every"]
        pause = every
        busy_since: float | None = None
        start = time.monotonic()
        with task.interrupted_by(self.stop_periodic_saves):
            while self._watch_for(task, pause):
                began = time.monotonic()
                always_busy = (
                    busy_since is not None and began - busy_since >= self._open_files.log_age
                )
                if self.save(task, running=True, always_busy=always_busy):
                    pause = every
                    busy_since = None
                    if not self._saved.stamps() and began - start >= _WARN_IF_EMPTY_FOR:
                        self._warn_not_saved("the job has finished no file there yet")
                    continue
                # Spend at most a third of the time on copies that are thrown away.
                pause = min(every, max(_RETRY_SECONDS, 2 * (time.monotonic() - began)))
                busy_since = busy_since or began
                if began - busy_since > _WARN_IF_BUSY_FOR:
                    self._warn_not_saved(
                        f"{self._busy_file} stays open and is not a log; close it between saves"
                        if self._busy_file
                        else "it is always being rewritten; close its files between saves"
                    )

    def _watch_for(self, task: CancellableTask, seconds: float) -> bool:
        """Wait `seconds`, and return False if periodic saves were stopped meanwhile.

        While waiting, track how long files stay open, which the save at a stop needs to know.
        """
        deadline = time.monotonic() + seconds
        pause = _RETRY_SECONDS
        while not self._stopped.wait(min(pause, deadline - time.monotonic())):
            began = time.monotonic()
            if began >= deadline:
                return True
            self._watch(task)
            interval = min(2 * pause, self._longest_pause())
            pause = max(interval, _RETRY_SECONDS, 100 * (time.monotonic() - began))
        return False

    def _watch(self, task: CancellableTask) -> None:
        with contextlib.suppress(DirectoryBusy, Failure, OSError):
            self._observe(task, self._directory.scan(running=True))

    def _observe(self, task: CancellableTask, scan: Scan) -> None:
        self._open_files.observe(scan)

    def _longest_pause(self) -> float:
        return self._open_files.log_age / 6

    def stop_periodic_saves(self) -> None:
        """Stop periodic saves. Call this as soon as any part of the job is known to be stopped."""
        self._stopped_at = min(self._stopped_at, time.monotonic())
        self._stopped.set()

    def note_signal(self, pids: Sequence[int], is_paused: bool) -> None:
        """Record which files the job is writing.

        Call this just before signalling the job, because afterwards its files are closed.
        """
        self.stop_periodic_saves()
        self._at_signal = None
        with contextlib.suppress(DirectoryBusy, Failure, OSError):
            list_writers = functools.cache(self.list_writers)
            scan = self._with_access(lambda: self._directory.scan_with_writers(list_writers))
            writers = None
            if scan.being_written:
                writers = list_writers()
                # That can take a second, in which the processes that handle TERM go on.
                scan = self._with_access(lambda: self._directory.scan(running=True))
            self._open_files.observe(scan, is_last=True)
            kinds = self._open_files.classify(scan, self._saved_files)
            self._at_signal = AtSignal.of(scan, kinds, pids, is_paused, writers or ())

    def is_consistent_after(self, exit_code: int) -> bool:
        """Return whether the directory is safe to save after the job ended with `exit_code`.

        A job that a signal killed may have been in the middle of a file.
        """
        # A batch scheduler's TERM reaches the job before its open files can be noted.
        at_signal = None if allocation.has_had_term() else self._at_signal
        if exit_code < 128 and not at_signal:
            return True
        why = "a signal killed the job, which may have been writing"
        with contextlib.suppress(DirectoryBusy, Failure, OSError):
            now = self._with_access(lambda: self._directory.scan(running=False))
            if at_signal:
                verdict = at_signal.judge(now, exit_code)
                if verdict.is_whole:
                    self._left_out = verdict.unfinished
                    return True
                if verdict.unfinished:
                    why = (
                        f"the job was stopped while it had {min(verdict.unfinished)} open for "
                        "writing; to have it saved, close it on TERM and then exit with 0"
                    )
            if now.stamps() == self._saved.stamps():
                return False
        self._warn_not_saved(why)
        return False

    def has_failed_to_resume(self, seconds: float) -> bool:
        """Return whether a job that failed after `seconds` got no further than its checkpoint.

        A log that has grown, or a small new file, does not count as progress.
        """
        if not self._is_as_restored or seconds > RESUME_FAILURE_WINDOW:
            return False
        with contextlib.suppress(DirectoryBusy, Failure, OSError):
            return not self._shows_progress(self._directory.scan(running=False))
        return False

    def _shows_progress(self, now: Scan) -> bool:
        before, after = self._saved.stamps(), now.stamps()
        largest = max((self._saved.items[name].size for name in before), default=0)
        if any(name not in after for name in before):
            return True
        for name in after:
            item = now.items[name]
            if name not in before:
                if 2 * item.size >= largest:
                    return True
            elif after[name] != before[name] and not self._has_only_grown(item):
                return True
        return False

    def save(self, task: CancellableTask, running: bool = False, always_busy: bool = False) -> bool:
        """Upload the directory if it changed.

        Return False if the job was writing: retry soon. Other failures are reported in the job's
        log. `always_busy` says that the job never leaves the directory alone, so the save does not
        require the whole directory to stay unchanged.
        """
        archive = self._new_archive()
        try:
            with self._saving_to(archive):
                self._save(task, archive, running, always_busy)
        except DirectoryBusy as busy:
            self._busy_file = busy.open_file
            return False
        return True

    @contextlib.contextmanager
    def _saving_to(self, archive: SafePath) -> Iterator[None]:
        """Report the block's failure in the job's log, and remove the archive afterwards."""
        try:
            yield
        except TransferFailed as failure:
            self._add_remark(str(failure))
        except (Failure, OSError) as error:
            self._warn_not_saved(describe_error(error))
        finally:
            archive.discard()

    def _with_access(self, read: Callable[[], T]) -> T:
        """Call `read`, and if the job's files are closed to the agent, open them and try again."""
        try:
            return read()
        except PermissionError:
            if not self._grant_access(self._directory.safe_path):
                raise
            return read()

    def _save(self, task: CancellableTask, archive: SafePath, running: bool, busy: bool) -> None:
        def copy() -> tuple[Snapshot, dict[str, FileFingerprint]] | None:
            snapshot = self._snapshot(running)
            if not snapshot.is_new:
                return None
            files = self._fingerprints(snapshot.packed)
            self._directory.pack(archive, snapshot.packed.items.values(), snapshot.logs, task.check)
            if running:
                self._confirm_unchanged(snapshot, busy)
                self._confirm_alive(snapshot)
            return snapshot, files

        if copied := self._with_access(copy):
            upload, _ = self._upload(task, archive)
            task.retry(
                uploads.RETRY_SECONDS, lambda: rpc_client.call(task, "checkpoint", upload=upload)
            )
            self._note_saved(*copied)

    def _snapshot(self, running: bool) -> Snapshot:
        """Scan the directory. Raises `DirectoryBusy` if a file may be half written."""
        directory = self._directory
        scan = directory.scan_with_writers(self.list_writers) if running else directory.scan(False)
        began = time.monotonic()
        self._open_files.observe(scan)
        logs, left_out, doubtful = self._open_files.classify(scan, self._saved_files)
        if doubtful:
            raise DirectoryBusy(min(doubtful))
        left_out |= self._left_out
        stamps = scan.stamps(exclude=logs | left_out)
        is_new = bool(stamps) and stamps != self._saved.stamps(exclude=logs | left_out)
        packed = Scan({n: item for n, item in scan.items.items() if n not in left_out}, set())
        return Snapshot(scan, packed, logs, left_out, is_new, began)

    def _confirm_unchanged(self, snapshot: Snapshot, always_busy: bool) -> None:
        """Raise `DirectoryBusy` if the job has written since the snapshot's scan."""
        scan, unclosed = snapshot.scan, snapshot.logs | snapshot.left_out
        if self._directory.has_changed_database(scan):
            raise DirectoryBusy
        if not always_busy:
            after = self._directory.scan(running=True)
            if after.being_written - unclosed or after.stamps(unclosed) != scan.stamps(unclosed):
                raise DirectoryBusy

    def _confirm_alive(self, snapshot: Snapshot) -> None:
        """Raise `DirectoryBusy` if the job's death may have closed half-written files."""
        self._stopped.wait(snapshot.began + _SETTLE_SECONDS - time.monotonic())
        if self._stopped_at < snapshot.began + _SETTLE_SECONDS:
            raise DirectoryBusy

    def _note_saved(self, snapshot: Snapshot, files: dict[str, FileFingerprint]) -> None:
        self._remark_on_left_out(snapshot)
        self._saved, self._saved_files = snapshot.packed, files
        self._is_as_restored = False
        self.has_saved = True

    def _remark_on_left_out(self, snapshot: Snapshot) -> None:
        if snapshot.left_out:
            name = min(snapshot.left_out)
            self._add_remark(f"The checkpoint is saved without {name}, which may be half written.")

    def _has_only_grown(self, item: FileInfo) -> bool:
        old = self._saved_files.get(item.name)
        return old is not None and old.has_only_grown(self._directory, item)

    def _fingerprints(self, scan: Scan) -> dict[str, FileFingerprint]:
        files = (item for item in scan.items.values() if stat.S_ISREG(item.mode))
        try:
            return {
                item.name: FileFingerprint(item, self._directory.head_hash(item)) for item in files
            }
        except FileNotFoundError:
            raise DirectoryBusy from None

    def _warn_not_saved(self, why: str) -> None:
        self._add_remark(f"The checkpoint {self._checkpoint['path']} was not saved: {why}.")

    def _new_archive(self) -> SafePath:
        return self._scratch.below(f"checkpoint-{next(self._numbers)}.tar")

    def _upload(self, task: CancellableTask, archive: SafePath) -> tuple[str, str]:
        """Stage the archive, and return the upload's id and the SHA-256."""
        upload_file = uploads.describe_file(
            task, f"The checkpoint {self._checkpoint['path']}", archive, None, ""
        )
        with task.subtask() as subtask, contextlib.closing(HttpClient(subtask)) as http_client:
            upload = uploads.Uploader(subtask, http_client).send_one(upload_file)
        return upload, upload_file.metadata["sha256"]
