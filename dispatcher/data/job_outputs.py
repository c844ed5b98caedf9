"""Lists an input that is another job's output: exactly the files that that job has published."""

import json
import posixpath
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from dispatcher.agent.rpc import MAX_FILES
from dispatcher.data.blocking import Threads, map_concurrently
from dispatcher.data.contract import DataError, Entry
from dispatcher.data.storage import Storage
from dispatcher.model.data import Input, OutputFile, bare
from dispatcher.model.units import quote
from dispatcher.model.urls import parse_url
from dispatcher.store import needs, pins
from dispatcher.store.history import History
from dispatcher.store.needs import Parent
from dispatcher.store.publications import GateId
from dispatcher.store.work import Work

_NAMES_SHOWN = 5


class TakenFile(NamedTuple):
    """One file of such an input: its name below the input's path, and its published record."""

    name: str
    file: OutputFile
    job: str


class _Parents(NamedTuple):
    """The jobs that a gate waits for, by each word that stands for them."""

    by_id: dict[str, Parent]
    by_name: dict[str, list[Parent]]
    by_array: dict[str, list[Parent]]
    """The jobs of each array, by its name as it was written."""


def published_paths(history: History, job: str) -> list[tuple[str, OutputFile]]:
    """Return each file that the job has published, after its path in the job. This blocks."""
    declared = {bare(output.path): output for output in history.work_of_job(job).spec.outputs}
    return [(declared[f.output].path_of(f.name), f) for f in history.ask(pins.outputs_of, job)]


class JobOutputs:
    """Finds the files for `inputs` that have a `job`."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._parents = lru_cache(16)(self._read_parents)

    async def entries(
        self, threads: Threads, storage: Storage, work: Work, input: Input
    ) -> list[Entry]:
        """List the input's files. Each version starts with the file's URL and a line break.

        Raises `DataError` if a file has changed or gone since its job wrote it.
        """

        def entry_of(taken: TakenFile) -> Entry:
            name, file, job = taken
            if file.is_directory:
                return Entry.directory(name)
            if (entry := storage.find_matching(parse_url(file.url), file.sha256)) is None:
                what = "is no longer kept" if file.is_kept else "has changed or gone"
                raise DataError(f"{file.url} {what} since job {job} wrote it. Run that job again.")
            version = f"{file.url}\n{entry.version}"
            return replace(entry, name=name, version=version, mode=file.mode, mtime=file.mtime)

        taken = await threads(self.files, work, input)
        return await map_concurrently(lambda each: threads(entry_of, each), taken)

    def files(self, work: Work, input: Input) -> list[TakenFile]:
        """Return the published files that the input stands for. This blocks."""
        word, wanted = input.job or "", posixpath.normpath(input.output or ".")
        jobs, is_array = self._jobs_named(work, word)
        found = []
        for job in jobs:
            folder = json.loads(job.element or "{}")["index"] if is_array else ""
            for name, file in self._below(job, wanted):
                if not name and (folder or input.path.endswith("/")) and not file.is_directory:
                    found.append(
                        TakenFile(_joined(folder, posixpath.basename(wanted)), file, job.id)
                    )
                else:
                    found.append(TakenFile(_joined(folder, name), file, job.id))
            if len(found) > MAX_FILES:
                raise DataError(f"The outputs of {word} are over {MAX_FILES:,} files; pack them.")
        if not found:
            raise DataError(f"No job of {quote(word)} has published {wanted}.")
        return found

    def _below(self, job: Parent, wanted: str) -> list[tuple[str, OutputFile]]:
        """Return the job's files at or below a path, each after its name relative to that path."""
        published = dict(published_paths(self._history, job.id))
        prefix = "" if wanted == "." else f"{wanted}/"
        found = [
            ("" if path == wanted else path.removeprefix(prefix).lstrip("/"), file)
            for path, file in published.items()
            if path == wanted or path.startswith(prefix)
        ]
        if not found and job.state == "succeeded":
            has = ", ".join(list(published)[:_NAMES_SHOWN]) or "nothing"
            more = " and more" if len(published) > _NAMES_SHOWN else ""
            raise DataError(f"Job {job.id} has not published {wanted}; it has {has}{more}.")
        return found

    def _jobs_named(self, work: Work, word: str) -> tuple[list[Parent], bool]:
        """Return the awaited jobs that a word stands for, and whether it names a whole array."""
        parents = self._parents(work.gate) if work.gate else _Parents({}, {}, {})
        if word in parents.by_id:
            return [parents.by_id[word]], False
        is_array = word in parents.by_array
        jobs = parents.by_array.get(word) or parents.by_name.get(word)
        if not jobs:  # A rerun waits for the rerun of the job that it names.
            reruns = self._history.ask(needs.reruns_of, word) & parents.by_id.keys()
            jobs = [parents.by_id[id] for id in reruns]
        if not jobs:
            raise DataError(f"It takes the output of {quote(word)}, which has not succeeded.")
        indexes = {json.loads(job.element or "{}").get("index") for job in jobs}
        if len(jobs) > 1 and not (is_array and len(indexes) == len(jobs)):
            raise DataError(f"Several jobs are named {quote(word)}; give each a name of its own.")
        return jobs, is_array

    def _read_parents(self, gate: GateId) -> _Parents:
        found = _Parents({}, {}, {})
        written: dict[tuple[str, int], str | None] = {}
        for parent in self._history.ask(needs.parents, gate):
            found.by_id[parent.id] = parent
            if parent.name:
                found.by_name.setdefault(parent.name, []).append(parent)
            if parent.name and parent.element:
                entry = parent.submission, parent.entry
                if entry not in written:
                    written[entry] = self._history.ask(needs.name_as_written, *entry)
                found.by_array.setdefault(written[entry] or "", []).append(parent)
        return found


def _joined(folder: str, name: str) -> str:
    return "/".join(filter(None, (folder, name)))
