"""The parts of a job spec that move data: inputs, outputs, checkpoints and secrets."""

import posixpath
import re
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from dispatcher.model import fields
from dispatcher.model.fields import Section, Text
from dispatcher.model.snapshots import Reference
from dispatcher.model.units import quote
from dispatcher.model.urls import Place, cache_key_of, parse_url

MOST_ENTRIES = 1000
"""The most outputs that a job may have, and the most secrets."""

MOST_INPUTS = 20_000
"""The most inputs that a job may have.

A workflow's gather step names a file or two for each sample of a cohort.
"""

PROJECT_PATH = "."
"""The path of the input that a job's project is: the workdir."""

Syntax = Literal["shell", "nextflow", "plain"]

_WILDCARD = {"shell": re.compile(r"[*?]|\[[^/]+\]"), "nextflow": re.compile(r"[*?[{\\]")}

_SET_FOR_THE_JOB = (
    "DISPATCHER_ATTEMPT",
    "DISPATCHER_JOB_ID",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
)


def _not_reserved(name: str) -> str:
    if name in _SET_FOR_THE_JOB:
        raise ValueError(f"the dispatcher sets {name} itself; remove it")
    return name


def tidy_path(path: str) -> str:
    """Return the normal form of a valid path, keeping a final slash.

    An invalid one is unchanged.
    """
    if not path or ".." in path.split("/"):
        return path
    tidy = posixpath.normpath(re.sub("^/+", "/", path))
    return f"{bare(tidy)}/" if path.endswith("/") or tidy == "." else tidy


def _job_path(path: str) -> str:
    if ".." in path.split("/"):
        raise ValueError(f"{quote(path)} holds ..; write the path without it")
    tidy = tidy_path(path)
    if not path or tidy == "/" or "\n" in path:
        raise ValueError(f"{quote(path)} is not a path for a job's data; write one such as out/")
    return tidy


EnvName = Annotated[
    Text,
    fields.matching(
        r"[A-Za-z_][A-Za-z0-9_.-]{0,255}", "a variable name; use letters, digits and underscores"
    ),
    AfterValidator(_not_reserved),
]
JobPath = Annotated[Text, Field(max_length=1024), AfterValidator(_job_path)]
Url = Annotated[str, fields.scalar(str.strip), Field(max_length=8192)]
"""A URL as it was typed. The spec checks it once an array's parameters are filled in."""


def _not_empty(url: str) -> str:
    if not url:
        raise ValueError("is empty; give one, or leave the key out to have the dispatcher keep it")
    return url


def _uploaded(text: str, info: ValidationInfo) -> str:
    if info.context is not BEFORE_UPLOAD:
        Reference.parse(text)
    return text


BEFORE_UPLOAD = object()
"""The context in which a client validates a job whose local paths are still as they were typed."""

Destination = Annotated[Url, AfterValidator(_not_empty)]
"""The URL that a job writes to. Its default is empty, and then the dispatcher keeps the files."""
Uploaded = Annotated[Text, Field(max_length=8192), AfterValidator(_uploaded)]
"""A path on the submitter's machine, which the client replaces by a `Reference` to its snapshot."""


def bare(path: str) -> str:
    """Return the path without its final slash."""
    return path.rstrip("/")


def is_kept(url: str) -> bool:
    """Return whether the URL is one that the dispatcher has given to a file that it keeps."""
    return url.startswith("kept://")


def is_pattern(path: str, syntax: Syntax = "shell") -> bool:
    """Return whether the path has a wildcard in that syntax."""
    return syntax != "plain" and _WILDCARD[syntax].search(path) is not None


