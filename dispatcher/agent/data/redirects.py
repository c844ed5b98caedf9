"""A step's standard streams, where those are files of the job's."""

from __future__ import annotations

import contextlib
import os

from ..engine.engines import SetupFailed
from ..protocol import Step
from .failures import reason, told_as
from .view import View

_ANY_USER = 0o666


class Redirects:
    """The supervisor copies the bytes, so they need no shell in the image, and reach the logs."""

    def __init__(self, step: Step, view: View | None, undo: contextlib.ExitStack) -> None:
        self.stdin: int | None = None
        self.failure: str | None = None
        """Says why a file is not whole, if it is not."""
        self._files: dict[str, int] = {}
        if not view:
            return
        if path := step.get("stdin"):
            with told_as(SetupFailed, f"Its stdin, {path}, could not be read"):
                self.stdin = undo.enter_context(view.find(path).open())
        opened: dict[str, int] = {}
        for stream, path in (("stdout", step.get("stdout")), ("stderr", step.get("stderr"))):
            if path:
                with told_as(SetupFailed, f"Its {stream}, {path}, could not be made"):
                    if (real := view.resolve(path)) not in opened:
                        opened[real] = undo.enter_context(view.spot(real).create(_ANY_USER))
                self._files[stream] = opened[real]

    def write(self, stream: str, data: bytes) -> None:
        # It does not append. Cromwell's scripts tee the same bytes to the same file.
        try:
            while data and stream in self._files:
                data = data[os.write(self._files[stream], data) :]
        except OSError as error:
            del self._files[stream]
            self.failure = f"The file for its {stream} could not be written: {reason(error)}."
