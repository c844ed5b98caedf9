"""Builds the cost report in SQL, from the ledger and from what is still running."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Select,
    Text,
    and_,
    case,
    cast,
    func,
    literal,
    null,
    select,
    text,
    union_all,
)

from dispatcher.model.money import JOB_USES, Charge, Use, format_day
from dispatcher.model.states import Phase, WorkerState
from dispatcher.store import labels, rows
from dispatcher.store.schema import attempts, costs, jobs, workers

AMOUNTS = "work", "boot", "idle", "total", "traffic"
"""The columns of a report that hold dollars."""

KEYS = "user", "app", "label", "pool", "day", "job"
"""What a report can be grouped by. `label:KEY`, for one label's values, is allowed too."""

_WORKER_KEYS = "pool", "day"
"""The keys that all boot and idle time has. Time that a user has caused has that user too."""
_ROUNDING_ERROR = 1e-9

_Query = Select[*tuple[Any, ...]]


@dataclass(frozen=True, slots=True)
class CostQuery:
    """A request for a cost report: its days, the keys to group by, its filters and a row limit."""

    days: range
    by: Sequence[str] = ()
    user: str | None = None
    app: str | None = None
    pool: str | None = None
    labels: Sequence[tuple[str, str]] = ()
    limit: int = 10_000

    @property
    def has_overhead(self) -> bool:
        """Whether the report covers all boot and idle time, and not only what users have caused."""
        return self.user is None and self.app is None and not self.labels

    @property
    def columns(self) -> list[str]:
        """The names of the report's columns, in order. The key `job` adds the column `name`."""
        columns = []
        for key in self.by:
            columns.append(key)
            if key == "job":
                columns.append("name")
        return [*columns, *AMOUNTS]


@dataclass(frozen=True, slots=True)
class Report:
    """The rows of a cost report, and their total."""

    items: list[dict[str, Any]]
    """The rows, ordered by day if that is a key, and then most expensive first."""
    total: dict[str, float]
    """The amounts for everything that matches the filters, with each dollar counted once."""
    truncated: bool
    """Whether the cheapest rows were left out, to keep within the limit."""
    spot_saving: float
    """What the ended attempts on spot would have cost more on demand."""
    reuse_saving: float
    """What the jobs that reused a result would have cost to run."""


def report(db: Connection, cost_query: CostQuery, now: float) -> Report:
    """Return the cost report, including what running attempts and workers have cost until `now`.

    Within one transaction each charge is either in the ledger or live, and never both.
    """
    charges = _charges(db, cost_query, now)
    sums = select(
        *_sums(charges, cost_query),
        _sum_of(charges, "traffic"),
        _sum_of(charges, "spot_saving"),
        _sum_of(charges, "reuse_saving"),
    )
    work, boot, idle, traffic, *savings = db.execute(sums).one()
    spot, reuse = (round(float(each or 0), 9) for each in savings)
    total = _amounts(work or 0, boot or 0, idle or 0, traffic or 0)
    if not cost_query.by:
        return Report([total], total, truncated=False, spot_saving=spot, reuse_saving=reuse)
    found = db.execute(_grouped(charges, cost_query)).all()
    items = [_item(cost_query, row) for row in found[: cost_query.limit]]
    if "day" in cost_query.by:
        items.sort(key=lambda item: item["day"])
    truncated = len(found) > cost_query.limit
    return Report(items, total, truncated, spot_saving=spot, reuse_saving=reuse)


def _live_charges(db: Connection, now: float) -> Iterator[Charge]:
    """Yield the charges that are not yet in the ledger: of present workers and running attempts."""
    present = workers.c.state.in_([each for each in WorkerState if each != WorkerState.GONE])
    found = db.execute(select(workers).where(present)).mappings()
    by_id = {row["id"]: rows.WORKERS.load(row) for row in found}
    for worker in by_id.values():
        yield from worker.charges(now)
    unended = attempts.c.phase.in_([phase for phase in Phase if phase is not Phase.ENDED])
    for row in db.execute(
        select(attempts).where(unended, attempts.c.ended_at.is_(None))
    ).mappings():
        worker = by_id[row["worker"]]
        attempt = rows.ATTEMPTS.load(row)
        worker.attempts[attempt.id] = attempt
        yield from worker.charges_for(attempt, now)
    for worker in by_id.values():
        yield from worker.overhead(now)


def _as_table(db: Connection, live: list[Charge]) -> FromClause:
    """Return the live charges as a subquery.

    They are passed as one JSON parameter, so that a reader writes nothing, not even a temporary
    table.
    """
    if db.dialect.name == "sqlite":
        source = "json_each(:live)"
        cell = "json_extract(value, '$[{}]')"
    else:
        source = "jsonb_array_elements(CAST(:live AS jsonb))"
        cell = "value->>{}"
    kinds = {"day": "INTEGER", "dollars": "DOUBLE PRECISION"}
    cells = (
        f'CAST({cell.format(at)} AS {kinds.get(name, "TEXT")}) AS "{name}"'
        for at, name in enumerate(Charge._fields)
    )
    query = text(f"SELECT {', '.join(cells)} FROM {source}").bindparams(live=json.dumps(live))
    return query.columns(**{name: costs.c[name].type for name in Charge._fields}).subquery()


