"""The keys of a job, each with the values that it takes. `spec.py` says what they mean together."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    FailFast,
    Field,
    PlainValidator,
    TypeAdapter,
)

from dispatcher.model import arrays, data, fields, grids, interactive
from dispatcher.model.data import MOST_ENTRIES, MOST_INPUTS
from dispatcher.model.fields import Entries, Section, ShortText, Text
from dispatcher.model.notifications import Triggers
from dispatcher.model.requests import Replicas, Requires, Resources, as_count
from dispatcher.model.setup import SetupField
from dispatcher.model.shape import USUAL_GRACE
from dispatcher.model.steps import MOST_STEPS, Command, Env, Image, Step, Workdir
from dispatcher.model.units import parse_duration, quote

_Element = Annotated[dict[str, Text], fields.at_most(arrays.MOST_PARAMETERS)]
_PARAMETERS = TypeAdapter(Annotated[tuple[_Element, ...], FailFast()])
_ARRAY_FORMS = int | list[dict[str, Text]] | grids.GridArray | grids.SheetArray


def _array(value: Any) -> int | tuple[arrays.Element, ...]:
    if (
        isinstance(value, str | int)
        and str(value).isdecimal()
        and 0 < len(str(value).lstrip("0")) < 19
    ):
        return int(value)
    if isinstance(value, dict):
        return grids.expand(value)
    if not (value and isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ValueError(
            "must be a number of jobs from 1, or a list such as [{lr: 0.1}, {lr: 0.01}]"
        )
    if any("index" in parameters for parameters in value):
        raise ValueError("index is each job's position; give that parameter another name")
    return _PARAMETERS.validate_python(value)


MOST_NODES = 512

Priority = Annotated[fields.Whole, Field(ge=0, le=1_000_000)]


_ANYWHERE = Requires()
"""The default requirements. They are shared, since a plain default is copied for each job."""


def _deadline(text: str) -> float | datetime:
    try:
        return parse_duration(text)
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(re.sub(r" *(UTC|Z)$", "Z", text.strip().upper()))
    except ValueError:
        raise ValueError(
            f"{quote(text)} is not a deadline; write 2h, or 2026-03-01T09:00Z"
        ) from None
    if moment.tzinfo is None:
        raise ValueError(f"{quote(text)} has no time zone; add one, as in 2026-03-01T09:00+01:00")
    if not 2000 <= moment.year < 3000:
        raise ValueError(f"{quote(text)} is too far off; check the year")
    return moment


_DEADLINE_FORMS = fields.JsonSchemaOverride(
    lambda _: {
        "anyOf": [
            {"type": ["string", "number"], "examples": [fields.DURATION_EXAMPLE]},
            {"type": "string", "format": "date-time"},
        ]
    }
)
_Directories = Annotated[tuple[data.JobPath, ...], fields.OneOrMore, Field(max_length=256)]


class Variant(Section):
    """One way to run a job. What a variant gives replaces the job's own values, key by key."""

    name: fields.Name
    """The variant's name, under which its speed is learned and reported."""
    speed: Annotated[fields.Number, Field(ge=0.001, le=1_000_000)] = 1
    """How fast the variant is, relative to the others. It is used until the app's speeds have been
    learned."""
    image: Image | None = None
    """The image, in place of the job's."""
    setup: SetupField | None = None
    """The setup, in place of the job's."""
    command: Command = ()
    """The command, in place of the job's."""
    env: Env = Field(default_factory=dict)
    """Environment variables, which are added to the job's."""
    resources: Resources = Resources()
    """The resources that differ from the job's."""
    requires: Requires = Field(default_factory=lambda: _ANYWHERE)
    """The requirements that differ from the job's."""


