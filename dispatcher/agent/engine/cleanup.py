"""Cleans up after an attempt: its processes, its containers, and files owned by other users."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base import processes
from ..base.attempt_dir import AttemptDir
from ..base.safe_files import SafePath
from ..base.walking import remove_tree
from . import firewall, host_tools
from .engines import EngineError, OciEngine
from .supported import ENGINES

UNREMOVED = "unremoved"
"""The directory, in the agent's home, that lists the containers that a full disk has kept.

Each has an empty file, which takes no space, named "ENGINE ATTEMPT CONTAINER".
"""
SETUP = "setup"
"""What stands for the step in the name of the container that runs a job's setup."""


def container_name(attempt_dir: AttemptDir, step: int | str) -> str:
    """Return the name that the engine knows a step's container by."""
    return f"dispatcher-{attempt_dir.attempt}-{step}"


def reader_container_name(attempt_dir: AttemptDir, step: int) -> str:
    """Return the name of the container from which the files of that step's image are read."""
    return container_name(attempt_dir, f"seed-{step}" if step else "seed")


def remove_container(
    attempt_dir: AttemptDir,
    engine: type[OciEngine],
    name: str,
    details: Mapping[str, Any] | None = None,
) -> None:
    """Remove an attempt's container, or if the disk is too full, leave it to `retry_removals`."""
    if engine.remove(name, details):
        return
    try:
        (attempt_dir.home / UNREMOVED / f"{engine.name} {attempt_dir.attempt} {name}").touch()
    except OSError:  # Nothing would try again, so a removal that may be partial is the best left.
        with contextlib.suppress(EngineError):
            engine.run("rm", "--force", "--volumes", name)


def kill_container(attempt_dir: AttemptDir, engine: type[OciEngine], name: str) -> None:
    """Remove an attempt's container, which may still be running, and its network."""
    with contextlib.suppress(EngineError):  # Podman's `rm` would send TERM and wait.
        engine.run("kill", name)
    remove_container(attempt_dir, engine, name)
    engine.remove_network(name)


def retry_removals(home: Path) -> None:
    """Remove the containers, and their networks, that ended attempts left on a full disk."""
    with contextlib.suppress(OSError):
        for record in os.listdir(home / UNREMOVED):
            engine_name, attempt, name = record.split()
            attempt_dir = AttemptDir(home / "attempts" / attempt)
            if attempt_dir.is_claimed() and not attempt_dir.has("result.json"):
                continue  # The attempt may have made a new container with that name.
            engine = ENGINES[engine_name]
            assert issubclass(engine, OciEngine)
            if not engine.remove(name):
                return
            engine.remove_network(name)
            (home / UNREMOVED / record).unlink(missing_ok=True)


def kill_orphans(attempt_dir: AttemptDir) -> None:
    """Remove the processes, containers, networks, rules and secrets that a dead supervisor left."""
    pid, moment, *_ = attempt_dir.read("process.json") or (0, "")
    if processes.has_had_pid_since(pid, moment or ""):  # Release 0.1.0 may have written null.
        processes.send_signal([-pid, *processes.descendants(pid)], signal.SIGKILL)
    spec = attempt_dir.read("order.json") or {}  # Another release may have written it.
    engine = ENGINES.get(spec.get("engine", ""))
    if engine and issubclass(engine, OciEngine):
        for index, step in enumerate(spec["steps"]):
            if step["image"]:
                kill_container(attempt_dir, engine, container_name(attempt_dir, index))
                remove_container(attempt_dir, engine, reader_container_name(attempt_dir, index))
        if spec.get("setup"):
            kill_container(attempt_dir, engine, container_name(attempt_dir, SETUP))
    firewall.remove(attempt_dir)
    for root, names in attempt_dir.read("strays.json") or []:
        SafePath(root, tuple(names)).discard()


def grant_access(
    image: list[str] | None, directory: Path | str, below: str = "", mode: str = "a+rwX"
) -> bool:
    """Run chmod as root in a container, so a non-root agent can use a container user's files.

    `image` is an engine's name and an image that it has. Return False if the engine is not Docker
    or Podman.
    """
    return _as_root(image, directory, "chmod", "-R", mode, f"{host_tools.FILES}/{below}")


def restore_ownership(image: list[str] | None, scratch: Path) -> bool:
    """Make the agent the owner of `scratch` again, keeping the modes. See `grant_access`."""
    return _as_root(
        image, scratch, "chown", "-hR", f"--reference={host_tools.FILES}", host_tools.FILES
    )


def _as_root(image: list[str] | None, directory: Path | str, *argv: str) -> bool:
    if not image:
        return False
    engine_name, image_name = image
    engine = ENGINES.get(engine_name)
    if not (engine and issubclass(engine, OciEngine)):
        return False
    with contextlib.suppress(EngineError):  # A partial success may be enough.
        host_tools.run(engine, image_name, argv, directory)
    return True


def remove_scratch(attempt_dir: AttemptDir, image: list[str] | None) -> None:
    """Delete the attempt's scratch directory, using `grant_access` if some files resist."""
    scratch = attempt_dir.file("scratch")
    remove_tree(scratch)
    if image and os.path.exists(scratch) and grant_access(image, scratch):
        remove_tree(scratch)
