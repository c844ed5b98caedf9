"""Sums up a row's runs, as a table or as JSON."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from benchmarks.rows import Figure

_HEADER = "row", "measure", "figure", "range", "target", ""
_VERDICTS = {True: "met", False: "MISSED", None: ""}


@dataclass(frozen=True, slots=True)
class Result:
    row: str
    median: Figure
    values: Sequence[float]


def summarise(row: str, runs: Sequence[Sequence[Figure]]) -> list[Result]:
    results = []
    for figures in zip(*runs, strict=True):
        values = [figure.value for figure in figures]
        results.append(Result(row, replace(figures[0], value=statistics.median(values)), values))
    return results


def as_json(results: Sequence[Result], failures: dict[str, str], scale: float) -> str:
    figures = [
        {"row": each.row, **asdict(each.median), "met": each.median.met, "runs": each.values}
        for each in results
    ]
    return json.dumps({"scale": scale, "figures": figures, "failures": failures}, indent=2)


def as_table(results: Sequence[Result], failures: dict[str, str], scale: float) -> str:
    table = [_HEADER, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    lines += [f"{row} FAILED: {why}" for row, why in failures.items()]
    if scale != 1:
        lines.append(f"Counts were scaled by {scale:g}; the targets are meant for the full size.")
    return "\n".join(lines)


def _cells(result: Result) -> tuple[str, ...]:
    figure, values = result.median, result.values
    spread = f"{_number(min(values))} to {_number(max(values))}" if len(values) > 1 else ""
    value = f"{_number(figure.value)} {figure.unit}"
    return result.row, figure.label, value, spread, _target(figure), _VERDICTS[figure.met]


def _target(figure: Figure) -> str:
    if figure.at_most is not None:
        return f"<= {_number(figure.at_most)}"
    return "" if figure.at_least is None else f">= {_number(figure.at_least)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
