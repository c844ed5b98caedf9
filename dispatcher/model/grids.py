"""The two short forms of an array: a grid of parameters, and the name of a sample sheet."""

import math
from itertools import product
from typing import Annotated, Any

from pydantic import FailFast, Field, TypeAdapter

from dispatcher.model.arrays import MAX_JOBS, MOST_PARAMETERS, Element
from dispatcher.model.fields import Section, Text, canonical_key
from dispatcher.model.units import quote

_Axes = dict[str, Annotated[tuple[Text, ...], FailFast(), Field(min_length=1)]]
_AXES = TypeAdapter(dict[str, _Axes])
_LARGEST_SIZE_SHOWN = 10**15


class GridArray(Section):
    """An array with one job for each combination of the parameters' values."""

    grid: _Axes
    """Each parameter's values, as in `{lr: [0.1, 0.01], seed: [1, 2]}`. There is a job for each
    combination, and the last parameter changes fastest."""


class SheetArray(Section):
    """An array with one job for each row of a sample sheet on the submitter's machine."""

    csv: str
    """A sample sheet on your machine. There is a job for each row, whose columns are its
    parameters."""


def axes_of(array: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the values of each parameter of an `array` that is a mapping, building no job.

    Raise `ValueError` unless the mapping is a grid of a size that may be submitted.
    """
    forms = {canonical_key(key): value for key, value in array.items()}
    if len(array) != 1 or not forms.keys() <= {"grid", "csv"}:
        raise ValueError(
            "as a mapping it takes one key, as in {grid: {lr: [0.1, 0.01]}} or {csv: samples.csv}"
        )
    if "csv" in forms:
        raise ValueError(
            "csv names a file on your machine, which the daemon never reads; submit with "
            "`dispatcher submit` or the Python client, or send the rows as a list"
        )
    axes = forms["grid"]
    if not (axes and isinstance(axes, dict)):
        raise ValueError("grid must give each parameter its values, as in {lr: [0.1, 0.01]}")
    if len(axes) > MOST_PARAMETERS:
        raise ValueError(f"grid is over the limit of {MOST_PARAMETERS:,} parameters")
    if "index" in axes:
        raise ValueError("index is each job's position; give that parameter another name")
    for name, values in axes.items():
        if not (values and isinstance(values, list)):
            raise ValueError(f"grid: {quote(name)} needs a list of values, such as [1] or [1, 2]")
    if (size := size_of(axes)) > MAX_JOBS:
        jobs = f"{size:,} jobs" if size < _LARGEST_SIZE_SHOWN else "too many jobs to count"
        raise ValueError(
            f"grid makes {jobs}, over the limit of {MAX_JOBS:,} a submission; "
            "give it fewer values, or split it"
        )
    return axes


def size_of(axes: dict[str, list[Any]]) -> int:
    """Return how many jobs a grid with these values makes."""
    return math.prod(map(len, axes.values()))


def expand(array: dict[str, Any]) -> tuple[Element, ...]:
    """Return the parameters of each job of a grid. The last parameter changes fastest."""
    axes = _AXES.validate_python({"grid": axes_of(array)})["grid"]
    return tuple(dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
