"""Backups, migrations and retention."""

import shutil
import sqlite3
from importlib import resources

import pytest

from dispatcher.core import events
from dispatcher.model.rules import Retention
from dispatcher.store import formats, schema
from dispatcher.store.backup import back_up, restore
from dispatcher.store.database import open_database
from dispatcher.store.errors import StoreError
from dispatcher.store.logs import LogFiles
from dispatcher.store.retention import sweep
from dispatcher.store.store import Store
from tests.support.world import cloud_pool


@pytest.fixture
def world(make_world):
    return make_world({"p": cloud_pool({"t": {"cpus": 4, "memory": "8GiB", "price": 1}})})


def test_a_backup_is_one_private_file_and_never_overwrites(world, tmp_path):
    world.submit()
    (folder := tmp_path / "backups").mkdir()
    back_up(tmp_path / "state", folder / "one")
    assert [(file.name, file.stat().st_mode & 0o777) for file in folder.iterdir()] == [
        ("one", 0o600)
    ]
    with pytest.raises(StoreError, match="exists already"):
        back_up(tmp_path / "state", folder / "one")


def test_a_restore_keeps_the_store_that_it_replaces_and_outruns_its_epoch(world, tmp_path):
    earlier = world.submit()
    world.back_up()
    later, epoch = world.submit(), world.store.identity.epoch
    world.now += 1
    world.restore()
    assert world.job(earlier) and not world.job(later)
    assert world.store.identity.epoch > epoch + 1
    (kept,) = (tmp_path / "state").glob("store.db.replaced-*")
    assert (later,) in sqlite3.connect(kept).execute("SELECT id FROM jobs")


@pytest.mark.parametrize("damage", ["text", "empty", "cut short", "newer"])
def test_a_bad_backup_is_refused_and_changes_nothing(world, tmp_path, damage):
    world.back_up()
    job, backup = world.submit(), tmp_path / "backup"
    world.close()
    if damage == "newer":
        with sqlite3.connect(backup) as db:
            db.execute("UPDATE alembic_version SET version_num = '99'")
    else:
        whole = backup.read_bytes()
        backup.write_bytes(
            {"text": b"notes " * 999, "empty": b"", "cut short": whole[:9000]}[damage]
        )

    with pytest.raises(StoreError, match=r"cannot be restored|from a newer release"):
        restore(backup, tmp_path / "state", world.now)

    with open_database(tmp_path / "state") as engine:
        assert Store(engine).load().containers[0].jobs == (job,)


def test_a_migration_makes_a_backup_first_and_one_that_fails_changes_nothing(
    world, tmp_path, monkeypatch
):
    job, state = world.submit(), tmp_path / "state"
    world.close()
    newer = shutil.copytree(resources.files("dispatcher.store.migrations"), tmp_path / "newer")
    monkeypatch.setattr(formats, "MIGRATIONS", str(newer))
    head = (
        sqlite3.connect(state / "store.db").execute("SELECT * FROM alembic_version").fetchone()[0]
    )

    def jobs_in(name):
        return sqlite3.connect(state / name).execute("SELECT id FROM jobs").fetchall()

    def migrate(*statements):
        (newer / "versions/next.py").write_text(
            f"from alembic import op\nrevision, down_revision = 'next', {head!r}\n"
            f"def upgrade(): list(map(op.execute, {statements!r}))"
        )
        with open_database(state):
            pass

    with pytest.raises(StoreError, match="syntax error"):
        migrate("DELETE FROM jobs", "NONSENSE")
    assert jobs_in("store.db") == [(job,)]
    migrate("DELETE FROM jobs")
    assert (jobs_in("store.db"), jobs_in(f"store.db.format-{head}")) == ([], [(job,)])


def test_logs_and_then_jobs_expire_and_the_bill_stays(world, tmp_path):
    logs, retention = LogFiles(tmp_path / "logs"), Retention(jobs=1000, logs=100)

    def sweep_after(seconds):
        world.advance(seconds, step=50)
        while sweep(world.store, logs, retention, world.now):
            pass

    done, stubborn, held = world.submit(), world.submit(), world.submit(priority=0)
    world.boot()
    for job in (done, stubborn):
        logs.write(world.attempt(job).id, "stdout", 0, b"x" * 5000, cap=1024)
    world.end(done)
    world.send(events.Cancelled([stubborn]))

    sweep_after(50)
    assert logs.size(world.attempt(done).id, "stdout") == 5000
    sweep_after(100)
    assert (logs.size(world.attempt(done).id, "stdout"), world.attempt(done).logs_expired) == (0, 1)
    sweep_after(1000)
    assert [bool(world.job(job)) for job in (done, stubborn, held)] == [False, True, True]

    world.end(stubborn)
    world.send(events.Cancelled([held]))
    sweep_after(200)
    bill = world.store.load().spent
    sweep_after(1000)
    assert world.store.load().spent == pytest.approx(bill) and sum(bill.values()) > 0
    with world.store.writing() as db:
        left = [
            name
            for name, table in schema.metadata.tables.items()
            if db.execute(table.select()).all()
        ]
    assert (left, list((tmp_path / "logs").iterdir())) == (
        ["identity", "measurements", "spent", "costs", "accounts"],
        [],
    )
