"""The records of what the dispatcher keeps for its users: snapshots, outputs and checkpoints.

An *object* is a stored run of bytes that never changes: a pack, a manifest, an output file or a
checkpoint. A *holding* is what retention keeps or drops as a whole: one snapshot, one job's
outputs, or one container's checkpoints. Each holding names its objects, and an object that no
holding names is deleted. Every record belongs to one user, and no lookup crosses users.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select, update

from dispatcher.store.bulk import in_batches, inserting
from dispatcher.store.publications import starts_with
from dispatcher.store.schema import chunks, held_objects, holdings, objects, stored_bytes, uploads

BATCH = 500
"""The most objects that are checked or deleted at once."""

IN_STATE_DIR, IN_DATABASE = "state_dir", "database"
"""The names of the two default homes. Any other home is named by its URL."""

MANIFEST = "manifest"
"""The name of a snapshot's manifest in its holding. Its packs are named by their ids."""

_NEVER = 1e18
"""The `check_at` of a deleted object, by which the index finds those too."""

_CHUNKS = inserting(chunks, "user sha256 object start size", "ON CONFLICT DO NOTHING")
_HELD = inserting(held_objects, "user holding name object", "ON CONFLICT DO NOTHING")
_USED = inserting(
    holdings,
    "user id used_at is_complete",
    'ON CONFLICT ("user", id) DO UPDATE SET used_at = excluded.used_at',
)
_GROWN = inserting(
    stored_bytes,
    "user size",
    'ON CONFLICT ("user") DO UPDATE SET size = stored_bytes.size + excluded.size',
)


class StoredObject(NamedTuple):
    """One object, and where its bytes are."""

    id: str
    user: str
    home: str
    """The name of the home that holds the bytes. See `data/homes.py`."""
    size: int
    sha256: str | None = None
    """The SHA-256 of a whole file. A pack or a manifest has none."""

    @property
    def relative_path(self) -> str:
        """The object's path in a directory, or below a prefix in S3."""
        return f"{self.user}/{self.id[:2]}/{self.id}"


class ChunkPlace(NamedTuple):
    """Where in which pack a chunk is."""

    object: str
    start: int
    size: int


_OBJECTS = select(*objects.c[StoredObject._fields]).where(objects.c.is_deleted.is_(False))


def add_object(db: Connection, new: StoredObject, check_at: float | None) -> None:
    """Record an object. Unless a holding names it by `check_at`, it is deleted then."""
    db.execute(insert(objects), {**new._asdict(), "check_at": check_at, "is_deleted": False})
    _GROWN.run(db, [(new.user, new.size)])


def objects_by_id(db: Connection, ids: Iterable[str]) -> dict[str, StoredObject]:
    """Return those of these objects that are recorded and not deleted."""
    rows = (
        row
        for part in in_batches(ids)
        for row in db.execute(_OBJECTS.where(objects.c.id.in_(part)))
    )
    return {row.id: StoredObject(*row) for row in rows}


def objects_with_content(db: Connection, user: str, sha256: str) -> list[StoredObject]:
    """Return the user's files that have this SHA-256. There is seldom more than one."""
    rows = db.execute(_OBJECTS.where(objects.c.user == user, objects.c.sha256 == sha256))
    return [StoredObject(*row) for row in rows]


def held_object(db: Connection, user: str, holding: str, name: str) -> StoredObject | None:
    """Return the object that has this name in a holding, if there is one."""
    query = _OBJECTS.join(held_objects, held_objects.c.object == objects.c.id)
    query = query.where(*_within(user, holding), held_objects.c.name == name)
    return next((StoredObject(*row) for row in db.execute(query)), None)


def names_held(db: Connection, user: str, holding: str) -> set[str]:
    """Return the names in a holding, which are none once it has been dropped."""
    return set(db.scalars(select(held_objects.c.name).where(*_within(user, holding))))


def _within(user: str, holding: str) -> tuple[ColumnElement[bool], ...]:
    return held_objects.c.user == user, held_objects.c.holding == holding


def add_chunks(db: Connection, pack: StoredObject, found: Mapping[str, tuple[int, int]]) -> None:
    """Record where a pack's chunks are. A chunk that the user has already stays where it is."""
    _CHUNKS.run(db, ((pack.user, digest, pack.id, *span) for digest, span in found.items()))


def chunk_places(db: Connection, user: str, digests: Iterable[str]) -> dict[str, ChunkPlace]:
    """Return where each of these chunks is, for those that the user has."""
    query = select(*chunks.c["sha256", "object", "start", "size"]).where(chunks.c.user == user)
    return {
        digest: ChunkPlace(pack, start, size)
        for part in in_batches(digests)
        for digest, pack, start, size in db.execute(query.where(chunks.c.sha256.in_(part))).all()
    }


def mark_used(db: Connection, user: str, ids: Iterable[str], now: float) -> None:
    """Create these holdings if they are new, and begin their retention anew."""
    _USED.run(db, ((user, id, now, False) for id in ids))


def hold(db: Connection, user: str, holding: str, by_name: Mapping[str, str]) -> None:
    """Add objects to a holding, under names that it does not have yet."""
    _HELD.run(db, ((user, holding, name, id) for name, id in by_name.items()))


def release(db: Connection, user: str, holding: str, name: str) -> None:
    """Take one name out of a holding."""
    _release(db, *_within(user, holding), held_objects.c.name == name)


def drop_holdings(db: Connection, user: str, ids: Collection[str], cutoff: float) -> int:
    """Drop those of these holdings that have not been used since the cutoff, and count them."""
    chosen = holdings.c.user == user, holdings.c.id.in_(ids), holdings.c.used_at < cutoff
    found = list(db.scalars(select(holdings.c.id).where(*chosen)))
    db.execute(delete(holdings).where(*chosen))
    _release(db, held_objects.c.user == user, held_objects.c.holding.in_(found))
    return len(found)


