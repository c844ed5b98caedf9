"""A daemon that lives only as long as one command."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from dispatcher.cli.output import BAD_INPUT, fail, say
from dispatcher.client import Client
from dispatcher.statedir import TOKEN_FILE, URL_FILE, default_state_dir


@contextlib.contextmanager
def private_daemon(config: Path | None) -> Iterator[Client]:
    """When our end of its stdin closes, even by our being killed, it terminates its workers."""
    runs = default_state_dir() / "runs"
    default_state_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    runs.mkdir(exist_ok=True)
    state_dir = Path(tempfile.mkdtemp(dir=runs))
    log = state_dir / "daemon.log"
    command = [sys.executable, "-P", "-m", "dispatcher", "serve", f"--private={state_dir}"]
    with log.open("wb") as output:
        daemon = subprocess.Popen(
            [*command, *([f"--config={config}"] if config else [])],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    assert daemon.stdin
    with daemon.stdin:
        while not (state_dir / URL_FILE).exists():
            if daemon.poll() is not None:
                message = _last_words(log)
                shutil.rmtree(state_dir)
                fail(message, BAD_INPUT)
            time.sleep(0.02)
        url, token = ((state_dir / name).read_text().strip() for name in (URL_FILE, TOKEN_FILE))
        try:
            yield Client(url, token, outage=0)
        finally:
            daemon.stdin.close()
            _await_exit(daemon, log)


def _await_exit(daemon: subprocess.Popen[bytes], log: Path) -> None:
    try:
        daemon.wait(timeout=3)
    except subprocess.TimeoutExpired:
        say("waiting until its workers are gone; after Ctrl-C that goes on in the background")
        daemon.wait()
    if daemon.returncode:
        say(f"{_last_words(log)}\nthe daemon's log is {log}")


def _last_words(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    plain = [line.removeprefix("dispatcher: ") for line in lines if line.startswith("dispatcher: ")]
    return "\n".join(plain or lines[-1:])
