import gc
import multiprocessing.forkserver
import os

import pytest

pytest.register_assert_rewrite("tests.support")

pytest_plugins = [
    "tests.support.arvados.site",
    "tests.support.aws_models",
    "tests.support.azure_cloud",
    "tests.support.campus",
    "tests.support.certificates",
    "tests.support.cloud",
    "tests.support.daemon",
    "tests.support.engines",
    "tests.support.file_systems",
    "tests.support.lab",
    "tests.support.network",
    "tests.support.nvidia",
    "tests.support.postgresql",
    "tests.support.receivers",
    "tests.support.s3",
    "tests.support.slurm",
    "tests.support.tes",
    "tests.support.world",
]


def pytest_addoption(parser):
    parser.addoption(
        "--examples", type=int, default=400, help="requests that schemathesis makes up"
    )


def pytest_configure():
    """No test or fixture finds a real daemon, cloud account, registry or metadata service."""
    prefixes = "AWS_", "AZURE_", "MSAL_", "DISPATCHER_"
    for name in list(os.environ):
        is_proxy = name.lower().endswith("_proxy")
        if is_proxy or name.startswith(prefixes) or name in ("STATE_DIRECTORY", "NOTIFY_SOCKET"):
            del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        # The daemon looks up a job's image in its registry. This keeps that on the machine.
        **dict.fromkeys(("HTTPS_PROXY", "https_proxy"), "http://127.0.0.1:9"),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,127.0.0.2,::1"),
        # Until a test asks for an engine, Docker's client finds none.
        DOCKER_HOST="unix:///nonexistent/docker.sock",
        # Nothing can be read or written there.
        DISPATCHER_LOGIN_FILE=f"{os.devnull}/login.json",
    )


def pytest_collection_finish():
    """Spares the simulations from searching all that was imported for garbage."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Starts before any test has changed the environment."""
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(autouse=True)
def apart_from_the_developers_own_state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg-cache"))
    monkeypatch.setenv("DISPATCHER_LOGIN_FILE", str(tmp_path / "login" / "login.json"))
