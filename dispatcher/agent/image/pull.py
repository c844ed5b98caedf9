"""Gets an attempt's images onto the worker, with one pull however many attempts need them."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import re
import subprocess
import time

from ..base import processes, rpc_client
from ..base.cancellable_task import CancellableTask
from ..base.failures import DISK_FULL, Failure, TransientFailure, describe_error, reported_as
from ..base.walking import remove_tree
from ..data import cache, overflow
from ..data.cache import Cache, CacheEntry
from ..engine.engines import NO_SPACE, SetupFailed, error_summary
from ..engine.image_store import LocalImage, image_store_for
from ..spec import AttemptSpec, ImageSource

PULL_TIMEOUT = 3600.0
INITIAL_BACKOFF = 2.0
MAX_DISCONNECTS = 3
"""Broken connections after which a pull gives up.

Unlike a rate limit, they may be a firewall's permanent answer.
"""
OUTAGE_LIMIT = 120.0
"""Seconds for which an unreachable registry is retried. Its name may simply be wrong."""
UNREACHABLE_FOR = 600.0
"""Seconds for which an operator's local image is used after a failed pull, without another try."""
_MAX_BACKOFF = 120.0
_REFRESHES = "refreshes.json"
_FAILURES = "failed-pulls.json"
_BUSY = re.compile(
    r"too ?many ?requests|rate exceeded|rate limit|internal server error|bad gateway"
    r"|service unavailable|gateway time-?out|(status|status ?code|http|registry):? (429|5\d\d)\b",
    re.IGNORECASE,
)
_DISCONNECTED = re.compile(r"connection reset|\bEOF\b|TLS handshake timeout")
_DOWN = re.compile(r"connection refused|i/o timeout|Client\.Timeout|deadline exceeded")
_MISSING = re.compile(r"(manifest|name)[ _]unknown|not found", re.IGNORECASE)


class _OutOfDisk(Exception):
    """A pull ran out of disk space."""


class _AllInUse(Exception):
    """A pull needs disk space, and other attempts have pinned all that could be evicted."""

    def __init__(self, entry_ids: list[str]) -> None:
        self.entry_ids = entry_ids


class _Missing(Failure):
    """The registry says that the image does not exist."""


def _sources(spec: AttemptSpec, name: str) -> list[ImageSource]:
    if image := spec.get("images", {}).get(name):
        return image["sources"]
    return [{"reference": name, "registry": "", "login": False, "insecure": False}]


def _entry_id(spec: AttemptSpec, name: str) -> str:
    return cache.hashed_id("image", spec["engine"] or "", _sources(spec, name)[-1]["reference"])


