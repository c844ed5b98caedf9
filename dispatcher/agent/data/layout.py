"""Decides which of a job's paths are backed by directories on the worker, and creates those."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..base.failures import Failure, reported_as
from ..base.safe_files import SafePath
from ..engine.engines import Mount, SetupFailed
from ..engine.image_store import LocalImage
from ..engine.ownership import ContainerUser
from ..gpu.allocation import GpuAllocation
from ..spec import AttemptSpec, Data, Output, Step
from . import default_env
from .view import JobView, is_within

DEFAULT_WORKDIR = "/work"
NO_DATA: Data = {
    "inputs": [],
    "outputs": [],
    "writable": [],
    "volumes": [],
    "secrets": [],
    "checkpoint": None,
    "aws_role": False,
}
_ANY_USER = 0o777
"""The mode of mounted directories, since an image may run as any user.

On the worker, the agent's own directory keeps other users out.
"""
_MOST_MOUNTS = 4000
"""The most mounts per job. Each is an argument to the engine, and Linux limits their total size."""
_SYSTEM_DIRECTORIES = (
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/usr",
)
"""Directories that are never mounted over merely to let a job write next to an input."""
_SHARED_WITH_THE_ENGINE = ("/", "/home", "/var")


@dataclass
class StepContext:
    """What staging has prepared for all of an attempt's steps: images, mounts, variables, GPUs."""

    spec: AttemptSpec
    images: dict[str, LocalImage] = field(default_factory=dict)
    """The pulled images, by the names that the steps use."""
    users: dict[str, ContainerUser] = field(default_factory=dict)
    """The user that each image runs as, by the same names, if the engine can switch users."""
    mounts: list[Mount] = field(default_factory=list)
    workdir: str | None = None
    """The workdir for a step that has an image and names no workdir of its own."""
    env: dict[str, str] = field(default_factory=dict)
    secret_env: dict[str, str] = field(default_factory=dict)
    view: JobView | None = None
    gpus: GpuAllocation = field(default_factory=GpuAllocation)

    def is_unprivileged(self, step: Step) -> bool:
        """Return whether the step's container is known to run as a user other than root."""
        user = self.users.get(step["image"] or "")
        return user is not None and user.uid != 0

    def make_workdir(self, workdir: str | None) -> None:
        """Create `workdir` if it lies within a mount. Elsewhere the engine creates it."""
        if self.view and workdir:
            with contextlib.suppress(Failure, OSError):
                self.view.find(workdir).make_directory()

    def environment(self, step: Step) -> dict[str, str]:
        """Return the step's variables with their defaults, omitting any that a secret overrides."""
        env_vars = {**self.env, **step["env"]}
        of_image = self.images[step["image"]].env if step["image"] else {}
        env_vars.update(
            default_env.defaults(self.spec, {**of_image, **self.secret_env, **env_vars})
        )
        return {name: value for name, value in env_vars.items() if name not in self.secret_env}


def uses_nextflow_syntax(output: Output) -> bool:
    """Return whether the output's path is a Nextflow glob, with Java's wildcard rules."""
    return output.get("syntax") == "nextflow"


def split_pattern(output: Output) -> tuple[str, list[str]]:
    """Split an output's path into the directory before any wildcard, and the remaining names.

    A path without wildcards is returned whole, with no names.
    """
    wildcard = r"[*?[{\\]" if uses_nextflow_syntax(output) else r"[*?]|\[.+\]"
    names = output["path"].split("/")
    for index, name in enumerate(names):
        if re.search(wildcard, name) and output.get("syntax") != "plain":
            if index == 0:
                return ".", names
            return "/".join(names[:index]) or "/", names[index:]
    return output["path"], []


def _directory_of(output: Output) -> str:
    """Return the directory that must exist for this output before the job starts."""
    start, wildcards = split_pattern(output)
    if wildcards or output["directory"]:
        return start
    return posixpath.dirname(start) or "."


def _streams(
    spec: AttemptSpec, *names: Literal["stdin", "stdout", "stderr", "exit_code_file"]
) -> list[str]:
    return [path for step in spec["steps"] for name in names if (path := step.get(name))]


