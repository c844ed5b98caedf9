"""The worker's cache of images, setups' results and inputs, which all its supervisors share.

home/cache/index.json   each `CacheEntry`, by entry id
home/cache/ID/          an input's files; the directory's mtime is the entry's last use
home/cache/locks        one file, with a byte per lock, so no lock files need cleaning up
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

from ..base.attempt_dir import AttemptDir, JsonDir
from ..base.cancellable_task import CancellableTask
from ..base.failures import Failure
from ..base.walking import remove_tree
from ..engine.image_store import image_store_for
from ..spec import AttemptSpec

MAX_ENTRIES = 1000
PULLING = "pulling"
"""The name of the lock that every pull holds, shared with other pulls until space runs out."""
_MAX_CACHE_KEYS = 4
"""Cache keys kept per entry, so that the keys of all entries fit in one protocol line."""
_INDEX = "index.json"
_FOREVER = float("inf")


class CacheEntry(TypedDict):
    """One cached image or input, as index.json stores it."""

    size: int
    marks: list[str]
    """The cache keys by which the dispatcher knows this entry."""
    image: list[str] | None
    """For an image, the engine's name and the reference to remove it by. None for an input."""
    here: bool
    """Whether the entry is on the jobs' file system. An engine may keep its images on another."""


def hashed_id(*names: str) -> str:
    """Return a 32-character id for `names` that is safe to use as a file name."""
    return hashlib.sha256("\n".join(names).encode()).hexdigest()[:32]


def entries(home: Path) -> dict[str, CacheEntry]:
    """Read the cache index, by entry id. The result is empty if nothing was ever cached."""
    return JsonDir(home / "cache").read(_INDEX) or {}


def evictable_bytes(home: Path) -> int:
    """Return the size of the entries on the jobs' file system, including those in use."""
    return sum(entry["size"] for entry in entries(home).values() if entry["here"])


