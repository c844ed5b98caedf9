"""Gives a job its secrets, and the short-lived credentials of an AWS role."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shlex
from pathlib import Path

from ..base import rpc_client, safe_files
from ..base.attempt_log import AttemptLog
from ..base.cancellable_task import CancellableTask
from ..base.failures import Failure, describe_error, reported_as
from ..engine.engines import Mount, SetupFailed
from ..spec import Secret
from .layout import StepContext
from .view import JobView

ROLE_DIRECTORY = "/run/dispatcher/aws"
_MAX_RETRY_DELAY = 30.0


def install_secrets(
    task: CancellableTask,
    secrets: list[Secret],
    view: JobView,
    context: StepContext,
    output: AttemptLog,
    undo: contextlib.ExitStack,
) -> None:
    """Fetch the job's secrets, mask them in its logs, and provide them as variables or files.

    Closing `undo` deletes the files. Raises `SetupFailed` if a secret cannot be provided.
    """
    with reported_as(SetupFailed, "Its secrets could not be fetched"):
        values = rpc_client.call_with_retries(task, "secrets")
    for secret in secrets:
        with reported_as(SetupFailed, f"The secret {secret['name']} could not be given to it"):
            if secret["name"] not in values:
                raise Failure("the dispatcher has no secret with that name")
            value = base64.b64decode(values[secret["name"]])
            output.mask_secret(value)
            if secret["env"]:
                if b"\0" in value:
                    raise Failure("a variable cannot hold a zero byte; give it as a file")
                context.secret_env[secret["env"]] = os.fsdecode(value.removesuffix(b"\n"))
            if secret["path"]:
                real = view.resolve(secret["path"])
                safe_path = view.safe_path(real)
                if view.has_host_workdir and safe_path.status():
                    raise Failure(f"{real} exists already; remove it, or choose another path")
                file = undo.enter_context(safe_path.create(0o600))
                undo.callback(safe_path.discard)  # A workdir on the host outlasts the attempt.
                safe_files.write_at(file, 0, value)
                view.mark_secret(real, os.fstat(file))


class AwsRole:
    """Keeps a role's credentials fresh in a file that the job reads through `credential_process`.

    AWS SDKs run that process again whenever their credentials are about to expire.
    """

    def __init__(self, scratch: Path, output: AttemptLog) -> None:
        self._directory = scratch / "aws"
        self._output = output
        self._lifetime = 0.0

    def install(self, task: CancellableTask, context: StepContext, on_host: bool) -> None:
        """Write the first credentials and an AWS config file, and point the job at them."""
        path_in_job = str(self._directory) if on_host else ROLE_DIRECTORY
        with reported_as(SetupFailed, "Its aws_role could not be assumed"):
            self._directory.mkdir()
            self._directory.chmod(0o755)
            region = self._renew(task)
            config = (
                f"[default]\ncredential_process = cat {shlex.quote(f'{path_in_job}/role.json')}\n"
            )
            if region:
                config += f"region = {region}\n"
            self._write("config", config)
        context.mounts.append(Mount(str(self._directory), ROLE_DIRECTORY, read_only=True))
        # Older Go and JavaScript SDKs read the config file only with AWS_SDK_LOAD_CONFIG.
        context.env.update(AWS_CONFIG_FILE=f"{path_in_job}/config", AWS_SDK_LOAD_CONFIG="1")

    def keep_renewing(self, task: CancellableTask) -> None:
        """Renew the credentials halfway through each lifetime, until the task is cancelled."""
        pause = self._lifetime / 2
        while True:
            task.sleep(pause)
            try:
                self._renew(task)
                pause = self._lifetime / 2
            except (Failure, OSError) as error:
                self._output.add_remark(
                    f"Its aws_role could not be renewed: {describe_error(error)}."
                )
                pause = min(_MAX_RETRY_DELAY, self._lifetime / 8)

    def _renew(self, task: CancellableTask) -> str | None:
        """Fetch and write new credentials. Return the role's region, if it has one."""
        role = rpc_client.call_with_retries(task, "role")
        lifetime = role.pop("seconds")
        region: str | None = role.pop("region", None)
        for name in ("SecretAccessKey", "SessionToken"):
            self._output.mask_secret((role.get(name) or "").encode())
        self._write("role.json", json.dumps(role))
        self._lifetime = max(lifetime, 1)
        return region

    def _write(self, name: str, text: str) -> None:
        temporary = self._directory / f".{name}"
        temporary.write_text(text)
        temporary.chmod(0o644)
        temporary.replace(self._directory / name)
