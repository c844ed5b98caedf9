"""Redirects a step's standard streams to the job's files, and reads its exit code file."""

from __future__ import annotations

import contextlib
import os
import re

from ..base.failures import Failure, describe_error, reported_as
from ..engine.engines import SetupFailed
from ..spec import Step
from .view import JobView

_ANY_USER = 0o666


class Redirects:
    """One step's stdin, stdout, stderr and exit code files.

    The supervisor copies the output itself, so the image needs no shell and the logs get a copy.
    """

    def __init__(self, step: Step, view: JobView | None, undo: contextlib.ExitStack) -> None:
        self.stdin: int | None = None
        self.failure: str | None = None
        """The message for a file that could not be written or read, if there was one."""
        self._files: dict[str, int] = {}
        self._view = view
        self._code_file = step.get("exit_code_file")
        if not view:
            return
        if self._code_file:  # The image or an earlier step may have left one.
            with contextlib.suppress(Failure, OSError):
                view.find(self._code_file).discard()
        if path := step.get("stdin"):
            with reported_as(SetupFailed, f"Its stdin, {path}, could not be read"):
                self.stdin = undo.enter_context(view.find(path).open())
        opened: dict[str, int] = {}
        for stream, path in (("stdout", step.get("stdout")), ("stderr", step.get("stderr"))):
            if path:
                with reported_as(SetupFailed, f"Its {stream}, {path}, could not be made"):
                    real = view.resolve(path)
                    if real not in opened:
                        opened[real] = undo.enter_context(view.safe_path(real).create(_ANY_USER))
                self._files[stream] = opened[real]

    def reported_code(self) -> int:
        """Return the code in the step's `exit_code_file`, or 0 if the step names no such file.

        The result is also 0 if `failure` is set, which an unreadable file causes.
        """
        if self.failure or not (self._view and self._code_file):
            return 0
        try:
            with self._view.find(self._code_file).open() as file:
                digits = re.fullmatch(rb"\s*(\d{1,3})\s*", os.read(file, 64))
            if digits and int(digits[1]) <= 255:
                return int(digits[1])
            why = "it holds no number from 0 to 255"
        except (Failure, OSError) as error:
            why = describe_error(error)
        self.failure = f"Its exit_code_file, {self._code_file}, could not be read: {why}."
        return 0

    def write(self, stream: str, data: bytes) -> None:
        """Write `data` to the stream's file, if it has one. An error sets `failure`."""
        # The file is not in append mode, because Cromwell's scripts tee the same bytes to it.
        try:
            while data and stream in self._files:
                data = data[os.write(self._files[stream], data) :]
        except OSError as error:
            del self._files[stream]
            self.failure = (
                f"The file for its {stream} could not be written: {describe_error(error)}."
            )
