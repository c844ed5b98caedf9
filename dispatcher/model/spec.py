"""The job spec: what a user asks for."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, Self

from pydantic import (
    ValidationError,
    ValidationInfo,
    model_validator,
)

from dispatcher.model import arrays, data, interactive
from dispatcher.model.array_expansion import fill_spec
from dispatcher.model.fields import Section
from dispatcher.model.job_keys import JobKeys, Priority, Variant
from dispatcher.model.rules import Build
from dispatcher.model.shape import DEFAULT_VARIANT, USUAL_GRACE, ArrayLimit, Shape, combine_variants
from dispatcher.model.steps import Step
from dispatcher.model.units import MILLICPUS, MiB
from dispatcher.model.urls import Place, cache_key_of, parse_url
from dispatcher.model.users import ADMIN

MAX_COMMAND_BYTES = MiB
"""The limit on a command and its environment together: half of Linux's default for a process."""

MAX_CONTENT_BYTES = MiB
"""The limit on all of a job's inline inputs together."""

MOST_CACHE_KEYS = 8
"""The most images and inputs of one job that the planner looks for in workers' caches."""

MAX_ARGUMENT_BYTES = 127 * 1024
"""The limit on one argument. Linux refuses 128 KiB, and the engine's option adds a little."""


GRACE_TO_SAVE = 60.0
"""The `stop_grace` of a job that has a checkpoint, unless it gives its own."""

LONGEST_GRACE = 3600.0
"""The cap on `stop_grace`. A job that ignores TERM outlasts a cancellation by all of it."""

STEP_LABEL = "step"
"""The label by which right-sizing tells an app's jobs apart."""

_STORED = object()

_shared_shape = lru_cache(1024)(Shape)
"""A constructor that returns one object for equal shapes, which makes them quick to compare."""

_PLAIN_STEP = Step()


