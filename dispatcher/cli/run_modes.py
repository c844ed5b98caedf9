"""The ways in which `run` stays with its job: following it, in a terminal, or not at all."""

import dataclasses
from typing import Annotated, Any

import typer

from dispatcher.cli import following, stdin, terminal
from dispatcher.cli.output import fail, say
from dispatcher.cli.stdin import Stdin
from dispatcher.client import Client

Interactive = Annotated[
    bool, typer.Option("--interactive", "-i", help="Pass stdin on, even from a terminal.")
]
Tty = Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal, as in: -it -- bash")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id, and return.")]
IdleTimeout = Annotated[
    str | None,
    typer.Option(
        metavar="D", help="Stop it once nobody is attached for so long. [default: 1h with -t]"
    ),
]

_WRITER_WAIT = 0.5
"""The seconds that an empty pipe's writer gets to show whether it has anything to send."""


@dataclasses.dataclass(slots=True)
class Mode:
    """How one `run` stays with its job."""

    keys: dict[str, Any]
    """The keys that the mode adds to the job, or replaces there."""
    detach: bool
    has_private_daemon: bool = False

    @classmethod
    def choose(
        cls, job: dict[str, Any], interactive: bool, tty: bool, detach: bool, has_max_wait: bool
    ) -> "Mode":
        """Return the mode for these options and this process's stdin, or exit if there is none."""
        if detach and has_max_wait:
            fail("--max-wait needs `run` to stay with the job; remove it or --detach")
        if tty:
            if not (detach or terminal.has_terminal()):
                fail("-t needs a terminal as stdin and stdout; for a pipe or a file, leave it out")
            if detach and stdin.inspect() is Stdin.DATA:
                fail("--detach cannot pass stdin on; give the data as an input, or add </dev/null")
            return cls(
                {"terminal": terminal.description() if terminal.has_terminal() else True}, detach
            )
        held = stdin.inspect(_WRITER_WAIT if job.get("reuse") else 0)
        if held is Stdin.NOTHING and not interactive:
            return cls({}, detach)
        if detach:
            if interactive or held is Stdin.DATA:
                fail("--detach cannot pass stdin on; give the data as an input, or add </dev/null")
            say("with --detach the job gets nothing of stdin; </dev/null silences this note")
            return cls({}, detach)
        if job.get("reuse"):
            say("--reuse is ignored, since the job may read stdin; add </dev/null if it does not")
        return cls({"stdin": True, "reuse": False}, detach)

    def use_private_daemon(self) -> None:
        """Note that the job's daemon will end with this process, or exit if the mode forbids it."""
        if self.detach:
            fail(
                "--detach needs a daemon that outlives this command; start one with "
                "`dispatcher serve` or set DISPATCHER_URL, and leave out any --config"
            )
        self.has_private_daemon = True

    def stay_with(self, client: Client, id: str, max_wait_seconds: float | None) -> int:
        """Stay with the submitted job as this mode does, and return the exit code of `run`."""
        if self.detach:
            print(id)
            return 0
        if "terminal" in self.keys:
            return following.follow_in_terminal(
                client, id, max_wait_seconds, can_detach=not self.has_private_daemon
            )
        return following.follow_job(client, id, max_wait_seconds, send_stdin="stdin" in self.keys)
