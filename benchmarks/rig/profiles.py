"""Records a process with py-spy, as folded stacks that flame graph viewers open."""

import contextlib
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rows import check


@contextlib.contextmanager
def recording(pid: int, file: Path) -> Iterator[None]:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Pausing the process for each sample would show up as stalls.
    options = "--nonblocking", "--function", "--format=raw", f"--output={file}", f"--pid={pid}"
    command = ["py-spy", "record", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as spy:
        try:
            assert spy.stdout
            said = spy.stdout.readline().decode().strip()
            check("Sampling" in said, f"py-spy cannot record the daemon: {said}")
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            spy.communicate()
