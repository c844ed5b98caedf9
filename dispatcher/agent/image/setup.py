"""Gets the image that a job's setup makes, with one run of it however many attempts need that."""

from __future__ import annotations

import contextlib
import json
import os
import time

from ..base.attempt_log import AttemptLog
from ..base.cancellable_task import CancellableTask
from ..base.failures import reported_as
from ..data import cache
from ..data.cache import Cache, CacheEntry
from ..data.view import JobView
from ..engine.engines import Engine, OciEngine, SetupFailed
from ..engine.image_store import LocalImage, OciImageStore
from ..spec import AttemptSpec, Setup, Step
from .setup_container import SetupContainer
from .setup_files import SetupFiles

REPOSITORY = "localhost/dispatcher-setup"
_FAILURES = "failed-setups.json"
_SHARED_LOG_BYTES = 16 * 1024
"""How much of the end of a failed setup's output the attempts that waited for it get."""


class OwnSetupFailed(SetupFailed):
    """The job's `setup` failed through its own fault, which says nothing about the worker."""


class SetupImage:
    """Finds or makes the result of one attempt's setup."""

    def __init__(
        self,
        task: CancellableTask,
        spec: AttemptSpec,
        setup: Setup,
        engine: Engine,
        worker_cache: Cache,
        log: AttemptLog,
    ) -> None:
        if not isinstance(engine, OciEngine):
            raise SetupFailed(f"Its setup needs Docker or Podman; its worker uses {engine.name}.")
        self._task = task
        self._spec = spec
        self._setup = setup
        self._engine = engine
        self._cache = worker_cache
        self._log = log
        self._store = OciImageStore(type(engine))
        self._output = b""

    def obtain(self, base: LocalImage, inputs: JobView, undo: contextlib.ExitStack) -> LocalImage:
        """Return the result of the setup on `base`. It cannot be evicted until `undo` closes.

        `inputs` holds the job's inputs and nothing else.
        """
        setup, task, data = self._setup, self._task, self._spec.get("data")
        paths = [each["path"] for each in data["inputs"]] if data else []
        with reported_as(OwnSetupFailed, "Its setup could not begin"):
            files = SetupFiles(setup, inputs, paths, task.check)
            key = [self._engine.name, setup["user"], base.id, setup["run"], files.digest()]
        entry_id = cache.hashed_id("setup", json.dumps(key))
        with reported_as(SetupFailed, "Its setup could not be carried out"):
            undo.enter_context(self._cache.pinned(task, entry_id))
            known_failures = self._cache.read_notes(_FAILURES)
            if not (image := self._find(entry_id, base)):
                if self._cache.is_being_filled(entry_id):
                    self._log.add_remark("Waiting for another job that is running the same setup.")
                with self._cache.fill_lock(task, entry_id):
                    if not (image := self._find(entry_id, base)):
                        self._raise_new_failure(entry_id, known_failures)
                        image = self._make(entry_id, base, inputs.workdir, files, undo)
        self._cache.record_use(entry_id, setup["mark"])
        return image._replace(config=base.config)

    def _entry(self, entry_id: str) -> CacheEntry | None:
        return cache.entries(self._task.attempt_dir.home).get(entry_id)

    def _find(self, entry_id: str, base: LocalImage) -> LocalImage | None:
        """Return the result if the engine has it, and see to it that the index has its size."""
        entry = self._entry(entry_id)
        if not (entry and entry["image"]):
            return None
        image = self._store.find_setup(entry["image"][1])
        if image and entry["size"] != (size := max(1, image.size - base.size)):
            self._cache.add(entry_id, {**entry, "size": size})
            self._cache.trim(self._task)
        return image

    def _make(
        self,
        entry_id: str,
        base: LocalImage,
        workdir: str,
        files: SetupFiles,
        undo: contextlib.ExitStack,
    ) -> LocalImage:
        self._log.add_remark(f"Running setup, which sees {files.describe()}.")
        began = time.monotonic()
        container = SetupContainer(self._task, self._spec, self._engine, base)
        undo.callback(container.remove)  # A cancelled task may be abandoned before it cleans up.
        try:
            container.create(self._setup["run"], workdir, files)
            problem = container.run(self._setup, self._write)
            self._end_line()
            if problem:
                raise self._recorded_failure(entry_id, problem, files)
            container.commit(self._reserve_name(entry_id))
        finally:
            container.remove()
        if not (image := self._find(entry_id, base)):
            raise SetupFailed(f"{self._engine.name} does not have the result of its setup.")
        seconds = time.monotonic() - began
        self._log.add_remark(f"Setup took {seconds:,.0f}s. This worker keeps it for later jobs.")
        return image

    def _reserve_name(self, entry_id: str) -> str:
        """List the image in the index before it exists, so that no crash hides it from eviction.

        The name is random, so nobody can learn from it what another user has installed.
        """
        if (entry := self._entry(entry_id)) and entry["image"]:
            return entry["image"][1]
        name = f"{REPOSITORY}:{os.urandom(16).hex()}"
        here = self._store.shares_file_system(self._task.attempt_dir.home)
        image = [self._engine.name, name]
        self._cache.add(entry_id, {"size": 0, "marks": [], "image": image, "here": here})
        return name

    def _write(self, data: bytes) -> None:
        # On stderr, so that a job's stdout is the same whether or not its setup had to run.
        self._log.write("stderr", data)
        self._output = (self._output + data)[-_SHARED_LOG_BYTES:]

    def _end_line(self) -> None:
        if self._output and not self._output.endswith(b"\n"):
            self._write(b"\n")

    def _failure_id(self, entry_id: str) -> str:
        """Return the id of the setup with these limits. With others it might succeed."""
        limits = self._spec["cpus"], self._spec["memory"], self._setup["timeout"]
        return cache.hashed_id(entry_id, repr(limits))

    def _recorded_failure(self, entry_id: str, problem: str, files: SetupFiles) -> OwnSetupFailed:
        """Record a failure for the attempts that are waiting on this run, and return it."""
        message = f"Its setup {problem}."
        if problem.startswith("exited"):
            message += (
                f" Its log has the output. Setup saw {files.describe()}; if it needs more, name "
                "that in setup.files or with --setup-file, from the job's project or inputs."
            )
        note = [os.urandom(8).hex(), message, self._output.decode(errors="replace")]
        self._cache.write_note(_FAILURES, self._failure_id(entry_id), note)
        return OwnSetupFailed(message)

    def _raise_new_failure(self, entry_id: str, known_failures: dict[str, list[str]]) -> None:
        """Fail as the run did that this attempt waited for. An earlier failure is tried again."""
        failure_id = self._failure_id(entry_id)
        latest = self._cache.read_notes(_FAILURES).get(failure_id)
        if latest and latest != known_failures.get(failure_id):
            _, message, output = latest
            self._write(output.encode())
            raise OwnSetupFailed(message)


def spell_out_command(step: Step, base: LocalImage) -> None:
    """Put the entrypoint and command of `base` into the step's own words, as an engine would.

    A committed image has the setup's command in their place, which not every engine can undo.
    """
    if step["keep_entrypoint"] or not step["argv"]:
        words = step["argv"] or base.config.get("Cmd") or []
        step["argv"] = [*(base.config.get("Entrypoint") or []), *words]
        step["keep_entrypoint"] = False
    if not step["argv"]:
        raise SetupFailed(f"{step['image']} has no command of its own; give the job one.")
