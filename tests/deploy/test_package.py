"""The tests run from the checkout, so they would not miss a file that the wheel leaves out."""

import os
import tomllib
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).parents[2]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def in_wheel(file):
    """By setuptools' rules: building a wheel would need a package index."""
    package, find = ".".join(file.parent.parts), SETUPTOOLS["packages"]["find"]
    found = any(fnmatch(package, each) for each in find["include"])
    left_out = any(fnmatch(package, each) for each in find.get("exclude", ()))
    data = SETUPTOOLS["package-data"]
    patterns = "*.py", *data.get("*", ()), *data.get(package, ())
    return found and not left_out and any(fnmatch(file.name, each) for each in patterns)


def sources():
    for top in ("dispatcher", "drivers"):
        for folder, _, names in os.walk(ROOT / top):
            if "__pycache__" not in folder:
                visible = (name for name in names if not name.startswith("."))
                yield from (Path(folder, name).relative_to(ROOT) for name in visible)


def test_the_wheel_holds_every_file_of_the_dashboard_the_migrations_the_agent_and_the_rest():
    files = list(sources())
    assert {"dashboard", "versions", "agent"} <= {file.parent.name for file in files}
    assert [file for file in files if not in_wheel(file)] == []
