"""Instances that no cloud keeps track of. Each is a directory with a small file in it."""

import json
import os
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path

from drivers.contract import BadConfiguration, Launch

_RECORD = "instance.json"


class Records:
    _lock = threading.Lock()

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def home(self, id: str) -> Path:
        return self._directory / id

    def add(self, launch: Launch) -> list[str]:
        """The same token gives the same ids."""
        ids = [f"{launch.token}-{index}" for index in range(launch.count)]
        with self._lock:
            try:
                for id in ids:
                    self.home(id).mkdir(parents=True, exist_ok=True)
                    self._write(id, launch.tags)
            except OSError as error:
                raise BadConfiguration(str(error)) from error
        return ids

    def tags(self) -> dict[str, dict[str, str]]:
        """By id."""
        with self._lock:
            records = sorted(self._directory.glob(f"*/{_RECORD}"))
            return {record.parent.name: json.loads(record.read_bytes()) for record in records}

    def tag(self, id: str, tags: Mapping[str, str]) -> None:
        with self._lock:
            self._write(id, {**json.loads((self.home(id) / _RECORD).read_bytes()), **tags})

    def remove(self, id: str) -> None:
        with self._lock:
            (self.home(id) / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.home(id), ignore_errors=True)

    def _write(self, id: str, tags: Mapping[str, str]) -> None:
        with (draft := self.home(id) / f"{_RECORD}.new").open("w") as file:
            json.dump(dict(tags), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.home(id) / _RECORD)
