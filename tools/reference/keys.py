"""Lists the keys of a JSON Schema in a page, each with its type, default and description.

A template places keys with a line such as `{{keys pools.NAME: driver options}}`, or with `*` for
all below that prefix. A key brings along the keys below it, except those that another line places.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dispatcher.model import fields
from tools.reference.markdown import Incomplete, series, wrapped

Schema = dict[str, Any]

_PLACEMENT = re.compile(r"^\{\{keys ?(\S*): (.+)\}\}$", re.MULTILINE)

_BY_EXAMPLE = {
    fields.SIZE_EXAMPLE: "size",
    fields.DURATION_EXAMPLE: "duration",
    fields.VERSION_EXAMPLE: "version",
    fields.RANGE_EXAMPLE: "version range",
}
_BY_FORMAT = {"path": "path", "date-time": "time"}
_BY_TYPE = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}

_PLACEHOLDERS = {"registries": "HOST", "traffic.prices": "CLOUD"}
"""What stands for the names in a mapping of sections, where that is not NAME."""

_REPEATS = {
    "variants[].setup",
    "variants[].resources",
    "variants[].requires",
    "tes.rules[].defaults",
    "tes.rules[].set",
}
"""The sections whose keys are a job's own, and so are only named and not described again."""


@dataclass(frozen=True, slots=True)
class Key:
    """One key of a document. `path` leads to it from the top, as in `pools.NAME.driver`."""

    path: str
    facts: str
    """The key's type, and its default or that it is required."""
    description: str


def _forms(schema: Schema, definitions: Schema) -> list[Schema]:
    """Return the alternatives that a schema admits, with references followed and without null."""
    if "$ref" in schema:
        return _forms(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        shared = {key: value for key, value in schema.items() if key != "anyOf"}
        forms = [form for each in schema["anyOf"] for form in _forms(each, definitions)]
        return [shared | form for form in forms]
    return [] if schema.get("type") == "null" else [schema]


def _range(form: Schema) -> str:
    low, high = form.get("minimum"), form.get("maximum")
    if high is None:
        return f" from {low:,}" if low else ""
    return f" up to {high:,}" if low is None else f" from {low:,} to {high:,}"


def _kinds(form: Schema, definitions: Schema) -> list[str]:
    """Return a user's words for one alternative. An enumeration gives each of its values."""
    if "enum" in form or "const" in form:
        return [f"`{value}`" for value in form.get("enum") or [form["const"]]]
    if form.get("examples"):
        return [_BY_EXAMPLE[form["examples"][0]]]
    if form.get("format") in _BY_FORMAT:
        return [_BY_FORMAT[form["format"]]]
    match form["type"]:
        case "array":
            choices = [
                c for item in _forms(form["items"], definitions) for c in item.get("enum", ())
            ]
            if choices:
                return [f"list of {series([f'`{each}`' for each in choices], 'or')}"]
            return ["list"]
        case "object":
            return ["section" if "properties" in form else "mapping"]
        case "integer" | "number":
            return [form["type"] + _range(form)]
        case list():
            return ["text"]
    return [_BY_TYPE[form["type"]]]


def _type(forms: list[Schema], definitions: Schema) -> str:
    # A single item is short for a list of one, which the pages say once.
    items = [item for form in forms for item in _forms(form.get("items", {}), definitions) if item]
    implied = {kind for item in items for kind in _kinds(item, definitions)}
    found = [kind for form in forms for kind in _kinds(form, definitions)]
    kinds = [kind for kind in dict.fromkeys(found) if kind not in implied]
    if any(kind.startswith("`") for kind in kinds) and "text" in kinds:
        kinds.remove("text")  # A number or a word may be quoted.
    return series(kinds, "or")


def _facts(schema: Schema, is_required: bool, definitions: Schema) -> str:
    kind = _type(_forms(schema, definitions), definitions)
    default = schema.get("default", "")
    if is_required:
        return f"{kind}; required"
    if default == "":
        return kind
    if isinstance(default, float) and default.is_integer():
        default = int(default)
    return f"{kind}; default `{default if isinstance(default, str) else json.dumps(default)}`"


def _sections(schema: Schema, path: str, definitions: Schema) -> list[tuple[str, Schema]]:
    """Return each section that a key may hold, after the path of that section."""
    found: list[tuple[str, Schema]] = []
    for form in _forms(schema, definitions):
        if "items" in form and (listed := _sections(form["items"], f"{path}[]", definitions)):
            return listed
        if "properties" in form:
            found.append((path, form))
        elif isinstance(values := form.get("additionalProperties"), dict):
            found += _sections(values, f"{path}.{_PLACEHOLDERS.get(path, 'NAME')}", definitions)
    return found


def keys_of(section: Schema, definitions: Schema, prefix: str = "") -> Iterator[Key]:
    """Yield every key of a section, each before the keys below it."""
    for name, schema in section["properties"].items():
        path = f"{prefix}.{name}" if prefix else name
        if not (description := schema.get("description")):
            raise Incomplete(f"The key {path} has no description; give its field a docstring.")
        below = _sections(schema, path, definitions)
        if path in _REPEATS:
            names = [f"`{key}`" for _, each in below for key in each["properties"]]
            description += f" It takes {series(names, 'and')}."
            below = []
        facts = _facts(schema, name in section.get("required", ()), definitions)
        yield Key(path, facts, description)
        for its_path, each in below:
            # Of sections that are alternatives, none has a key that is always required.
            relaxed = {"required": ()} if len(below) > 1 else {}
            yield from keys_of(each | relaxed, definitions, its_path)


def _is_within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith((f"{ancestor}.", f"{ancestor}["))


def _claims(placement: re.Match[str]) -> list[str]:
    prefix, names = placement.groups()
    return [f"{prefix}.{name}" if prefix else name for name in names.split()]


def _claim_of(path: str, claims: list[str]) -> str:
    """Return the most specific claim that covers a key."""
    covering = [
        claim
        for claim in claims
        if (path.startswith(claim[:-1]) if claim.endswith("*") else _is_within(path, claim))
    ]
    if not covering:
        raise Incomplete(f"The key {path} has no place; add it in tools/reference/templates.")
    return max(covering, key=lambda claim: len(claim.removesuffix("*")))


def with_keys(template: str, keys: list[Key]) -> str:
    """Return the template with each placement replaced by its keys, each of which appears once."""
    claims = [claim for placement in _PLACEMENT.finditer(template) for claim in _claims(placement)]
    placed: dict[str, list[Key]] = {claim: [] for claim in claims}
    for key in keys:
        placed[_claim_of(key.path, claims)].append(key)
    for claim, its_keys in placed.items():
        if not its_keys or claims.count(claim) > 1:
            raise Incomplete(f"A template places {claim} twice, or there is no such key.")

    def listing(placement: re.Match[str]) -> str:
        items = []
        for key in (key for claim in _claims(placement) for key in placed[claim]):
            name = key.path.removeprefix(f"{placement[1]}.")
            items.append(wrapped(f"**`{name}`** ({key.facts}). {key.description}", bullet=True))
        return "\n".join(items)

    return _PLACEMENT.sub(listing, template)
