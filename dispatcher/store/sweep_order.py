"""Sorts a sweep's jobs in the database, by a parameter, their state, their run time or cost."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    Double,
    Numeric,
    Select,
    Text,
    case,
    cast,
    func,
    literal,
    select,
)

from dispatcher.model.money import JOB_USES
from dispatcher.model.states import JobState
from dispatcher.store.history import Selection
from dispatcher.store.schema import attempts, costs, jobs

PARAMETER = "parameter:"
"""What comes before a parameter's name in a sort key."""

_NUMBER = r"^\s*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?\s*$"
_LONGEST_NUMBER = 1000
"""Longer text is not read as a number, since it could overflow PostgreSQL's."""


@dataclass(frozen=True, slots=True)
class Order:
    """How to sort. Jobs with no value come last in either direction, and ties are by index."""

    key: str
    """`index`, `name`, `state`, `runtime`, `cost`, or `parameter:` and a name."""
    is_descending: bool
    now: float
    running_costs: Mapping[str, float]
    """By job, the dollars so far for attempts that have not ended, which the ledger lacks."""


def page(
    db: Connection, selection: Selection, order: Order, offset: int, limit: int
) -> Sequence[str]:
    """Return the ids of one page of the selected jobs, in that order."""
    query: Select[Any] = select(jobs.c.id).where(*selection.conditions())
    keys: list[ColumnElement[Any]]
    if order.key == "index":
        keys = []
    elif order.key == "name":
        keys = [jobs.c.name]
    elif order.key == "state":
        keys = [case({state.value: n for n, state in enumerate(JobState)}, value=jobs.c.state)]
    elif order.key == "runtime":
        keys = [_runtime(order.now)]
    elif order.key == "cost":
        running = _as_table(db, order.running_costs)
        query = query.outerjoin_from(jobs, running, running.c.job == jobs.c.id)
        keys = [_ended_cost() + func.coalesce(running.c.dollars, 0.0)]
    else:
        value = _parameter(db, order.key.removeprefix(PARAMETER))
        # Materialised, so that each job's JSON is parsed once.
        values = query.add_columns(value.label("value")).cte().prefix_with("MATERIALIZED")
        query = select(values.c.id)
        keys = [_as_number(db, values.c.value), values.c.value]
    id = query.selected_columns.id
    if keys:
        directed = (key.desc() if order.is_descending else key.asc() for key in keys)
        query = query.order_by(*(key.nulls_last() for key in directed), id)
    else:
        query = query.order_by(id.desc() if order.is_descending else id)
    return db.execute(query.offset(offset).limit(limit)).scalars().all()


def _runtime(now: float) -> ColumnElement[float]:
    """Return for how long a job's last attempt has run."""
    query = select(func.coalesce(attempts.c.ended_at, now) - attempts.c.started_at)
    query = query.where(attempts.c.container == jobs.c.container)
    return query.order_by(attempts.c.number.desc()).limit(1).scalar_subquery()


def _ended_cost() -> ColumnElement[float]:
    query = select(func.coalesce(func.sum(costs.c.dollars), 0.0))
    return query.where(costs.c.subject == jobs.c.id, costs.c.use.in_(JOB_USES)).scalar_subquery()


def _as_table(db: Connection, dollars: Mapping[str, float]) -> Any:
    text = literal(json.dumps(dollars), Text)
    if db.dialect.name == "sqlite":
        pairs = func.json_each(text).table_valued("key", "value")
    else:
        pairs = func.json_each_text(cast(text, JSON)).table_valued("key", "value")
    columns = cast(pairs.c.key, Text).label("job"), cast(pairs.c.value, Double).label("dollars")
    return select(*columns).cte().prefix_with("MATERIALIZED")


def _parameter(db: Connection, name: str) -> ColumnElement[Any]:
    if db.dialect.name != "sqlite":
        return func.json_extract_path_text(cast(jobs.c.element, JSON), name).collate("C")
    # A JSON path cannot name every key, such as one with a quote in it.
    pairs = func.json_each(jobs.c.element).table_valued("key", "value")
    return select(pairs.c.value).where(pairs.c.key == name).scalar_subquery()


def _as_number(db: Connection, text: ColumnElement[Any]) -> ColumnElement[Any]:
    """Return the number that the text spells, or NULL if it spells none."""
    number = cast(text, Numeric)
    if db.dialect.name == "sqlite":
        # For this comparison SQLite converts the text only if all of it is a number.
        is_number = number == text
    else:
        is_number = text.regexp_match(_NUMBER) & (func.length(text) <= _LONGEST_NUMBER)
    return case((is_number, number))
