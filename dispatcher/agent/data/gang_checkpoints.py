"""Saves one rank's part of a gang's checkpoint, in step with the other ranks.

While the job runs, the ranks save in rounds, which the dispatcher leads. A rank that has ended
needs no round, since its directory changes no more. It leaves its last part, and waits for nobody.
"""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any

from ..base import rpc_client
from ..base.cancellable_task import CancellableTask
from ..base.failures import Failure
from ..base.safe_files import SafePath
from ..rpc import Listing, Meeting
from . import uploads
from .checkpoint_directory import DirectoryBusy, Scan
from .checkpoint_parts import Authorship, Part
from .checkpoints import Checkpoints, Snapshot

_WAIT_FOR_SUCCESS = 5.0
"""Seconds for which a rank that has succeeded waits for the rest, before it uploads its part."""


class GangCheckpoints(Checkpoints):
    """Restores all ranks' files for one rank, and saves those that it has written."""

    def __init__(self, rank: int, *arguments: Any) -> None:
        """The other arguments are those of `Checkpoints`."""
        super().__init__(*arguments)
        self._authorship = Authorship(rank)
        self._rank = rank
        self._is_known_as_writer = False
        self._round = ""
        self._stored: tuple[Part, str] | None = None
        """This rank's part of the latest save, and its SHA-256, if this attempt has made it."""
        self.has_gang_succeeded = False

    def _unpack(self, task: CancellableTask, downloaded: SafePath, listing: Listing) -> str | None:
        names = (file["name"] for file in listing["files"])
        parts = {int(name[len("rank-") : -len(".tar")]): downloaded.below(name) for name in names}
        self._authorship.restore(parts, self._directory.safe_path, task.check)
        return listing["identity"]

    def note_start(self, task: CancellableTask) -> None:
        super().note_start(task)
        self._authorship.at_start = self._saved
        self._report_writing(task, self._saved)

    def _observe(self, task: CancellableTask, scan: Scan) -> None:
        super()._observe(task, scan)
        self._report_writing(task, scan)

    def _longest_pause(self) -> float:
        # If this rank is lost before it has reported its first file, a save is made without it.
        return super()._longest_pause() if self._is_known_as_writer else 0

    def _report_writing(self, task: CancellableTask, scan: Scan) -> None:
        """Tell the dispatcher, once, that no save is whole without this rank."""
        if not (self._is_known_as_writer or self._authorship.part_of(scan).is_empty):
            rpc_client.call_with_retries(task, "part", step="wrote")
            self._is_known_as_writer = True

    def _save(self, task: CancellableTask, archive: SafePath, running: bool, busy: bool) -> None:
        """Take part in one round. Raises `DirectoryBusy` if any rank's directory is."""
        self._round = self._meet(task, "joined")["round"]
        try:
            self._run_round(task, archive, busy)
        except (DirectoryBusy, Failure, OSError):
            with contextlib.suppress(Failure):
                rpc_client.call(task, "part", step="quit", name=self._round)
            raise

    def _run_round(self, task: CancellableTask, archive: SafePath, busy: bool) -> None:
        snapshot = self._with_access(lambda: self._snapshot(running=True))
        self._report_writing(task, snapshot.scan)
        news = self._meet(task, "scanned", is_new=snapshot.is_new)["news"]
        if not news:
            return
        if busy and news != [self._rank]:
            # The directory need not rest during the copy, but it must have while the ranks met.
            self._confirm_unchanged(snapshot, always_busy=False)
        part = self._authorship.part_of(snapshot.packed)
        files = self._with_access(lambda: self._fingerprints(snapshot.packed))
        is_packed = self._pack(task, archive, snapshot, part)
        self._confirm_unchanged(snapshot, busy)
        if is_packed:
            self._confirm_alive(snapshot)
        self._meet(task, "copied")
        offer = self._offer(task, archive, part, is_packed)
        self._stored = None  # Without an answer, it is not known which save is the latest.
        self._meet(task, "uploaded", **offer)
        self._stored = part, offer["version"]
        self._note_saved(snapshot, files)

    def _meet(self, task: CancellableTask, step: str, **fields: Any) -> Meeting:
        """Wait until every rank has reached a step. Raises `DirectoryBusy` if one never will."""
        while step == "uploaded" or not self._stopped.is_set():
            meeting: Meeting = rpc_client.call_with_retries(
                task, "part", step=step, name=self._round, **fields
            )
            if meeting["state"] == "met":
                return meeting
            if meeting["state"] == "abandoned":
                break
            if step == "joined":
                self._watch(task)
        raise DirectoryBusy

    def _pack(
        self, task: CancellableTask, archive: SafePath, snapshot: Snapshot, part: Part
    ) -> bool:
        """Pack the part and return True, unless it is empty or the dispatcher has it already."""
        if part.is_empty or (self._stored and self._stored[0] == part):
            return False
        pack = self._directory.pack
        self._with_access(
            functools.partial(pack, archive, part.items, snapshot.logs, task.check, part.note())
        )
        return True

    def _offer(
        self, task: CancellableTask, archive: SafePath, part: Part, is_packed: bool
    ) -> dict[str, str]:
        """Upload the part if it was packed, and return the fields by which a request names it."""
        if is_packed:
            upload, sha256 = self._upload(task, archive)
            return {"upload": upload, "version": sha256}
        return {"version": self._stored[1] if self._stored and not part.is_empty else ""}

    def note_success(self, task: CancellableTask) -> None:
        """Say that this rank has succeeded, and find out whether all have, and so need no save."""
        deadline = time.monotonic() + _WAIT_FOR_SUCCESS
        with contextlib.suppress(DirectoryBusy, Failure, OSError):
            while not rpc_client.call(task, "part", step="succeeded"):
                part = self._authorship.part_of(self._directory.scan(running=False))
                if part.is_empty or time.monotonic() >= deadline:
                    return
            self.has_gang_succeeded = True

    def leave(self, task: CancellableTask, is_consistent: bool, is_progress: bool) -> None:
        """Give the dispatcher this rank's last part, unless it may hold half-written files.

        Unless it `is_progress`, the part is saved only along with another rank's that is.
        """
        archive = self._new_archive()
        with contextlib.suppress(DirectoryBusy), self._saving_to(archive):
            snapshot = self._with_access(lambda: self._snapshot(running=False))
            self._report_writing(task, snapshot.scan)
            if not is_consistent and snapshot.scan.stamps() != self._saved.stamps():
                return
            part = self._authorship.part_of(snapshot.packed)
            offer = self._offer(task, archive, part, self._pack(task, archive, snapshot, part))
            is_new = snapshot.is_new and is_progress
            request = functools.partial(
                rpc_client.call, task, "part", step="left", is_new=is_new, **offer
            )
            self.has_saved |= task.retry(uploads.RETRY_SECONDS, request)
            self._remark_on_left_out(snapshot)
