"""Lists the files of one input, as the job's dependencies wrote them.

A directory may also hold stale files, from an earlier run of those dependencies. They are left out
of the listing, and are never deleted.
"""

import fnmatch
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from dispatcher.agent.rpc import published_mode
from dispatcher.data.blocking import Threads, map_concurrently
from dispatcher.data.contract import DataError, Entry
from dispatcher.data.storage import Storage
from dispatcher.model import arrays
from dispatcher.model.data import Input, Output, OutputFile, bare, is_pattern
from dispatcher.model.spec import JobSpec
from dispatcher.model.units import count
from dispatcher.model.urls import Place, parse_url
from dispatcher.store import publications
from dispatcher.store.history import History
from dispatcher.store.publications import GateId, Publication
from dispatcher.store.work import Work

_ANY = "ANY_PARAMETER"
"""A marker that replaces an array's placeholders while a URL is parsed."""


class InputListing(NamedTuple):
    """The files that a job gets for one input."""

    entries: list[Entry]
    note: str | None = None
    """A line for the job's log, if stale files were left out."""


@dataclass(frozen=True, slots=True)
class _OutputScope:
    """The URLs at which one declared output may put files."""

    root: str
    """The output's URL, without a final slash."""
    path: re.Pattern[str]
    """Matches the output's path, in any job of its array."""
    single_file: re.Pattern[str] | None
    """Matches the output's URL if it is one file. None if it must be a directory."""
    many_files: re.Pattern[str]
    """Matches the URLs of the output's files if it is a directory or a pattern."""
    is_shared: bool
    """Whether the output's job also reads there, so that a file which no job has published is the
    user's own."""

    @classmethod
    def of(cls, output: Output, inputs: Sequence[str]) -> "_OutputScope":
        """Return the scope of an output, given the input URLs of its job."""
        root = bare(str(parse_url(output.url)))
        name = posixpath.basename(bare(output.path))
        names = ".*"
        if output.is_pattern and "**" not in name:
            if is_pattern(name):
                # `translate` wraps its expression in a group and anchors it. Drop the anchor.
                glob = fnmatch.translate(name.replace(_ANY, "*"))
                name_regex = glob[: glob.rindex(")") + 1]
            else:
                name_regex = _regex(name)
            names = f"(.*/)?{name_regex}(/.*)?"
        is_directory = output.is_pattern or output.path.endswith("/")
        single = None if is_directory else re.compile(_regex(str(output.destination(""))))
        many = re.compile(f"{_regex(root)}/{names}", re.DOTALL)
        is_shared = any(f"{url}/".startswith(f"{root}/") for url in inputs)
        return cls(root, re.compile(_regex(bare(output.path))), single, many, is_shared)

    def is_stale(
        self, url: str, input: str, written: Sequence[OutputFile], earlier: OutputFile | None
    ) -> bool:
        """Return whether the file at `url` is left from an earlier run of this output.

        The file is under `input`, and no dependency wrote it this time. `written` holds the files
        there that this output did write, and `earlier` is the file's last publication, if it has
        one.
        """
        if (
            self.single_file
            and self.single_file.fullmatch(url)
            and _ANY not in self.single_file.pattern
        ):
            return True
        is_directory = not self.single_file or any(f.name or f.is_directory for f in written[:1])
        fits = self.many_files.fullmatch(url) or (
            self.single_file and self.single_file.fullmatch(url)
        )
        is_what_is_read = written or f"{self.root}/".startswith(f"{input}/")
        is_its_own = _ANY not in self.root and not self.is_shared
        if fits and is_directory and is_what_is_read and is_its_own:
            return True
        return bool(fits and earlier and self.path.fullmatch(earlier.output))


def _regex(text: str) -> str:
    """Return a regular expression for the text, in which `_ANY` matches within one path segment."""
    return f"(?#{_ANY})[^/]*".join(map(re.escape, text.split(_ANY)))


