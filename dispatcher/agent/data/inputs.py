"""Puts a job's inputs in place, from the cache where possible.

A job only ever gets a copy. A job without a container could still find the cache and write to it,
so each entry has a manifest of its files' inodes, sizes and times, and is dropped if they change.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import stat
from collections.abc import Callable

from ..base import processes, rpc_client, safe_files
from ..base.attempt_dir import JsonDir
from ..base.cancellable_task import CancellableTask
from ..base.failures import Failure, TransferFailed, reported_as
from ..base.safe_files import SafePath
from ..engine.engines import SetupFailed
from ..protocol import Origin
from ..rpc import Listing, SnapshotListing
from ..spec import PROJECT_PATH, Input
from .cache import Cache, hashed_id
from .downloads import Download, WebDownload
from .http_client import HttpClient
from .old_files import PlacedFile
from .projects import ProjectDownload
from .view import JobView

_MANY_INPUTS = 100
_MIN_CACHED_SIZE_IF_MANY = 64 * 2**20
"""The smallest input that a job with many inputs caches.

Smaller ones would evict everything else, including images.
"""
_MAX_HASHED_SIZE = 64 * 2**20
"""The largest input that is hashed for the attempt's record of origins.

A larger one is recorded by its version alone, since reading it again would delay the job.
"""


class Inputs:
    """Fetches one attempt's inputs and records where each came from."""

    def __init__(
        self,
        task: CancellableTask,
        http_client: HttpClient,
        view: JobView,
        cache: Cache,
        add_remark: Callable[[str], object],
    ) -> None:
        self._task = task
        self._http_client = http_client
        self._view = view
        self._cache = cache
        self._add_remark = add_remark
        self._smallest_cached = 0
        self._origins: dict[str, Origin] = {}
        self.placed: dict[str, PlacedFile] = {}
        """The files and links that are now in place, by their absolute paths in the job."""

    def place(self, inputs: list[Input]) -> list[Origin]:
        """Put all inputs in place, and return their origins in the same order.

        An input whose path lies within another's is placed later, so its files win.
        """
        if len(inputs) > _MANY_INPUTS:
            self._smallest_cached = _MIN_CACHED_SIZE_IF_MANY
        paths = {self._view.absolute(input["path"]) for input in inputs}
        by_depth: dict[int, list[Input]] = {}
        for input in inputs:
            path = self._view.absolute(input["path"])
            depth = 0
            while (parent := posixpath.dirname(path)) != path:
                if parent in paths:
                    depth += 1
                path = parent
            by_depth.setdefault(depth, []).append(input)
        for depth in sorted(by_depth):
            self._task.run_concurrently(by_depth[depth], self._place)
        return [self._origins[input["path"]] for input in inputs]

    def _place(self, input: Input) -> None:
        path = input["path"]
        prefix = f"The input {path} could not be put in place"
        with reported_as(SetupFailed, prefix):
            top = self._view.find(path)
        if not self._view.has_host_workdir:
            self._materialise(input, top)
            return
        staged = SafePath(self._task.attempt_dir.file("scratch"), (f"input-{hashed_id(path)}",))
        self._materialise(input, staged)
        with reported_as(SetupFailed, prefix), self._cache.lock(self._task, f"place {top}"):
            self._merge(staged, top)

    def _materialise(self, input: Input, top: SafePath) -> None:
        """Write one input to `top`, from its inline content or its URL."""
        path = input["path"]
        if input["content"] is not None:
            with reported_as(SetupFailed, f"The input {path} could not be put in place"):
                with top.create() as file:
                    size = safe_files.write_at(file, 0, input["content"].encode())
                self._record_origin(path, top, {"size": size})
            self._note_placed(path, "")
            return
        if input.get("is_upload"):
            self._materialise_upload(input, top)
            return
        url = input["url"] or ""
        if url.startswith("https:"):
            url = url.partition("?")[0]
        with reported_as(TransferFailed, f"The input {path} could not be fetched from {url}"):
            listing: Listing = rpc_client.call_with_retries(self._task, "input", path=path)
            download: Download | WebDownload
            if listing["route"] == "https":
                download = WebDownload(self._task, self._http_client, listing)
            else:
                download = Download(self._task, self._http_client, path, listing)
            if download.names == [""]:
                top = top.below(input.get("name") or "")
            with contextlib.closing(download):
                self._fetch_through_cache(download, top, input["mark"])
            self._record_origin(path, top, {"url": url, **_describe(listing, download, top)})
            self._apply_attributes(listing, top)
        for name in download.names:
            self._note_placed(path, name or input.get("name") or "")
        if note := listing.get("note"):
            self._add_remark(note)

    def _materialise_upload(self, input: Input, top: SafePath) -> None:
        path = input["path"]
        what = "The project" if path == PROJECT_PATH else f"The input {path}"
        with reported_as(TransferFailed, f"{what} could not be fetched"):
            listing: SnapshotListing = rpc_client.call_with_retries(
                self._task, "snapshot", path=path
            )
            modes = [entry[1] for entry in listing["entries"]]
            is_lone_file = stat.S_ISREG(modes[0])
            if is_lone_file:
                top = top.below(input["name"] or "")
            download = ProjectDownload(
                self._task, self._http_client, self._cache, path, listing, top
            )
            download.save(input["mark"])
            facts: Origin = {"url": input["url"], "size": download.size}
            facts["version"] = listing["identity"]
            if not is_lone_file:
                facts["files"] = sum(map(stat.S_ISREG, modes))
            self._record_origin(path, top, facts)
        for name, chunks in download.contents():
            self._note_placed(path, name or input["name"] or "", chunks)
        if listing["note"]:
            self._add_remark(listing["note"])

    def _note_placed(
        self, path: str, name: str, chunks: tuple[tuple[str, int], ...] | None = None
    ) -> None:
        whole = posixpath.normpath(posixpath.join(self._view.absolute(path), name))
        self.placed[whole] = PlacedFile(path == PROJECT_PATH, chunks)

    def _merge(self, staged: SafePath, target: SafePath) -> None:
        """Move a staged input into a workdir on the host, never replacing different content.

        An existing file may be the user's only copy, or another job's input.
        """
        check = self._task.check
        status = staged.status()
        assert status
        if stat.S_ISDIR(status.st_mode):
            target.make_directory()
            for name, _ in staged.entries():
                self._merge(staged.below(name), target.below(name))
            return
        if stat.S_ISLNK(status.st_mode):
            if not (existing := target.status()):
                target.create_symlink(staged.link())
            elif not stat.S_ISLNK(existing.st_mode) or target.link() != staged.link():
                raise Failure(f"{target} has other content; remove it, or use another path")
            return
        with staged.open() as source:
            if existing := target.status():
                with target.open() as file:
                    existing_digest = safe_files.sha256(file, existing.st_size, check)
                if existing_digest != safe_files.sha256(source, status.st_size, check):
                    raise Failure(f"{target} has other content; remove it, or use another path")
            else:
                try:
                    with target.create(stat.S_IMODE(status.st_mode)) as file:
                        safe_files.copy(source, file, status.st_size, check)
                except BaseException:
                    target.discard()
                    raise
                target.set_time(status.st_mtime)
        staged.discard()

    def _record_origin(self, path: str, top: SafePath, facts: Origin) -> None:
        origin: Origin = {"kind": "input", "name": path, **facts}
        if "files" not in facts and not facts.get("digest") and facts["size"] <= _MAX_HASHED_SIZE:
            with top.open() as file:
                origin["digest"] = safe_files.sha256(file, facts["size"], self._task.check)
        self._origins[path] = origin

    def _apply_attributes(self, listing: Listing, top: SafePath) -> None:
        """Create the listed directories, and set modes and mtimes, which the cache does not keep.

        Tools compare mtimes, for example of an index and its data.
        """
        for name in listing.get("directories", ()):
            top.below(name).make_directory()
        for listed in listing["files"]:
            self._task.check()
            mode, mtime = listed.get("mode"), listed.get("mtime")
            with top.below(listed["name"]).open() as file:
                if mode is not None:
                    os.fchmod(file, mode & 0o777 | 0o400)
                if mtime is not None:
                    os.utime(file, (mtime, mtime))

    def _fetch_through_cache(
        self, download: Download | WebDownload, top: SafePath, cache_key: str | None
    ) -> None:
        too_small = isinstance(download, Download) and download.size < self._smallest_cached
        if not download.identity or not download.names or too_small:
            self._fetch(download, top)
            return
        entry_id = hashed_id("input", download.identity)
        with self._cache.pinned(self._task, entry_id):
            if self._copy_from_cache(entry_id, top, cache_key):
                return
            with self._cache.fill_lock(self._task, entry_id):
                if self._copy_from_cache(entry_id, top, cache_key):
                    return
                self._cache.drop(entry_id)
                self._fetch(download, top)
                try:
                    self._add_to_cache(entry_id, download, top, cache_key)
                except (OSError, Failure):  # Caching is optional: the job has its copy.
                    self._cache.drop(entry_id)

    def _fetch(self, download: Download | WebDownload, top: SafePath) -> None:
        if isinstance(download, WebDownload):
            self._task.retry(rpc_client.RETRY_SECONDS, download.begin)
        with self._cache.reserving(self._task, download.size):
            download.save_to(top)

    def _copy_from_cache(self, entry_id: str, top: SafePath, cache_key: str | None) -> bool:
        """Copy a cache entry to `top`. Return False if it is missing or has been modified."""
        entry = self._cache.directory(entry_id)
        manifest = JsonDir(entry).read("manifest.json")
        # Entries are not synced, so a crash of the machine may have left holes in them.
        if not manifest or manifest["boot"] != processes.boot_id():
            return False
        with self._cache.reserving(self._task, manifest["size"]):
            for number, (name, stamp) in enumerate(manifest["files"]):
                with contextlib.ExitStack() as files:
                    try:
                        source = files.enter_context(SafePath(str(entry), (str(number),)).open())
                    except (OSError, Failure):
                        return False
                    status = os.fstat(source)
                    if safe_files.stamp(status) != stamp:
                        return False
                    target = files.enter_context(top.below(name).create())
                    safe_files.copy(source, target, status.st_size, self._task.check)
                    if safe_files.stamp(os.fstat(source)) != stamp:
                        return False
        self._cache.record_use(entry_id, cache_key)
        return True

    def _add_to_cache(
        self, entry_id: str, download: Download | WebDownload, top: SafePath, cache_key: str | None
    ) -> None:
        if not self._cache.admit(self._task, entry_id, download.size):
            return
        entry = self._cache.directory(entry_id)
        files = []
        for number, name in enumerate(download.names):
            copy = SafePath(str(entry), (str(number),))
            with top.below(name).open() as source, copy.create(0o400) as target:
                safe_files.copy(source, target, os.fstat(source).st_size, self._task.check)
                files.append([name, safe_files.stamp(os.fstat(target))])
        manifest = {"boot": processes.boot_id(), "size": download.size, "files": files}
        JsonDir(entry).write("manifest.json", manifest)
        self._cache.record_use(entry_id, cache_key)


def _describe(listing: Listing, download: Download | WebDownload, top: SafePath) -> Origin:
    if isinstance(download, WebDownload):
        status = top.status()
        return {"size": status.st_size if status else 0, "version": download.etag}
    if download.names != [""]:
        return {"size": download.size, "files": len(download.names), "version": download.identity}
    (file,) = listing["files"]
    return {"size": file["size"], "digest": file["sha256"], "version": file["version"]}
