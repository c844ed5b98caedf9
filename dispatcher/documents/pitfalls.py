"""Refuses a job that could run, but would not do what its user intends.

These rules apply only to new submissions, so that a job which is already stored stays readable.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from dispatcher import cancellation
from dispatcher.documents.allowance import Allowance
from dispatcher.model import arrays
from dispatcher.model.data import Output, bare
from dispatcher.model.spec import JobSpec
from dispatcher.model.spec_checks import MAX_CONTENT_BYTES
from dispatcher.model.units import quote

_CHECKS_PER_ITEM = 50
"""The cost to the allowance of validating one job of an array."""
_CHECKS_PER_TEXT = 10
"""The further cost of each of that job's paths and labels."""

_NEVER_FILLED = ("app", "image", "requires", "resources", "max_runtime", "priority")


def placeholder_out_of_place(job: Any) -> str | None:
    """Return a message if an array has a placeholder in a key where none is filled in.

    This takes the job before validation, since such a value may not even be valid.
    """
    if not isinstance(job, dict) or "array" not in map(str.lower, map(str, job)):
        return None
    for key, value in job.items():
        if not _is_filled(str(key).lower(), value):
            return (
                f"{key}: a placeholder is not filled in here, since the jobs of an array are "
                "planned as one; submit a list of jobs instead"
            )
    return None


def _is_filled(key: str, value: Any) -> bool:
    """Return False if the value has a placeholder that will not be filled in under this key."""
    if key in ("variants", "steps") and isinstance(value, list):
        parts = (item for each in value if isinstance(each, dict) for item in each.items())
        return all(_is_filled(str(name).lower(), each) for name, each in parts)
    return key not in _NEVER_FILLED or not any("{{" in text for text in _texts(value))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, str):
        yield value


def check(spec: JobSpec, allowance: Allowance) -> None:
    """Raise `ValueError` if a valid spec has a pitfall.

    That is a `~` in a path, `max_running` with no array, or array items that are invalid once
    filled in or that write the same URL.
    """
    if spec.max_running and not spec.array:
        raise ValueError("max_running limits the jobs of an array; add an array, or remove it")
    if not (spec.array or spec.has_data):
        return
    if home := next((path for path in spec.paths() if path.split("/")[0] == "~"), None):
        raise ValueError(f"no shell expands the ~ in {quote(home)}; write the path in full")
    if spec.array:
        _check_filled(spec, spec.array, allowance)
        for output in spec.outputs:
            _check_distinct_urls(output, spec.array)


def _check_filled(spec: JobSpec, array: arrays.Array, allowance: Allowance) -> None:
    if keys := [key for key in spec.labels if "{{" in key]:
        raise ValueError(f"labels: a placeholder is filled in only in a value, not in {keys[0]}")
    contents = [each.content for each in spec.inputs if each.content]
    longest = arrays.longest_values(array, contents)
    if sum(arrays.filled_size(content, longest) for content in contents) > MAX_CONTENT_BYTES:
        raise ValueError("inputs may hold 1 MiB of content together, once it is filled in")
    taken = (text for each in spec.inputs for text in (each.upload, each.job, each.output))
    arrays.longest_values(array, filter(None, taken))  # Raises if a placeholder has no value.
    workdirs = filter(None, [spec.workdir, *(step.workdir for step in spec.steps)])
    prefixes = [each.path_prefix for each in spec.outputs if each.path_prefix]
    texts = [*spec.paths(), *workdirs, *prefixes, *spec.labels.values()]
    if not any("{{" in text for text in texts):
        return
    used = arrays.longest_values(array, texts)
    elements = arrays.elements(array)
    if not arrays.names_in(texts, elements[0]) - {"index"}:
        elements = [elements[0], elements[-1]]
    distinct = {tuple(map(each.get, used)): each for each in elements}.values()
    others = len(spec.steps) + len(spec.after) + len(spec.after_any) + len(spec.requires.labels)
    allowance.check(len(distinct) * (_CHECKS_PER_ITEM + _CHECKS_PER_TEXT * (len(texts) + others)))
    if sum(arrays.filled_size(text, used) for text in texts) > MAX_CONTENT_BYTES:
        raise ValueError("its paths and labels are over 1 MiB together, once they are filled in")
    # Only these keys can be made invalid by a value, and validating them alone is much quicker.
    slim = _without_commands(spec)
    for element in distinct:
        cancellation.check()
        try:
            JobSpec.model_validate_json(slim.filled(element).stored())
        except ValidationError as error:
            why = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(f"array: in item {element['index']}, {why}") from None


def _without_commands(spec: JobSpec) -> JobSpec:
    """Return the spec without its commands, variables, variants, and inputs' sources."""
    plain = {"command": ("true",), "env": {}}
    inline = dict.fromkeys(("url", "upload", "job", "output")) | {"content": ""}
    inputs = [each.model_copy(update=inline) for each in spec.inputs]
    return spec.model_copy(
        update={
            **plain,
            "command": () if spec.steps else plain["command"],
            "image": spec.image or next((each.image for each in spec.variants), None),
            "variants": (),
            "project": None,
            "steps": tuple(step.model_copy(update=plain) for step in spec.steps),
            "inputs": tuple(inputs),
        }
    )


def _check_distinct_urls(output: Output, array: arrays.Array) -> None:
    """Raise `ValueError` if two items of the array would write the same URL.

    Items may share a directory, since each may give its files names of its own.
    """
    is_directory = output.path.endswith("/") or output.is_pattern
    if not output.url or output.overwrite or (is_directory and output.url.endswith("/")):
        return
    name = bare(output.path).rpartition("/")[2] if output.url.endswith("/") else ""
    if "index" in arrays.names_in([f"{output.url}{name}"], {}):
        return
    first_at: dict[str, str] = {}
    for element in arrays.elements(array):
        url = arrays.fill(f"{output.url}{name}", element)
        first = first_at.setdefault(url, element["index"])
        if first != element["index"]:
            raise ValueError(
                f"outputs: items {first} and {element['index']} of the array would both write "
                f"{url}; put a placeholder such as {{{{index}}}} in its url"
            )