def deep_merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` merged into it, recursing where both have a mapping."""
    return base | {
        key: deep_merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


class JobSpec(JobKeys):
    """A job, or an array of jobs: what to run, on what data, and with which resources."""

    @model_validator(mode="after")
    def _check_consistency(self, info: ValidationInfo) -> Self:
        if info.context is _STORED:
            return self
        if self.replicas and self.replicas.count > 1 and (self.checkpoint or not self.outputs):
            raise ValueError("replicas are compared by their outputs; give some, and no checkpoint")
        interactive.check_keys(self)
        if self.nodes > 1:
            self._check_gang()
        for output in self.outputs:
            if output.rank != "all" and output.rank >= self.nodes:
                raise ValueError(
                    f"the output {output.path} is from rank {output.rank}, but with nodes: "
                    f"{self.nodes} the last rank is {self.nodes - 1}"
                )
        if self.gpu_idle_timeout and not self.may_have_gpu:
            raise ValueError(
                "gpu_idle_timeout is for a job with a GPU; ask for one in resources, or remove it"
            )
        if len({variant.name for variant in self.variants}) < len(self.variants):
            raise ValueError("two variants have one name; give each its own")
        for name, spec in self.variant_specs().items():
            try:
                spec._check_runnable()
            except ValueError as error:
                raise ValueError(f"variant {name}: {error}" if self.variants else error) from None
        return self

    def _check_gang(self) -> None:
        for key in ("replicas", "interruptible", "right_size", "stdin", "terminal", "idle_timeout"):
            if getattr(self, key):
                raise ValueError(f"{key} is for jobs on one node; remove it, or nodes")

    def variant_specs(self) -> dict[str, Self]:
        """Return, for each variant's name, the spec as it is when that variant runs."""
        return {v.name: self._as_variant(v) for v in self.variants} or {DEFAULT_VARIANT: self}

    def variant_spec(self, variant: str, build: Build | None = None) -> Self:
        """Return the spec as it is when that variant runs, with a pool's own build if given."""
        spec = next(
            (self._as_variant(each) for each in self.variants if each.name == variant), self
        )
        own = {"image": build.image, "command": build.command} if build else {}
        return spec.model_copy(update={k: v for k, v in own.items() if v}) if own else spec

    def _as_variant(self, variant: Variant) -> Self:
        changes: dict[str, Any] = {"variants": (), "env": self.env | variant.env}
        changes |= {
            "image": variant.image or self.image,
            "setup": variant.setup or self.setup,
            "command": variant.command or self.command,
        }
        for key in ("resources", "requires"):
            ours, theirs = getattr(self, key), getattr(variant, key)
            base = ours.model_dump(mode="json", exclude_unset=True)
            overrides = theirs.model_dump(mode="json", exclude_unset=True)
            try:
                changes[key] = type(ours).model_validate(deep_merged(base, overrides))
            except ValidationError as error:
                why = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"variant {variant.name}: {why}") from None
        return self.model_copy(update=changes)

    def programs(self) -> Sequence[Step]:
        """Return the steps, each with all that it inherits from the job.

        A plain job is one step.
        """
        if not self.steps:
            own = {key: getattr(self, key) for key in ("image", "command", "env", "workdir")}
            return [_PLAIN_STEP.model_copy(update=own)]
        return [
            step.model_copy(
                update={
                    "image": step.image or self.image,
                    "env": self.env | step.env,
                    "workdir": step.workdir or self.workdir,
                }
            )
            for step in self.steps
        ]

    def images(self) -> list[str]:
        """Return the distinct images that the steps run. Either all steps have one or none has."""
        images = [step.image or self.image for step in self.steps] or [self.image]
        return [image for image in dict.fromkeys(images) if image]

    def tags(self) -> list[str]:
        """Return the images of all variants and steps that are not named by a digest."""
        if not (self.steps or self.variants):
            return [self.image] if self.image and "@" not in self.image else []
        images = (image for variant in self.variant_specs().values() for image in variant.images())
        return [image for image in dict.fromkeys(images) if "@" not in image]

    def paths(self) -> list[str]:
        """Return every path that the spec names in the job's own file system."""
        entries = *self.inputs, *self.outputs, *self.secrets, self.checkpoint
        named = [entry.path for entry in entries if entry and entry.path]
        named += [path for step in self.steps for path in step.files]
        return [*named, *self.volumes.values(), *self.scratch, *self.writable]

    @property
    def grace(self) -> float:
        """The seconds between TERM and KILL when the job is stopped."""
        is_default = "stop_grace" not in self.model_fields_set
        return (
            GRACE_TO_SAVE if self.checkpoint and is_default else min(self.stop_grace, LONGEST_GRACE)
        )

    @property
    def has_image(self) -> bool:
        """Whether the job runs in an image, and not as a plain process."""
        return bool(self.image or (self.steps and self.steps[0].image))

    @property
    def may_have_gpu(self) -> bool:
        """Whether the job, or one of its variants, asks for a GPU."""
        return any(each.resources.gpu.need() for each in self.variant_specs().values())

    def _words_of(self, program: "Step | JobSpec") -> tuple[str, ...]:
        if not program.command and not program.image:
            raise ValueError("command is required without an image; add command: [PROGRAM, ...]")
        if program.command and not program.command[0] and not self.keep_entrypoint:
            raise ValueError("command starts with an empty word; start it with a program")
        return *program.command, *program.env, *program.env.values()

    def _words_of_steps(self) -> tuple[str, ...]:
        if self.command:
            raise ValueError("has both command and steps; make the command one of the steps")
        if len({bool(step.image or self.image) for step in self.steps}) > 1:
            raise ValueError("only some steps have an image; give the job one for the others")
        return tuple(word for step in self.programs() for word in self._words_of(step))

    def _check_runnable(self) -> None:
        words = self._words_of_steps() if self.steps else self._words_of(self)
        if self.setup:
            words += (self.setup.run, *self.setup.files)
        sizes = [len(word.encode()) for word in words]
        if self.array:
            longest = arrays.longest_values(self.array, (*words, self.name or ""))
            sizes = [arrays.filled_size(word, longest) for word in words]
            if arrays.filled_size(self.name or "", longest) > 256:
                raise ValueError("name is over 256 bytes once it is filled in; shorten it")
        if sum(sizes) > MAX_COMMAND_BYTES or max(sizes, default=0) > MAX_ARGUMENT_BYTES:
            raise ValueError(
                "command and env may hold 1 MiB together, and 127 KiB in any one value; "
                "put long text in the image"
            )
        if self.setup and self.image not in self.images():
            raise ValueError(
                "setup installs on top of the job's own image, which its command or a step must "
                "run; give the job an image, or install as part of its command"
            )
        if self.has_data:
            self._check_data()

    @property
    def has_data(self) -> bool:
        """Whether the job needs more than a command: files, secrets, steps or a role."""
        lists = self.inputs or self.outputs or self.secrets or self.volumes
        shared = self.steps or self.scratch or self.writable
        return bool(lists or shared or self.checkpoint or self.aws_role or self.project)

    @property
    def all_inputs(self) -> tuple[data.Input, ...]:
        """The inputs, after the project as the input that fills the workdir."""
        if not self.project:
            return self.inputs
        return data.Input.model_construct(path=data.PROJECT_PATH, upload=self.project), *self.inputs

    @property
    def is_attended(self) -> bool:
        """Whether a person works in the job, as in a shell or a notebook."""
        return bool(self.terminal or self.idle_timeout) and not self.stdin

    @property
    def is_interruptible(self) -> bool:
        """Whether the planner may stop the job. By default it may if the cloud may too."""
        if self.interruptible is not None:
            return self.interruptible
        is_bound = self.is_attended or self.stdin or self.replicas or self.nodes > 1
        return self.spot != "never" and not is_bound

    @property
    def outlasts_cancel(self) -> bool:
        """Whether a cancel lets the job store its outputs before it ends.

        Those are a person's edits, or kept files that stand for what a local run would leave.
        """
        if self.reuse or self.replicas:
            return False
        return any(
            self.is_attended or (each.when == "always" and (not each.url or data.is_kept(each.url)))
            for each in self.outputs
        )

    @property
    def keeps_files(self) -> bool:
        """Whether an output or the checkpoint is kept by the dispatcher."""
        written = (each for each in (*self.outputs, self.checkpoint) if each)
        return any(not each.url or data.is_kept(each.url) for each in written)

    def with_kept_urls(self, user: str, job: str) -> Self:
        """Return one job's spec, with a `kept` URL for each output or checkpoint that has none."""
        if not self.keeps_files:
            return self
        outputs = tuple(
            each if each.url else each.model_copy(update={"url": f"kept://{user}/{job}/{number}/"})
            for number, each in enumerate(self.outputs)
        )
        changes: dict[str, Any] = {"outputs": outputs} if outputs else {}
        if self.checkpoint and not self.checkpoint.url:
            changes["checkpoint"] = self.checkpoint.model_copy(update={"url": f"kept://{user}/"})
        return self.model_copy(update=changes)

    def _check_data(self) -> None:
        if sum(len((each.content or "").encode()) for each in self.inputs) > MAX_CONTENT_BYTES:
            raise ValueError("inputs may hold 1 MiB of content together; give larger ones a url")
        placed = [each.path for each in self.inputs] + [s.path for s in self.secrets if s.path]
        placed += self.volumes.values()
        if self.checkpoint:
            placed.append(self.checkpoint.path)
        kept = [each.path for each in self.outputs]
        data.check_layout(placed, kept, self.volumes.values(), self.workdir)
        named = placed + kept + [path for step in self.steps for path in step.files]
        if (self.scratch or self.writable) and not self.has_image:
            raise ValueError("scratch and writable are for jobs with an image; remove them")
        if not self.has_image and (outside := [p for p in named if p.startswith("/")]):
            raise ValueError(f"{outside[0]} must be a relative path, since the job has no image")
        variables = [*set(self.env).union(*(step.env for step in self.steps))]
        variables += [each.env for each in self.secrets if each.env]
        if len(set(variables)) < len(variables):
            raise ValueError("a secret's env is set twice; give it a variable of its own")
        if self.project and not self.has_image and any(step.workdir for step in self.programs()):
            raise ValueError("a project is the workdir of a job without an image; remove workdir")
        for place, _ in self.places():
            if place.scheme == "kept":
                raise ValueError(
                    f"{place} is the dispatcher's own; take a kept output by its job, "
                    "as in inputs: [{job: ID, output: PATH, path: PATH}]"
                )

    def urls(self) -> list[str]:
        """Return the URLs of the inputs, outputs and checkpoint, as they were typed."""
        entries = *self.inputs, *self.outputs, self.checkpoint
        return [entry.url for entry in entries if entry and entry.url]

    def places(self) -> Iterator[tuple[Place, bool]]:
        """Yield each parsed URL with whether the job writes to it, or raise `ValueError`.

        An array yields those of all its jobs, or of its first and last if only the index differs.
        """
        written = [each.url for each in (*self.outputs, self.checkpoint) if each and each.url]
        read = [each.url for each in self.inputs if each.url is not None]
        for url in self._expanded_urls(read):
            yield parse_url(url), False
        for url in self._expanded_urls(written):
            place = parse_url(url)
            yield place, True
            if place.scheme == "https":
                raise ValueError(f"{url} cannot be written to; use s3:// or file://")

    def _expanded_urls(self, urls: list[str]) -> Iterator[str]:
        if not self.array:
            yield from urls
            return
        longest = arrays.longest_values(self.array, urls)
        for url in urls:
            if arrays.filled_size(url, longest) > 8192:
                raise ValueError("a url is over 8,192 bytes once it is filled in; shorten it")
            if "{{" not in url:
                yield url
            elif isinstance(self.array, tuple):
                yield from (arrays.fill(url, each) for each in arrays.elements(self.array))
            else:
                yield from (arrays.fill(url, each) for each in (longest, {"index": "0"}))

    def cache_keys(self) -> tuple[str, ...]:
        """Return the cache keys of the first images and inputs that its whole array shares."""
        if not (self.image or self.inputs or self.variants or self.steps or self.project):
            return ()
        images = self.image, *(v.image for v in self.variants), *(s.image for s in self.steps)
        names = dict.fromkeys([*images, *(each.url or each.upload for each in self.all_inputs)])
        return tuple(cache_key_of(name) for name in names if name and "{{" not in name)[
            :MOST_CACHE_KEYS
        ]

    def setup_cache_keys(self, user: str) -> tuple[str, ...]:
        """Return the cache keys of the results of its setup, or of its variants' setups."""
        pairs = [(v.setup or self.setup, v.image or self.image) for v in self.variants]
        pairs = pairs or [(self.setup, self.image)]
        return tuple(setup.cache_key(user, image) for setup, image in pairs if setup and image)

    @property
    def count(self) -> int:
        """How many jobs the spec stands for."""
        return len(self.array) if isinstance(self.array, tuple) else self.array or 1

    def filled(self, element: arrays.Element) -> Self:
        """Return the spec of the array's job that has these parameters."""
        filled: Self = fill_spec(self, element)
        return filled

    def shape(self, submitted_at: float = 0, user: str = ADMIN) -> Shape:
        """Return the job's shape. A deadline that is a duration counts from `submitted_at`."""
        if not self.variants:
            return self._shape(submitted_at, user)
        return combine_variants(
            tuple(
                self._as_variant(v)._shape(submitted_at, user, v.name, v.speed)
                for v in self.variants
            )
        )

    def _shape(
        self, at: float, user: str, variant: str = DEFAULT_VARIANT, speed: float = 1
    ) -> Shape:
        deadline = self.deadline
        if isinstance(deadline, datetime):
            deadline = deadline.timestamp()
        elif deadline is not None:
            deadline = at + deadline
        expected = self.expected_runtime
        if expected and deadline is None:  # Jobs that are nearly the same are planned together.
            expected = float(f"{expected:.2g}")
        return _shared_shape(
            millicpus=math.ceil(round(self.resources.cpus * MILLICPUS, 6)),
            memory=self.resources.memory,
            disk=self.resources.disk,
            arch=self.resources.arch,
            gpu=self.resources.gpu.need(),
            has_image=self.has_image,
            has_setup=self.setup is not None,
            outlasts_cancel=self.outlasts_cancel,
            pools=tuple(sorted(self.requires.pools)),
            labels=tuple(sorted(self.requires.labels.items())),
            spot=self.spot,
            app=self.app,
            max_runtime=self.max_runtime,
            extra_grace=max(0, self.grace - USUAL_GRACE),
            gpu_idle_timeout=self.gpu_idle_timeout,
            checkpoint_interval=self.checkpoint.every if self.checkpoint else None,
            array_limit=ArrayLimit(self.max_running * self.nodes) if self.max_running else None,
            input_schemes=tuple(sorted({each.scheme for each in self.all_inputs if each.scheme})),
            volumes=tuple(sorted(self.volumes)),
            cpu_flags=tuple(sorted(self.requires.cpu_flags)),
            user=user,
            beta=self.beta,
            interruptible=self.is_interruptible,
            urgent=self.urgent,
            is_interactive=self.is_attended or self.stdin,
            expected_runtime=expected,
            deadline=deadline,
            optimize_time=self.optimize == "time",
            replicas=self.replicas.replication() if self.replicas else None,
            right_size=False if self._hides_failures else self.right_size,
            step=self._step(),
            nodes=self.nodes,
            variant=variant,
            speed=speed,
        )

    @property
    def _hides_failures(self) -> bool:
        """Whether the job could succeed although a part of it has failed for lack of memory."""
        return self.tolerate_oom or any(step.ignore_error for step in self.steps)

    def _step(self) -> str:
        """Return the label `step`, or for a right-sized job with no app a digest of its program."""
        step = self.labels.get(STEP_LABEL, "") if self.app or self.right_size else ""
        if step or self.app or not self.right_size:
            return step
        programs = [(each.image, each.command) for each in self.programs()]
        return hashlib.sha256(json.dumps(programs).encode()).hexdigest()[:16]

    @classmethod
    def from_stored(cls, text: str) -> Self:
        """Parse what `stored` returned.

        The checks of the whole job are skipped, since they passed at its submission and may be
        slow.
        """
        return cls.model_validate_json(text, context=_STORED)

    def stored(self) -> str:
        """Return JSON that validates to the same spec, less its array, which is stored by job."""
        return self.model_dump_json(exclude_unset=True, exclude={"array"} if self.array else None)


class JobChange(Section):
    """What can be changed after submission."""

    priority: Priority
