"""Attaches volumes: the directories on a worker that the operator lets jobs use."""

from __future__ import annotations

import contextlib
import os
import posixpath
import stat

from ..base.failures import Failure, reported_as
from ..engine.engines import Mount, SetupFailed
from ..spec import Volume
from .view import JobView


class VolumeGone(Exception):
    """A volume is missing on this worker. The job is not at fault, and may run on another."""


def is_missing(volume: Volume) -> bool:
    """Return whether the source is absent.

    An empty read-only directory counts: its mount failed.
    """
    source = volume["source"]
    if volume["read_only"] and os.path.isdir(source):
        with contextlib.suppress(PermissionError), os.scandir(source) as entries:
            return next(entries, None) is None
    return not os.path.exists(source)


def require(volumes: list[Volume]) -> None:
    """Raise `VolumeGone` for the first of `volumes` that is missing."""
    for volume in volumes:
        if is_missing(volume):
            raise VolumeGone(f"The volume {volume['source']} is gone from its worker, or is empty.")


def attach(volume: Volume, view: JobView, undo: contextlib.ExitStack) -> Mount:
    """Prepare a volume's target, and return its mount.

    A job without a container gets a symlink instead, which closing `undo` removes.
    """
    source = volume["source"]
    target = view.absolute(volume["target"])
    with reported_as(SetupFailed, f"The volume {source} could not be put at {volume['target']}"):
        if view.safe_path_if_own(target):
            real = posixpath.join(
                view.resolve(posixpath.dirname(target)), posixpath.basename(target)
            )
            safe_path = view.safe_path(real)
            if view.on_host:
                if (status := safe_path.status()) and not stat.S_ISLNK(status.st_mode):
                    raise Failure("a file or directory already exists there")
                safe_path.create_symlink(source)
                undo.callback(safe_path.discard)
            elif os.path.isdir(source):  # The engine would create the mount point as root.
                view.find(real).make_directory()
            elif not safe_path.status():
                with safe_path.create():
                    pass
            view.volumes.add(real)
        elif view.on_host and target != source:
            raise Failure("a job with no image needs a relative path")
    view.volumes.add(target)
    return Mount(source, target, volume["read_only"], relabel=False)
