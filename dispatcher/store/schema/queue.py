"""The tables of submissions and jobs, and of their containers, attempts, logs and outputs."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    Table,
    UniqueConstraint,
    false,
    text,
)

from dispatcher.store.schema.base import Text, metadata, sparse_index

submissions = Table(
    "submissions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user", Text, nullable=False),
    Column("idempotency_key", Text),
    Column("digest", Text),
    UniqueConstraint("user", "idempotency_key", name="one_submission_per_key"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("submission", Text, nullable=False),
    Column("entry", Integer, nullable=False),
    Column("element", Text),  # The job's parameters, if it is part of an array.
    Column("user", Text, nullable=False),
    Column("name", Text),
    Column("app", Text),
    Column("priority", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("container", Text),
    Column("submitted_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("exit_code", Integer),
    Column("reason", Text),
    Column("cancelled_by", Text),
    Column("rerun_of", Text),
    Column("resume_from", Text),
    sparse_index("jobs_by_rerun", "rerun_of"),
    Index("jobs_by_state", "state", "id"),
    Index("jobs_by_submission", "submission", "id"),
    Index("jobs_by_user", "user", "id"),
    Index("jobs_by_user_and_state", "user", "state", "id"),
    sparse_index("jobs_by_app", "app", "id"),
    sparse_index("jobs_by_end", "ended_at"),
    sparse_index("jobs_without_container", "state", "id", where="container IS NULL"),
    sqlite_with_rowid=False,
)

# One row for each entry of a submission, which is a job or an array.
specs = Table(
    "specs",
    metadata,
    Column("submission", Text, primary_key=True),
    Column("entry", Integer, primary_key=True),
    Column("spec", Text, nullable=False),
    Column("retries", Integer, nullable=False),
    Column("reuse", Boolean, nullable=False),
    Column("gate", Integer),
    # The shape and the cache keys, stored only if the entry's jobs get their containers later, or
    # have a limit that their reruns share.
    Column("shape", Text),
    Column("wants", Text),
    # The range of an array's ids. No other job has an id within it.
    Column("first_job", Text),
    Column("last_job", Text),
)

SPEC_OF_JOB = (specs.c.submission == jobs.c.submission) & (specs.c.entry == jobs.c.entry)
"""The condition that joins a job to its spec."""

# The jobs that each gate of a submission waits for. `specs.gate` names a job's gate.
dependencies = Table(
    "dependencies",
    metadata,
    Column("submission", Text, primary_key=True),
    Column("gate", Integer, primary_key=True),
    Column("parent", Text, primary_key=True),
    Column("after_any", Boolean, nullable=False, server_default=false()),  # It need only end.
    sqlite_with_rowid=False,
)

# Labels that many jobs have in common are stored once, as a set with a digest for its id.
label_sets = Table(
    "label_sets",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Index("label_sets_by_value", "key", "value", "id"),
    sqlite_with_rowid=False,
)

# A job has at most two sets: the labels of its whole array, and those that it fills in.
labelled = Table(
    "labelled",
    metadata,
    Column("job", Text, primary_key=True),
    Column("label_set", Text, primary_key=True),
    Index("labelled_by_set", "label_set", "job"),
    sqlite_with_rowid=False,
)

# One row for each TES task. A task's name and tags need not be valid as a job's name and labels.
tasks = Table(
    "tasks",
    metadata,
    Column("job", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("warnings", Text, nullable=False),
    Column("document", Text, nullable=False),
)

tags = Table(
    "tags",
    metadata,
    Column("job", Text, primary_key=True),
    Column("position", Integer, primary_key=True),  # A key may be too long for an index.
    Column("key", Text, nullable=False),
    Column("value", Text, nullable=False),
    sqlite_with_rowid=False,
)

containers = Table(
    "containers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("origin", Text, nullable=False),  # The primary job, whose spec runs and which pays.
    Column("key", Text),  # The reuse key, if identical jobs may join the container.
    Column("founder", Text),  # The first primary job, if the container has a reuse key.
    Column("wants", Text, nullable=False),  # The cache keys, separated by spaces.
    Column("shape", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("queued_at", Double, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("retries", Integer, nullable=False),
    Column("faults", Integer, nullable=False),
    Column("asked_memory", BigInteger, nullable=False),
    Column("progress", Double, nullable=False, server_default=text("0")),
    Column("input_size", BigInteger, nullable=False, server_default=text("0")),
    sqlite_with_rowid=False,
)

attempts = Table(
    "attempts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("container", Text, nullable=False),
    Column("number", Integer, nullable=False),
    Column("worker", Text, nullable=False),
    Column("instance_type", Text, nullable=False),
    Column("arch", Text, nullable=False),
    Column("variant", Text, nullable=False),
    Column("shape", Text, nullable=False),
    Column("gpus", Text, nullable=False),
    Column("job", Text, nullable=False),
    Column("share", Double, nullable=False),
    Column("cost", Double, nullable=False),
    Column("phase", Text, nullable=False),
    Column("assigned_at", Double, nullable=False),
    Column("started_at", Double),
    Column("exited_at", Double),
    Column("ended_at", Double),
    Column("outcome", Text),
    Column("exit_code", Integer),
    Column("message", Text),
    Column("uploaded", Integer, nullable=False),
    Column("model", Text, nullable=False),
    Column("projected", Double),
    Column("digest", Text),
    Column("outvoted", Boolean, nullable=False),
    Column("usage", Text),
    Column("steps", Text),
    Column("logs_expired", Boolean, nullable=False),
    Column("resume_failed", Boolean, nullable=False, server_default=false()),
    Column("trial", Boolean, nullable=False, server_default=false()),
    Column("resumed", Boolean, nullable=False, server_default=false()),
    Column("stop_reason", Text),
    Column("details", Text, nullable=False, server_default="{}"),
    Index("attempts_by_end", "logs_expired", "ended_at"),
    Index("attempts_by_container", "container", "number", unique=True),
    Index("attempts_by_phase", "phase"),
)

# What each attempt was given. See `Origin`.
origins = Table(
    "origins",
    metadata,
    Column("attempt", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("url", Text),
    Column("digest", Text),
    Column("version", Text),
    Column("size", BigInteger),
    Column("files", Integer),
    sqlite_with_rowid=False,
)

# What each attempt used over time. See `UsageSeries`. An attempt of a moment has no row.
usage_series = Table(
    "usage_series",
    metadata,
    Column("attempt", Text, primary_key=True),
    Column("series", Text, nullable=False),
)

# What each tag stands for in one submission. The digest is empty if no registry has the image.
image_digests = Table(
    "image_digests",
    metadata,
    Column("submission", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False),
)

# The jobs that a restore has held, with the priority that each gets back.
restore_holds = Table(
    "restore_holds",
    metadata,
    Column("job", Text, primary_key=True),
    Column("priority", Integer, nullable=False),
)

# One row for each job that asks for reuse, written once the job is ready to run.
pins = Table(
    "pins",
    metadata,
    Column("job", Text, primary_key=True),
    Column("key", Text),
    Column("pin", Text, nullable=False),
    Index("pins_by_key", "key", "job"),
)

outputs = Table(
    "outputs",
    metadata,
    Column("job", Text, primary_key=True),
    Column("position", Integer, primary_key=True),  # A name may be too long for an index.
    Column("output", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("url", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("tag", Text),
    Column("mode", Integer),
    Column("mtime", Double),
    Column("url_start", Text),
    Index("outputs_by_url", "url_start"),
    sparse_index("outputs_by_tag", "tag"),
    sqlite_with_rowid=False,
)

OUTPUT_FILE = outputs.c["output", "name", "url", "size", "sha256", "tag", "mode", "mtime"]
"""The columns that make an `OutputFile`, in the order of its fields."""

uploads = Table(
    "uploads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("job", Text, nullable=False),
    Column("output", Text),
    Column("name", Text, nullable=False),
    Column("url", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("handle", Text, nullable=False),
    Column("diverted", Text),
    Column("mode", Integer),
    Column("mtime", Double),
    Column("url_start", Text),
    Index("uploads_by_url", "url_start"),
    Index("uploads_by_owner", "owner"),
)

# The chunks of logs, in PostgreSQL. With SQLite this table is empty, and logs are files.
logs = Table(
    "logs",
    metadata,
    Column("attempt", Text, primary_key=True),
    Column("stream", Text, primary_key=True),
    Column("stop", BigInteger, primary_key=True),  # The offset after the chunk's last byte.
    Column("data", LargeBinary, nullable=False),
    Column("at", Double, nullable=False),
)