def _release(db: Connection, *chosen: ColumnElement[bool]) -> None:
    released = select(held_objects.c.object).where(*chosen)
    db.execute(update(objects).where(objects.c.id.in_(released)).values(check_at=0))
    db.execute(delete(held_objects).where(*chosen))


def set_complete(db: Connection, user: str, snapshot: str, is_complete: bool) -> None:
    """Record whether all of a snapshot's chunks are stored."""
    theirs = holdings.c.user == user, holdings.c.id == snapshot
    db.execute(update(holdings).where(*theirs).values(is_complete=is_complete))


def is_complete(db: Connection, user: str, snapshot: str) -> bool:
    """Return whether the user has this snapshot, with all its chunks."""
    theirs = holdings.c.user == user, holdings.c.id == snapshot
    return bool(db.scalar(select(holdings.c.is_complete).where(*theirs)))


def unused_since(db: Connection, user: str, cutoff: float) -> list[str]:
    """Return the user's holdings that have not been used since the cutoff."""
    query = select(holdings.c.id).where(holdings.c.user == user, holdings.c.used_at < cutoff)
    return list(db.scalars(query))


def holdings_of(db: Connection, user: str) -> dict[str, tuple[int, float]]:
    """Return the bytes and the last use of each of the user's holdings, which may share objects."""
    own = (held_objects.c.user == holdings.c.user) & (held_objects.c.holding == holdings.c.id)
    query = select(holdings.c.id, func.sum(objects.c.size), func.max(holdings.c.used_at))
    query = query.join(held_objects, own).join(objects, objects.c.id == held_objects.c.object)
    rows = db.execute(query.where(holdings.c.user == user).group_by(holdings.c.id))
    return {id: (int(size), used_at) for id, size, used_at in rows}


def _uploads_of(user: str) -> tuple[ColumnElement[bool], ...]:
    return objects.c.user == user, objects.c.sha256.is_(None), objects.c.is_deleted.is_(False)


def bytes_uploaded(db: Connection, user: str) -> int:
    """Return the bytes of the user's packs and manifests."""
    return int(db.scalar(select(func.sum(objects.c.size)).where(*_uploads_of(user))) or 0)


def give_up_uploads(db: Connection, user: str) -> set[str]:
    """Make the user's packs due for a check, even the newest, and return their snapshots' ids."""
    db.execute(update(objects).where(*_uploads_of(user)).values(check_at=0))
    theirs = held_objects.c.user == user, held_objects.c.name == MANIFEST
    return set(db.scalars(select(held_objects.c.holding).where(*theirs)))


def bytes_by_user(db: Connection) -> dict[str, int]:
    """Return the bytes that are stored for each user who has ever had any."""
    return {row.user: row.size for row in db.execute(select(stored_bytes))}


def bytes_used(db: Connection, user: str, staged_below: str) -> int:
    """Return the user's stored bytes, with those that are being uploaded to URLs with a prefix.

    A job's copy of a reused output is not counted, since it shares the original's object.
    """
    stored = db.scalar(select(stored_bytes.c.size).where(stored_bytes.c.user == user))
    below = starts_with(uploads.c.url_start, staged_below) & (uploads.c.owner != uploads.c.job)
    return int(stored or 0) + int(db.scalar(select(func.sum(uploads.c.size)).where(below)) or 0)


def any_to_check(db: Connection, now: float) -> bool:
    """Return whether `check_objects` has any work."""
    return bool(db.scalar(select(exists().where(objects.c.check_at <= now))))


def check_objects(db: Connection, now: float) -> int:
    """Look at a batch of the objects that are due, and mark as deleted those that nothing holds.

    Return how many were looked at.
    """
    is_held = exists().where(held_objects.c.object == objects.c.id)
    query = select(objects.c.id, is_held).where(objects.c.check_at <= now).limit(BATCH)
    due = db.execute(query).all()
    db.execute(update(objects).where(objects.c.id.in_([id for id, _ in due])).values(check_at=None))
    mark_deleted(db, [id for id, held in due if not held])
    return len(due)


def mark_deleted(db: Connection, ids: Collection[str]) -> None:
    """Make objects unusable, and give their bytes back to their users' quotas.

    Each object's record stays until `forget_objects`, so that its bytes are never left behind.
    """
    sizes: dict[str, int] = {}
    for each in objects_by_id(db, ids).values():
        sizes[each.user] = sizes.get(each.user, 0) - each.size
    _GROWN.run(db, sizes.items())
    holders = select(held_objects.c.user, held_objects.c.holding)
    for user, holding in db.execute(holders.where(held_objects.c.object.in_(ids))).all():
        set_complete(db, user, holding, False)
    for column in (chunks.c.object, held_objects.c.object):
        db.execute(delete(column.table).where(column.in_(ids)))
    db.execute(
        update(objects).where(objects.c.id.in_(ids)).values(is_deleted=True, check_at=_NEVER)
    )


def deleted_objects(db: Connection, after: str) -> list[StoredObject]:
    """Return the next batch of objects whose bytes are still to be removed, by id."""
    query = select(*objects.c[StoredObject._fields])
    query = query.where(objects.c.check_at == _NEVER, objects.c.id > after)
    return [StoredObject(*row) for row in db.execute(query.order_by(objects.c.id).limit(BATCH))]


def forget_objects(db: Connection, ids: Collection[str]) -> None:
    """Delete the records of objects whose bytes have been removed."""
    db.execute(delete(objects).where(objects.c.id.in_(ids)))
