"""A job's `setup`: a command that installs on top of its image, once on each worker."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, FailFast, Field

from dispatcher.model import fields
from dispatcher.model.data import JobPath, bare
from dispatcher.model.fields import Section, Text
from dispatcher.model.urls import cache_key_of

USUAL_TIMEOUT = 3600.0
LONGEST_TIMEOUT = 86400.0


def _not_blank(command: str) -> str:
    if not command.strip():
        raise ValueError("is empty; give a command such as pip install -r requirements.txt")
    return command


class Setup(Section):
    """A shell command whose result the job starts from, and any files that it does not name."""

    run: Annotated[Text, Field(max_length=16_384), AfterValidator(_not_blank)]
    """The shell command. It runs as root, in the job's workdir."""
    files: Annotated[tuple[JobPath, ...], FailFast(), fields.OneOrMore, Field(max_length=256)] = ()
    """The files, folders or patterns that the command needs, besides those that it names. The setup
    runs again when one of them changes."""
    timeout: Annotated[fields.Duration, Field(gt=0, le=LONGEST_TIMEOUT)] = USUAL_TIMEOUT
    """How long the command may run."""

    def identity(self) -> list[Any]:
        """Return what counts in a reuse key. The files' contents count there as inputs."""
        return [self.run, sorted(set(map(bare, self.files)))]

    def cache_key(self, user: str, image: str) -> str:
        """Return the key under which a worker reports its latest result of this setup."""
        return cache_key_of(json.dumps(["setup", user, image, self.identity()]))


def _as_section(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("must be one shell command; join several with &&, or put each on a line")
    return {"run": value} if isinstance(value, str) else value


SetupField = Annotated[Setup, BeforeValidator(_as_section), fields.or_as("string")]
"""A `Setup`, for which a bare command is short."""
