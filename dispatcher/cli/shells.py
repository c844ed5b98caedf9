"""The commands that run a program in a running job, or open a shell on a worker."""

from typing import Annotated, NoReturn

import typer

from dispatcher.agent.base.failures import printable
from dispatcher.cli.following import NO_EXIT_CODE
from dispatcher.cli.output import fail
from dispatcher.cli.views import JobId
from dispatcher.cli.workers import WorkerId
from dispatcher.client import Client, ClientError

CommandWords = Annotated[
    list[str] | None, typer.Argument(metavar="CMD", help="A program and its arguments.")
]


def exec(
    id: JobId,
    command: CommandWords = None,
    rank: Annotated[
        int, typer.Option(min=0, metavar="N", help="The rank to enter, of a job on several nodes.")
    ] = 0,
) -> None:
    """Run a command in a running job, with its files, variables and GPUs."""
    if command and command[0].partition("=")[0] == "--rank":  # Options end at the id.
        option, *rest = command
        text, *command = [option.partition("=")[2], *rest] if "=" in option else rest or [""]
        if not text.isdecimal():
            fail(f"--rank takes a number, as in: dispatcher exec {id} --rank 1 -- sh")
        rank = int(text)
    if not (words := _without_dashes(command)):
        fail(f"give a command, as in: dispatcher exec {id} -- sh")
    _open("jobs", id, "exec", words, rank)


def ssh(id: WorkerId, command: CommandWords = None) -> None:
    """Open a shell on a worker, or run a command there. This is for admins."""
    _open("workers", id, "ssh", _without_dashes(command))


def _without_dashes(command: list[str] | None) -> list[str]:
    """Drop a leading `--`. Options end at the id, so the parser keeps it as an argument."""
    words = command or []
    return words[1:] if words[:1] == ["--"] else words


def _open(kind: str, id: str, action: str, command: list[str], rank: int = 0) -> NoReturn:
    from dispatcher.cli import relay  # aiohttp would slow the start of every other command.

    for word in command:
        if printable(word) != word:
            fail(f"the argument {printable(word)} is not UTF-8", NO_EXIT_CODE)
    try:
        code, message = relay.run(Client().socket(kind, id, action, rank=rank), command)
    except ClientError as error:
        fail(error, NO_EXIT_CODE)
    if message:
        fail(message, NO_EXIT_CODE if code is None else code)
    raise typer.Exit(code or 0)
