"""The generated reference pages match the code, and the generator refuses to leave a gap."""

import re
from typing import Annotated

import pytest
import typer
from pydantic import TypeAdapter

from dispatcher.cli.groups import GROUPS
from dispatcher.cli.main import app
from dispatcher.config.keys import RetentionSection
from dispatcher.documents.schemas import definitions
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.model.spec import JobSpec
from drivers.slurm.options import SlurmOptions
from tools.reference.commands import with_commands
from tools.reference.keys import keys_of, with_keys
from tools.reference.markdown import Incomplete
from tools.reference.pages import pages


class Disk(Section):
    size: fields.Size = 2**30
    """How large
    it is."""


class Machine(Section):
    disks: dict[str, Disk]
    """Its disks."""
    wait: fields.Duration = 90
    """How long to wait."""


class Undescribed(Machine):
    colour: str = "red"


def page(template, model):
    _, found = definitions([model], "#/$defs")
    return with_keys(template, list(keys_of(found[model.__name__], found)))


def test_the_pages_are_up_to_date():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale; run `make docs`"


def test_each_key_appears_once_with_its_type_default_and_docstring():
    assert page("{{keys: wait disks}}\n\n{{keys disks.NAME: *}}", Machine).splitlines() == [
        "- **`wait`** (duration; default `1m30s`). How long to wait.",
        "- **`disks`** (mapping; required). Its disks.",
        "",
        "- **`size`** (size; default `1GiB`). How large it is.",
    ]


@pytest.mark.parametrize(
    ("template", "model", "problem"),
    [
        ("{{keys: disks wait colour}}", Undescribed, "colour has no description"),
        ("{{keys: disks}}", Machine, "wait has no place"),
        ("{{keys: disks wait gone}}", Machine, "gone twice, or there is no such key"),
        ("{{keys: disks wait}}\n{{keys: wait}}", Machine, "wait twice"),
    ],
)
def test_a_gap_among_the_keys_is_refused(template, model, problem):
    with pytest.raises(Incomplete, match=problem):
        page(template, model)


def no_docstring():
    pass


def no_help(size: int = 1):
    """Do something."""


def only_a_default(size: Annotated[int | None, typer.Option(help="[default: 1]")] = None):
    """Do something."""


@pytest.mark.parametrize(
    ("command", "group", "problem"),
    [
        (no_docstring, ["new"], "`new` has no description"),
        (no_help, ["new"], "--size VALUE of `new` has no description"),
        (only_a_default, ["new"], "--size VALUE of `new` has no description"),
        (no_help, [], "`new` is in no group"),
    ],
)
def test_a_gap_among_the_commands_is_refused(command, group, problem):
    extra = typer.Typer(add_completion=False)
    extra.command()(command)
    root = typer.main.get_command(app)
    root.commands["new"] = typer.main.get_command(extra)
    with pytest.raises(Incomplete, match=problem):
        with_commands("{{commands}}", root, {**GROUPS, "More": group})


def test_help_lists_every_command_under_its_heading(capsys):
    app(["--help"], prog_name="dispatcher", standalone_mode=False)
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.M)
    listed = {title: tuple(re.findall(r"^  (\w\S*)", rows, re.M)) for title, rows in sections}
    assert listed == {"Options": (), **GROUPS}


@pytest.mark.parametrize("model", [JobSpec, RetentionSection, SlurmOptions])
def test_a_default_in_a_schema_is_accepted_and_means_the_same(model):
    _, found = definitions([model], "#/$defs")
    keys = found[model.__name__]["properties"]
    defaults = {key: about["default"] for key, about in keys.items() if "default" in about}
    assert defaults
    for key, default in defaults.items():
        field = model.model_fields[key]
        assert TypeAdapter(field.rebuild_annotation()).validate_python(default) == field.default
