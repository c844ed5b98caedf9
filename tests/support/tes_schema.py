"""The schemas of TES 1.1's replies.

Ours is stricter than GA4GH's: it allows no other fields, no field that the view should lack, and
none of the states that clients cannot handle. GA4GH's is not in this repository. If TES_SCHEMA
names its file, with the service-info.yaml that it refers to beside it, replies are held to both.
"""

import os
import re
from functools import cache
from pathlib import Path

import jsonschema
import yaml

FINAL = "COMPLETE", "EXECUTOR_ERROR", "SYSTEM_ERROR", "CANCELED"


def _object(required="", **properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required.split()}


def _list(items):
    return {"type": "array", "items": items}


def _texts(names, kind=None):
    return dict.fromkeys(names.split(), kind or _TEXT)


_TEXT, _FLAG, _NUMBER = ({"type": kind} for kind in ("string", "boolean", "number"))
_WHOLE = {"type": "integer", "minimum": -(2**31), "maximum": 2**31 - 1}
_SIZE = _TEXT | {"pattern": r"^\d+$"}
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
        outputs=_list(_object("url path size_bytes", **_texts("url path"), size_bytes=_SIZE)),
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
    organization=_object("name url", name=_TEXT, url=_TEXT | {"pattern": "^https?://"}),
    **_texts("storage tesResources_backend_parameters", _list(_TEXT)),
)


def _ours(name, view):
    return {
        "tesServiceInfo": _SERVICE,
        "tesCreateTaskResponse": _object("id", id=_TEXT),
        "tesCancelTaskResponse": _object(),
        "tesTask": _task(view),
        "tesListTasksResponse": _object("tasks", tasks=_list(_task(view)), next_page_token=_TEXT),
    }[name]


def _theirs(file, name, view):
    text = re.sub(r"https://\S+/service-info\.yaml#", "#", file.read_text())
    schemas = {}
    for each in text, file.with_name("service-info.yaml").read_text():
        schemas |= yaml.safe_load(each)["components"]["schemas"]
    if view == "MINIMAL":  # It requires executors of every task, yet says that this view has none.
        del schemas["tesTask"]["required"]
    return {"$ref": f"#/components/schemas/{name}", "components": {"schemas": schemas}}


@cache
def _validators(name, view):
    schemas = [_ours(name, view)]
    if file := os.environ.get("TES_SCHEMA"):
        schemas.append(_theirs(Path(file), name, view))
    return [jsonschema.Draft202012Validator(schema) for schema in schemas]


def check(reply, name, view=None):
    """`name` is GA4GH's for the reply's schema."""
    for validator in _validators(name, view):
        validator.validate(reply)
