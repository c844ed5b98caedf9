"""A real PostgreSQL, and for each test that asks a schema of its own in it."""

import contextlib
import glob
import secrets
import shutil
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.support.system import free_port, lacking, need, sh


class Server:
    """It is Debian's, which keeps its programs off the path."""

    def __init__(self):
        need("runuser", root=True)
        found = glob.glob("/usr/lib/postgresql/*/bin")
        self._programs = max(found, default=None) or lacking("PostgreSQL")
        self._directory = tempfile.mkdtemp(prefix="postgresql-")
        shutil.chown(self._directory, "postgres")
        self.port = free_port()
        self.socket = Path(self._directory, f".s.PGSQL.{self.port}")
        # ICU sorts text as most servers do, which is not byte by byte.
        locale = "--locale-provider=icu", "--icu-locale=en", "--encoding=UTF8"
        self._run("initdb", "--no-sync", "--auth=trust", *locale, self._directory)
        self.start()

    def _run(self, program, *arguments):
        sh("runuser", "-u", "postgres", "--", f"{self._programs}/{program}", *arguments, cwd="/")

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._directory} -F"
        self._run(
            "pg_ctl", "start", "-D", self._directory, "-l", f"{self._directory}/log", "-o", options
        )

    def crash(self):
        self._run("pg_ctl", "stop", "-D", self._directory, "-m", "immediate")

    def close(self):
        self.crash()
        shutil.rmtree(self._directory)

    def new_database(self):
        """Its URL."""
        url, schema = f"postgresql://postgres@127.0.0.1:{self.port}/postgres", secrets.token_hex(6)
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA s{schema}")
        return f"{url}?options=-csearch_path%3Ds{schema}"


@pytest.fixture(scope="session")
def postgresql_server():
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture(scope="session")
def postgresql(postgresql_server):
    """Its port."""
    return postgresql_server.port


def pytest_addoption(parser):
    help = "the store of the tests that do not try both"
    parser.addoption("--store", choices=["sqlite", "postgresql"], default="sqlite", help=help)


def database_for(request):
    """None is SQLite."""
    if getattr(request, "param", request.config.getoption("--store")) == "postgresql":
        return request.getfixturevalue("postgresql_server").new_database()
    return None


@pytest.fixture
def database(request):
    return database_for(request)


both_stores = pytest.mark.parametrize("database", ["sqlite", "postgresql"], indirect=True)
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
only_postgresql = pytest.mark.parametrize("database", ["postgresql"], indirect=True)