class ImagePull:
    """Finds or pulls one image for one attempt, with retries, mirrors and eviction."""

    def __init__(
        self,
        task: CancellableTask,
        spec: AttemptSpec,
        worker_cache: Cache,
        name: str,
        engine_storage: str | None = None,
    ) -> None:
        assert spec["engine"]
        image = spec.get("images", {}).get(name)
        self._task = task
        self._cache = worker_cache
        self._name = name
        self._engine = spec["engine"]
        self._home = task.attempt_dir.home
        self._image_store = image_store_for(self._engine, self._home, engine_storage)
        self._sources = _sources(spec, name)
        self._cache_key = image["mark"] if image else None
        self._entry_id = _entry_id(spec, name)
        self._own_entry_ids = {
            _entry_id(spec, step["image"]) for step in spec["steps"] if step["image"]
        }
        self._deadline = task.clock() + PULL_TIMEOUT
        self._disconnects = 0
        self._down_since: float | None = None
        # Attempts that each hold one image and want another could deadlock.
        self._max_wait = PULL_TIMEOUT if len(self._own_entry_ids) > 1 else float("inf")

    @property
    def digest(self) -> str | None:
        """The digest in the image's reference, or None if it is named only by a tag."""
        return self._sources[-1]["reference"].partition("@")[2] or None

    def obtain(self, undo: contextlib.ExitStack) -> LocalImage:
        """Return the image, pulling it if needed. It cannot be evicted until `undo` closes."""
        with reported_as(SetupFailed, f"{self._engine} could not pull {self._name}"):
            undo.enter_context(self._cache.pinned(self._task, self._entry_id))
            known_failure = self._cache.read_notes(_FAILURES).get(self._entry_id)
            if not (image := self._find()):
                with self._cache.fill_lock(self._task, self._entry_id, self._max_wait):
                    image = self._find() or self._pull_sharing_failure(known_failure)
        self.record_use()
        return image

    def record_use(self) -> None:
        """Mark the image as just used, so that all that was used before is evicted before it."""
        self._cache.record_use(self._entry_id, self._cache_key)

    def refresh(self, age: float) -> str | None:
        """Pull a tag again, unless that was done in the last `age` seconds.

        Return its digest. If the pull fails, an image that the operator put on this worker is used,
        and the result is None. An image that an earlier job pulled is not used, since the registry
        may have a newer one.
        """
        with (
            reported_as(SetupFailed, f"{self._engine} could not pull {self._name}"),
            self._cache.pinned(self._task, self._entry_id),
            self._cache.fill_lock(self._task, self._entry_id, self._max_wait),
        ):
            old = self._find()
            began = time.monotonic()
            boot, at, pulled = self._cache.read_notes(_REFRESHES).get(self._entry_id) or (
                "",
                "0",
                "",
            )
            ago = began - float(at) if boot == processes.boot_id() else float("inf")
            if old and ago <= (age if pulled else max(age, UNREACHABLE_FOR)):
                return old.digest if pulled else None
            if old and self._entry_id not in cache.entries(self._home):
                new = self._pull_if_possible()
            else:
                new = self._pull_sharing_failure(
                    self._cache.read_notes(_FAILURES).get(self._entry_id)
                )
                if old and old.id != new.id and not self._image_store.is_agent_owned:
                    self._retire(old)
            record = [processes.boot_id(), str(began), "pulled" if new else ""]
            self._cache.write_note(_REFRESHES, self._entry_id, record)
            return new.digest if new else None

    def _retire(self, old: LocalImage) -> None:
        """Remove an image that has lost its tag, or else list it by id so that eviction finds it.

        An engine keeps an image while a container, or the result of a setup, is built on it.
        """
        if not self._image_store.remove(old.id):
            self._record(old.id, old, cache.hashed_id("image", self._engine, old.id))

    def _pull_if_possible(self) -> LocalImage | None:
        with contextlib.suppress(Failure, _OutOfDisk):
            return self._pull_from_any(record=False)
        return None

    def free_disk(self) -> None:
        """Wait for running pulls to end, then evict, so that a container can be created.

        A pull that does not fit keeps the disk full until it gives up.
        """
        with contextlib.suppress(OSError), self._cache.lock(self._task, cache.PULLING):
            self._evict_some()

    def _find(self) -> LocalImage | None:
        for source in self._sources:
            if image := self._image_store.find(source["reference"]):
                if self._image_store.is_agent_owned and self._entry_id not in cache.entries(
                    self._home
                ):
                    self._record(source["reference"], image, self._entry_id)
                return image
        return None

    def _record(self, reference: str, image: LocalImage, entry_id: str) -> None:
        entry: CacheEntry = {
            "size": image.size,
            "marks": [],
            "image": [self._engine, reference],
            "here": self._is_on_jobs_disk,
        }
        self._cache.add(entry_id, entry)

    def _pull_sharing_failure(self, known_failure: list[str] | None) -> LocalImage:
        """Pull the image, and record a failure for the attempts that are waiting on this pull.

        `known_failure` is the record from before this attempt began to wait.
        """
        latest = self._cache.read_notes(_FAILURES).get(self._entry_id)
        if latest and latest != known_failure:
            raise Failure(latest[1])  # Another attempt's pull failed while this one waited.
        self._cache.trim(self._task)
        try:
            image = self._pull_with_retries()
        except Failure as failure:
            self._task.check()
            self._cache.write_note(
                _FAILURES, self._entry_id, [os.urandom(8).hex(), describe_error(failure)]
            )
            raise
        self._cache.trim(self._task)
        return image

    def _pull_with_retries(self) -> LocalImage:
        pause = INITIAL_BACKOFF
        out_of_disk = False
        while True:
            try:
                # Pulls that run out of space side by side may each fit when alone.
                with self._cache.lock(self._task, cache.PULLING, shared=not out_of_disk):
                    return self._pull_with_eviction() if out_of_disk else self._pull_from_any()
            except _OutOfDisk:
                out_of_disk = True
            except _AllInUse as in_use:
                self._wait_for_any(in_use.entry_ids)
            except TransientFailure as failure:
                if self._task.clock() + pause > self._deadline:
                    raise Failure(f"{failure} (it was tried for {PULL_TIMEOUT:g} s)") from None
                self._task.sleep(pause * random.uniform(0.5, 1.5))
                pause = min(2 * pause, _MAX_BACKOFF)

    def _pull_with_eviction(self) -> LocalImage:
        self._evict_some()
        while True:
            try:
                return self._pull_from_any()
            except _OutOfDisk:
                held = [
                    k
                    for k in self._entries_on_same_disk().keys() - self._own_entry_ids
                    if self._cache.is_in_use(k)
                ]
                if self._evict_some():
                    continue
                if held:
                    raise _AllInUse(held) from None
                raise Failure(DISK_FULL) from None

    @functools.cached_property
    def _is_on_jobs_disk(self) -> bool:
        return self._image_store.shares_file_system(self._home)

    def _entries_on_same_disk(self) -> dict[str, CacheEntry]:
        """Return the other cache entries whose eviction would free space for this pull."""
        index = cache.entries(self._home)
        return {
            entry_id: e
            for entry_id, e in index.items()
            if e["here"] == self._is_on_jobs_disk and entry_id != self._entry_id
        }

    def _evict_some(self) -> bool:
        """Evict half of the evictable bytes, and return whether anything was evicted.

        The image's size is unknown, and every retry counts against the registry's pull limit.
        """
        unused = self._cache.unused(self._entries_on_same_disk())
        wanted = sum(entry["size"] for entry in unused.values()) / 2
        freed = 0
        evicted = False
        for entry_id, entry in unused.items():
            if (freed < wanted or not evicted) and self._cache.evict(entry_id, entry):
                freed += entry["size"]
                evicted = True
        return evicted

    def _wait_for_any(self, held: list[str]) -> None:
        waited = 0.0
        with self._task.waiting():
            while all(map(self._cache.is_in_use, held)):
                waited += 0.2
                if waited > self._max_wait:
                    raise Failure(DISK_FULL)
                self._task.sleep(0.2)

    def _pull_from_any(self, record: bool = True) -> LocalImage:
        """Try each source in order. Without `record` the image is not indexed, so never evicted."""
        failures = []
        for source in self._sources:
            try:
                image = self._pull(source)
            except Failure as failure:
                failures.append(failure)
                continue
            if record:
                with contextlib.suppress(OSError):
                    self._record(source["reference"], image, self._entry_id)
            return image
        if len(failures) == 1:
            raise failures[0]
        said = "; ".join(
            f"{s['reference']}: {describe_error(f)}" for s, f in zip(self._sources, failures)
        )
        # The last source is the image's own registry. If it lacks the image, do not retry.
        busy = any(isinstance(failure, TransientFailure) for failure in failures)
        if busy and not isinstance(failures[-1], _Missing):
            raise TransientFailure(said)
        raise Failure(said)

    def _pull(self, source: ImageSource) -> LocalImage:
        login = None
        if source["login"]:
            login = rpc_client.call_with_retries(self._task, "login", registry=source["registry"])
        temp_dir = self._task.attempt_dir.path / "scratch" / "pull"
        try:
            temp_dir.mkdir(0o700)
            argv, env = self._image_store.pull_command(source, login, temp_dir)
            with self._task.child(argv, {**os.environ, **env}) as child:
                said = child.communicate(timeout=max(1, self._deadline - self._task.clock()))[1]
            if child.returncode:
                raise self._failure(said, source)
            self._image_store.add(source["reference"], temp_dir)
        except subprocess.TimeoutExpired:
            raise Failure(f"the pull took over {PULL_TIMEOUT:g} s") from None
        except OSError as error:
            reason = describe_error(error)
            if reason == DISK_FULL:
                raise self._out_of_disk() from None
            raise Failure(reason) from None
        finally:
            remove_tree(temp_dir)
        if not (image := self._image_store.find(source["reference"])):
            raise Failure("the engine does not have it after its pull")
        return image

    def _out_of_disk(self) -> _OutOfDisk:
        overflow.note(self._task.attempt_dir)
        return _OutOfDisk()

    def _failure(self, said: bytes, source: ImageSource) -> Exception:
        """Return the exception for a failed pull, whose type says whether to retry or evict."""
        summary = error_summary(said)
        if NO_SPACE.search(said.decode(errors="replace")):
            return self._out_of_disk()
        plain = summary.replace(source["reference"], "")  # An image's name could match a pattern.
        if _BUSY.search(plain):
            return TransientFailure(summary)
        if _DISCONNECTED.search(plain) and self._disconnects < MAX_DISCONNECTS:
            self._disconnects += 1
            return TransientFailure(summary)
        if _DOWN.search(plain) and source["registry"] not in ("", "localhost"):
            self._down_since = self._down_since or self._task.clock()
            if self._task.clock() < self._down_since + OUTAGE_LIMIT:
                return TransientFailure(summary)
        return _Missing(summary) if _MISSING.search(plain) else Failure(summary)