def _paths(spec: AttemptSpec, data: Data) -> tuple[list[str], list[str]]:
    """Return the paths of inputs, outputs and streams, and then the job's other paths."""
    others = [secret["path"] for secret in data["secrets"] if secret["path"]]
    others += [volume["target"] for volume in data["volumes"]]
    if data["checkpoint"]:
        others.append(data["checkpoint"]["path"])
    others += [*spec["mounts"], *data.get("writable", ())]
    files = [i["path"] for i in data["inputs"]] + [o["path"] for o in data["outputs"]]
    return files + _streams(spec, "stdin", "stdout", "stderr", "exit_code_file"), others


def on_host(scratch: Path, step: Step) -> JobView:
    """Return the view for a job without a container: its scratch home and its workdir."""
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    workdir = os.path.realpath(step["workdir"] or home)
    if not os.access(f"{workdir}/.", os.X_OK):
        raise SetupFailed(f"Its workdir, {step['workdir']}, cannot be entered on the worker.")
    roots = {path: SafePath(path) for path in (os.path.realpath(home), workdir)}
    view = JobView(workdir, roots, on_host=True)
    view.has_host_workdir = bool(step["workdir"])
    return view


def in_container(
    scratch: Path, step: Step, context: StepContext, is_small: Callable[[str], bool]
) -> tuple[JobView, list[str]]:
    """Choose and create a container job's mounts, and add them to `context`.

    Return the job's view, and the mounted directories that would hide files of the image. `step` is
    the first step with an image, and `is_small` says whether a directory of that image is cheap to
    copy.
    """
    spec = context.spec
    data = spec.get("data") or NO_DATA
    view, directories = _with_workdir(step, context)
    directories |= _directories_of_data(view, data)
    shared = set(map(view.absolute, spec["mounts"]))
    inputs = [view.absolute(each["path"]) for each in data["inputs"]]
    placed = {*inputs, *(view.absolute(s["path"]) for s in data["secrets"] if s["path"])}
    stdins = map(view.absolute, _streams(spec, "stdin"))
    read = [path for path in stdins if not _is_within_any(path, placed)]
    read += map(view.absolute, _streams(spec, "exit_code_file"))
    written = [*map(view.absolute, _streams(spec, "stdout", "stderr"))]
    directories.update({*map(posixpath.dirname, read + written)} - {"/"})

    volumes = {view.absolute(volume["target"]) for volume in data["volumes"]}
    extra_mounts = _ExtraMounts(directories, shared, volumes | placed, is_small)
    for each in spec["steps"]:
        if context.is_unprivileged(each):  # The image's workdir may be root's, or missing.
            extra_mounts.add(posixpath.normpath(each["workdir"] or view.workdir))
    for path in inputs:
        extra_mounts.add_around(path)
    # At an image's VOLUME paths, the engine would hide the job's files behind a volume of its own.
    declared = {view.absolute(path) for image in context.images.values() for path in image.volumes}
    nested = {path for path in declared if not _is_within_any(path, volumes)}

    # An outer path sorts before those within it, and so absorbs them.
    for path in sorted({*directories, *shared, *placed, *written, *nested}):
        outer = view.safe_path_if_own(path)
        if path in nested and outer:
            outer.make_directory()
            if _is_within_any(path, shared):
                shared.add(path)
            else:
                directories.add(path)
        elif path in nested and path not in (*directories, *shared, *placed, *written):
            continue
        _check_mountable(path, view, data)
        if not outer or path in nested:
            safe_path = _mount(scratch, path, view, context)
            if path in directories or path in shared:
                safe_path.make_directory()
            elif path in written:
                # For an earlier step, the engine would create a missing source as a directory.
                with safe_path.create():
                    pass
    for path in shared:
        view.safe_path(path).make_directory()
    return view, [path for path in view.roots if path in directories and path not in shared]


def workdir_of(step: Step, context: StepContext) -> str:
    """Return the workdir that `in_container` will give the job."""
    return _with_workdir(step, context)[0].workdir


