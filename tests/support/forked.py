"""Starts the daemon as a fork of a process that has imported it, which saves seconds."""

import gc
import multiprocessing
import os
import runpy
import sys

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "dispatcher.cli.main",
        "dispatcher.daemon",
        "dispatcher.arvados.serve",
        "drivers.ec2.driver",
        "psycopg",
    ]
)


def _run(arguments, environment, log):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv[1:] = arguments
    runpy.run_module("dispatcher", run_name="__main__")


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, log):
        self._process = _FORKS.Process(target=_run, args=(arguments, dict(os.environ), log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, f"it still runs after {timeout} s"
        return self.poll()
