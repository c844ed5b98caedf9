"""Shows uploads and downloads as they go, and reports how a download has ended."""

import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING, Annotated, Self

import typer

from dispatcher.cli.output import fail, say
from dispatcher.client import DEFAULT_MAX_UPLOAD, Downloaded, Progress
from dispatcher.model.units import approximate_size, count, parse_size

if TYPE_CHECKING:
    import rich.progress

MaxUpload = Annotated[
    str | None,
    typer.Option(metavar="S", help="Refuse to upload a folder larger than this. [default: 2GiB]"),
]

_QUIET_TIME = 0.5
"""The seconds that a transfer may take before it gets a progress bar."""
_LINE_INTERVAL = 10.0
"""The seconds between two lines of progress, where stderr is not a terminal."""
_NAMES_SHOWN = 10


def upload_limit(text: str | None) -> int:
    """Return the bytes that `--max-upload` allows. Exits if it is no size."""
    try:
        return DEFAULT_MAX_UPLOAD if text is None else parse_size(text)
    except ValueError as error:
        fail(f"--max-upload: {error}")


class ShownProgress(Progress):
    """Shows progress on stderr: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self) -> None:
        self._shown_at = time.monotonic()
        self._bar: rich.progress.Progress | None = None
        self._task = ""
        self._uploaded = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._bar:
            self._bar.stop()
        if self._uploaded and not error:
            say(f"uploaded {approximate_size(self._uploaded)}")

    def note(self, message: str) -> None:
        say(message)

    def advance(self, task: str, done: int, total: int) -> None:
        if task == "uploading":
            self._uploaded = done
        waited = time.monotonic() - self._shown_at
        if self._bar or (waited > _QUIET_TIME and sys.stderr.isatty()):
            self._draw(task, done, total)
        elif waited > _LINE_INTERVAL:
            say(f"{task}: {approximate_size(done)} of {approximate_size(total)}")
            self._shown_at = time.monotonic()

    def _draw(self, task: str, done: int, total: int) -> None:
        if not self._bar:
            from rich import progress
            from rich.console import Console

            self._bar = progress.Progress(
                "{task.description}",
                progress.BarColumn(),
                progress.DownloadColumn(binary_units=True),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
            )
            self._bar.add_task(task)
            self._bar.start()
        (id,) = self._bar.task_ids
        if task != self._task:
            self._bar.reset(id, description=task)
            self._task = task
        self._bar.update(id, completed=done, total=total)


def report_download(downloaded: Downloaded) -> None:
    """Say what was saved, which local files were renamed, and what could not be saved."""
    saved, unchanged = downloaded.saved, downloaded.unchanged
    if saved or unchanged:
        what = str(saved[0]) if len(saved) == 1 else count(len(saved), "file")
        size = approximate_size(sum(path.stat().st_size for path in saved))
        rest = f"; {len(unchanged):,} already here" if unchanged else ""
        say(f"downloaded {what} ({size}){rest}")
    _say_some(
        [f"the file that was here differs, and is now {b}" for b in sorted(downloaded.backups)]
    )
    _say_some(sorted(downloaded.problems))


def _say_some(lines: list[str]) -> None:
    for line in lines[:_NAMES_SHOWN]:
        say(line)
    if len(lines) > _NAMES_SHOWN:
        say(f"and so for {len(lines) - _NAMES_SHOWN:,} more")
