"""The `run` command, which runs one job as if it were a local process."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from dispatcher.cli import run_modes
from dispatcher.cli.dry_runs import DryRun, print_dry_run
from dispatcher.cli.following import NO_EXIT_CODE
from dispatcher.cli.jobs import duration
from dispatcher.cli.output import EXIT_BAD_INPUT, fail, say
from dispatcher.cli.private_daemon import PrivateDaemon
from dispatcher.cli.results import Results
from dispatcher.cli.selection import pairs
from dispatcher.cli.transfers import MaxUpload, ShownProgress, upload_limit
from dispatcher.client import ApiError, BadJob, Client, ClientError, NoDaemon
from dispatcher.client.preparing import Options
from dispatcher.client.saved_login import saved_login


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def run(
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- CMD...", help="The program and its arguments. [default: the image's]"
        ),
    ] = None,
    image: Annotated[
        str | None, _option("I", "The container image. Without one the job is a plain process.")
    ] = None,
    setup: Annotated[
        str | None,
        _option("CMD", "A shell command that installs on the image, once on each worker."),
    ] = None,
    setup_file: Annotated[
        list[str] | None, _option("PATH", "A file that --setup needs. Repeatable.")
    ] = None,
    cpus: Annotated[str | None, _option("N", "The CPUs to reserve. [default: 1]")] = None,
    memory: Annotated[str | None, _option("S", "The memory to reserve. [default: 512MiB]")] = None,
    disk: Annotated[str | None, _option("S", "The disk space to set aside, such as 50GiB.")] = None,
    arch: Annotated[str | None, _option("A", "The CPU architecture: amd64 or arm64.")] = None,
    gpus: Annotated[str | None, _option("N", "How many GPUs, or a fraction of one.")] = None,
    gpu_memory: Annotated[str | None, _option("S", "The least memory of each GPU.")] = None,
    gpu_model: Annotated[
        list[str] | None, _option("M", "A GPU model that will do, such as A100. Repeatable.")
    ] = None,
    cuda: Annotated[str | None, _option("V", "The CUDA version, as a minimum or a range.")] = None,
    driver_version: Annotated[
        str | None, _option("V", "The GPU driver's version, as a minimum or a range.")
    ] = None,
    capability: Annotated[
        str | None, _option("V", "The GPU's compute capability, as a minimum or a range.")
    ] = None,
    nodes: Annotated[
        str | None, _option("N", "Run on N workers, each with these resources.")
    ] = None,
    pool: Annotated[list[str] | None, _option("NAME", "Run only in this pool. Repeatable.")] = None,
    env: Annotated[list[str] | None, _option("K=V", "An environment variable. Repeatable.")] = None,
    workdir: Annotated[
        str | None, _option("PATH", "Where the program starts, in the image or on the worker.")
    ] = None,
    input: Annotated[
        list[str] | None, _option("PATH=URL", "Fetch this URL to PATH first. Repeatable.")
    ] = None,
    project: Annotated[str | None, _option("DIR", "Upload this folder, and work in it.")] = None,
    upload: Annotated[
        list[str] | None,
        _option("[PATH=]FILE", "Upload a file or folder from this machine. Repeatable."),
    ] = None,
    max_upload: MaxUpload = None,
    output: Annotated[
        list[str] | None,
        _option(
            "PATH[=URL]", "Store PATH at the URL, or with none bring it back here. Repeatable."
        ),
    ] = None,
    checkpoint: Annotated[
        str | None,
        _option("PATH[=URL]", "A directory that is saved, and from which a later attempt resumes."),
    ] = None,
    volume: Annotated[
        list[str] | None, _option("NAME=PATH", "Mount a pool's volume at PATH. Repeatable.")
    ] = None,
    secret: Annotated[
        list[str] | None,
        _option("VARIABLE=NAME", "Put a secret of the config in a variable. Repeatable."),
    ] = None,
    reuse: Annotated[
        bool, typer.Option("--reuse", help="Take an identical job's result, if there is one.")
    ] = False,
    keep_entrypoint: Annotated[
        bool, typer.Option("--keep-entrypoint", help="Pass CMD to the image's entrypoint.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The job's name.")
    ] = None,
    app: Annotated[
        str | None, _option("NAME", "The job's app, for which run times are learned.")
    ] = None,
    label: Annotated[
        list[str] | None, _option("K=V", "A label by which to select the job. Repeatable.")
    ] = None,
    priority: Annotated[
        str | None, _option("N", "Higher goes first, and 0 holds the job. [default: 100]")
    ] = None,
    spot: Annotated[
        str | None,
        _option("WHEN", "Whether to use spot instances: never, prefer or only. [default: never]"),
    ] = None,
    interruptible: Annotated[
        bool | None,
        typer.Option(
            "--interruptible/--not-interruptible",
            help="Whether the job may be stopped and resumed. [default: if it allows spot]",
            show_default=False,
        ),
    ] = None,
    right_size: Annotated[
        bool, typer.Option("--right-size", help="Give it only what its earlier runs needed.")
    ] = False,
    urgent: Annotated[
        bool, typer.Option("--urgent", help="Go first, and stop interruptible jobs for room.")
    ] = False,
    retries: Annotated[
        str | None, _option("N", "Further attempts if the job fails. [default: 0]")
    ] = None,
    max_runtime: Annotated[str | None, _option("D", "Stop it after this long.")] = None,
    gpu_idle_timeout: Annotated[
        str | None, _option("D", "Stop it once its GPUs do nothing for so long.")
    ] = None,
    expected_runtime: Annotated[
        str | None, _option("D", "How long the job is expected to take.")
    ] = None,
    deadline: Annotated[
        str | None,
        _option("D", "When the job should have ended: a duration, or a time with its zone."),
    ] = None,
    optimize: Annotated[
        str | None, _option("WHAT", "What the planner keeps low: cost or time. [default: cost]")
    ] = None,
    notify: Annotated[
        list[str] | None, _option("WHEN", "When to send a message: any of start,end,failure.")
    ] = None,
    max_wait: Annotated[str | None, _option("D", "Cancel it if still queued by then.")] = None,
    dry_run: DryRun = False,
    interactive: run_modes.Interactive = False,
    tty: run_modes.Tty = False,
    detach: run_modes.Detach = False,
    idle_timeout: run_modes.IdleTimeout = None,
    config: Annotated[Path | None, _option("FILE", "Start a daemon just for this job.")] = None,
) -> None:
    """Run one job, stream its logs, and exit with its code, or 125 if it gave none.

    The job gets this command's stdin if that is a pipe. While the job waits, stderr says why.
    Outputs that have no URL come back to the current folder.
    """
    if not command and not image:
        fail("there is nothing to run; try: dispatcher run -- echo hello")
    if setup_file and setup is None:
        fail("--setup-file names a file for --setup; add --setup CMD")
    if dry_run and config:  # A daemon would launch the config's min_workers.
        fail("--dry-run asks a running daemon; for a config alone, use `dispatcher explain`")
    gpu = {"count": gpus, "memory": gpu_memory, "models": gpu_model, "cuda": cuda}
    gpu |= {"driver_version": driver_version, "capability": capability}
    job = {
        "name": name,
        "app": app,
        "image": image,
        "setup": None if setup is None else {"run": setup, "files": setup_file},
        "command": command,
        "keep_entrypoint": keep_entrypoint,
        "env": pairs("--env", env or ()),
        "workdir": workdir,
        "project": project,
        "inputs": [*_inputs(input), *map(_upload, upload or ())],
        "outputs": [*map(_output, output or ())],
        "checkpoint": None if checkpoint is None else _destination(checkpoint),
        "secrets": _entries("--secret", secret, "env", "name"),
        "volumes": pairs("--volume", volume or ()),
        "reuse": reuse,
        "resources": {"cpus": cpus, "memory": memory, "disk": disk, "arch": arch, "gpu": gpu},
        "nodes": nodes,
        "requires": {"pools": pool},
        "priority": priority,
        "spot": spot,
        "interruptible": interruptible,
        "right_size": right_size or None,
        "urgent": urgent or None,
        "retries": retries,
        "max_runtime": max_runtime,
        "idle_timeout": idle_timeout,
        "gpu_idle_timeout": gpu_idle_timeout,
        "expected_runtime": expected_runtime,
        "deadline": deadline,
        "optimize": optimize,
        "notify": ",".join(notify).split(",") if notify else None,
        "labels": pairs("--label", label or ()),
    }
    max_wait_seconds = duration("--max-wait", max_wait)
    mode = run_modes.Mode.choose(job, interactive, tty, detach, max_wait is not None)
    job |= mode.keys
    signal.signal(signal.SIGTERM, _terminate)
    try:
        with _daemon(config, mode) as client:
            with ShownProgress() as progress:
                options: Options = {"max_upload": upload_limit(max_upload), "progress": progress}
                if dry_run:
                    print_dry_run(client.dry_run(job, **options))
                    return
                (id,) = client.submit(job, **options).ids
            results = Results(
                client,
                id,
                has_outputs=any("=" not in each for each in output or ()),
                has_checkpoint=mode.has_private_daemon and "=" not in (checkpoint or "="),
            )
            try:
                code = mode.stay_with(client, id, max_wait_seconds)
            except (KeyboardInterrupt, _Terminated):
                if not tty:  # An interruption leaves a job with a terminal running.
                    results.bring_back_after_cancel()
                raise
            if not results.bring_back():
                code = code or NO_EXIT_CODE
    except ClientError as error:
        invalid = isinstance(error, ApiError) and error.code == "invalid"
        fail(error, EXIT_BAD_INPUT if invalid or isinstance(error, BadJob) else NO_EXIT_CODE)
    raise typer.Exit(code)


def _entries(flag: str, given: list[str] | None, *keys: str) -> list[dict[str, str]]:
    """Parse a repeated `A=B` option into one dict for each use, under the two `keys`."""
    return [dict(zip(keys, pair, strict=True)) for pair in pairs(flag, given or ()).items()]


def _inputs(given: list[str] | None) -> list[dict[str, str]]:
    inputs = _entries("--input", given, "path", "url")
    for each in inputs:
        if not os.path.isabs(each["url"]) and os.path.exists(each["url"]):
            fail(f"--input takes a URL; for a local file, write --upload {'='.join(each.values())}")
    return inputs


def _upload(text: str) -> dict[str, str]:
    """Parse `--upload`. With no path in the job, the file keeps its name in the workdir."""
    path, equals, local = text.partition("=")
    if not equals or os.path.exists(text):
        path, local = os.path.basename(os.path.abspath(text)), text
    return {"path": path, "upload": local}


def _destination(text: str) -> dict[str, str]:
    path, equals, url = text.partition("=")
    return {"path": path, "url": url} if equals else {"path": path}


def _output(text: str) -> dict[str, str]:
    """Parse `--output`. One that comes back does so after a failure too, as a local run's would."""
    output = _destination(text)
    return output if "url" in output else {**output, "when": "always"}


class _Terminated(typer.Exit):
    """This process was sent SIGTERM."""


def _terminate(number: int, _: object) -> None:
    raise _Terminated(128 + number)


@contextlib.contextmanager
def _daemon(config: Path | None, mode: run_modes.Mode) -> Iterator[Client]:
    """Yield a client of the running daemon, or of a private one if there is none or a config."""
    running = None if config else _running_daemon()
    if running:
        yield running
        return
    mode.use_private_daemon()
    why = f"with {config}" if config else "on this machine, as none is running"
    say(f"starting a daemon for this job, {why}")
    with PrivateDaemon(config) as client:
        yield client


def _running_daemon() -> Client | None:
    try:
        client = Client()
        client.counts(submission="none")
    except NoDaemon:
        if os.environ.get("DISPATCHER_URL") or saved_login():
            raise  # The job was meant for that daemon's machines, not for this one.
        return None
    return client