def _with_workdir(step: Step, context: StepContext) -> tuple[JobView, set[str]]:
    """Return a view with the job's workdir, and a set holding the workdir if it needs a mount."""
    files, others = _paths(context.spec, context.spec.get("data") or NO_DATA)
    has_relative_files = any(not path.startswith("/") for path in files)
    has_relative_others = any(not path.startswith("/") for path in others)
    of_image = context.images[step["image"] or ""].workdir
    named_workdir = step["workdir"] or (of_image if of_image.strip("/") else None)
    # An image's own command may count on starting in /.
    needs_writable_workdir = (
        context.is_unprivileged(step) and step["argv"] and not step["keep_entrypoint"]
    )
    needs_workdir = (
        has_relative_files
        or has_relative_others
        or bool(needs_writable_workdir and not named_workdir)
    )
    workdir = named_workdir or (DEFAULT_WORKDIR if needs_workdir else "/")
    view = JobView(posixpath.normpath(posixpath.join("/", workdir)), {}, on_host=False)
    context.workdir = view.workdir if needs_workdir else None
    if has_relative_files or (needs_workdir and not named_workdir):
        return view, {view.workdir} - {"/"}
    return view, set()


def _directories_of_data(view: JobView, data: Data) -> set[str]:
    directories = set(map(view.absolute, data.get("writable", ())))
    for output in data["outputs"]:
        directory = view.absolute(_directory_of(output))
        if directory == "/" and not split_pattern(output)[1]:
            directory = view.absolute(output["path"])
        directories.add(directory)
    if data["checkpoint"]:
        directories.add(view.absolute(data["checkpoint"]["path"]))
    return directories


def _ancestors_and_self(path: str) -> list[str]:
    """Return the directories above `path`, outermost first and without /, and then `path`."""
    names = path.strip("/").split("/")
    return ["/" + "/".join(names[: depth + 1]) for depth in range(len(names))]


def _is_within_any(path: str, directories: Collection[str]) -> bool:
    return any(each in directories for each in _ancestors_and_self(path))


@dataclass
class _ExtraMounts:
    """Mounts additional directories, where copying the image's files in them is cheap.

    A file that is mounted by itself cannot be moved or deleted, and only root can write next to it.
    """

    directories: set[str]
    shared: set[str]
    taken: set[str]
    is_small: Callable[[str], bool]

    def add_around(self, path: str) -> None:
        """Mount the outermost eligible directory above `path`, unless one is mounted already."""
        if self._is_mounted(path):
            return
        for ancestor in _ancestors_and_self(path)[:-1]:
            if self.add(ancestor):
                return

    def add(self, directory: str) -> bool:
        """Mount `directory` if it is eligible. Return whether it now lies within a mount."""
        if self._is_mounted(directory):
            return True
        if (
            directory in _SHARED_WITH_THE_ENGINE
            or _is_within_any(directory, _SYSTEM_DIRECTORIES)
            or _is_within_any(directory, self.taken)
            or any(is_within(path, directory) for path in self.shared)
            or not self.is_small(directory)
        ):
            return False
        self.directories.add(directory)
        return True

    def _is_mounted(self, path: str) -> bool:
        return _is_within_any(path, self.directories) or _is_within_any(path, self.shared)


def _mount(scratch: Path, path: str, view: JobView, context: StepContext) -> SafePath:
    if len(view.roots) == _MOST_MOUNTS:
        raise SetupFailed(
            f"Its files would take over {_MOST_MOUNTS:,} mounts; list the directory "
            "that holds its inputs under scratch or writable, so that they share one."
        )
    safe_path = SafePath(str(scratch), (f"mount-{len(view.roots)}",), _ANY_USER)
    view.roots[path] = safe_path
    context.mounts.append(Mount(str(safe_path), path))
    return safe_path


def _check_mountable(path: str, view: JobView, data: Data) -> None:
    if path == "/":
        raise SetupFailed("A job's data cannot be all of /; put it in a directory, such as /out.")
    for volume in data["volumes"]:
        target = view.absolute(volume["target"])
        if is_within(path, target):
            raise SetupFailed(f"{path} lies within the volume at {target}; choose another path.")


def directories_on_host(view: JobView, outputs: list[Output]) -> set[str]:
    """Return the directories in which a job without a container writes `outputs`."""
    if not view.on_host:
        return set()
    return {view.absolute(_directory_of(output)) for output in outputs}


def make_directories(view: JobView, data: Data) -> None:
    """Create the directories for the job's outputs, writable paths and checkpoint."""
    wanted = [_directory_of(o) for o in data["outputs"] if o.get("make_directory", True)]
    wanted += data.get("writable", ())
    if data["checkpoint"]:
        wanted.append(data["checkpoint"]["path"])
    for path in wanted:
        if view.absolute(path) != "/":
            with reported_as(SetupFailed, f"The directory {path} could not be made"):
                view.find(path).make_directory()
