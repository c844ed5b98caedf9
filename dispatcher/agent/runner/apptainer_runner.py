"""Runs a step under Apptainer."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from ..base import processes, systemd, writers
from ..base.attempt_dir import AttemptDir
from ..base.failures import Failure
from ..base.safe_files import SafePath
from ..base.walking import remove_tree
from ..base.writers import Writer
from ..data.layout import StepContext
from ..data.view import is_within
from ..engine import ranks, sif
from ..engine.apptainer import Apptainer
from ..engine.engines import (
    CommandNotFound,
    Interrupted,
    Mount,
    SetupFailed,
    error_summary,
    memory_limit,
)
from ..spec import AttemptSpec, Step
from .pausing import BeforeSignal
from .runners import ExecContext, exit_code, spawn_step
from .termination import Termination

_APPTAINER_FAILED = 255


class ApptainerRunner:
    """Runs a step under Apptainer, applying the image's entrypoint and workdir as Docker would."""

    def __init__(
        self,
        attempt_dir: AttemptDir,
        spec: AttemptSpec,
        step: Step,
        context: StepContext,
        engine: Apptainer,
    ) -> None:
        assert step["image"]
        self._spec = spec
        self._step = step
        self._context = context
        self._engine = engine
        self._reference = step["image"]
        self._image = Path(context.images[self._reference].name)
        self._scratch = attempt_dir.path / "scratch" / "apptainer"
        self._workdir = "/"
        self._systemd = systemd.StopWatcher(rootless=engine.limits_memory)
        self._termination = Termination()
        self._signalled = False
        self.memory_limit = memory_limit(spec) if engine.limits_memory else None

    def prepare(self) -> None:
        processes.set_subreaper()
        (self._scratch / "home").mkdir(parents=True, exist_ok=True)
        if user := self._context.users.get(self._reference):
            for directory in (self._scratch, self._scratch / "home"):
                os.chown(directory, user.uid, user.gid)

    def start(self, stdin: int | None) -> subprocess.Popen[bytes]:
        engine = self._engine
        step = self._step
        config = sif.image_config(self._image)
        argv = step["argv"]
        if step["keep_entrypoint"] or not argv:
            argv = [*(config.get("Entrypoint") or []), *(argv or config.get("Cmd") or [])]
        if not argv:
            raise SetupFailed(f"{self._reference} has no command of its own; give the job one.")
        workdir = step["workdir"] or self._context.workdir or config.get("WorkingDir") or "/"
        self._workdir = workdir
        home = step["env"].get("HOME") or self._context.images[self._reference].env.get("HOME")
        if user_options := engine.user_options(self._spec):
            script = self._scratch / "home.sh"
            home_options = engine.other_users_home_options(self._scratch / "home", home, script)
        else:
            home_options = engine.home_options(self._scratch / "home", home)
        options = [
            *self._directory_options(workdir),
            *engine.limit_options(self._spec, self._context.gpus),
            *user_options,
            *home_options,
            *engine.env_options(self._context.environment(step), self._context.gpus),
        ]
        if self._spec.get("gang") and (nodes := ranks.rdma_nodes()):
            options.append(engine.mount_option(Mount(str(nodes[0].parent), ranks.RDMA_DEVICES)))
        env = {**engine.environment(), **engine.secret_variables(self._context.secret_env)}
        try:
            return spawn_step(
                self._spec, engine.exec_command(self._image, options, argv), "/", env, stdin
            )
        except OSError as error:
            raise SetupFailed(f"apptainer could not start: {error.strerror}.") from None

    def exec_context(self) -> ExecContext:
        return {
            "engine": self._engine.name,
            "container": None,
            "supervisor": os.getpid(),
            "workdir": self._workdir,
            "env": {**self._context.environment(self._step), **self._context.gpus.variables()},
            "secrets": list(self._context.secret_env),
        }

    def _directory_options(self, workdir: str) -> list[str]:
        self._context.make_workdir(workdir)
        if is_within(workdir, "/tmp"):
            with contextlib.suppress(Failure, OSError):
                SafePath(str(self._scratch), mode=0o777).below(workdir).make_directory()
        # Apptainer's --workdir is where it keeps the container's /tmp and /var/tmp.
        options = [f"--workdir={self._scratch}", f"--pwd={workdir}"]
        options += map(self._engine.mount_option, self._context.mounts)
        start_error = self._engine.start_error(self._image, *options) if workdir != "/" else None
        if start_error and "working directory" in start_error:
            empty = self._scratch / "workdir"
            empty.mkdir()
            # This mount goes before the others, which may lie within it.
            options.insert(2, self._engine.mount_option(Mount(str(empty), workdir)))
        return options

    def signal(self, number: int, before_signal: BeforeSignal | None = None) -> bool:
        pids = processes.descendants(os.getpid())
        self._signalled = True
        if number == signal.SIGKILL:
            return processes.kill_all(pids).reached > 0
        # Signal only below the container's init: the helpers next to it serve the container's
        # files, and must keep running. The init is named appinit once the job has started.
        init = next((pid for pid in pids if processes.name(pid) == "appinit"), None)
        return init is not None and self._termination.begin(init, before_signal)

    def writers(self) -> list[Writer]:
        return writers.below(os.getpid())

    def poll(self) -> None:
        self._termination.poll()

    def has_remaining_processes(self) -> bool:
        return False

    def exit_status(self, returncode: int, short_stderr: bytes) -> tuple[int, bool]:
        if returncode == _APPTAINER_FAILED and short_stderr.startswith(b"FATAL:   "):
            missing = re.search(rb"executable file not found|FATAL: +stat ", short_stderr)
            kind = CommandNotFound if missing else SetupFailed
            raise kind(f"apptainer could not start the container: {error_summary(short_stderr)}")
        if not self._signalled and (cause := self._systemd.cause()):
            raise Interrupted(cause)
        return exit_code(returncode), False

    def clean_up(self) -> None:
        processes.kill_descendants()
        remove_tree(self._scratch)
