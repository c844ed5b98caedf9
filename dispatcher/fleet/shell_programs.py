"""Assembles the shell programs that run on a cloud instance, from a package's `.sh` files."""

import shlex
from importlib import resources

STATE = "/var/lib/dispatcher-worker"
"""The directory in which an instance keeps those programs and their records."""


def program(package: str, name: str, /, **variables: str) -> str:
    """Return `NAME.sh` without its blank and comment lines, after assignments of its variables."""
    lines = resources.files(package).joinpath(f"{name}.sh").read_text().splitlines()
    code = "".join(f"{line}\n" for line in lines if line and not line.lstrip().startswith("#"))
    return assignments(state=STATE, **variables) + code


def assignments(**variables: str) -> str:
    """Return shell text that sets the variables."""
    return "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())


def start_guard(guard: str) -> str:
    """Return a program that keeps the program `guard` running for the life of the instance."""
    return program(__package__, "start_guard", guard=guard)
