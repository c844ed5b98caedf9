"""A daemon that runs TES tasks under Podman, and a client that holds each reply to the schema.

The schema is ours, written from TES 1.1. Unlike GA4GH's it allows no other fields, and none of the
states that clients cannot handle.
"""

import os

import jsonschema
import pytest

from tests.support.daemon import Daemon, local_pool, token_of, users
from tests.support.engines import IMAGE
from tests.support.postgresql import database_for
from tests.support.system import until

FINAL = "COMPLETE", "EXECUTOR_ERROR", "SYSTEM_ERROR", "CANCELED"


def _object(required="", **properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required.split()}


def _list(items):
    return {"type": "array", "items": items}


def _texts(names, kind=None):
    return dict.fromkeys(names.split(), kind or _TEXT)


_TEXT, _FLAG, _WHOLE, _NUMBER = ({"type": t} for t in ("string", "boolean", "integer", "number"))
_TIME = _TEXT | {"pattern": r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z$"}
_MAP = {"type": "object", "additionalProperties": _TEXT}
_FILE = _texts("name description url path") | {"type": {"enum": ["FILE", "DIRECTORY"]}}
_STATUS = {"id": _TEXT, "state": {"enum": ["QUEUED", "INITIALIZING", "RUNNING", *FINAL]}}
_RESOURCES = _object(
    cpu_cores=_WHOLE,
    **_texts("ram_gb disk_gb", _NUMBER),
    **_texts("preemptible backend_parameters_strict", _FLAG),
    zones=_list(_TEXT),
    backend_parameters=_MAP,
)
_EXECUTOR = _object(
    "image command",
    **_texts("image workdir stdin stdout stderr"),
    command=_list(_TEXT),
    env=_MAP,
    ignore_error=_FLAG,
)


def _task(view):
    if view == "MINIMAL":
        return _object("id state", **_STATUS)

    def if_full(**properties):
        return properties if view == "FULL" else {}

    times = _texts("start_time end_time", _TIME)
    log = _object(
        "logs outputs",
        logs=_list(
            _object("exit_code", exit_code=_WHOLE, **times, **if_full(stdout=_TEXT, stderr=_TEXT))
        ),
        outputs=_list(_object("url path size_bytes", **_texts("url path size_bytes"))),
        metadata=_MAP,
        **times,
        **if_full(system_logs=_list(_TEXT)),
    )
    return _object(
        "id state executors creation_time",
        **_STATUS,
        **_texts("name description"),
        inputs=_list(_object("path", **_FILE, streamable=_FLAG, **if_full(content=_TEXT))),
        outputs=_list(_object("path url", **_FILE, path_prefix=_TEXT)),
        resources=_RESOURCES,
        executors=_list(_EXECUTOR),
        volumes=_list(_TEXT),
        tags=_MAP,
        logs=_list(log),
        creation_time=_TIME,
    )


_SERVICE = _object(
    "id name type organization version",
    **_texts("id name description version"),
    type=_object("group artifact version", **_texts("group version"), artifact={"const": "tes"}),
    organization=_object("name url", **_texts("name url")),
    **_texts("storage tesResources_backend_parameters", _list(_TEXT)),
)


class Tes:
    def __init__(self, daemon, user=None):
        self._daemon = daemon
        self._token = token_of(user) if user else daemon.token

    def http(self, method, path, body=None, **headers):
        headers = {"Authorization": f"Bearer {self._token}", **headers}
        return self._daemon.http(method, f"/ga4gh/tes/v1{path}", body, **headers)

    def _call(self, schema, *request, **headers):
        reply = self.http(*request, **headers)
        assert reply.status == 200, reply.body
        jsonschema.Draft202012Validator(schema).validate(reply.json)
        return reply.json

    def service_info(self):
        return self._call(_SERVICE, "GET", "/service-info")

    def create(self, task, **headers):
        return self._call(_object("id", id=_TEXT), "POST", "/tasks", task, **headers)["id"]

    def get(self, id, view="FULL"):
        return self._call(_task(view), "GET", f"/tasks/{id}?view={view}")

    def list(self, query="", view="MINIMAL"):
        page = _object("tasks", tasks=_list(_task(view)), next_page_token=_TEXT)
        return self._call(page, "GET", f"/tasks?view={view}&{query}")

    def cancel(self, id):
        return self._call(_object(), "POST", f"/tasks/{id}:cancel")

    def reaches(self, id, *states):
        until(lambda: self.get(id, "MINIMAL")["state"] in (*states, *FINAL))
        return self.get(id)

    def run(self, task):
        return self.reaches(self.create(task))


def shell(script, image=IMAGE, **executor):
    return {"image": image, "command": ["sh", "-c", script], **executor}


class Site:
    """One worker, a file root, and the user ann."""

    def __init__(self, directory, engine_env, database=None, rules=(), **pool):
        (root := directory / "data").mkdir()
        types = {"eight": {"cpus": 8, "memory": "16GiB", "price": 3.6}}
        config = {
            "storage": {"file_roots": [str(root)]},
            "users": users(directory, ann={}),
            "tes": {"rules": list(rules)},
            "pools": {"here": local_pool(types, max_workers=1, engine="podman", **pool)},
        }
        self.root, self.daemon = root, Daemon(directory, config, database)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", {**os.environ, **engine_env})
            self.daemon.start()
        self.tes = Tes(self.daemon, "ann")


@pytest.fixture(scope="module")
def tes_site(request, tmp_path_factory, podman):
    rules = [{"match": {"tags": {"cache": "yes"}}, "set": {"reuse": True, "app": "cached"}}]
    site = Site(tmp_path_factory.mktemp("tes"), podman.env, database_for(request), rules)
    yield site
    site.daemon.clean_up()
