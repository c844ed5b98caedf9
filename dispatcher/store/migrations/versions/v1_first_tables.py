"""Format 1: jobs, containers, attempts, outputs, logs, workers, launches and costs."""

from typing import Any

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Integer,
    LargeBinary,
    UniqueConstraint,
    text,
    types,
)

revision = "1"
down_revision = None

Text = types.Text().with_variant(types.Text(collation="C"), "postgresql")


def _key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True)


def _required(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


def _sparse_index(name: str, table: str, *columns: str, where: str = "") -> None:
    given = text(where or f"{columns[0]} IS NOT NULL")
    op.create_index(name, table, list(columns), sqlite_where=given, postgresql_where=given)


def upgrade() -> None:
    op.create_table(
        "identity",
        _key("store_id"),
        *_required(BigInteger, "epoch last_id"),
        *_required(Text, "ssh_key secret"),
        *_optional(BigInteger, "missed_from missed_until"),
        *_optional(Text, "home leader_url leader_certificate"),
    )
    _create_queue()
    _create_work()
    _create_data()
    _create_fleet()
    _create_books()


def _create_queue() -> None:
    op.create_table(
        "submissions",
        _key("id"),
        *_required(Text, "user"),
        *_optional(Text, "idempotency_key digest"),
        UniqueConstraint("user", "idempotency_key", name="one_submission_per_key"),
    )
    op.create_table(
        "jobs",
        _key("id"),
        *_required(Text, "submission user state"),
        *_required(Integer, "priority entry"),
        *_required(Double, "submitted_at"),
        *_optional(Text, "name app container reason element"),
        *_optional(Double, "ended_at"),
        *_optional(Integer, "exit_code"),
        sqlite_with_rowid=False,
    )
    op.create_index("jobs_by_state", "jobs", ["state", "id"])
    op.create_index("jobs_by_submission", "jobs", ["submission", "id"])
    op.create_index("jobs_by_user", "jobs", ["user", "id"])
    _sparse_index("jobs_by_app", "jobs", "app", "id")
    _sparse_index("jobs_by_end", "jobs", "ended_at")
    _sparse_index("jobs_without_container", "jobs", "state", "id", where="container IS NULL")
    op.create_table(
        "specs",
        _key("submission"),
        _key("entry", Integer),
        *_required(Text, "spec"),
        *_required(Integer, "retries"),
        *_required(Boolean, "reuse"),
        *_optional(Integer, "gate"),
        *_optional(Text, "shape wants"),
    )
    op.create_table(
        "dependencies",
        _key("submission"),
        _key("gate", Integer),
        _key("parent"),
        sqlite_with_rowid=False,
    )
    op.create_table("labels", _key("job"), _key("key"), *_required(Text, "value"))
    op.create_index("labels_by_value", "labels", ["key", "value", "job"])
    op.create_table("tasks", _key("job"), *_required(Text, "name warnings document"))
    op.create_table(
        "tags",
        _key("job"),
        _key("position", Integer),
        *_required(Text, "key value"),
        sqlite_with_rowid=False,
    )


def _create_work() -> None:
    op.create_table(
        "containers",
        _key("id"),
        *_required(Text, "origin shape state wants"),
        *_optional(Text, "key founder"),
        *_required(Integer, "priority attempts retries faults"),
        *_required(BigInteger, "asked_memory"),
        *_required(Double, "queued_at"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attempts",
        _key("id"),
        *_required(Text, "container job worker instance_type arch variant model shape gpus phase"),
        *_required(Integer, "number uploaded"),
        *_required(Double, "share cost assigned_at"),
        *_required(Boolean, "logs_expired outvoted"),
        *_optional(Double, "started_at ended_at projected"),
        *_optional(Text, "outcome message digest usage steps"),
        *_optional(Integer, "exit_code"),
    )
    op.create_index("attempts_by_container", "attempts", ["container", "number"], unique=True)
    op.create_index("attempts_by_phase", "attempts", ["phase"])
    op.create_index("attempts_by_end", "attempts", ["logs_expired", "ended_at"])


def _create_data() -> None:
    op.create_table("pins", _key("job"), *_optional(Text, "key"), *_required(Text, "pin"))
    op.create_index("pins_by_key", "pins", ["key", "job"])
    op.create_table(
        "outputs",
        _key("job"),
        _key("position", Integer),
        *_required(Text, "output name url"),
        *_required(BigInteger, "size"),
        *_required(Text, "sha256"),
        *_optional(Text, "tag"),
        sqlite_with_rowid=False,
    )
    _sparse_index("outputs_by_tag", "outputs", "tag")
    op.create_table(
        "uploads",
        _key("id"),
        *_required(Text, "owner job name url sha256 handle"),
        *_required(BigInteger, "size"),
        *_optional(Text, "output"),
    )
    op.create_index("uploads_by_owner", "uploads", ["owner"])
    op.create_table(
        "logs",
        *map(_key, ("attempt", "stream")),
        _key("stop", BigInteger),
        *_required(LargeBinary, "data"),
        *_required(Double, "at"),
    )


def _create_fleet() -> None:
    op.create_table(
        "workers",
        _key("id"),
        *_required(Text, "pool location offer launch hardware state mode earlier_prices"),
        *_required(Double, "launched_at bound_at since boot_cost work_cost idle_cost"),
        *_required(Boolean, "adopted"),
        *_required(Integer, "successes agreements"),
        *_optional(Text, "reason mode_reason boot_digest console instance endpoint host_key"),
        *_optional(Double, "ready_at"),
    )
    op.create_index("workers_by_state", "workers", ["state"])
    op.create_table(
        "launches",
        _key("token"),
        *_required(Text, "pool offer orphan_timeout"),
        *_required(BigInteger, "disk"),
        *_required(Integer, "count"),
        *_optional(Text, "boot_script"),
    )
    op.create_table(
        "measurements",
        *_required(Text, "pool instance_type hardware"),
        *_required(Double, "taken_at"),
        *_optional(Text, "image boot_digest"),
        *_optional(Double, "expires_at"),
    )
    op.create_table("speeds", _key("app"), *_required(Text, "learned"))
    op.create_table("quarantine", _key("gpu"), *_required(Text, "fault"))
    op.create_table("paused_pools", _key("pool"))


def _create_books() -> None:
    op.create_table("spent", _key("pool"), _key("use"), *_required(Double, "dollars"))
    op.create_table(
        "costs",
        _key("subject"),
        _key("day", Integer),
        *map(_key, ("pool", "use")),
        *_optional(Text, "user app"),
        *_required(Double, "dollars"),
        sqlite_with_rowid=False,
    )
    op.create_index("costs_by_day", "costs", ["day"])
    op.create_table(
        "samples",
        Column("at", BigInteger, primary_key=True, autoincrement=False),
        *_required(Integer, "queued running workers busy_workers gpus busy_gpus"),
        *_required(Double, "hourly_cost"),
        sqlite_with_rowid=False,
    )
    op.create_table("accounts", _key("user"), *_required(Text, "account"))
