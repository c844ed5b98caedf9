"""Clears away what an attempt leaves: processes, containers, and files that are not ours."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from pathlib import Path

from .. import processes
from ..data.tree import Spot
from ..folder import Folder, remove_tree
from ..machine import ENGINES
from .engines import UNPRIVILEGED, Engine, EngineError, Mount, OciEngine

_PROGRAMS = ("/usr", "/lib", "/lib64", "/bin")
_TARGET = "/.dispatcher-files"


def container_name(folder: Folder, step: int | str) -> str:
    return f"dispatcher-{folder.attempt}-{step}"


def remove_container(engine: type[Engine], name: str) -> None:
    with contextlib.suppress(EngineError):  # It may never have been created.
        engine.run("rm", "--force", "--volumes", name)


def kill_remains(folder: Folder) -> None:
    """Ends whatever a dead supervisor left running."""
    pid, birth = folder.read("process.json") or (0, "")
    if processes.birth(pid) == birth:
        processes.send([-pid, *processes.descendants(pid)], signal.SIGKILL)
    order = folder.read("order.json") or {}  # It may be another release's.
    engine = ENGINES.get(order.get("engine", ""))
    if engine and issubclass(engine, OciEngine):
        for index, step in enumerate(order["steps"]):
            if step["image"]:
                with contextlib.suppress(EngineError):  # Podman's `rm` would send TERM and wait.
                    engine.run("kill", container_name(folder, index))
                remove_container(engine, container_name(folder, index))
        if order.get("data"):
            remove_container(engine, container_name(folder, "seed"))
    for root, names in folder.read("strays.json") or []:
        Spot(root, tuple(names)).discard()


def open_up(
    image: list[str] | None, directory: Path | str, below: str = "", mode: str = "a+rwX"
) -> bool:
    """Lets an agent that is not root at the files of a container's root. False if it cannot.

    `image` is an engine and an image that it has. That may have no `chmod`, so ours is lent to it.
    """
    engine = ENGINES.get(image[0]) if image else None
    chmod = shutil.which("chmod", path="/usr/bin:/bin")
    if not (image and chmod and engine and issubclass(engine, OciEngine)):
        return False
    mounts = [Mount(path, path, True, ours=False) for path in _PROGRAMS if os.path.isdir(path)]
    mounts.append(Mount(str(directory), _TARGET, ours=False))
    options = ["--rm", "--user=0", "--network=none", "--security-opt=label=disable", "--workdir=/"]
    options += ["--env=LD_PRELOAD=", "--env=LD_LIBRARY_PATH=", "--env=NVIDIA_VISIBLE_DEVICES=void"]
    options += [*UNPRIVILEGED, f"--entrypoint={chmod}", *map(engine.mount_option, mounts)]
    with contextlib.suppress(EngineError):  # It may have done enough, all the same.
        engine.run("run", *options, "--", image[1], "-R", mode, f"{_TARGET}/{below}")
    return True


def remove_scratch(folder: Folder, image: list[str] | None) -> None:
    remove_tree(scratch := folder.path / "scratch")
    if image and scratch.exists() and open_up(image, scratch):
        remove_tree(scratch)
