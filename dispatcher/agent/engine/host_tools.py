"""Runs one of the worker's own programs as root in a container.

An agent that is not root uses this to reach a job's files and processes. The job's image may lack
the program, so the worker's system directories are mounted into the container.
"""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .engines import ROOT_CAPABILITIES, UNPRIVILEGED, EngineError, Mount, OciEngine

FILES = "/.dispatcher-files"
"""The path at which `run` mounts its `directory`."""
_PROGRAMS = ("/usr", "/lib", "/lib64", "/bin")
_EMPTY_IMAGE = "localhost/dispatcher-empty:1"


def run(
    engine: type[OciEngine],
    image: str,
    argv: Sequence[str],
    directory: Path | str | None = None,
    options: Sequence[str] = (),
) -> str:
    """Run `argv` in a temporary container of `image` and return stdout. Raises `EngineError`."""
    return engine.run(*arguments(engine, image, argv, directory, options))


def run_trusted(
    engine: type[OciEngine], argv: Sequence[str], options: Sequence[str], network: str = "none"
) -> str:
    """Do as `run` does, for a program that is given more privileges than a job has.

    It runs in an empty image, since a job's image could make it load the job's own code.
    """
    with tempfile.NamedTemporaryFile(suffix=".tar") as empty:
        try:
            engine.run("image", "inspect", _EMPTY_IMAGE)
        except EngineError:
            tarfile.open(empty.name, "w").close()
            engine.run("import", empty.name, _EMPTY_IMAGE)
    return engine.run(*arguments(engine, _EMPTY_IMAGE, argv, options=options, network=network))


def run_in_pid_namespace(engine: type[OciEngine], container: str, script: str) -> str:
    """Run a shell script that may look at a container's processes in /proc, and return stdout."""
    options = f"--pid=container:{container}", "--cap-add=SYS_PTRACE"
    return run_trusted(engine, ["sh", "-c", script], options)


def arguments(
    engine: type[OciEngine],
    image: str,
    argv: Sequence[str],
    directory: Path | str | None = None,
    options: Sequence[str] = (),
    network: str = "none",
) -> list[str]:
    """Return the arguments of the engine's command that `run` runs. Raises `EngineError`."""
    if not (program := shutil.which(argv[0], path="/usr/bin:/bin")):
        raise EngineError(f"the worker has no {argv[0]}")
    mounts = [
        Mount(path, path, read_only=True, relabel=False)
        for path in _PROGRAMS
        if os.path.isdir(path)
    ]
    if directory:
        mounts.append(Mount(str(directory), FILES, relabel=False))
    command = ["run", "--rm", "--user=0", f"--network={network}", "--log-driver=none"]
    command.append("--workdir=/")
    command += ["--env=LD_PRELOAD=", "--env=LD_LIBRARY_PATH=", "--env=NVIDIA_VISIBLE_DEVICES=void"]
    command += ["--security-opt=label=disable", *UNPRIVILEGED, *ROOT_CAPABILITIES, *options]
    command.append(f"--entrypoint={program}")
    command += map(engine.mount_option, mounts)
    return [*command, "--", image, *argv[1:]]
