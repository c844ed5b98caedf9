"""Copies an image's own files into the directories that will be mounted over them."""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
from pathlib import Path

from ..data import archives
from ..data.failures import Failure, told_as
from ..data.tree import Spot
from ..errand import Errand
from . import remains
from .apptainer import Apptainer
from .engines import Engine, Mount, OciEngine, SetupFailed, last_words

_ABSENT = re.compile(rb"could not (be )?f[io]u?nd|no such (file|container:path)", re.IGNORECASE)
_DESTINATION = "/.dispatcher-seed"


def seed(errand: Errand, engine: Engine, image: str, directories: dict[str, Spot]) -> None:
    if isinstance(engine, OciEngine):
        name = remains.container_name(errand.folder, "seed")
        try:
            _create(errand, engine, name, image)
            for path, spot in directories.items():
                with told_as(SetupFailed, f"The image's files in {path} could not be copied"):
                    _copy_out(errand, engine, f"{name}:{path}/.", spot)
        finally:
            remains.remove_container(type(engine), name)
    else:
        _copy_within(errand, Path(image), directories)


def _create(errand: Errand, engine: OciEngine, name: str, image: str) -> None:
    options = [f"--name={name}", "--network=none", "--entrypoint="]
    with errand.child([engine.name, "create", *options, "--", image, "never-run"]) as child:
        said = child.communicate()[1]
    if child.returncode:
        raise SetupFailed(f"{engine.name} could not create the container: {last_words(said)}")


def _copy_out(errand: Errand, engine: OciEngine, source: str, spot: Spot) -> None:
    """As a stream, so that it is we who decide what a symlink or an owner means."""
    with errand.child([engine.name, "cp", source, "-"]) as child:
        assert isinstance(child.stdout, io.BufferedReader)
        if child.stdout.peek(1):
            archives.unpack(child.stdout, spot, errand.check)
        said = child.communicate()[1]
    if child.returncode and not _ABSENT.search(said):
        raise Failure(last_words(said))


def _copy_within(errand: Errand, image: Path, directories: dict[str, Spot]) -> None:
    """With the image's own `cp`, if it has one."""
    for path, spot in directories.items():
        options = [
            "--no-home",
            "--no-mount=tmp",
            Apptainer.mount_option(Mount(str(spot), _DESTINATION)),
        ]
        argv = Apptainer.exec_command(image, options, ["cp", "-RPp", f"{path}/.", _DESTINATION])
        with errand.child(argv, Apptainer.environment()) as child:
            child.communicate()
        _widen(str(spot))


def _widen(top: str) -> None:
    os.chmod(top, 0o777)
    for parent, directories, files in os.walk(top):
        for path in (os.path.join(parent, name) for name in (*directories, *files)):
            with contextlib.suppress(OSError):
                if not stat.S_ISLNK(mode := os.lstat(path).st_mode):
                    os.chmod(path, archives.widened(mode))
