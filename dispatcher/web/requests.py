"""Reads the parts of a request: its query, its body, and the job that it names."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar, get_origin

from aiohttp import web
from pydantic import BeforeValidator

from dispatcher.documents.parse import MAX_BYTES
from dispatcher.documents.validate import Invalid, validate
from dispatcher.loop import Loop
from dispatcher.model import fields
from dispatcher.model.fields import Section
from dispatcher.model.states import JobState
from dispatcher.model.units import quote
from dispatcher.store.history import JobRecord, Selection
from dispatcher.web.problems import Problem, body_too_large

Q = TypeVar("Q", bound=Section)

LOOP = web.AppKey("loop", Loop)


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{quote(text)} has no value; write KEY=VALUE")
    return key, value


_CommaSeparated = BeforeValidator(lambda texts: [w for text in texts for w in text.split(",")])


class SelectionQuery(Section):
    id: Annotated[tuple[fields.Text, ...], _CommaSeparated] = ()
    state: Annotated[tuple[Annotated[JobState, fields.Lowercase], ...], _CommaSeparated] = ()
    label: tuple[Annotated[tuple[str, str], fields.scalar(_label)], ...] = ()
    app: fields.Text | None = None
    submission: fields.Text | None = None

    def selection(self) -> Selection:
        return Selection(self.id, self.state, self.app, self.submission, self.label)


def read_query(request: web.Request, model: type[Q]) -> Q:
    """An empty parameter counts as not given, and an unknown one is refused."""
    given: dict[str, Any] = {}
    for key, value in request.query.items():
        field = model.model_fields.get(fields.canonical_key(key))
        if value and field and get_origin(field.annotation) is tuple:
            given.setdefault(key, []).append(value)
        elif value:
            given[key] = value
    return validate(model, given)


def read_strict_selection(request: web.Request, more_ids: Sequence[str] = ()) -> Selection:
    """For a route that changes things, where selecting too much by mistake would do harm."""
    selection = read_query(request, SelectionQuery).selection()
    selection = replace(selection, ids=(*selection.ids, *more_ids))
    if selection == Selection():
        raise Invalid("select the jobs by id, submission, label, app or state")
    if empty := [key for key, value in request.query.items() if not value]:
        raise Invalid(f"{empty[0]} is empty, which would select more than is meant; fill it in")
    return selection


async def read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_BYTES:
        raise body_too_large()
    return await request.read()


async def read_job(request: web.Request) -> JobRecord:
    id = request.match_info["id"]
    if job := await asyncio.to_thread(request.app[LOOP].history.job, id):
        return job
    raise Problem(404, "not_found", f"there is no job {quote(id)}")
