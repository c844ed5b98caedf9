"""Takes an attempt's output to its logs. What a full disk refuses is dropped; the job goes on."""

from __future__ import annotations

from .folder import Folder, sync
from .logfile import LogFile
from .protocol import STREAMS

_LONGEST_COMPLAINT = 8192


class Output:
    def __init__(self, folder: Folder, cap: int) -> None:
        self._folder = folder
        self._logs: dict[str, LogFile] = {}
        self._offsets = dict.fromkeys(STREAMS, 0)
        self._cap = cap
        self._complaint: bytes | None = b""
        self.loss: str | None = None
        """Says why the logs have holes, if they do."""

    def begin_step(self) -> None:
        self._complaint = b""

    def complaint(self) -> bytes:
        """All of this step's output if that is a few lines on stderr, as when it never began."""
        return self._complaint or b""

    def write(self, stream: str, data: bytes) -> None:
        if self._complaint is not None:
            said = self._complaint + data
            short = stream == "stderr" and len(said) <= _LONGEST_COMPLAINT
            self._complaint = said if short else None
        if stream not in self._logs:
            self._logs[stream] = LogFile(self._folder.path / stream)
        try:
            self._logs[stream].write(self._offsets[stream], data, self._cap)
        except OSError as error:
            self.loss = f"The worker could not keep all of its output: {error.strerror}."
        self._offsets[stream] += len(data)

    def sync(self) -> None:
        for log in self._logs.values():
            paths = [path for _, path in log.pieces()]
            sync(*paths, *(path.parent for path in paths[1:2]))