class Input(Section):
    """A file or directory that is put at `path` before the job starts."""

    path: JobPath
    """Where the job finds the input. If it ends with `/`, a lone file keeps its name there."""
    url: Url | None = None
    """The `s3://`, `https://` or `file://` URL to fetch."""
    content: Text | None = None
    """The file's text itself."""
    upload: Uploaded | None = None
    """A file or folder on the submitter's machine."""
    job: fields.ShortText | None = None
    """The name or id of a job whose output this is, and which this job therefore waits for."""
    output: JobPath | None = None
    """The path in that `job` of the file or directory to take. The default is all its outputs."""
    as_it_is: bool = False
    """Whether to take whatever is at the URL, and wait for no job that writes there."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(each is not None for each in (self.url, self.content, self.upload, self.job)) != 1:
            raise ValueError("needs either url or content, or else upload or job")
        if self.output and not self.job:
            raise ValueError("output goes with job; name the job that writes it")
        if self.path == "./":
            raise ValueError("cannot be the workdir itself; give it a path such as data/")
        return self

    @property
    def name_in_directory(self) -> str | None:
        """The name that a lone file keeps if the path ends in a slash, as `cp` would keep it."""
        if not self.path.endswith("/"):
            return None
        if self.upload:
            return re.split(r"[/\\]", Reference.parse(self.upload).root)[-1]
        if not self.url:
            return None
        place = parse_url(self.url)
        return posixpath.basename(
            urlsplit(place.path).path if place.scheme == "https" else place.path
        )

    @property
    def cache_key(self) -> str | None:
        """The key under which workers cache the input, if they do."""
        name = self.url or self.upload
        return cache_key_of(name) if name else None

    @property
    def scheme(self) -> str | None:
        """The kind of store that holds the input. Another job's output may be in any."""
        if self.url:
            return self.url.partition("://")[0].lower() if "://" in self.url else "file"
        if self.job:
            return "job"
        return "kept" if self.upload else None

    @property
    def source(self) -> str | None:
        """Where the input comes from, in words for a message. Inline content has no source."""
        if self.upload:
            return f"upload:{Reference.parse(self.upload).root}"
        return f"job:{self.job}" if self.job else self.url


def _rank(value: object) -> int | str:
    text = str(value).strip().lower()
    if text == "all":
        return text
    if not re.fullmatch("[0-9]{1,6}", text):
        raise ValueError(f"{quote(value)} is not a rank; write a number from 0, or all")
    return int(text)


class Output(Section):
    """A file, directory or pattern that is published at `url`, or kept, when the job has ended."""

    path: JobPath
    """A file, a directory, or a pattern with `*`, `?`, `[...]` or `**`. A path that ends with `/`
    is made beforehand."""
    url: Destination = ""
    """The `s3://` or `file://` URL to publish at. If it ends with `/`, a lone file keeps its name
    there. By default the dispatcher keeps the output for you to download."""
    optional: bool = False
    """Whether the job may succeed although the output is missing, or holds nothing new."""
    when: Annotated[Literal["success", "always"], fields.Lowercase] = "success"
    """With `always`, the output is published even if the last attempt fails."""
    path_prefix: Annotated[Text, Field(max_length=1024)] | None = None
    """What is cut from each match of a pattern before the rest is added to `url`. By default it is
    the directory in which the wildcards start."""
    make_directory: bool = True
    """Whether the directory that the output is in is made beforehand."""
    overwrite: bool = False
    """Whether to replace even what another job published there while this one was unfinished."""
    syntax: Annotated[Syntax, fields.Lowercase] = "shell"
    """How `path` is matched. With `plain`, `*`, `?` and `[` are part of the name."""
    rank: Annotated[int | Literal["all"], BeforeValidator(_rank), fields.or_as("string")] = 0
    """The rank whose files are published, with `nodes`. With `all`, each gets a folder `rank-N`."""

    def is_from(self, rank: int) -> bool:
        """Return whether that rank's files are published."""
        return self.rank in ("all", rank)

    def name_from(self, rank: int, name: str, is_directory: bool) -> str:
        """Return the name under which that rank's file or directory of this name is published."""
        if self.rank != "all":
            return name
        if not (name or is_directory):
            name = posixpath.basename(bare(self.path))
        return bare(f"rank-{rank}/{name}")

    @model_validator(mode="after")
    def _keeps_ranks_apart(self) -> Self:
        if self.rank == "all" and not (self.path.endswith("/") or self.is_pattern):
            raise ValueError("rank: all is for a directory or a pattern; write one such as logs/")
        if self.rank == "all" and self.path_prefix is not None:
            raise ValueError("rank: all puts each rank's files in rank-N/; remove path_prefix")
        return self

    @property
    def is_pattern(self) -> bool:
        """Whether `path` has a wildcard."""
        return is_pattern(self.path, self.syntax)

    @model_validator(mode="after")
    def _prefix_fits(self) -> Self:
        if self.path_prefix is not None and not self.is_pattern:
            raise ValueError("path_prefix is for a path with wildcards; remove it")
        fixed = _WILDCARD[self.syntax].split(self.path)[0] if self.is_pattern else self.path
        if self.path_prefix and not fixed.startswith(self.path_prefix):
            raise ValueError(f"path_prefix must be a start of {quote(self.path)} with no wildcard")
        return self

    def destination(self, name: str, is_directory: bool = False) -> Place:
        """Return where the file or directory with this name below the output is published.

        An empty name means the output itself. A lone file that goes to a directory keeps its own
        name.
        """
        place = parse_url(self.url)
        if self.path_prefix is not None:
            name = self.path_of(name).removeprefix(self.path_prefix).lstrip("/") or name
        if is_directory:
            return place.below(name).as_directory()
        if not name and place.is_directory:
            name = posixpath.basename(bare(self.path))
        return place.below(name)

    def path_of(self, name: str) -> str:
        """Return the job's path for a name relative to the part of `path` before wildcards."""
        parts = bare(self.path).split("/")
        fixed = next((at for at, part in enumerate(parts) if is_pattern(part, self.syntax)), None)
        return posixpath.normpath("/".join([*parts[:fixed], name]))


