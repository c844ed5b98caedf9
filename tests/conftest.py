import os

import pytest

pytest.register_assert_rewrite("tests.support")

pytest_plugins = [
    "tests.support.cloud",
    "tests.support.daemon",
    "tests.support.engines",
    "tests.support.lab",
    "tests.support.nvidia",
    "tests.support.s3",
    "tests.support.world",
]


@pytest.fixture(autouse=True)
def apart_from_the_developers_own_things(monkeypatch, tmp_path):
    """No test finds a real daemon, a real AWS account or a metadata service."""
    for name in os.environ:
        if name.startswith(("AWS_", "DISPATCHER_")) or name in ("STATE_DIRECTORY", "NOTIFY_SOCKET"):
            monkeypatch.delenv(name)
    for name, value in {
        "XDG_STATE_HOME": str(tmp_path / "xdg"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "NO_PROXY": "*",
        "no_proxy": "*",
        # Until a test asks for an engine, Docker's client finds none.
        "DOCKER_HOST": f"unix://{tmp_path}/no-docker.sock",
    }.items():
        monkeypatch.setenv(name, value)