class JobKeys(Section):
    """The keys of a job. Each is checked by itself here."""

    name: ShortText | None = None
    """A name by which to find the job, and by which others of its submission can wait for it."""
    app: ShortText | None = None
    """The name of the program that the job runs. Run times and speeds are learned for each app."""
    image: Image | None = None
    """The container image. Without one the job is a plain process, which a pool must allow."""
    setup: SetupField | None = None
    """A shell command that installs on top of the image, once on each worker. A command by itself
    is short for `{run: COMMAND}`."""
    command: Command = ()
    """The program and its arguments, as a list of words. No shell is involved. By default it is the
    image's."""
    keep_entrypoint: bool = False
    """Whether `command` is passed to the image's entrypoint, and does not replace it."""
    env: Env = Field(default_factory=dict)
    """Environment variables. They are stored, shown to you and to admins, and visible in the
    worker's process list, so use `secrets` for what is private."""
    workdir: Workdir | None = None
    """The absolute path at which the program starts, which is made if the image lacks it. By
    default it is the image's, or an empty scratch directory."""
    project: data.Uploaded | None = None
    """A folder on your machine. It is uploaded as it is at submission, and becomes the workdir."""
    steps: Annotated[tuple[Step, ...], FailFast(), Entries, Field(max_length=MOST_STEPS)] = ()
    """Several programs that run in turn in one attempt, in place of `command`."""
    scratch: _Directories = ()
    """Directories that the steps share, and that start empty. Any user may write in them."""
    writable: _Directories = ()
    """Directories that the steps share, and that start with what the first step's image has there.
    Any user may write in them."""
    resources: Resources = Resources()
    """What is reserved for the job on its worker."""
    nodes: Annotated[fields.Whole, Field(ge=1, le=MOST_NODES)] = 1
    """How many workers run the job at once. `resources` is for each of them."""
    right_size: bool | None = None
    """Whether `resources` is only a ceiling, and the job is given what its earlier runs needed. By
    default it is the app's setting in the config, or else `false`."""
    requires: Requires = Field(default_factory=lambda: _ANYWHERE)
    """Limits on where the job may run."""
    spot: Annotated[Literal["never", "prefer", "only"], fields.Lowercase] = "never"
    """Whether the job may run on spot instances. With `prefer` it may run on others too."""
    interruptible: bool | None = None
    """Whether the planner may stop the job and run it again later, to make room or to move it. By
    default it may if the job allows spot, unless the job is interactive, has replicas or has
    several nodes."""
    priority: Priority = 100
    """Among one user's jobs that are ready to run, those with a higher priority start first. 0
    holds the job."""
    urgent: bool = False
    """Whether the job comes before fair share, and may stop interruptible jobs for room. It is for
    admins, and for users who have `urgent` in the config."""
    retries: Annotated[fields.Whole, Field(ge=0, le=100)] = 0
    """How many further attempts the job gets after its own failures."""
    max_runtime: Annotated[fields.Duration, Field(gt=0)] | None = None
    """How long the program may run. Pulls, transfers and `setup` do not count. By default it is the
    config's `default_max_runtime`, if there is one."""
    stop_grace: fields.Duration = USUAL_GRACE
    """The time between TERM and KILL when the job is stopped, of which at most `1h` is granted. For
    a job with a checkpoint the default is `60s`."""
    tolerate_oom: bool = False
    """Whether the job goes on when the kernel kills one of its processes for memory. It then
    succeeds if it exits with 0."""
    stdin: bool = False
    """Whether a client will send the job's stdin. It cannot go with `terminal`, `steps`, `reuse`,
    `replicas` or `array`."""
    terminal: interactive.JobTerminal = None
    """A terminal for the job, to which a client can attach. `true` gives one with the defaults. It
    cannot go with `stdin`, `steps`, `reuse` or `replicas`."""
    idle_timeout: Annotated[fields.Duration, Field(gt=0)] | None = None
    """The job is stopped once nobody has been attached for this long. With a `terminal` the default
    is `1h`. It cannot go with `reuse` or `replicas`."""
    gpu_idle_timeout: Annotated[fields.Duration, Field(gt=0)] | None = None
    """The job is stopped once its GPUs have done nothing for this long. By default it is the pool's
    timeout, if there is one, which a job can only shorten."""
    labels: fields.Labels = Field(default_factory=dict)
    """Names and values by which to select jobs, and to group their cost."""
    array: (
        Annotated[
            int | tuple[arrays.Element, ...],
            PlainValidator(_array, json_schema_input_type=_ARRAY_FORMS),
        ]
        | None
    ) = None
    """Makes many jobs from this one. It is a number of jobs, a list with each job's parameters, a
    `grid` or a `csv`. `{{index}}` and each `{{parameter}}` are filled in."""
    max_running: Annotated[fields.Whole, Field(ge=1, le=1_000_000)] | None = None
    """The most jobs of the array that may run at once."""
    after: Annotated[tuple[ShortText, ...], FailFast(), fields.OneOrMore] = ()
    """The jobs that must succeed first: ids of earlier jobs, or names in the same submission."""
    after_any: Annotated[tuple[ShortText, ...], FailFast(), fields.OneOrMore] = ()
    """The jobs that must end first, in any way. They are named as for `after`."""
    inputs: Annotated[
        tuple[data.Input, ...], FailFast(), Entries, Field(max_length=MOST_INPUTS)
    ] = ()
    """The files and directories that are put in place before the job starts. Each needs one of
    `url`, `content`, `upload` and `job`."""
    outputs: Annotated[
        tuple[data.Output, ...], FailFast(), Entries, Field(max_length=MOST_ENTRIES)
    ] = ()
    """The files and directories that are stored when the job has ended."""
    secrets: Annotated[
        tuple[data.SecretUse, ...], FailFast(), Entries, Field(max_length=MOST_ENTRIES)
    ] = ()
    """The secrets of the config that the job is given. Each needs either `env` or `path`."""
    volumes: Annotated[dict[fields.Name, data.JobPath], fields.at_most(64)] = Field(
        default_factory=dict
    )
    """The pool's volumes that the job mounts, as in `{ref: /ref}`. The job runs only where they
    are."""
    checkpoint: data.Checkpoint | None = None
    """A directory that is saved while the job runs, and from which a later attempt resumes."""
    aws_role: fields.Name | None = None
    """The name of a role in the config's `aws_roles`, whose temporary credentials the job gets."""
    reuse: bool = False
    """Whether the job takes the result of an identical job, if there is one, in place of
    running."""
    variants: Annotated[tuple[Variant, ...], FailFast(), Entries, Field(max_length=16)] = ()
    """The ways in which the job can run, such as on a CPU or on a GPU. The planner picks one."""
    expected_runtime: Annotated[fields.Duration, Field(gt=0)] | None = None
    """How long the job is expected to take at speed 1. Even a rough figure helps the planner to
    choose, and to learn speeds."""
    deadline: Annotated[float | datetime, fields.scalar(_deadline), _DEADLINE_FORMS] | None = None
    """When the job should have ended: a duration from its submission, or a time with its zone. The
    planner takes the cheapest way that is projected to be in time. A deadline stops nothing."""
    optimize: Annotated[Literal["cost", "time"], fields.Lowercase] = "cost"
    """Whether the planner aims for the lowest cost or for the earliest finish."""
    beta: bool = False
    """Whether the job runs only in pools that accept beta jobs. There it goes first at equal
    priority."""
    notify: Triggers = ()
    """When a message about the job is sent to its user."""
    replicas: Annotated[Replicas, BeforeValidator(as_count), fields.or_as("integer")] | None = None
    """Runs the job on several workers, and compares their outputs. A number is short for `{count:
    N}`."""
