"""`schema`: the JSON Schemas of the config and of jobs, and the API's OpenAPI document."""

import enum
from typing import Annotated

import typer

from dispatcher.cli.output import AsJson, print_json


class Kind(enum.StrEnum):
    """The documents that `schema` can print."""

    CONFIG = "config"
    JOB = "job"
    API = "api"


def schema(
    kind: Annotated[
        Kind,
        typer.Argument(
            case_sensitive=False, metavar="config|job|api", help="The document to print."
        ),
    ],
    _: AsJson = True,
) -> None:
    """Print the JSON Schema of the config or of a job file, or the API's OpenAPI document."""
    from dispatcher.cli import json_schemas
    from dispatcher.web.app import openapi

    match kind:
        case Kind.CONFIG:
            print_json(json_schemas.config_schema())
        case Kind.JOB:
            print_json(json_schemas.job_schema())
        case Kind.API:
            print_json(openapi())
