"""schemathesis calls each route as the OpenAPI document describes it, and checks the replies."""

import json
import os
import re

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from dispatcher.web import costs, replies
from dispatcher.web.app import ROUTES, openapi
from dispatcher.web.openapi import reply_type
from dispatcher.web.operations import OPERATIONS
from tests.support.daemon import Daemon, local_pool, users
from tests.support.nvidia import FakeDriver

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


def closed(document):
    """Return the document with extra fields forbidden in replies.

    Clients must tolerate new fields, but here a field that the document lacks is a mistake.
    """
    document = json.loads(json.dumps(document))
    for name, schema in document["components"]["schemas"].items():
        if hasattr(replies, name) and "properties" in schema:
            schema["additionalProperties"] = False
    return document


API = schemathesis.openapi.from_dict(closed(openapi()))
OPERATIONS_BY_LABEL = {each.ok().label: each.ok() for each in API.get_all_operations()}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, nvidia_library):
    """A daemon with something of each kind to show. It is paused, so no generated job runs."""
    directory = tmp_path_factory.mktemp("lab")
    driver = FakeDriver(directory / "nvidia", nvidia_library)
    driver.install(1)
    types = {"t": {"cpus": 4, "memory": "8GiB", "price": 1, "gpu": {"count": 1}}}
    config = {
        "pools": {"here": local_pool(types, min_workers=1, max_workers=1)},
        "users": users(directory, ann={"budget": {"amount": 5}, "limits": {"cpus": 2}}),
        "storage": {"file_roots": [str(directory / "data")]},
    }
    (directory / "data").mkdir()
    daemon = Daemon(directory, config).start(
        env=os.environ | {"LD_LIBRARY_PATH": str(driver.directory)}
    )
    output = {"path": "out", "url": f"file://{directory}/data/out"}
    job = daemon.run(
        "echo >out", app="a", array=1, reuse=True, outputs=[output], resources={"gpu": 1}
    )
    assert job["state"] == "succeeded"
    daemon.client.command_pools("pause")
    daemon.submit("true")
    daemon.ids = {
        "jobs": job["id"],
        "workers": job["attempts"][0]["worker"],
        "pools": "here",
        "files": "0",
    }
    yield daemon
    daemon.clean_up()


def call(lab, case):
    headers = {"Authorization": f"Bearer {lab.token}"}
    return case.call_and_validate(base_url=lab.url, headers=headers, checks=CHECKS)


def test_the_document_is_served_and_has_every_route_of_the_api(lab):
    assert lab.http("GET", "/openapi.json").json == json.loads(lab.cli("schema", "api").stdout)
    API.validate()
    left_out = [route.path for route in ROUTES if route.handler not in OPERATIONS]
    assert [path for path in left_out if path.startswith("/api")] == []


def test_every_operation_declares_its_reply():
    """A handler annotated with a plain `web.Response` would escape both mypy and the document."""
    for handler, operation in OPERATIONS.items():
        is_websocket = operation.status == 101
        assert reply_type(handler) or operation.media or is_websocket, handler.__name__
    assert reply_type(costs.report_cost) is replies.CostReport  # It may also answer with CSV.


def test_the_replies_about_what_exists_are_as_the_document_says(lab):
    for label, operation in OPERATIONS_BY_LABEL.items():
        if label.startswith("GET") and not label.endswith(("exec", "ssh", "attach", "forward")):
            named = re.findall(r"(\w+)/\{(\w+)\}", label)
            case = operation.Case(path_parameters={key: lab.ids[kind] for kind, key in named})
            assert call(lab, case).status_code == 200, label


def test_no_request_gets_a_server_error_or_a_reply_outside_the_document(lab, request):
    """Raise --examples for a longer search."""
    without_resume = [each for label, each in OPERATIONS_BY_LABEL.items() if "resume" not in label]
    cases = [
        each.as_strategy(generation_mode=mode)
        for each in without_resume
        for mode in schemathesis.GenerationMode
    ]

    @hypothesis.settings(
        max_examples=request.config.getoption("--examples"),
        derandomize=True,
        database=None,
        deadline=None,
        phases=["generate"],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.one_of(cases), hypothesis.strategies.booleans())
    def search(case, real):
        if real and (named := re.search(r"(jobs|workers|pools)/\{(\w+)\}", case.path)):
            case.path_parameters = {**case.path_parameters, named[2]: lab.ids[named[1]]}
        call(lab, case)

    search()
