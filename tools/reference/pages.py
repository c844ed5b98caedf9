"""Puts each generated page together from its template and from the code."""

import tomllib
from pathlib import Path

import typer

from dispatcher.cli.groups import GROUPS
from dispatcher.cli.json_schemas import config_schema, job_schema
from dispatcher.cli.main import app
from tools.reference.commands import with_commands
from tools.reference.keys import Key, keys_of, with_keys
from tools.reference.markdown import Incomplete

ROOT = Path(__file__).parents[2]


def template(name: str) -> str:
    """Return a page's hand-written text, after a notice that the page is generated."""
    path = Path("tools/reference/templates", name)
    notice = f"<!-- `make docs` writes this page from the code and {path.as_posix()}. -->"
    return f"{notice}\n\n{(ROOT / path).read_text(encoding='utf-8')}"


def job_keys() -> list[Key]:
    """Return every key of a job."""
    definitions = job_schema()["$defs"]
    return list(keys_of(definitions["JobSpec"], definitions))


def config_keys() -> list[Key]:
    """Return every key of the config. A built-in driver's options are below `driver:NAME`."""
    definitions = config_schema()["$defs"]
    keys = list(keys_of(definitions["ConfigFile"], definitions))
    installed = {
        case["if"]["properties"]["driver"]["const"]: case["then"]["properties"]["options"]["$ref"]
        for case in definitions["PoolSection"]["allOf"]
    }
    # The page must not depend on which plug-ins and extras this machine has.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for driver in project["entry-points"]["dispatcher.drivers"]:
        if driver not in installed:
            raise Incomplete(f"The driver {driver} does not load; install the extra `dev`.")
        options = definitions[installed[driver].rpartition("/")[2]]
        keys += keys_of(options, definitions, f"driver:{driver}")
    return keys


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    folder = ROOT / "docs/reference"
    commands = typer.main.get_command(app)
    return {
        folder / "commands.md": with_commands(template("commands.md"), commands, GROUPS),
        folder / "config.md": with_keys(template("config.md"), config_keys()),
        folder / "job.md": with_keys(template("job.md"), job_keys()),
    }
