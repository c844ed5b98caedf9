"""The parts of a job spec that say what to run."""

import posixpath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, FailFast, Field

from dispatcher.model import fields
from dispatcher.model.data import EnvName, JobPath
from dispatcher.model.fields import Section, Text
from dispatcher.model.units import quote

MOST_STEPS = 64

REPORTED_FAILURE = "reported_failure"
"""The reason of a job that failed only by a step's `exit_code_file`, and published its outputs."""


def _argv(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(
            "must be a list such as [echo, hello], since no shell splits it; "
            'for a shell, write [sh, -c, "..."]'
        )
    return value


Image = Annotated[
    Text,
    Field(max_length=512),
    fields.matching(
        r"([A-Za-z0-9][A-Za-z0-9.-]*(:\d+)?/)?([a-z0-9][a-z0-9._-]*/)*[a-z0-9][a-z0-9._-]*"
        r"(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@[a-z0-9]+:[0-9a-f]{32,})?",
        "an image reference; write one in lower case, such as registry.example/lab/aligner:2.1",
    ),
]
Workdir = Annotated[
    Text,
    Field(max_length=1024),
    fields.matching(r"/[^:,\n]*", "an absolute path without : or , in it, such as /work"),
]
Command = Annotated[tuple[Text, ...], FailFast(), BeforeValidator(_argv), Field(max_length=50_000)]
Env = Annotated[dict[EnvName, Text], fields.at_most(10_000)]


def _plain_file(path: str) -> str:
    if path.endswith("/") or path.startswith(("/dev/", "/proc/", "/sys/")):
        raise ValueError(f"{quote(path)} is not a plain file; name one such as /out/log")
    return path


def _in_a_directory(path: str) -> str:
    if posixpath.dirname(path) == "/":
        raise ValueError(f"{quote(path)} is a file in / itself; name one such as /out/rc")
    return path


StreamPath = Annotated[JobPath, AfterValidator(_plain_file)]


class Step(Section):
    """One of the programs that a job runs in turn. It inherits from the job what it leaves out."""

    image: Image | None = None
    """The step's image, in place of the job's. Either every step has an image or none has."""
    command: Command = ()
    """The program and its arguments. By default it is the image's."""
    env: Env = Field(default_factory=dict)
    """Environment variables, which are added to the job's."""
    workdir: Workdir | None = None
    """The step's workdir, in place of the job's."""
    stdin: StreamPath | None = None
    """A file that the step reads as its stdin, which is otherwise empty."""
    stdout: StreamPath | None = None
    """A file that gets a copy of the step's stdout."""
    stderr: StreamPath | None = None
    """A file that gets a copy of the step's stderr."""
    exit_code_file: Annotated[StreamPath, AfterValidator(_in_a_directory)] | None = None
    """A file to read the step's exit code from, for a wrapper that itself always exits with 0."""
    ignore_error: bool = False
    """Whether the job goes on if the step fails."""

    @property
    def files(self) -> list[str]:
        """The paths that the step names for its streams and its exit code."""
        paths = self.stdin, self.stdout, self.stderr, self.exit_code_file
        return [path for path in paths if path]
