"""Statements that are run for many rows at once, from tuples, which is several times quicker."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Select, Table, bindparam, insert, update
from sqlalchemy.dialects import sqlite
from sqlalchemy.sql import ClauseElement

_AT_ONCE = 5000


class Bulk:
    def __init__(self, statement: ClauseElement, columns: str) -> None:
        """Rows give their values in the order of `columns`."""
        compiled = statement.compile(dialect=sqlite.dialect(paramstyle="named"))
        numbers = {name: number for number, name in enumerate(columns.split(), 1)}
        self._sql = re.sub(r":v_(\w+)", lambda match: f"?{numbers[match[1]]}", str(compiled))

    def run(self, db: Connection, rows: Iterable[tuple[Any, ...]]) -> None:
        remaining = iter(rows)
        while some := list(islice(remaining, _AT_ONCE)):
            db.exec_driver_sql(self._sql, some)


def each_row(db: Connection, query: Select[Any]) -> Iterator[Sequence[Any]]:
    """As the driver gives them, and never all at once."""
    result = db.execute(query)
    while some := result.cursor.fetchmany(_AT_ONCE):
        yield from some


def _values(columns: str) -> dict[str, Any]:
    return {name: bindparam(f"v_{name}") for name in columns.split()}


def inserting(table: Table, columns: str) -> Bulk:
    return Bulk(insert(table).values(_values(columns)), columns)


def updating(table: Table, columns: str) -> Bulk:
    """The first column is the key."""
    (key, value), *changed = _values(columns).items()
    return Bulk(update(table).where(table.c[key] == value).values(dict(changed)), columns)


def upserting(table: Table, columns: str, fixed: str = "") -> Bulk:
    """The first column is the key. Those that are `fixed` keep their first value."""
    key, *others = columns.split()
    statement = sqlite.insert(table).values(_values(columns))
    fresh = {name: statement.excluded[name] for name in others if name not in fixed.split()}
    return Bulk(statement.on_conflict_do_update(index_elements=[key], set_=fresh), columns)
