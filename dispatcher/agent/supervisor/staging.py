"""Stages all that an attempt needs around its steps: images, inputs, secrets and uploads."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ..base import scratch
from ..base.attempt_dir import AttemptDir
from ..base.attempt_log import AttemptLog
from ..base.cancellable_task import CancellableTask
from ..base.failures import reported_as
from ..base.safe_files import SafePath
from ..data import credentials, early_inputs, layout, outputs, volumes
from ..data.cache import Cache
from ..data.checkpoints import Checkpoints
from ..data.gang_checkpoints import GangCheckpoints
from ..data.http_client import HttpClient
from ..data.inputs import Inputs
from ..data.layout import NO_DATA, StepContext
from ..data.old_files import OldFiles, PlacedFile, find_old_files
from ..data.view import JobView, is_within
from ..engine import cleanup
from ..engine.engines import Engine, OciEngine, SetupFailed
from ..engine.image_store import LocalImage
from ..engine.ownership import ContainerUser, Ownership
from ..image import image_files, tags
from ..image.image_files import ContentSize, ImageFiles
from ..image.pull import ImagePull
from ..image.setup import SetupImage, spell_out_command
from ..protocol import Origin, Result
from ..spec import AttemptSpec, Data, Setup, Step
from .background_writers import BackgroundWriters


class AttemptStaging:
    """One attempt's images, files and credentials, from preparing them to removing them."""

    def __init__(self, attempt_dir: AttemptDir, spec: AttemptSpec, log: AttemptLog) -> None:
        self._attempt_dir = attempt_dir
        self._spec = spec
        self._data = spec.get("data") or NO_DATA
        self._log = log
        self._cleanups = contextlib.ExitStack()
        self._role: credentials.AwsRole | None = None
        self._checkpoint_task: CancellableTask | None = None
        self._role_task: CancellableTask | None = None
        self._ownership: Ownership | None = None
        self._origins: list[Origin] = []
        self._early_inputs: JobView | None = None
        self._placed: dict[str, PlacedFile] = {}
        self._preexisting: dict[str, OldFiles] = {}
        self.context = StepContext(spec)
        self.checkpoints: Checkpoints | None = None
        self.image: list[str] | None = None
        """An engine's name and an image's, for helper containers that access the job's files."""

    @property
    def _scratch(self) -> Path:
        return self._attempt_dir.path / "scratch"

    def prepare(self, task: CancellableTask, engine: Engine | None) -> None:
        """Pull the images, run the setup, lay out the job's directories, and place its data."""
        volumes.require(self._data["volumes"])
        if self._data["outputs"] or self._data["checkpoint"]:
            outputs.check_destinations(task)
        with reported_as(SetupFailed, "Its directory could not be prepared"):
            self._scratch.mkdir(exist_ok=True)
            cache = Cache(self._attempt_dir, self._spec)
            with cache.reserving(task, 0):
                self.context.view = view = self._lay_out(task, engine, cache)
            self._stage_data(task, view, cache)
        self._attempt_dir.try_write("origins.json", self._origins)

    def free_disk_space(self, task: CancellableTask, image: str) -> None:
        """Evict from the cache, after a container of `image` could not start on a full disk."""
        ImagePull(task, self._spec, Cache(self._attempt_dir, self._spec), image).free_disk()

    def start_background_tasks(self) -> None:
        """Start what runs alongside the steps: periodic checkpoints, and renewing the AWS role."""
        if self.checkpoints:
            self._checkpoint_task = CancellableTask(self._attempt_dir).start(
                self.checkpoints.keep_saving
            )
        if self._role:
            self._role_task = CancellableTask(self._attempt_dir).start(self._role.keep_renewing)

    def background_writers(self) -> BackgroundWriters:
        """Return a new watcher for a step's leftover processes that still write its outputs."""
        view = self.context.view
        directories = layout.directories_on_host(view, self._data["outputs"]) if view else ()
        return BackgroundWriters(directories, self._log.add_remark)

    def end_periodic_saves(self) -> None:
        """Start no more periodic checkpoints. A save that is in progress goes on."""
        if self.checkpoints:
            self.checkpoints.stop_periodic_saves()

    def start_final_save(self, exit_code: int | None) -> CancellableTask | None:
        """Start saving the final checkpoint, and return the task, or None if the job has none.

        If the job may have left its files half written, return the periodic task instead, since it
        may have a save in progress.
        """
        if not (self.checkpoints and self._checkpoint_task):
            return None
        if exit_code is None or not self.checkpoints.is_consistent_after(exit_code):
            return self._checkpoint_task
        self._checkpoint_task.cancel_and_join()
        return CancellableTask(self._attempt_dir).start(self.checkpoints.save)

    def last_part_tasks(
        self, exit_code: int | None, is_progress: bool
    ) -> Iterator[CancellableTask]:
        """Yield the tasks by which a rank leaves its last part. Each must end before the next.

        `exit_code` is None if the job ended in a way that may have left files half written.
        """
        checkpoints, periodic = self.checkpoints, self._checkpoint_task
        if not (isinstance(checkpoints, GangCheckpoints) and periodic):
            return
        is_consistent = exit_code is not None and checkpoints.is_consistent_after(exit_code)
        if not is_consistent:
            yield periodic
        periodic.cancel_and_join()
        yield CancellableTask(self._attempt_dir).start(
            lambda task: checkpoints.leave(task, is_consistent, is_progress)
        )

    def start_ownership_transfer(self, step: Step) -> CancellableTask | None:
        """Start giving the job's files to this step's user. Returns None if that is not needed."""
        ownership = self._ownership
        user = self.context.users.get(step["image"] or "")
        if not (ownership and user and self.image) or ownership.is_owned_by(user):
            return None
        image = self.image[1]
        return CancellableTask(self._attempt_dir).start(lambda _: ownership.chown_to(user, image))

    def start_upload(self, result: Result, timeout: float) -> CancellableTask | None:
        """Start the uploads that this result calls for, or return None if there are none.

        The task's own result is the attempt's result, amended by how the uploads went.
        """
        view = self.context.view
        is_attended = bool(self._spec.get("idle_timeout"))
        own = [each for each in self._data["outputs"] if not each.get("is_for_peer")]
        to_upload = outputs.outputs_to_upload(own, result, is_attended)
        if not view or not to_upload:
            return None
        self._attempt_dir.try_write("uploading", time.time())
        remedies = [
            functools.partial(remedy, self.image, self._scratch)
            for remedy in (cleanup.restore_ownership, cleanup.grant_access)
        ]

        def upload(task: CancellableTask) -> Result:
            output_upload = outputs.OutputUpload(
                task, view, self._preexisting, remedies, self._log.add_remark
            )
            return output_upload.upload(to_upload, result, timeout)

        return CancellableTask(self._attempt_dir).start(upload)

    def close(self) -> None:
        """Stop the background tasks, remove the job's files, and release what staging held."""
        try:
            for task in filter(None, (self._checkpoint_task, self._role_task)):
                task.cancel_and_join()
            if self.context.view or self.image or not scratch.set_aside(self._attempt_dir):
                cleanup.remove_scratch(self._attempt_dir, self.image)
        finally:
            self._cleanups.close()

    def _lay_out(self, task: CancellableTask, engine: Engine | None, cache: Cache) -> JobView:
        """Obtain the images, and decide where each of the job's paths lies on the worker."""
        steps = self._spec["steps"]
        first_steps: dict[str, int] = {}
        for index, step in enumerate(steps):
            if step["image"]:
                first_steps.setdefault(step["image"], index)
        if not first_steps or not engine:
            return layout.on_host(self._scratch, steps[0])
        tags.resolve(task, self._spec, cache)
        with contextlib.ExitStack() as readers:
            files: dict[str, ImageFiles] = {}

            def read(name: str) -> ImageFiles:
                image = self.context.images[name]
                files[name] = image_files.files_of(task, engine, image, cache, first_steps[name])
                readers.callback(files[name].close)
                return files[name]

            for name in first_steps:
                self._obtain(task, engine, cache, name)
                reader = read(name)
                if user := self._imposed_user(engine) or reader.user():
                    self.context.users[name] = user
            first = steps[min(first_steps.values())]
            if setup := self._spec.get("setup"):
                files[setup["image"]].close()
                self._set_up(task, engine, cache, setup, layout.workdir_of(first, self.context))
                read(setup["image"])

            @functools.cache
            def is_small(directory: str) -> bool:
                """Return whether the first image has little there, and the others nothing.

                A mount gets the first image's files, and would hide those of the others.
                """
                first, *others = (each.content_size(directory) for each in files.values())
                return first < ContentSize.MUCH and not any(others)

            view, covering = layout.in_container(self._scratch, first, self.context, is_small)
            first_name, *later_names = files
            for name in later_names:
                reader = files[name]
                _refuse_to_hide(name, self.context.images[name], reader, covering, self._data)
            for path in covering:
                files[first_name].copy(path, view.roots[path])
            if setup and setup["image"] != first_name and view.workdir in covering:
                files[setup["image"]].copy(view.workdir, view.roots[view.workdir])
        for step in steps:
            if setup and step["image"] == setup["image"]:
                spell_out_command(step, self.context.images[setup["image"]])
        self._ownership = Ownership(engine, self._scratch, list(view.roots.values()))
        return view

    def _set_up(
        self, task: CancellableTask, engine: Engine, cache: Cache, setup: Setup, workdir: str
    ) -> None:
        """Fetch the inputs, and put the result of the job's setup in place of its image."""
        name = setup["image"]
        setup_image = SetupImage(task, self._spec, setup, engine, cache, self._log)
        self._early_inputs = view = early_inputs.empty_view(self._scratch, workdir)
        with contextlib.closing(HttpClient(task)) as http_client:
            self._place_inputs(task, http_client, view, cache)
        images = self.context.images
        images[name] = setup_image.obtain(images[name], view, self._cleanups)
        # Evicting the image before the result that is built on it would free nothing.
        ImagePull(task, self._spec, cache, name).record_use()

    def _place_inputs(
        self, task: CancellableTask, http_client: HttpClient, view: JobView, cache: Cache
    ) -> None:
        inputs = Inputs(task, http_client, view, cache, self._log.add_remark)
        self._origins += inputs.place(self._data["inputs"])
        self._placed = inputs.placed

    def _imposed_user(self, engine: Engine) -> ContainerUser | None:
        user = self._spec.get("user")
        can_change = isinstance(engine, OciEngine) or os.geteuid() == 0
        return ContainerUser(user["uid"], user["gid"]) if user and can_change else None

    def _obtain(self, task: CancellableTask, engine: Engine, cache: Cache, name: str) -> None:
        pull = ImagePull(task, self._spec, cache, name, engine.storage)
        self.context.images[name] = image = pull.obtain(self._cleanups)
        # An engine also finds an image by its id, its digest, or the end of its name.
        image_spec = self._spec.get("images", {}).get(name)
        closed = image_spec.get("closed_registries", ()) if image_spec else ()
        if image.registries and image.registries <= set(closed):
            raise SetupFailed(
                f"On its worker {name} stands for an image from {min(image.registries)}, "
                "whose login the job's user may not use."
            )
        version = image.id if isinstance(engine, OciEngine) else None
        digest = pull.digest
        self._origins.append({"kind": "image", "name": name, "digest": digest, "version": version})
        if not self.image:
            self.image = [engine.name, image.name]
            self._attempt_dir.try_write("image.json", self.image)

    def _stage_data(self, task: CancellableTask, view: JobView, cache: Cache) -> None:
        data = self._data
        if data is NO_DATA:
            return
        for volume in data["volumes"]:
            self.context.mounts.append(volumes.attach(volume, view, self._cleanups))
        with contextlib.closing(HttpClient(task)) as http_client:
            if self._early_inputs:
                early_inputs.move(self._early_inputs, view, task.check)
            else:
                self._place_inputs(task, http_client, view, cache)
            layout.make_directories(view, data)
            self._preexisting = find_old_files(view, data, self._placed, task.check)
            self._placed = {}
            if checkpoint := data["checkpoint"]:
                gang = self._spec.get("gang")
                kind = functools.partial(GangCheckpoints, gang["rank"]) if gang else Checkpoints
                self.checkpoints = kind(
                    checkpoint,
                    view,
                    str(self._scratch),
                    self._log.add_remark,
                    self._grant_read_access,
                )
                if checkpoint["restore"]:
                    origin = self.checkpoints.restore(task, http_client, cache)
                    if origin:
                        self._origins.append(origin)
        if data["secrets"]:
            self._record_secret_files(view)
            secrets = data["secrets"]
            credentials.install_secrets(
                task, secrets, view, self.context, self._log, self._cleanups
            )
        if data["aws_role"]:
            self._role = credentials.AwsRole(self._scratch, self._log)
            self._role.install(task, self.context, view.on_host)
        if self.checkpoints:
            self.checkpoints.note_start(task)

    def _record_secret_files(self, view: JobView) -> None:
        """Record secret files in a workdir on the host, which must go even if this process dies."""
        if view.on_host:
            safe_paths = [view.find(s["path"]) for s in self._data["secrets"] if s["path"]]
            ours = [safe_path for safe_path in safe_paths if not safe_path.status()]
            self._attempt_dir.try_write(
                "strays.json", [[safe_path.root, safe_path.names] for safe_path in ours]
            )

    def _grant_read_access(self, safe_path: SafePath) -> bool:
        # Only the mount itself is given to the engine: the job could swap anything below it.
        mount, *below = safe_path.names or ("",)
        return cleanup.grant_access(self.image, self._scratch / mount, "/".join(below), "a+rX")


def _refuse_to_hide(
    name: str, image: LocalImage, files: ImageFiles, covering: list[str], data: Data
) -> None:
    """Raise `SetupFailed` if a shared directory would hide the workdir of a later step's image.

    That step would run the first image's programs in place of its own.
    """
    hidden = [path for path in covering if is_within(image.workdir, path)]
    if set(hidden).difference(data.get("writable", ())) and files.content_size(image.workdir):
        raise SetupFailed(
            f"The steps share {hidden[0]}, which would hide the files that {name} has there; "
            "give the job a workdir such as /work, and its data paths outside that directory."
        )
