"""The environment variables that a job gets unless it, or its image, sets them itself."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ..spec import AttemptSpec

_OPENMP_OVERRIDES = (
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
"""Variables that override OMP_NUM_THREADS in their own library, and so are set only with it."""
_OTHER_THREAD_COUNTS = (
    "GOMAXPROCS",
    "JULIA_CPU_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "PYTHON_CPU_COUNT",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def defaults(spec: AttemptSpec, already_set: Mapping[str, str]) -> dict[str, str]:
    """Return the default variables, except those in `already_set`.

    Most set thread counts. Libraries would otherwise start a thread for each of the machine's
    cores, because a CPU quota hides none of them.
    """
    cpus = str(math.ceil(spec["cpus"]) or 1)
    variables = {
        "DISPATCHER_CPUS": cpus,
        "DISPATCHER_MEMORY_MIB": str(spec["memory"] // 2**20),
        # Python buffers output to a pipe, and loses the buffer when it is killed.
        "PYTHONUNBUFFERED": "1",
    }
    variables.update(dict.fromkeys(_OTHER_THREAD_COUNTS, cpus))
    if "OMP_NUM_THREADS" not in already_set:
        variables.update(dict.fromkeys(("OMP_NUM_THREADS", *_OPENMP_OVERRIDES), cpus))
    return {name: value for name, value in variables.items() if name not in already_set}
