"""The `logs` command, which copies jobs' stdout and stderr to this process's own."""

import sys
import threading
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Annotated, Literal

import typer

from dispatcher.cli.output import EXIT_FAILURE, fail, say, write_all
from dispatcher.cli.selection import selects
from dispatcher.cli.waiting import job_title
from dispatcher.client import ApiError, Client, Selection
from dispatcher.model import arrays

Stream = Literal["stdout", "stderr"]


@selects(required=True)
def logs(
    client: Client,
    selection: Selection,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Stream one job's logs until it ends.")
    ] = False,
    attempt: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The attempt to show. [default: the last]"),
    ] = None,
    rank: Annotated[
        int, typer.Option(min=0, metavar="N", help="The rank to show, of a job on several nodes.")
    ] = 0,
    tail: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Only the last N lines. Each redraw of a progress bar is a line.",
        ),
    ] = None,
) -> None:
    """Print jobs' stdout on stdout, and their stderr on stderr."""
    total = client.counts(**selection).total()
    if not total:
        fail("no job matches that selection", EXIT_FAILURE)
    if follow and total > 1:
        fail(f"--follow takes one job, and that selects {total:,}")
    named = selection.keys() == {"ids"} and total == 1
    for job in client.jobs(**selection):
        reason = f": {job['reason']['message']}" if job["reason"] else ""
        never_ran = all(each["outcome"] == "setup_failed" for each in job["attempts"])
        # On stderr, so that stdout is the jobs' output and nothing else.
        if never_ran or not named:
            parameters = arrays.describe(job["parameters"] or {})
            title = f"{job_title(job)} [{parameters}]" if parameters else job_title(job)
            say(f"{title} {job['state']}{reason}")
        try:
            copy_logs(client, job["id"], attempt=attempt, rank=rank, tail=tail, follow=follow)
        except ApiError as error:
            if total == 1 or error.code not in ("expired", "not_found"):
                raise
            say(str(error))


def copy_logs(
    client: Client,
    id: str,
    *,
    attempt: int | None,
    rank: int = 0,
    tail: int | None = None,
    follow: bool = True,
) -> None:
    """Copy one attempt's stdout and stderr to this process's, each in a thread.

    With `follow` both are copied at once until the attempt ends. Without it stdout is copied first.
    """

    def copy(stream: Stream, done: Future[None]) -> None:
        try:
            for data in client.stream_logs(
                id, stream, attempt=attempt, rank=rank, tail=tail, follow=follow
            ):
                # Unbuffered, since a buffer's lock must not be held by this thread at exit.
                write_all(getattr(sys, stream).fileno(), data)
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    copies: dict[Stream, Future[None]] = {"stdout": Future(), "stderr": Future()}
    for stream, done in copies.items():
        thread = threading.Thread(target=copy, args=(stream, done), daemon=True)
        thread.start()
        if not follow:
            thread.join()
    for done in wait(copies.values(), return_when=FIRST_EXCEPTION).done:
        done.result()
