"""The commands that rerun jobs, wait for them, reorder them and cancel them."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.output import EXIT_FAILURE, AsJson, fail, print_json, say
from dispatcher.cli.selection import selects
from dispatcher.cli.waiting import wait_for
from dispatcher.client import Client, Selection, Submission
from dispatcher.model.units import count, parse_duration

Wait = Annotated[bool, typer.Option("--wait", help="Wait until the jobs have ended.")]

_LARGEST_FILE = 32 * 2**20
"""The most bytes read from a job file. It exceeds the daemon's limit, so the daemon refuses."""


def read_input(file: str) -> bytes:
    """Return the content of a file, or of stdin for `-`. Exits if it cannot be read."""
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as source:
            return source.read(_LARGEST_FILE)
    except OSError as error:
        fail(f"{file}: {error.strerror}")


def duration(option: str, text: str | None) -> float | None:
    """Return an option's duration in seconds, or None if it is not given.

    Exits if it is invalid.
    """
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        fail(f"{option}: {error}")


@selects(required=True)
def rerun(
    client: Client,
    selection: Selection,
    resume: Annotated[
        bool, typer.Option("--resume", help="Start each from its last checkpoint.")
    ] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Rerun a job even if one that it waited for did not succeed."),
    ] = False,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Submit finished jobs again, such as a sweep's failed ones, and print the new ids."""
    report_submission(client, client.rerun(resume=resume, force=force, **selection), wait, as_json)


def report_submission(client: Client, submission: Submission, wait: bool, as_json: bool) -> None:
    """Print the new ids, and with `wait` exit with 1 unless all the jobs succeed."""
    if as_json:
        print_json({"submission": submission.id, "ids": submission.ids})
    else:
        print("\n".join(submission.ids), flush=True)
        say(f"submitted {count(len(submission.ids), 'job')} as {submission.id}")
    sys.stdout.flush()
    if wait:
        _exit_unless_all_succeeded(wait_for(client, {"submission": submission.id}, None))


@selects(required=True)
def wait(
    client: Client,
    selection: Selection,
    timeout: Annotated[
        str | None, typer.Option(metavar="D", help="Give up after this long.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until jobs have ended, with a progress bar. Exits with 1 unless all succeeded."""
    if "states" in selection:  # Jobs would leave this selection as they end.
        # Jobs named by id count in any state, or one that has just failed would go unnoticed.
        selection = {"ids": selection.get("ids") or [job["id"] for job in client.jobs(**selection)]}
    elif not client.counts(**selection).total():
        fail("no job matches that selection", EXIT_FAILURE)
    counts = wait_for(client, selection, duration("--timeout", timeout))
    if as_json:
        print_json(counts)
    _exit_unless_all_succeeded(counts)


def _exit_unless_all_succeeded(counts: Counter[str]) -> None:
    if counts["succeeded"] < counts.total():
        raise typer.Exit(EXIT_FAILURE)


@selects(required=True)
def priority(
    value: Annotated[int, typer.Argument(metavar="N", help="Higher first; 0 holds the jobs.")],
    client: Client,
    selection: Selection,
    as_json: AsJson = False,
) -> None:
    """Set the priority of queued jobs, to move them forward, hold them or release them."""
    changed = client.set_priorities(value, **selection)
    if as_json:
        print_json({"changed": changed})
    else:
        print(f"set the priority of {count(changed, 'job')} to {value:,}", flush=True)
    if not changed:
        say("no queued job matches that selection")


@selects(required=True)
def cancel(
    client: Client,
    selection: Selection,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for jobs that first store their outputs.")
    ] = False,
    discard: Annotated[
        bool, typer.Option("--discard", help="End jobs at once, without storing their outputs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Cancel jobs. Running ones get TERM, and KILL after their stop_grace."""
    cancelled = client.cancel(discard=discard, **selection)
    if wait and "worker" not in selection:
        client.wait(**selection)
    if as_json:
        print_json({"cancelled": cancelled})
    else:
        print(f"cancelled {count(cancelled, 'job')}", flush=True)
    if cancelled and "worker" not in selection and client.counts(**selection)["running"]:
        say("a job that still runs is keeping its outputs, and ends once they are stored")
    if not cancelled and "worker" in selection:
        say("no job of that selection runs on that worker now")
    elif not cancelled:
        late = "it is too late: the selected jobs have ended, or are publishing their outputs"
        say(late if client.counts(**selection).total() else "no job matches that selection")


@selects(required=True)
def requeue(client: Client, selection: Selection, as_json: AsJson = False) -> None:
    """Stop running jobs and queue them again. Each resumes from its checkpoint, or starts anew."""
    requeued = client.requeue(**selection)
    if as_json:
        print_json({"requeued": requeued})
    else:
        print(f"requeued {count(requeued, 'job')}", flush=True)
    if not requeued:
        left = "only running jobs are requeued, and no interactive one or one that is ending"
        say(left if client.counts(**selection).total() else "no job matches that selection")
