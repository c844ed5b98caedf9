"""Statements for many rows at once, from tuples.

Each carries many rows as one VALUES list. Row by row, Python's lock would change hands with the
event loop for every one, which takes longer than the writing.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from sqlalchemy import Connection, Select, Table

_MOST_ROWS = 256


class Bulk:
    def __init__(self, before: str, width: int, after: str = "") -> None:
        self._before, self._after = before, after
        self._row = f"({','.join('?' * width)})"

    def run(self, db: Connection, rows: Iterable[tuple[Any, ...]]) -> None:
        remaining = iter(rows)
        while some := list(islice(remaining, _MOST_ROWS)):
            sql = f"{self._before} VALUES {','.join([self._row] * len(some))} {self._after}"
            db.exec_driver_sql(sql, tuple(chain.from_iterable(some)))


def _names(table: Table, columns: str) -> list[str]:
    return [f'"{table.c[name].name}"' for name in columns.split()]


def inserting(table: Table, columns: str, on_conflict: str = "") -> Bulk:
    names = _names(table, columns)
    return Bulk(f"INSERT INTO {table.name} ({', '.join(names)})", len(names), on_conflict)


def upserting(table: Table, columns: str, fixed: str = "") -> Bulk:
    """The first column is the key. Those that are `fixed` keep their first value."""
    key, *others = _names(table, columns)
    fresh = [f"{name} = excluded.{name}" for name in others if name not in _names(table, fixed)]
    return inserting(table, columns, f"ON CONFLICT ({key}) DO UPDATE SET {', '.join(fresh)}")


def updating(table: Table, columns: str) -> Bulk:
    """The first column is the key."""
    key, *others = _names(table, columns)
    fresh = ", ".join(f"{name} = new.column{number}" for number, name in enumerate(others, 2))
    where = f") AS new WHERE {table.name}.{key} = new.column1"
    return Bulk(f"UPDATE {table.name} SET {fresh} FROM (", 1 + len(others), where)


def each_row(db: Connection, query: Select[Any]) -> Iterator[Sequence[Any]]:
    """As the driver gives them, and never all at once."""
    result = db.execute(query)
    while some := result.cursor.fetchmany(_MOST_ROWS):
        yield from some
