"""The parts of a job spec that are about a person or a program at its other end."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from dispatcher.model import fields
from dispatcher.model.fields import Section

TERMINAL_IDLE_TIMEOUT = 3600.0
"""The `idle_timeout` of a job that has a terminal, unless it gives its own."""

Cells = Annotated[int, Field(ge=1, lt=2**16)]


class Terminal(Section):
    """The type and size of a pseudo-terminal."""

    name: Annotated[fields.Text, fields.matching(r"[!-~]{1,64}", "a terminal's name")] = "xterm"
    """The terminal's type, which the job sees as `TERM`."""
    rows: Cells = 24
    """The terminal's height at the start."""
    columns: Cells = 80
    """The terminal's width at the start."""


def _from_flag(value: Any) -> Any:
    word = str(value).lower() if isinstance(value, bool | str) else None
    if word == "true":
        return {}
    return None if word == "false" else value


JobTerminal = Annotated[Terminal | None, BeforeValidator(_from_flag), fields.or_as("boolean")]

_ONE_PROGRAM = "it is for one run of one program"
_CONFLICTS = {
    "interruptible": {
        **dict.fromkeys(("terminal", "idle_timeout"), "a stop would lose its user's edits"),
        "stdin": "its stdin may not be there to read twice",
        "replicas": "they have no checkpoint, and must all end to be compared",
    },
    "stdin": {
        "terminal": "a terminal is the job's stdin already",
        "reuse": "what it will read is not known beforehand",
        **dict.fromkeys(("steps", "replicas", "array"), _ONE_PROGRAM),
    },
    "terminal": {
        "reuse": "what will be typed is not known beforehand",
        **dict.fromkeys(("steps", "replicas"), _ONE_PROGRAM),
    },
    "idle_timeout": dict.fromkeys(("reuse", "replicas"), "its result depends on who attends it"),
}


def check_keys(spec: Section) -> None:
    """Raise `ValueError` if a job spec has an interactive key beside one that rules it out."""
    for key, conflicts in _CONFLICTS.items():
        if getattr(spec, key):
            for other, why in conflicts.items():
                if getattr(spec, other):
                    raise ValueError(f"{key} cannot go with {other}, since {why}; remove one")
