from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from dispatcher.core import events
from dispatcher.core.changes import Changes
from dispatcher.model.spec import JobSpec
from dispatcher.store.database import open_database
from dispatcher.store.errors import StoreError
from dispatcher.store.history import Selection
from dispatcher.store.logs import LogFiles
from dispatcher.store.schema import metadata
from dispatcher.store.store import Store
from tests.support.world import cloud_pool


def test_the_migrations_build_the_schema(tmp_path):
    with open_database(tmp_path) as engine, engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_store_from_a_newer_release_is_refused(tmp_path):
    with open_database(tmp_path) as engine, engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '99'")
    with pytest.raises(StoreError, match="format 99, from a newer"), open_database(tmp_path):
        pass


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / "store.db").write_text("notes " * 1000)
    with pytest.raises(StoreError, match="not a database"), open_database(tmp_path):
        pass
    assert (tmp_path / "store.db").read_text() == "notes " * 1000


def test_an_earlier_leader_cannot_commit(tmp_path):
    with open_database(tmp_path) as engine:
        earlier, later = Store(engine), Store(engine)
        assert later.identity == replace(earlier.identity, epoch=2)
        later.commit(Changes(), last_id=5)
        with pytest.raises(StoreError, match="taken over"):
            earlier.commit(Changes(), last_id=9)
        assert later.load().last_id == 5


def test_a_commit_that_fails_part_way_stores_nothing(make_world):
    world = make_world({"p": cloud_pool({"t": {"cpus": 1, "memory": "2G", "price": 1}})})
    job = events.NewJob.of(JobSpec(image="x"))
    world.core.handle(events.Submitted("admin", [job]), world.now)
    changes, _ = world.core.settle(world.now)
    next(iter(changes.workers.values())).pool = None
    with pytest.raises(StoreError, match="NOT NULL"):
        world.store.commit(changes, world.state.last_id)
    assert world.history.jobs(Selection(), limit=1) == []


def test_writing_a_part_of_a_log_again_changes_nothing(tmp_path):
    logs = LogFiles(tmp_path / "logs")
    for offset, data in [(0, b"one "), (4, b"two"), (0, b"one ")]:
        logs.write("a-123456", "stdout", offset, data, cap=1024)
    logs.seal("a-123456")
    assert logs.read("a-123456", "stdout", 0, 100) == (0, b"one two")
    assert logs.read("a-123456", "stderr", 0, 100) == (0, b"")
