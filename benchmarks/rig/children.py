"""The processes that a row starts, and waiting on what they do."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.rows import check

PATIENCE = 600.0


def need_programs(*programs: str) -> None:
    """Fail the row unless it runs as root, on a machine that has these programs."""
    check(os.geteuid() == 0, "this row needs root")
    for program in programs:
        found = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
        check(found, f"this row needs the program {program}")


def until(condition: Callable[[], object], what: str, interval: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        check(time.monotonic() < deadline, f"waited {PATIENCE:g} s in vain for {what}")
        time.sleep(interval)


class Child:
    """Greets with a line of JSON once it is ready, and answers each line with another."""

    def __init__(self, module: str, process: subprocess.Popen[bytes]) -> None:
        self._module = module
        self._process = process
        self.greeting = self._read()

    def ask(self) -> Any:
        assert self._process.stdin
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        return self._read()

    def _read(self) -> Any:
        assert self._process.stdout
        line = self._process.stdout.readline()
        check(line, f"{self._module} ended early")
        return json.loads(line)


@contextlib.contextmanager
def child(module: str, *arguments: object) -> Iterator[Child]:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Child(module, process)
        finally:
            process.kill()


def say(value: object) -> None:
    """The child's side."""
    print(json.dumps(value), flush=True)
