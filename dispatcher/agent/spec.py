"""The `AttemptSpec`, which tells an agent what to run, and its parts."""

from __future__ import annotations

from typing import TypedDict

PROJECT_PATH = "."
"""The path of the input that is a job's project."""


class Terminal(TypedDict):
    """The pseudo-terminal that a job or an `exec` command asks for."""

    name: str
    """The value of the TERM variable."""
    rows: int
    columns: int


class Step(TypedDict):
    """One program, whose output goes to the attempt's logs.

    A step without an image runs as a plain process.
    """

    image: str | None
    argv: list[str]
    keep_entrypoint: bool
    env: dict[str, str]
    workdir: str | None
    stdin: str | None
    stdout: str | None
    """The path of a file of the job's that gets a copy of stdout."""
    stderr: str | None
    exit_code_file: str | None
    """A file that holds the step's exit code, which counts if the program exits with 0."""
    ignore_failure: bool


class ImageSource(TypedDict):
    """One place to pull an image from."""

    reference: str
    registry: str
    login: bool
    """Whether the dispatcher has credentials for the registry."""
    insecure: bool


class Image(TypedDict):
    """Where a step's image comes from, and how the worker caches it."""

    sources: list[ImageSource]
    """The places to pull from, mirrors first."""
    mark: str
    """The cache key under which the worker reports the image to the dispatcher."""
    floating: bool
    """Whether the image is named by a tag, which the dispatcher must be asked to resolve."""
    closed_registries: list[str]
    """Registries whose images the job may not run, even if the worker has them already."""


class User(TypedDict):
    """The numeric user and group that a container runs as."""

    uid: int
    gid: int


class Input(TypedDict):
    """A file or directory to put in place before the first step.

    Every path of a job is normalised, holds no `..`, and if relative starts at the workdir.
    """

    path: str
    name: str | None
    """The name that a lone file gets inside `path`, if `path` was written as a directory."""
    content: str | None
    """The file's inline content. If it is None, the worker asks the dispatcher for the input."""
    url: str | None
    """The input's URL, for use in messages."""
    mark: str | None
    """The cache key under which the worker reports the input to the dispatcher."""
    is_upload: bool
    """Whether the input comes from a snapshot. The one whose path is "." is the job's project."""


class Output(TypedDict):
    """A file, a directory or a pattern to upload after the last step."""

    path: str
    """The output's path, which may be a pattern."""
    directory: bool
    """Whether `path` is created as a directory before the job begins."""
    optional: bool
    always: bool
    """Whether the output is also uploaded after the job's own failure, of whatever kind."""
    make_directory: bool
    """Whether the output's parent directory is created before the job begins."""
    syntax: str
    """The glob rules by which `path` is matched: `shell`, `nextflow`, or `plain` for none."""
    is_for_peer: bool
    """Whether only another rank's files are published. This rank still gets the directory."""


class Volume(TypedDict):
    """A path on the worker (`source`) that the job sees at `target`."""

    source: str
    target: str
    read_only: bool


class Secret(TypedDict):
    """A secret to provide as a variable or a file.

    The worker fetches values by RPC, so they are never part of an attempt spec.
    """

    name: str
    env: str | None
    path: str | None


class Checkpoint(TypedDict):
    """A directory that is saved every `every` seconds, for a later attempt to resume from."""

    path: str
    every: float
    restore: bool
    """Whether an earlier attempt, or the job that this one resumes, may have saved a checkpoint."""


class Data(TypedDict):
    """The files, volumes and credentials that are staged around an attempt's steps."""

    inputs: list[Input]
    outputs: list[Output]
    writable: list[str]
    """Directories that all steps share, and that start with what the first image has there."""
    volumes: list[Volume]
    secrets: list[Secret]
    checkpoint: Checkpoint | None
    aws_role: bool


class Setup(TypedDict):
    """A shell command that is run on `image`, whose steps then start from the result."""

    image: str
    run: str
    files: list[str]
    env: dict[str, str]
    """The job's variables, of which setup gets those that it uses by name."""
    timeout: float
    limited_by: str
    """The key of the job that `timeout` comes from, for use in a message."""
    user: str
    """The job's user. No other user's job gets the result."""
    mark: str
    """The cache key under which the worker reports the result to the dispatcher."""


class Gang(TypedDict):
    """An attempt's place in a gang."""

    rank: int
    group: int
    """A group id for the rank's processes, by which the worker's firewall knows them."""


class AttemptSpec(TypedDict):
    """What an attempt is to do: steps that run in order, within one set of limits."""

    container: str
    variant: str
    steps: list[Step]
    itemised: bool
    """Whether each step gets a result of its own, even one whose command is not found."""
    mounts: list[str]
    """Paths at which every step with an image sees the same, initially empty, directories."""
    data: Data | None
    images: dict[str, Image]
    """The images, by the names that the steps use. An unlisted image is pulled by its name."""
    setup: Setup | None
    cache_size: int | None
    """The cache's limit in bytes. None means half of the disk's free space with nothing cached."""
    engine: str | None
    user: User | None
    """The user that the containers run as, in place of their images' users."""
    cpus: float
    memory: int
    disk: int
    gpus: list[str]
    gpu_stack: str
    max_runtime: float | None
    stop_grace: float
    tolerate_oom: bool
    """Whether the attempt may go on, and succeed, after one of its processes is OOM-killed."""
    log_size: int
    """The most bytes that are kept of each stream."""
    stdin: bool
    """Whether the step reads its stdin from a client that attaches."""
    terminal: Terminal | None
    idle_timeout: float | None
    gpu_idle_timeout: float | None
    gpu_idle_pool: str | None
    """The pool that has set `gpu_idle_timeout`, or None if the job has."""
    gang: Gang | None
