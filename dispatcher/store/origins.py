"""Records exactly what was run: each submission's image digests, and each attempt's inputs."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import astuple

from sqlalchemy import Connection, select

from dispatcher.core.changes import Changes
from dispatcher.model.data import Origin
from dispatcher.store.bulk import in_batches, inserting
from dispatcher.store.schema import attempts, image_digests, origins

_KEEP_FIRST = "ON CONFLICT DO NOTHING"
_ORIGINS = inserting(
    origins, "attempt position kind name url digest version size files", _KEEP_FIRST
)
_DIGESTS = inserting(image_digests, "submission name digest", _KEEP_FIRST)


def write(db: Connection, changes: Changes) -> None:
    """Store the images, inputs and checkpoints that attempts were given. The first report wins."""
    new = changes.origins.items()
    _ORIGINS.run(db, ((attempt, position, *astuple(each)) for (attempt, position), each in new))


def of_attempts(db: Connection, ids: Collection[str]) -> dict[str, list[Origin]]:
    """Return, by attempt, the images, inputs and checkpoints that it was given."""
    query = select(origins).where(origins.c.attempt.in_(ids)).order_by(origins.c.position)
    found = defaultdict(list)
    for row in db.execute(query):
        found[row.attempt].append(
            Origin(row.kind, row.name, row.url, row.digest, row.version, row.size, row.files)
        )
    return found


def failed_checkpoints(db: Connection, container: str) -> set[str]:
    """Return the SHA-256 of each checkpoint from which this container failed to resume."""
    query = (
        select(origins.c.digest)
        .join(attempts, attempts.c.id == origins.c.attempt)
        .where(attempts.c.container == container, attempts.c.resume_failed)
        .where(origins.c.kind == "checkpoint")
    )
    return set(db.execute(query).scalars())


def unended_attempts(db: Connection, container: str) -> list[int]:
    """Return the numbers of the container's attempts that may yet add to its checkpoint."""
    theirs = attempts.c.container == container, attempts.c.outcome.is_(None)
    return list(db.scalars(select(attempts.c.number).where(*theirs)))


def with_unended_attempts(db: Connection, containers: Collection[str]) -> set[str]:
    """Return those of the containers that have an attempt with no outcome yet."""
    unended = select(attempts.c.container).where(attempts.c.outcome.is_(None))
    return {
        container
        for ids in in_batches(containers)
        for container in db.scalars(unended.where(attempts.c.container.in_(ids)))
    }


def digest_of(db: Connection, submission: str, name: str) -> str | None:
    """Return the digest to which an image's name is pinned in this submission.

    The digest is empty for an image that is in no registry, and None if the name is not pinned yet.
    """
    named = image_digests.c.submission == submission, image_digests.c.name == name
    digest: str | None = db.scalar(select(image_digests.c.digest).where(*named))
    return digest


def pin_digest(
    db: Connection, submissions: Collection[str], name: str, digest: str
) -> dict[str, str]:
    """Pin an image's name to a digest in each submission that has not pinned it already.

    Returns the pinned digests, by submission.
    """
    _DIGESTS.run(db, ((submission, name, digest) for submission in submissions))
    of_name = select(*image_digests.c["submission", "digest"]).where(image_digests.c.name == name)
    queries = (
        of_name.where(image_digests.c.submission.in_(ids)) for ids in in_batches(submissions)
    )
    return {row.submission: row.digest for query in queries for row in db.execute(query)}
