"""Generates JSON Schemas from the models that validate the same documents."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from dispatcher.model.fields import DURATION_EXAMPLE, SIZE_EXAMPLE
from dispatcher.model.units import format_duration, format_size

DIALECT = GenerateJsonSchema.schema_dialect

_KEYWORDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


@cache
def _own_docstrings(cls: type) -> dict[str, str]:
    try:
        source = textwrap.dedent(inspect.getsource(cls))
        body = ast.parse(source).body[0].body  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError):  # A class that was made at run time has no source.
        return {}
    found = {}
    for pair in pairwise(body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return the docstring of each of the model's keys that has one.

    pydantic's `use_attribute_docstrings` would parse the source at import, and slow every start.
    """
    bases = [base for base in reversed(model.__mro__) if base not in BaseModel.__mro__]
    return {key: text for base in bases for key, text in _own_docstrings(base).items()}


def _examples(schema: dict[str, Any]) -> list[Any]:
    nested = [example for each in schema.get("anyOf", ()) for example in _examples(each)]
    return [*schema.get("examples", ()), *nested]


def _with_unit(amount: float, examples: list[Any]) -> float | str:
    """Return a size or a duration as a user writes it, and any other number as it is."""
    if amount and SIZE_EXAMPLE in examples:
        return format_size(int(amount)).replace(" ", "").replace(",", "")
    return format_duration(amount) if DURATION_EXAMPLE in examples else amount


class PlainSchemaGenerator(GenerateJsonSchema):
    """A generator that describes each key, omits its title, and gives its default with a unit."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        made = super().model_schema(schema)
        described = descriptions(schema["cls"])
        for key, about in made.get("properties", {}).items():
            if key in described:
                about.setdefault("description", described[key])
            if type(about.get("default")) in (int, float):
                about["default"] = _with_unit(about["default"], _examples(about))
        return made

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        made = super().default_schema(schema)
        if not isinstance(made.get("default"), str | int | float):
            made.pop("default", None)
        return made

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        made = super().generate_inner(schema)
        # pydantic leaves a bound that follows a validator under its own name.
        return {_KEYWORDS.get(key, key): value for key, value in made.items()}


def definitions(models: Iterable[type[BaseModel]], place: str) -> tuple[dict[Any, Any], Any]:
    """Return a reference to each model's schema, and the schemas to put at the pointer `place`."""
    references, found = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template=f"{place}/{{model}}",
        schema_generator=PlainSchemaGenerator,
    )
    return {model: each for (model, _), each in references.items()}, found["$defs"]


def one_or_list(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a schema that accepts one such value, or a non-empty list of them."""
    return {"anyOf": [schema, {"type": "array", "items": schema, "minItems": 1}]}
