"""A store from before arrays had ranges shows its sweeps."""

from sqlalchemy import MetaData, create_engine

from dispatcher.store import formats, sweeps
from dispatcher.store.history import Selection
from tests.support.postgresql import both_stores


@both_stores
def test_the_migration_finds_each_arrays_range(database):
    engine = create_engine((database or "sqlite://").replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as db:
        formats.migrate(db, "11")
        (tables := MetaData()).reflect(db)
        spec = {"submission": "s-1", "spec": "{}", "retries": 0, "reuse": False}
        db.execute(tables.tables["specs"].insert(), [spec | {"entry": n} for n in range(3)])
        job = {"submission": "s-1", "user": "a", "priority": 1, "state": "failed"}
        for number, entry in enumerate([0, 0, 1, 2, 2, 2]):
            own = {"id": f"j-{number}", "entry": entry, "element": None if entry == 1 else "{}"}
            db.execute(tables.tables["jobs"].insert(), job | own | {"submitted_at": 1})
        formats.migrate(db)
        groups = sweeps.groups(db, Selection(), 10, None, False)
    engine.dispose()
    found = [(each.first_id, each.last_id, each.selected) for each in groups]
    assert found == [("j-0", "j-1", 2), ("j-2", "j-2", 1), ("j-3", "j-5", 3)]
