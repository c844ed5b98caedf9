"""The JSON Schemas of the files that users write, for their editors."""

import contextlib
from importlib.metadata import entry_points
from typing import Any

from dispatcher.config.keys import ConfigFile, PoolSection
from dispatcher.config.tes import JobKeys
from dispatcher.documents.schemas import DIALECT, definitions, descriptions, one_or_list
from dispatcher.model.spec import JobSpec


def job_schema() -> dict[str, Any]:
    """Return the JSON Schema of a job file, which holds one job or a list of jobs."""
    references, found = definitions([JobSpec], "#/$defs")
    about = {"$schema": DIALECT, "title": "dispatcher jobs"}
    return {**about, **one_or_list(references[JobSpec]), "$defs": found}


def config_schema() -> dict[str, Any]:
    """Return the JSON Schema of the config, including the options of each installed driver."""
    options = {}
    for driver in entry_points(group="dispatcher.drivers"):
        with contextlib.suppress(ImportError):
            options[driver.name] = driver.load().Options
    references, found = definitions([ConfigFile, *options.values()], "#/$defs")
    found[PoolSection.__name__]["allOf"] = [
        {
            "if": {"properties": {"driver": {"const": name}}},
            "then": {"properties": {"options": references[model]}},
        }
        for name, model in sorted(options.items())
    ]
    for key, schema in found[JobKeys.__name__]["properties"].items():
        schema["description"] = descriptions(JobSpec)[key]
    about = {"$schema": DIALECT, "title": "dispatcher config"}
    return {**about, **references[ConfigFile], "$defs": found}
