"""Makes the OpenAPI document from the table of routes and the models."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

from dispatcher import __version__
from dispatcher.documents.schemas import definitions, one_or_list
from dispatcher.model.spec import JobSpec
from dispatcher.web.operations import OPERATIONS, Operation
from dispatcher.web.replies import Problem
from dispatcher.web.routes import Route

_ACTIONS = re.compile(r"\{action:(.*)\}")
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Sending the same body under it again gives the first reply, and no new jobs.",
    "schema": {"type": "string", "minLength": 1, "maxLength": 255},
}


def document(routes: Iterable[Route]) -> dict[str, Any]:
    """Of all routes but the dashboard's, and those of TES, which has a document of its own."""
    models = (m for each in OPERATIONS.values() for m in (each.reply, each.query, each.body) if m)
    references, schemas = definitions([Problem, *models], "#/components/schemas")
    queries = {
        each.query: schemas[each.query.__name__] for each in OPERATIONS.values() if each.query
    }
    paths: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for route in (route for route in routes if route.handler in OPERATIONS):
        operation = OPERATIONS[route.handler]
        query = queries[operation.query]["properties"] if operation.query else {}
        for path in _paths(route.path):
            paths[path][route.method.lower()] = {
                "operationId": "_".join(
                    [route.method.lower(), *re.findall(r"\w+", path.removeprefix("/api/v1"))]
                ),
                "summary": operation.summary,
                "description": f"For: {', '.join(sorted(route.roles)) or 'anyone'}.",
                "security": [{"token": []}] if route.roles else [],
                "parameters": [*_parameters(path, query), *[_KEY] * (operation.body is JobSpec)],
                **_body(operation, references),
                "responses": _responses(operation, references),
            }
    unused = {query.__name__ for query in queries}
    return {
        "openapi": "3.1.0",
        "info": {"title": "dispatcher", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": {name: each for name, each in schemas.items() if name not in unused},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _paths(pattern: str) -> list[str]:
    actions = _ACTIONS.search(pattern)
    return [_ACTIONS.sub(each, pattern) for each in actions[1].split("|")] if actions else [pattern]


def _parameters(path: str, query: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for name in re.findall(r"\{(\w+)\}", path):
        yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
    for name, schema in query.items():
        given = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
        yield {"name": name, "in": "query", "schema": given[0] if len(given) == 1 else schema}


def _body(operation: Operation, references: Mapping[Any, Any]) -> dict[str, Any]:
    if not operation.body:
        return {}
    schema = references[operation.body]
    content = {"schema": one_or_list(schema) if operation.body is JobSpec else schema}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def _responses(operation: Operation, references: Mapping[Any, Any]) -> dict[str, Any]:
    content: dict[str, Any] = {operation.media: {}} if operation.media else {}
    if operation.reply:
        content = {"application/json": {"schema": references[operation.reply]}} | content
    problem = {"content": {"application/problem+json": {"schema": references[Problem]}}}
    return {
        str(operation.status): {
            "description": HTTPStatus(operation.status).phrase,
            "content": content,
        },
        "4XX": {"description": "It is refused.", **problem},
        "503": {"description": "The store fails, or no daemon leads.", **problem},
    }
