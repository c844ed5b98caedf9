"""A store of format 1 opens whole."""

import json

from sqlalchemy import MetaData
from structlog.testing import CapturingLogger

from dispatcher.store import formats, labels, pins, publications, sqlite
from dispatcher.store.history import History

ARRAY = {
    "name": "fit-{{s}}",
    "command": ["echo", "{{s}}", "{{s-id}}", "{{.Id}}", "{{{s}}}"],
    "env": {"url": "{{ s }} {{Sample ID}}"},
    "labels": {"url": "{{s}}"},
    "inputs": [{"path": "{{s}}.conf", "content": "{{s}} {{index}} {{other}}"}],
    "outputs": [{"path": "out/{{s}}", "url": "s3://lab/{{s}}"}],
}
ELEMENT = {"s": "a", "s-id": "1", "Sample ID": "2", "index": "0"}


def test_an_array_means_what_it_meant_and_its_outputs_are_found_by_url(tmp_path):
    with sqlite.connect(path := tmp_path / "store.db") as engine, engine.begin() as db:
        formats.migrate(db, "1")
        (tables := MetaData()).reflect(db)
        entry = {"submission": "s-1", "entry": 0}
        job = {"id": "j-1", "user": "ann", "priority": 1, "state": "succeeded", "submitted_at": 1}
        file = {"output": "out/{{s}}", "name": "", "url": "s3://lab/a", "size": 1, "sha256": "sum"}
        for name, row in {
            "specs": entry | {"spec": json.dumps(ARRAY), "retries": 0, "reuse": False},
            "jobs": entry | job | {"element": json.dumps(ELEMENT)},
            "outputs": file | {"job": "j-1", "position": 0},
        }.items():
            db.execute(tables.tables[name].insert(), row)

    with sqlite.open_file(path) as engine:
        history = History(engine)
        spec = history.work_of_job("j-1").spec.model_dump(mode="json", exclude_unset=True)
        (file,) = history.ask(pins.outputs_of, "j-1")
        (found,) = history.ask(publications.within, "s3://lab/", None)

    assert spec == ARRAY | {
        "name": "fit-a",
        "command": ["echo", "a", "{{s-id}}", "{{.Id}}", "{a}"],
        "env": {"url": "a {{Sample ID}}"},
        "outputs": [{"path": "out/{{s}}", "url": "s3://lab/a"}],
    }
    assert found.file == file and file.output == spec["outputs"][0]["path"]


def test_jobs_keep_their_labels_and_are_found_by_them(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "log", log := CapturingLogger())
    wanted = {"j-1": {"grant": "r01", "run": "7"}, "j-2": {"grant": "r01"}, "j-3": {"run": "r01"}}
    with sqlite.connect(path := tmp_path / "store.db") as engine, engine.begin() as db:
        formats.migrate(db, "1")
        (tables := MetaData()).reflect(db)
        for job, pairs in wanted.items():
            rows = [{"job": job, "key": key, "value": value} for key, value in pairs.items()]
            db.execute(tables.tables["labels"].insert(), rows)

    with sqlite.open_file(path) as engine, engine.connect() as db:
        assert [call.args for call in log.calls] == [("migrating the store",)]
        assert labels.of_jobs(db, wanted) == wanted
        assert set(db.execute(labels.jobs_with("grant", "r01")).scalars()) == {"j-1", "j-2"}
