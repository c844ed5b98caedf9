"""The config's rules for TES tasks, which give them what TES has no field for."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, create_model, model_validator

from dispatcher.model import fields
from dispatcher.model.fields import Entries, Section, Text
from dispatcher.model.job_parts import deep_merged
from dispatcher.model.spec import JobSpec

_SETTABLE = """app labels env keep_entrypoint resources requires spot priority retries max_runtime
    gpu_idle_timeout stop_grace tolerate_oom volumes secrets aws_role reuse variants
    expected_runtime deadline optimize beta replicas interruptible right_size"""
_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in JobSpec.model_fields.items()
    if name in _SETTABLE.split()
}
JobKeys: Any = create_model("JobKeys", __base__=Section, **_FIELDS)
"""A model of the job keys that a rule or a task's backend parameters may set."""

_ANY_TASK = {
    "image": "any",
    "steps": [{"command": ["any"]}],
    "outputs": [{"path": "any", "url": "/any"}],
}
"""A minimal job, to which a rule is applied to check that the result is valid."""

_Patterns = Annotated[tuple[Text, ...], fields.OneOrMore]


def _matches_any(patterns: Sequence[str], *texts: str) -> bool:
    """Return whether any of the texts matches any pattern. No patterns at all match everything."""
    return not patterns or any(fnmatchcase(text, each) for each in patterns for text in texts)


class Match(Section):
    """The tasks that a rule applies to. Each given key must match, by any of its values."""

    name: _Patterns = ()
    """Patterns with `*`, `?` or `[...]`, of which one must fit the task's name."""
    image: _Patterns = ()
    """Patterns of which one must fit the image of any of the task's executors."""
    tags: dict[Text, _Patterns] = Field(default_factory=dict)
    """For each tag that the task must have, patterns of which one must fit its value."""
    users: Annotated[tuple[fields.Name, ...], fields.OneOrMore] = ()
    """The users whose tasks the rule applies to."""

    def holds(self, name: str, images: Sequence[str], tags: Mapping[str, str], user: str) -> bool:
        """Return whether a task with this name, these images and tags, and this user matches."""
        return (
            _matches_any(self.name, name)
            and _matches_any(self.image, *images)
            and all(
                key in tags and _matches_any(each, tags[key]) for key, each in self.tags.items()
            )
            and _matches_any(self.users, user)
        )


class TaskRule(Section):
    """Job keys for the matching tasks: `defaults` yield to a task's own values, and `set` wins."""

    match: Match = Match()
    """The tasks that the rule applies to. Each key that is given must match. By default all tasks
    do."""
    defaults: JobKeys = JobKeys()
    """Job keys that the task's own fields, tags and backend parameters override."""
    set: JobKeys = JobKeys()
    """Job keys that override the task's own."""

    @model_validator(mode="after")
    def _makes_a_job(self) -> Self:
        defaults, forced = given(self.defaults), given(self.set)
        variants = [*defaults.get("variants", ()), *forced.get("variants", ())]
        if any("command" in variant for variant in variants):
            raise ValueError("a variant cannot replace a task's command; give it an image or env")
        job = _ANY_TASK | deep_merged(defaults, forced)
        job.pop("gpu_idle_timeout", None)  # It applies only to the tasks that have a GPU.
        try:
            JobSpec.model_validate(job)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return self


def given(keys: Section) -> dict[str, Any]:
    """Return only the keys that were set, in the form that they have in a job's document."""
    return keys.model_dump(mode="json", exclude_unset=True)


class TesSection(Section):
    """The rules that add job keys to TES tasks."""

    rules: Annotated[tuple[TaskRule, ...], Entries, Field(max_length=1000)] = ()
    """Rules that give tasks what TES has no field for. Every rule that matches applies, and a later
    one overrides an earlier one key by key."""
