"""The job spec: what a user asks for."""

import hashlib
import json
import math
from datetime import datetime
from functools import lru_cache
from typing import Self

from pydantic import (
    ValidationInfo,
    model_validator,
)

from dispatcher.model import arrays, spec_checks
from dispatcher.model.array_expansion import fill_spec
from dispatcher.model.fields import Section
from dispatcher.model.job_keys import Priority
from dispatcher.model.job_parts import JobParts
from dispatcher.model.shape import DEFAULT_VARIANT, USUAL_GRACE, ArrayLimit, Shape, combine_variants
from dispatcher.model.units import MILLICPUS
from dispatcher.model.urls import cache_key_of
from dispatcher.model.users import ADMIN

MOST_CACHE_KEYS = 8
"""The most images and inputs of one job that the planner looks for in workers' caches."""


STEP_LABEL = "step"
"""The label by which right-sizing tells an app's jobs apart."""

_STORED = object()

_shared_shape = lru_cache(1024)(Shape)
"""A constructor that returns one object for equal shapes, which makes them quick to compare."""


class JobSpec(JobParts):
    """A job, or an array of jobs: what to run, on what data, and with which resources."""

    @model_validator(mode="after")
    def _check_consistency(self, info: ValidationInfo) -> Self:
        if info.context is not _STORED:
            spec_checks.check(self)
        return self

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
