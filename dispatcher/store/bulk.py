"""Statements that write or look up many rows at once, from tuples.

If rows were written one by one, the GIL would pass to the event loop and back for each, which takes
longer than the writing. SQLite gets the rows as one VALUES list. PostgreSQL gets them as one JSON
array, since its driver is slow with many parameters.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from sqlalchemy import Connection, Table

_FEW_ROWS = 16
_MOST_ROWS = 256
_MOST_JSON_ROWS = 2048
_MOST_IDS = 10_000
_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")


def in_batches(ids: Iterable[str]) -> Iterator[list[str]]:
    """Split ids into lists short enough for `IN`, since a statement's parameters are limited."""
    remaining = iter(ids)
    while part := list(islice(remaining, _MOST_IDS)):
        yield part


class Bulk:
    """One statement that is run for many rows.

    `columns` holds the columns' names, separated by spaces. `statement` is given the SQL of a query
    that yields the rows, as column1, column2 and so on, and returns the whole statement.
    """

    def __init__(self, table: Table, columns: str, statement: Callable[[str], str]) -> None:
        self._types = [table.c[name].type for name in columns.split()]
        self._statement = statement
        self._from_json = ""
        self._from_values: dict[int, str] = {}

    def run(self, db: Connection, rows: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Run the statement for these rows, if there are any, and return the rows that it yields.

        A transaction must be open.
        """
        remaining = iter(rows)
        found: list[Any] = []
        if db.dialect.name == "sqlite":
            for some in _batches_of_few_sizes(remaining):
                # SQLAlchemy would take as long over a small statement as SQLite does.
                own: Any = db.connection.driver_connection
                found += own.execute(self._for_sqlite(len(some)), tuple(chain.from_iterable(some)))
        else:
            while some := list(islice(remaining, _MOST_JSON_ROWS)):
                result = db.exec_driver_sql(self._for_postgresql(db), (_as_json(some),))
                found += result if result.returns_rows else ()
        return found

    def _for_sqlite(self, count: int) -> str:
        if count not in self._from_values:
            row = f"({','.join('?' * len(self._types))})"
            self._from_values[count] = self._statement(f"VALUES {','.join([row] * count)}")
        return self._from_values[count]

    def _for_postgresql(self, db: Connection) -> str:
        if not self._from_json:
            names = (kind.compile(db.dialect).partition(" COLLATE")[0] for kind in self._types)
            cells = (f"(r->>{at})::{name} AS column{at + 1}" for at, name in enumerate(names))
            source = f"SELECT {', '.join(cells)} FROM jsonb_array_elements(%s::jsonb) AS r"
            self._from_json = self._statement(source)
        return self._from_json


def _batches_of_few_sizes(rows: Iterator[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    """Split rows into batches, of which the large ones have a power of two as their size.

    SQLite caches a statement for each size, at 1.6 kB a row, so there must be few sizes.
    """
    while left := list(islice(rows, _MOST_ROWS)):
        while left:
            size = len(left)
            if size > _FEW_ROWS:
                size = 2 ** (size.bit_length() - 1)
            yield left[:size]
            del left[:size]


def _as_json(rows: list[tuple[Any, ...]]) -> str:
    """Return the rows as JSON, with each NUL replaced.

    PostgreSQL's text cannot hold NUL, but a console or a worker's message may.
    """
    text = json.dumps(rows, separators=(",", ":"))
    return _NUL.sub(r"\1\\ufffd", text) if "\\u0000" in text else text


def _quoted(columns: str) -> list[str]:
    return [f'"{name}"' for name in columns.split()]


def inserting(table: Table, columns: str, on_conflict: str = "") -> Bulk:
    """Return a statement that inserts rows, with `on_conflict` as its optional last clause."""
    before = f"INSERT INTO {table.name} ({', '.join(_quoted(columns))})"
    return Bulk(table, columns, lambda rows: f"{before} {rows} {on_conflict}")


def upserting(table: Table, columns: str, fixed: str = "") -> Bulk:
    """Return a statement that inserts rows, or updates those whose first column exists already.

    The columns in `fixed` keep the value that they were inserted with.
    """
    key, *others = _quoted(columns)
    assignments = [f"{name} = excluded.{name}" for name in others if name not in _quoted(fixed)]
    return inserting(table, columns, f"ON CONFLICT ({key}) DO UPDATE SET {', '.join(assignments)}")


def updating(table: Table, columns: str) -> Bulk:
    """Return a statement that updates existing rows, which it finds by their first column."""
    key, *others = _quoted(columns)
    assignments = ", ".join(f"{name} = new.column{number}" for number, name in enumerate(others, 2))
    before = f"UPDATE {table.name} SET {assignments}"
    after = f"WHERE {table.name}.{key} = new.column1"
    return Bulk(table, columns, lambda rows: f"{before} FROM ({rows}) AS new {after}")
