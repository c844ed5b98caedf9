"""Copies a job's stdout and stderr to ours."""

import os
import sys
import threading
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Annotated, Literal

import typer

from dispatcher.cli.views import JobId
from dispatcher.client import Client

Stream = Literal["stdout", "stderr"]


def logs(
    id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, help="[default: the last]")] = None,
    tail: Annotated[int | None, typer.Option(min=0, help="Only the last so many lines.")] = None,
) -> None:
    """Print a job's stdout on stdout, and its stderr on stderr."""
    client = Client()
    client.job(id)  # A daemon that is not there is an error now, and an outage only later.
    relay(client, id, attempt=attempt, tail=tail, follow=follow)


def relay(
    client: Client, id: str, *, attempt: int | None, tail: int | None = None, follow: bool = True
) -> None:
    def copy(stream: Stream, done: Future[None]) -> None:
        try:
            for data in client.stream_logs(id, stream, attempt=attempt, tail=tail, follow=follow):
                # Unbuffered, since a buffer's lock must not be held by this thread at exit.
                while data := data[os.write(getattr(sys, stream).fileno(), data) :]:
                    pass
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
