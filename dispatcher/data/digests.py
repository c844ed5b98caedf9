"""Resolves each image tag once for a submission, so that all of its jobs run the same image."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Collection, Coroutine, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from dispatcher.agent.spec import ImageSource
from dispatcher.config.data import DataSettings
from dispatcher.data import http_lookups
from dispatcher.data.blocking import Threads
from dispatcher.data.contract import DataError, Missing, Transient, Unreachable
from dispatcher.data.credentials import Credentials
from dispatcher.model.urls import ImageName
from dispatcher.store import origins
from dispatcher.store.history import History
from dispatcher.store.store import Store

T = TypeVar("T")

REGISTRY_RETRY_TIMEOUT = 20.0
"""The seconds for which a registry that is down is retried. After that the lookup is left to the
workers, which may have another route to it."""

_MAX_CACHE_ENTRIES = 4096
_MAX_LOOKUPS_AT_SUBMISSION = 256
_MAX_CONCURRENT_LOOKUPS = 16


class Lookup(NamedTuple):
    """The result of resolving a tag."""

    digest: str | None
    """The digest: empty if the image is in no registry, and None if the dispatcher could not find
    out."""
    problem: str = ""
    """Why there is no digest, as a sentence for the user."""


def _found(image: ImageName, digest: str) -> Lookup:
    return Lookup(digest, "" if digest else f"{image} is not in its registry.")


def sources_of(reference: str, digest: str | None, settings: DataSettings) -> list[ImageSource]:
    """Return the places from which a worker should try to pull an image, in order."""
    named = ImageName.parse(reference)
    return [
        {
            # Keep the user's spelling, since an engine may have a local image by that name.
            "reference": reference if source == named else str(source),
            "registry": source.registry,
            "login": settings.has_login(source.registry),
            "insecure": settings.insecure(source.registry),
        }
        for source in settings.sources(replace(named, version=digest or named.version))
    ]


@dataclass(slots=True)
class _Round:
    """One query of a registry, for all the submissions that came before it began."""

    submissions: list[str] = field(default_factory=list)
    has_begun: bool = False
    task: "asyncio.Task[dict[str, Lookup]]" = field(init=False)


class Digests:
    """Resolves tags to digests, and stores the first result for each submission and tag.

    A workflow engine makes a submission for each task. So a tag has one query at a time, and the
    submissions that come meanwhile share the next query, and its commit.

    `DataServices.configure` sets `settings` and `credentials`.
    """

    settings: DataSettings
    credentials: Credentials

    def __init__(self, store: Store, history: History) -> None:
        self._store = store
        self._history = history
        self._threads = Threads(_MAX_CONCURRENT_LOOKUPS)
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_LOOKUPS)
        self._lookups: OrderedDict[tuple[str, str], asyncio.Task[Lookup]] = OrderedDict()
        self._rounds: dict[str, _Round] = {}
        """The latest round of each tag that has one in progress."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._down_since: dict[str, float] = {}
        """When each registry began to fail, so that only the first submissions wait for one that is
        never reachable."""

    def begin(self, submission: str, names: Iterable[str]) -> None:
        """Start resolving a new submission's tags in the background.

        This is done at once, so that a push after the submission does not change what it runs.
        """
        for name in itertools.islice(names, _MAX_LOOKUPS_AT_SUBMISSION):
            self.lookup(submission, name, is_new=True)

    def lookup(self, submission: str, name: str, is_new: bool = False) -> "asyncio.Task[Lookup]":
        """Return the task that resolves this tag, and start it if need be.

        Other callers share the task, so do not cancel it.
        """
        key = submission, name
        task = self._lookups.get(key)
        if task is None or task.cancelled() or (task.done() and task.exception()):
            task = self._lookups[key] = self._spawn(self._look_up(submission, name, is_new))
        self._lookups.move_to_end(key)
        if len(self._lookups) > _MAX_CACHE_ENTRIES:
            self._lookups.popitem(last=False)
        return task

    async def resolve(self, submission: str, name: str, found: str = "") -> Lookup:
        """Wait for the submission's digest of this tag.

        `found` is a digest that a worker has pulled. It is pinned if the dispatcher could not
        resolve the tag and no other digest is pinned yet.
        """
        lookup = await asyncio.shield(self.lookup(submission, name))
        if lookup.digest is not None:
            return lookup
        if found:
            pinned = await self._threads(self._pin, [submission], name, found)
            return Lookup(pinned[submission])
        known = await self._threads(self._history.ask, origins.digest_of, submission, name)
        return Lookup(known, lookup.problem)

    def close(self) -> None:
        """Cancel the lookups in progress."""
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Ignored: the next caller starts a new lookup.

    async def _look_up(self, submission: str, name: str, is_new: bool) -> Lookup:
        image = ImageName.parse(name)
        if image.pinned:
            return Lookup(image.version)
        if not is_new:
            digest = await self._threads(self._history.ask, origins.digest_of, submission, name)
            if digest is not None:
                return _found(image, digest)
        round = self._rounds.get(name)
        if not round or round.has_begun:
            earlier, round = round, _Round()
            round.task = self._spawn(self._run_round(name, round, earlier))
            self._rounds[name] = round
        round.submissions.append(submission)
        return (await asyncio.shield(round.task))[submission]

    async def _run_round(
        self, name: str, round: _Round, earlier: _Round | None
    ) -> dict[str, Lookup]:
        image = ImageName.parse(name)
        try:
            if earlier:
                await asyncio.wait([earlier.task])
            round.has_begun = True
            try:
                digest = await self._query_with_retries(image)
            except Missing:
                digest = ""
            except DataError as error:
                return dict.fromkeys(round.submissions, Lookup(None, str(error)))
            pinned = await self._threads(self._pin, round.submissions, name, digest)
            return {submission: _found(image, each) for submission, each in pinned.items()}
        finally:
            if self._rounds.get(name) is round:
                del self._rounds[name]

    def _pin(self, submissions: Collection[str], name: str, digest: str) -> dict[str, str]:
        with self._store.writing() as db:
            return origins.pin_digest(db, submissions, name, digest)

    async def _query_with_retries(self, image: ImageName) -> str:
        while True:
            try:
                async with self._slots:
                    digest = await self._query(image)
            except (Transient, Unreachable) as error:
                if isinstance(error, Unreachable) and image.registry == "localhost":
                    raise Missing from None  # Podman gives that name to an image built here.
                since = self._down_since.setdefault(image.registry, time.monotonic())
                down_for = time.monotonic() - since
                if down_for >= REGISTRY_RETRY_TIMEOUT:
                    raise
                await asyncio.sleep(0.25 + down_for / 2)
            else:
                self._down_since.pop(image.registry, None)
                return digest

    async def _query(self, image: ImageName) -> str:
        """Look the tag up in the same registries, and in the same order, as a worker would."""
        for source in self.settings.sources(image):
            try:
                login = await self._threads(self.credentials.login, source.registry)
                return await http_lookups.digest_of(
                    source, login, self.settings.insecure(source.registry)
                )
            except DataError as error:
                failure = error
        raise failure
