"""Measures this machine: CPUs, memory, disk, engines and GPUs."""

from __future__ import annotations

import os
import platform
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .base import allocation, interfaces, processes, systemd
from .data import cache, volumes
from .engine.engines import Engine, EngineError
from .engine.supported import ENGINES
from .gpu import gpus
from .spec import Volume

_VOLUME_CHECK_TIMEOUT = 10.0


def measure(
    directory: Path,
    busy: bool = False,
    wanted_volumes: Sequence[Volume] = (),
    home: Path | None = None,
    retest: bool = False,
) -> dict[str, Any]:
    """Return the `machine` field of a `measured` message.

    `busy` says that attempts are running. GPU findings are remembered only if `home`, an agent's
    directory, is given; `retest` first forgets the faults that were seen.
    """
    engines, faults = _find_engines()
    arch = platform.machine()
    disk = shutil.disk_usage(directory)
    return {
        "cpus": len(os.sched_getaffinity(0)),
        "memory": _total_memory(),
        "disk": min(disk.free + cache.evictable_bytes(directory), disk.total),
        "missing_volumes": sorted(
            {volume["source"] for volume in wanted_volumes if _is_volume_missing(volume)}
        ),
        "arch": {"x86_64": "amd64", "aarch64": "arm64"}.get(arch, arch),
        "engines": {engine.name: engine.describe() for engine in engines},
        "engine_faults": faults,
        "addresses": list(interfaces.addresses()),
        "warnings": systemd.warnings(),
        **describe_cpu(Path("/proc/cpuinfo").read_text(errors="replace")),
        **gpus.verify(busy=busy, home=home, retest=retest),
    }


def describe_cpu(cpuinfo: str) -> dict[str, str | None]:
    """Return the CPU's model and flags, given the text of /proc/cpuinfo.

    Only flags that every core has are included, since a job may run on any core.
    """

    def values(name: str) -> list[str]:
        return re.findall(rf"^(?:{name})[ \t]*:[ \t]*(\S.*)$", cpuinfo, re.M)

    cores = [set(line.lower().split()) for line in values("flags|Features")]
    # Arm's kernels give numbers, and no name.
    parts = zip(values("CPU implementer"), values("CPU part"))
    models = values("model name") or [f"Arm {maker} {part}" for maker, part in parts]
    return {
        "cpu_model": " ".join(models[0].split()) if models else None,
        "cpu_flags": " ".join(sorted(set.intersection(*cores))) if cores else None,
    }


def _is_volume_missing(volume: Volume) -> bool:
    try:  # A stat on an NFS mount whose server has gone may never return.
        return bool(
            processes.call_in_child(lambda: volumes.is_missing(volume), _VOLUME_CHECK_TIMEOUT)
        )
    except processes.ChildFailed:
        return True


def _total_memory() -> int:
    with open("/proc/meminfo") as sizes:
        return next(int(line.split()[1]) * 1024 for line in sizes if line.startswith("MemTotal:"))


def _find_engines() -> tuple[list[Engine], dict[str, str]]:
    """Return the engines that work, and by name the error of each installed one that does not."""
    engines = []
    faults = {}
    for name, kind in ENGINES.items():
        # Other engines would run their containers outside the allocation.
        if shutil.which(name) and (name == "apptainer" or not allocation.current()):
            try:
                engines.append(kind.detect())
            except EngineError as error:
                faults[name] = str(error)
    return engines, faults