def _charges(db: Connection, cost_query: CostQuery, now: float) -> FromClause:
    """Return a subquery of the recorded and live charges that match the cost_query's filters."""

    def asked_about(table: FromClause) -> _Query:
        query = select(*(table.c[name] for name in Charge._fields))
        query = query.where(
            table.c.day >= cost_query.days.start, table.c.day < cost_query.days.stop
        )
        for name in ("user", "app", "pool"):
            if (wanted := getattr(cost_query, name)) is not None:
                query = query.where(table.c[name] == wanted)
        for key, value in cost_query.labels:
            query = query.where(table.c.subject.in_(labels.jobs_with(key, value)))
        return query

    live = _as_table(db, list(_live_charges(db, now)))
    return union_all(asked_about(costs), asked_about(live)).subquery()


def _sum_of(charges: FromClause, use: Use) -> ColumnElement[Any]:
    return func.sum(case((charges.c.use == use, charges.c.dollars), else_=0.0))


def _sums(charges: FromClause, cost_query: CostQuery) -> list[ColumnElement[Any]]:
    """Return the SQL sums of work, boot and idle time."""
    work = _sum_of(charges, "work")
    if cost_query.has_overhead:
        return [work, _sum_of(charges, "boot"), _sum_of(charges, "ready") - work]
    return [work, _sum_of(charges, "user_boot"), _sum_of(charges, "user_idle")]


def _work(charges: FromClause, cost_query: CostQuery) -> _Query:
    """Return a query for the cost of work and traffic, grouped by the cost_query's keys."""
    source = charges
    keys: list[ColumnElement[Any]] = []
    for key in cost_query.by:
        kind, _, label = key.partition(":")
        if kind != "label":
            keys.append(charges.c["subject" if key == "job" else key])
            continue
        own = labels.by_job()
        same_job = own.c.job == charges.c.subject
        if label:
            source = source.outerjoin(own, and_(same_job, own.c.key == label))
            keys.append(own.c.value)
        else:
            source = source.outerjoin(own, same_job)
            keys.append(own.c.key + "=" + own.c.value)
    named = [key.label(f"key{at}") for at, key in enumerate(keys)]
    work, traffic = (_sum_of(charges, use).label(use) for use in JOB_USES)
    query = select(*named, work, literal(0.0).label("boot"), literal(0.0).label("idle"), traffic)
    return query.select_from(source).where(charges.c.use.in_(JOB_USES)).group_by(*named)


def _overhead(charges: FromClause, cost_query: CostQuery) -> Iterator[_Query]:
    """Yield queries for boot and idle time, grouped by the cost_query's keys.

    One is for what users have caused, if the report tells users apart or is filtered. The other is
    for the rest, if the report covers it.
    """

    def by(known: Sequence[str], boot: ColumnElement[Any], idle: ColumnElement[Any]) -> _Query:
        keys = [charges.c[k] if k in known else cast(null(), Text) for k in cost_query.by]
        query = select(*keys, literal(0.0), boot, idle, literal(0.0))
        query = query.having(boot + idle > _ROUNDING_ERROR)
        return query.group_by(*(charges.c[key] for key in cost_query.by if key in known))

    users_boot, users_idle = _sum_of(charges, "user_boot"), _sum_of(charges, "user_idle")
    _, boot, idle = _sums(charges, cost_query)
    if "user" in cost_query.by or not cost_query.has_overhead:
        yield by((*_WORKER_KEYS, "user"), users_boot, users_idle)
        boot, idle = boot - users_boot, idle - users_idle
    if cost_query.has_overhead:
        yield by(_WORKER_KEYS, boot, idle)


def _grouped(charges: FromClause, cost_query: CostQuery) -> _Query:
    """Return a query for the report's rows: the keys, the amounts, and for a job its name.

    The name is NULL once retention has deleted the job.
    """
    parts = union_all(_work(charges, cost_query), *_overhead(charges, cost_query)).subquery()
    keys = list(parts.c)[: len(cost_query.by)]
    work, boot, idle, traffic = (func.sum(part) for part in list(parts.c)[len(keys) :])
    query = select(*keys, work, boot, idle, traffic).group_by(*keys)
    if "job" in cost_query.by:
        name = select(jobs.c.name).where(jobs.c.id == keys[cost_query.by.index("job")])
        query = query.add_columns(name.scalar_subquery())
    order = (work + boot + idle + traffic).desc(), *(key.nulls_last() for key in keys)
    return query.order_by(*order).limit(cost_query.limit + 1)


def _item(cost_query: CostQuery, row: Sequence[Any]) -> dict[str, Any]:
    item = {}
    for key, value in zip(cost_query.by, row, strict=False):
        item[key] = format_day(value) if key == "day" else value
        if key == "job":
            item["name"] = row[-1]
    return item | _amounts(*row[len(cost_query.by) :][:4])


def _amounts(work: float, boot: float, idle: float, traffic: float) -> dict[str, float]:
    boot, idle = max(0, boot), max(0, idle)
    amounts = work, boot, idle, work + boot + idle + traffic, traffic
    return {name: round(float(each), 9) for name, each in zip(AMOUNTS, amounts, strict=True)}