class CacheReporter:
    """Tells the agent when the cache's contents change. An unchanged cache costs one `stat`."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._index = f"{home}/cache/{_INDEX}"
        self._index_stamp: tuple[int, int, int] | None = None
        self._reported: dict[str, int] | None = None

    def if_changed(self) -> dict[str, int] | None:
        """Return the bytes held per cache key, or None if nothing changed since the last call."""
        try:
            status = os.stat(self._index)
            stamp = status.st_ino, status.st_size, status.st_ctime_ns
        except OSError:
            stamp = None
        if stamp == self._index_stamp:
            return None
        sizes = {
            cache_key: entry["size"]
            for entry in entries(self._home).values()
            for cache_key in entry["marks"]
        }
        self._index_stamp = stamp
        if sizes == self._reported:
            return None
        self._reported = sizes
        return sizes


def needs_eviction(attempt_dir: AttemptDir) -> bool:
    """Return whether a cache exists and less disk is free than the running attempts requested."""
    if not os.access(f"{attempt_dir.home}/cache/{_INDEX}", os.F_OK):
        return False
    return shutil.disk_usage(attempt_dir.home).free < sum(
        _disk_requests(attempt_dir.home, {}).values()
    )


@contextlib.contextmanager
def holding_off_pulls(home: Path) -> Iterator[bool]:
    """Keep pulls from starting, and yield True, unless one is under way. It never waits."""
    try:
        lock_fd = os.open(f"{home}/cache/locks", os.O_RDWR)
    except FileNotFoundError:  # Nothing was ever pulled.
        yield True
        return
    try:
        yield _try_lock(lock_fd, PULLING)
    finally:
        os.close(lock_fd)


def _disk_requests(home: Path, known: dict[str, int]) -> dict[str, int]:
    """Return the disk that each running attempt requested.

    `known` remembers earlier answers, so that a large attempt spec is read only once.
    """
    attempt_dirs = map(AttemptDir, (home / "attempts").iterdir())
    running = [attempt_dir for attempt_dir in attempt_dirs if not attempt_dir.has("result.json")]
    for attempt_dir in running:
        if attempt_dir.attempt not in known and (spec := attempt_dir.read("order.json")):
            known[attempt_dir.attempt] = spec.get("disk") or 0
    return {attempt_dir.attempt: known.get(attempt_dir.attempt, 0) for attempt_dir in running}


class Cache:
    """One attempt's handle on the worker's cache: locks, entries, eviction and notes."""

    def __init__(self, attempt_dir: AttemptDir, spec: AttemptSpec) -> None:
        self._attempt_dir = attempt_dir
        self._records = JsonDir(attempt_dir.home / "cache")
        self._records.path.mkdir(exist_ok=True)
        self._limit = spec.get("cache_size")
        self._counters_lock = threading.Lock()
        self._bytes_in_flight = self._bytes_written = 0
        self._known_requests: dict[str, int] = {}

    def directory(self, entry_id: str) -> Path:
        """Return the directory that holds an entry's files."""
        return self._records.path / entry_id

    def pinned(
        self, task: CancellableTask, entry_id: str
    ) -> contextlib.AbstractContextManager[None]:
        """Hold a shared lock that keeps an entry from being evicted."""
        return self.lock(task, entry_id, shared=True)

    def fill_lock(
        self, task: CancellableTask, entry_id: str, limit: float = _FOREVER
    ) -> contextlib.AbstractContextManager[None]:
        """Hold the lock for fetching an entry, so that concurrent attempts fetch it only once."""
        return self.lock(task, f"fill {entry_id}", limit=limit)

    @contextlib.contextmanager
    def lock(
        self, task: CancellableTask, name: str, shared: bool = False, limit: float = _FOREVER
    ) -> Iterator[None]:
        """Hold a named lock across the worker. Raises `Failure` after waiting `limit` seconds."""
        with self._open_lock_file() as lock_fd:
            waited, pause = 0.0, 0.005
            with task.waiting():
                while not _try_lock(lock_fd, name, shared):
                    if waited > limit:
                        raise Failure(f"it waited over {limit:g} s for another attempt's lock")
                    pause = min(2 * pause, 0.25)
                    task.sleep(pause)
                    waited += pause
            yield

    def is_in_use(self, entry_id: str) -> bool:
        """Return whether an attempt has pinned the entry, or is evicting it."""
        with self._open_lock_file() as lock_fd:
            return not _try_lock(lock_fd, entry_id)

    def is_being_filled(self, entry_id: str) -> bool:
        """Return whether an attempt holds the entry's `fill_lock`."""
        return self.is_in_use(f"fill {entry_id}")

    def add(self, entry_id: str, entry: CacheEntry) -> None:
        """Create an entry's directory and list it in the index, without checking for space."""
        self.directory(entry_id).mkdir(exist_ok=True)
        with self._editing_index() as index:
            index[entry_id] = entry

    def record_use(self, entry_id: str, cache_key: str | None) -> None:
        """Mark an entry as just used, and make `cache_key` refer to this entry alone."""
        with contextlib.suppress(OSError):
            os.utime(self.directory(entry_id))
            entry = entries(self._attempt_dir.home).get(entry_id)
            if cache_key and entry and cache_key not in entry["marks"]:
                with self._editing_index() as index:
                    for other in index.values():  # The key may refer to a URL's older content.
                        other["marks"] = [old for old in other["marks"] if old != cache_key]
                    if entry_id in index:
                        index[entry_id]["marks"] = [*index[entry_id]["marks"], cache_key][
                            -_MAX_CACHE_KEYS:
                        ]

    def drop(self, entry_id: str) -> None:
        """Delete an entry's directory and its index record. An engine's image is left alone."""
        remove_tree(self.directory(entry_id))
        if entry_id in entries(self._attempt_dir.home):
            with contextlib.suppress(OSError), self._editing_index() as index:
                index.pop(entry_id, None)

    def read_notes(self, name: str) -> dict[str, list[str]]:
        """Read the notes in the cache's file `name`, such as the recent failed pulls."""
        return self._records.read(name) or {}

    def write_note(self, name: str, key: str, value: list[str]) -> None:
        """Save a note in the cache's file `name`, keeping only the 50 latest other notes."""
        with contextlib.suppress(OSError), self._editing_index():
            others = [pair for pair in self.read_notes(name).items() if pair[0] != key]
            self._records.write(name, dict([*others[-50:], (key, value)]))

    @contextlib.contextmanager
    def reserving(self, task: CancellableTask, size: int) -> Iterator[None]:
        """Reserve `size` bytes while the caller writes the job's files, evicting if needed."""
        with self._counters_lock:
            self._bytes_in_flight += size
        try:
            if shutil.disk_usage(self._attempt_dir.home).free < self._reserved_bytes():
                self.trim(task)
            yield
        finally:
            with self._counters_lock:
                self._bytes_in_flight -= size
                self._bytes_written += size

    def admit(self, task: CancellableTask, entry_id: str, size: int) -> bool:
        """Create an entry for an input. Return False if eviction cannot free enough space."""
        if not self.trim(task, size):
            return False
        self.add(entry_id, {"size": size, "marks": [], "image": None, "here": True})
        return True

    def trim(self, task: CancellableTask, new_entry_size: int | None = None) -> bool:
        """Evict until the size limit, the entry limit and all disk requests are met.

        Return whether they are. With `new_entry_size`, also make space for one more entry, and
        evict nothing if that entry could never fit.
        """
        index = entries(self._attempt_dir.home)
        free = shutil.disk_usage(self._attempt_dir.home).free
        limit = self._limit
        if limit is None:
            limit = (free + evictable_bytes(self._attempt_dir.home)) // 2
        new_bytes = new_entry_size or 0
        new_entries = 0 if new_entry_size is None else 1
        bytes_over_limit = sum(entry["size"] for entry in index.values()) + new_bytes - limit
        disk_shortfall = self._reserved_bytes() + new_bytes - free
        entries_over_limit = len(index) + new_entries - MAX_ENTRIES
        if max(bytes_over_limit, disk_shortfall, entries_over_limit) <= 0:
            return True
        unused = self.unused(index)
        if new_entry_size is not None and (
            bytes_over_limit > sum(entry["size"] for entry in unused.values())
            or disk_shortfall > sum(entry["size"] for entry in unused.values() if entry["here"])
        ):
            return False
        for entry_id, entry in unused.items():
            task.check()
            helps = (
                bytes_over_limit > 0
                or entries_over_limit > 0
                or (disk_shortfall > 0 and entry["here"])
            )
            if helps and self.evict(entry_id, entry):
                bytes_over_limit -= entry["size"]
                entries_over_limit -= 1
                if entry["here"]:
                    disk_shortfall -= entry["size"]
        return max(bytes_over_limit, disk_shortfall, entries_over_limit) <= 0

    def evict_while(self, is_short: Callable[[], bool]) -> None:
        """Evict unused entries, least recently used first, for as long as `is_short()` is true."""
        for entry_id, entry in self.unused(entries(self._attempt_dir.home)).items():
            if not is_short():
                return
            self.evict(entry_id, entry)

    def unused(self, index: dict[str, CacheEntry]) -> dict[str, CacheEntry]:
        """Return the entries of `index` that nobody has pinned, least recently used first."""
        entry_ids = sorted(
            (entry_id for entry_id in index if not self.is_in_use(entry_id)), key=self._last_use
        )
        return {entry_id: index[entry_id] for entry_id in entry_ids}

    def evict(self, entry_id: str, entry: CacheEntry) -> bool:
        """Remove an entry and its image. Return False if it is pinned or the engine refuses."""
        with self._open_lock_file() as lock_fd:
            if not _try_lock(lock_fd, entry_id):
                return False
            if image := entry["image"]:
                engine, reference = image
                image_store = image_store_for(engine, self._attempt_dir.home)
                if not image_store.remove(reference):
                    return False
            self.drop(entry_id)
        return True

    def _last_use(self, entry_id: str) -> int:
        try:
            return self.directory(entry_id).stat().st_mtime_ns
        except OSError:
            return 0

    def _reserved_bytes(self) -> int:
        """Return the disk that must stay free for this attempt and the other running ones."""
        requests = _disk_requests(self._attempt_dir.home, self._known_requests)
        own = requests.pop(self._attempt_dir.attempt, 0)
        return sum(requests.values()) + max(own - self._bytes_written, self._bytes_in_flight)

    @contextlib.contextmanager
    def _editing_index(self) -> Iterator[dict[str, CacheEntry]]:
        with self._open_lock_file() as lock_fd:
            _try_lock(lock_fd, _INDEX, command=fcntl.F_OFD_SETLKW)
            index = entries(self._attempt_dir.home)
            yield index
            self._records.write(_INDEX, index)
            self._records.reserve(_INDEX)  # Evicting is most needed when the disk is full.

    @contextlib.contextmanager
    def _open_lock_file(self) -> Iterator[int]:
        lock_fd = os.open(self._records.file("locks"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            yield lock_fd
        finally:
            os.close(lock_fd)


def _try_lock(lock_fd: int, name: str, shared: bool = False, command: int = 0) -> bool:
    """Lock the byte that stands for `name`, and return False if someone else holds it.

    The lock belongs to the descriptor, so threads exclude each other as processes do.
    """
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    byte = int(hashed_id(name)[:15], 16)
    try:
        fcntl.fcntl(
            lock_fd, command or fcntl.F_OFD_SETLK, struct.pack("hhqqq", kind, 0, byte, 1, 0)
        )
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # Some network file systems have no locks, and then work may be done twice.
        pass
    return True