CHECKPOINT_INTERVAL = 600
"""The seconds between the saves of a checkpoint, unless it gives its own."""


class Checkpoint(Section):
    """A path that is saved at intervals, below `url` or kept, and restored for the next attempt."""

    path: JobPath
    """The directory in which the job keeps its progress."""
    url: Destination = ""
    """The URL below which the checkpoint is saved. By default the dispatcher keeps it."""
    every: Annotated[fields.Duration, Field(ge=1)] = CHECKPOINT_INTERVAL
    """How often the directory is saved, if it has changed."""

    def place(self, container: str) -> Place:
        """Return where the container's checkpoint is saved.

        Each container has its own place, so none is ever restored from another's.
        """
        return parse_url(self.url).below(f"{container}.tar")


def previous_of(checkpoint: Place) -> Place:
    """Return where the save before this checkpoint is kept."""
    return replace(checkpoint, path=f"{checkpoint.path.removesuffix('.tar')}.previous.tar")


class SecretUse(Section):
    """A secret that the job is given, as an environment variable or as a file."""

    name: fields.Name
    """The secret's name in the config."""
    env: EnvName | None = None
    """The environment variable that gets the secret."""
    path: JobPath | None = None
    """The file that gets the secret."""

    @model_validator(mode="after")
    def _goes_one_way(self) -> Self:
        if (self.env is None) == (self.path is None):
            raise ValueError("needs either env, to be a variable, or path, to be a file")
        return self


@dataclass(frozen=True, slots=True)
class OutputFile:
    """One file that a job has published, or one empty directory."""

    output: str
    """The path of the spec's output that the file belongs to."""
    name: str
    url: str
    size: int
    sha256: str
    tag: str | None = None
    """The file's ETag, if it is in S3."""
    mode: int | None = None
    mtime: float | None = None
    """The modification time. Both it and `mode` are as the job left them."""

    @property
    def is_kept(self) -> bool:
        """Whether the dispatcher keeps the file, since its output has no URL."""
        return is_kept(self.url)

    @property
    def is_directory(self) -> bool:
        """Whether this is an empty directory and not a file."""
        return stat.S_ISDIR(self.mode or 0)


@dataclass(frozen=True, slots=True)
class Origin:
    """Exactly which image, input or checkpoint an attempt was given."""

    kind: str
    name: str
    url: str | None = None
    digest: str | None = None
    version: str | None = None
    size: int | None = None
    files: int | None = None


def check_layout(
    placed: Sequence[str], kept: Sequence[str], volumes: Iterable[str], workdir: str | None
) -> None:
    """Raise `ValueError` if a job's paths clash, lie inside a volume, or take a file from `/`.

    `placed` are the paths where something is put before the job, and `kept` are those read after
    it.
    """

    def whole(path: str) -> str:
        return bare(posixpath.normpath(posixpath.join(workdir or "", path)))

    for paths in (placed, kept):
        seen: set[str] = set()
        for path in map(whole, paths):
            if path in seen:
                raise ValueError(f"{quote(path)} is named twice; give each its own path")
            seen.add(path)
    for path in (path for path in kept if not path.endswith("/")):
        if re.fullmatch(r"/[^/]*[.*?][^/]*", whole(path)):
            raise ValueError(
                f"no file can be taken from / itself; put {quote(path)} in a directory"
            )
    mounted = set(map(whole, volumes))
    for path in map(whole, (*placed, *kept)):
        parts = path.split("/")
        if above := mounted & {"/".join(parts[:depth]) for depth in range(1, len(parts))}:
            raise ValueError(f"{quote(path)} is inside the volume at {above.pop()}; move it out")