class Inputs:
    """Lists inputs, and checks them against what each job's dependencies published."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._scopes = lru_cache(64)(self._read_scopes)

    async def listing(
        self, threads: Threads, storage: Storage, work: Work, input: Input, hashed: bool
    ) -> InputListing:
        """List an input's files, without the stale ones.

        `hashed` asks for each one's SHA-256. Raises `DataError` if a file that a dependency wrote
        has changed or gone.
        """
        place = parse_url(input.url or "")
        gate = None if input.as_it_is else work.gate
        entries = await storage.listing(threads, place, hashed)
        published = await threads(self._history.ask, publications.within, str(place), gate)
        written = {p.file.url: p for p in published if p.by_parent}
        found = {str(place.below(entry.name)): entry for entry in entries}

        async def verify(publication: Publication) -> None:
            url = publication.file.url
            found[url] = await threads(self._as_published, storage, publication, found.get(url))

        await map_concurrently(verify, [p for p in written.values() if not p.file.is_directory])
        stale = await threads(self._stale_urls, place, gate, found, published) if gate else []
        if stale and not found[stale[0]].name:
            raise DataError(
                f"{place} is left from an earlier run: no job that this one waits for wrote it. "
                "To read it all the same, give the input as_it_is: true."
            )
        for url in stale:
            del found[url]
        for _, file, _ in published:
            entry = found.get(file.url)
            if entry and _is_same(entry, file):
                found[file.url] = _with_attributes(entry, file)
        return InputListing(list(found.values()), _note(input, place, stale))

    def _as_published(
        self, storage: Storage, publication: Publication, entry: Entry | None
    ) -> Entry:
        """Return the entry with its published SHA-256, or raise if the file has changed or gone."""
        file = publication.file
        if entry and not entry.sha256 and _is_same(entry, file):
            return replace(entry, sha256=file.sha256)
        current = entry
        if entry and not entry.sha256:
            current = storage.find(parse_url(file.url), hashed=True)
        if not (entry and current and current.sha256 == file.sha256):
            what = "changed" if current else "gone"
            raise DataError(
                f"{file.url} has {what} since job {publication.job} wrote it. "
                "Run that job again, or give the input as_it_is: true."
            )
        return replace(entry, sha256=file.sha256)

    def _stale_urls(
        self, place: Place, gate: GateId, found: dict[str, Entry], published: list[Publication]
    ) -> list[str]:
        written = {bare(p.file.url): p.file for p in published if p.by_parent}
        others = [url for url in found if url not in written]
        if not others:
            return []
        earlier = {bare(p.file.url): p.file for p in published}
        by_output = {file.output: file for file in written.values()}
        stale: dict[str, None] = {}
        for scope in self._scopes(gate):
            its_files = [file for path, file in by_output.items() if scope.path.fullmatch(path)]
            for url in others:
                if scope.is_stale(url, bare(str(place)), its_files, earlier.get(url)):
                    stale[url] = None
        return list(stale)

    def _read_scopes(self, gate: GateId) -> list[_OutputScope]:
        stored = self._history.ask(publications.specs_of_parents, gate)
        scopes = (scope for spec, is_array in stored for scope in _scopes_of(spec, is_array))
        return list(dict.fromkeys(scopes))


def _scopes_of(stored: str, is_array: bool) -> Iterator[_OutputScope]:
    spec = JobSpec.from_stored(stored)
    urls = (arrays.fill_with(i.url, _ANY) if is_array else i.url for i in spec.inputs if i.url)
    inputs = [str(parse_url(url)) for url in urls]
    for output in (each for each in spec.outputs if each.url):
        changes: dict[str, str | None] = {"path_prefix": None}
        if is_array:
            changes["path"] = arrays.fill_with(output.path, _ANY)
            changes["url"] = arrays.fill_with(output.url, _ANY)
        yield _OutputScope.of(output.model_copy(update=changes), inputs)


def _is_same(entry: Entry, file: OutputFile) -> bool:
    """Return whether the entry is the published file, as far as can be told without reading it."""
    if entry.size != file.size:
        return False
    if file.tag:
        return entry.tag == file.tag
    return bool(entry.mtime and file.mtime and abs(entry.mtime - file.mtime) < 1e-5)


def _with_attributes(entry: Entry, file: OutputFile) -> Entry:
    """Return the entry with the mode and time that its job left.

    S3 keeps neither, and a file root keeps only part of a mode.
    """
    if file.mode is None or entry.is_directory:
        return entry
    if entry.mode is not None and entry.mode & 0o777 != published_mode(file.mode):
        return entry  # Someone has changed it since.
    return replace(entry, mode=file.mode, mtime=file.mtime)


def _note(input: Input, place: Place, stale: list[str]) -> str | None:
    if not stale:
        return None
    return (
        f"The input {input.path} lacks {count(len(stale), 'file')} of {place}, such as "
        f"{stale[0]}, since no job that this one waited for wrote them. "
        "With as_it_is: true it would have them."
    )
