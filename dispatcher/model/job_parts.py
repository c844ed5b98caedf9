"""What follows from a job's keys: its variants, its programs, and the data that it names."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from pydantic import (
    ValidationError,
)

from dispatcher.model import arrays, data
from dispatcher.model.job_keys import JobKeys, Variant
from dispatcher.model.rules import Build
from dispatcher.model.shape import DEFAULT_VARIANT
from dispatcher.model.steps import Step
from dispatcher.model.urls import Place, parse_url

GRACE_TO_SAVE = 60.0
"""The `stop_grace` of a job that has a checkpoint, unless it gives its own."""

LONGEST_GRACE = 3600.0
"""The cap on `stop_grace`. A job that ignores TERM outlasts a cancellation by all of it."""

_PLAIN_STEP = Step()


def deep_merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` merged into it, recursing where both have a mapping."""
    return base | {
        key: deep_merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


class JobParts(JobKeys):
    """A job's keys, with what they imply. Nothing here needs them to have been checked."""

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
