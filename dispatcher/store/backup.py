"""Copies a live store, and puts such a copy back."""

import contextlib
import os
import sqlite3
from datetime import UTC, datetime
from pathlib import Path

from dispatcher.core import ids
from dispatcher.statedir import STORE_FILE
from dispatcher.store.database import StoreError, check_format, copy_database, locked

_JOURNALS = ("-wal", "-shm")


def back_up(state_dir: Path, target: Path) -> None:
    source = state_dir / STORE_FILE
    if not source.exists():
        raise StoreError(
            f"there is no store in {state_dir}; name the daemon's config with --config"
        )
    if target.exists():
        raise StoreError(f"{target} exists already; name a new file")
    try:
        copy_database(source, target)
    except sqlite3.Error as error:
        raise StoreError(f"{source} could not be copied to {target}: {error}") from None


def restore(backup: Path, state_dir: Path, now: float) -> Path | None:
    """Returns where the store that was there is now kept."""
    backup.stat()
    store, draft = state_dir / STORE_FILE, state_dir / f"{STORE_FILE}.restoring"
    with locked(state_dir):
        try:
            copy_database(backup, draft)
            _prepare(draft, backup, now)
        except (sqlite3.Error, StoreError) as error:
            draft.unlink(missing_ok=True)
            if isinstance(error, StoreError):
                raise
            raise StoreError(f"{backup} cannot be restored: {error}; nothing was changed") from None
        if os.geteuid() == 0:  # The daemon runs as the directory's owner.
            for path in (draft, state_dir / "lock"):
                os.chown(path, state_dir.stat().st_uid, state_dir.stat().st_gid)
        kept = _set_aside(store, now)
        draft.replace(store)
    return kept


def _prepare(draft: Path, backup: Path, now: float) -> None:
    """Records which ids the backup cannot know of, and raises the epoch above any since.

    An epoch rises by one at each start, so the clock's seconds outrun it.
    """
    with contextlib.closing(sqlite3.connect(draft)) as db, db:
        check_format(db.execute("SELECT version_num FROM alembic_version").fetchone()[0], backup)
        if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        db.execute(
            "UPDATE identity SET epoch = max(epoch, :epoch), missed_from = last_id + 1, "
            "missed_until = max(last_id + 1, :id), last_id = max(last_id, :id)",
            {"epoch": int(now), "id": ids.next_number(0, now)},
        )


def _set_aside(store: Path, now: float) -> Path | None:
    """Moved rather than copied, since it may be too damaged to read."""
    kept = store.with_name(f"{store.name}.replaced-{datetime.fromtimestamp(now, UTC):%FT%H%M%S.%f}")
    for suffix in ("", *_JOURNALS):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{store}{suffix}", f"{kept}{suffix}")
    return kept if kept.exists() else None
