"""The field types that job specs and the config share.

Documents reach these with their scalars as text, spelt as the user wrote them.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PlainSerializer,
    model_validator,
)
from pydantic_core import PydanticKnownError

from dispatcher.model import units, versions
from dispatcher.model.keys import Null as Null
from dispatcher.model.keys import canonical_key as canonical_key

T = TypeVar("T")

# A JSON Schema has no type for these kinds of value, so its readers know each by its example.
SIZE_EXAMPLE = "16GiB"
DURATION_EXAMPLE = "1h30m"
VERSION_EXAMPLE = "12.2"
RANGE_EXAMPLE = ">=8.0,<9"

_MOST_KEYS = 1000
"""The most keys that a section may have. Each unknown key would be reported as its own error."""


def tidy_keys(data: Any, fields: Collection[str]) -> Any:
    """Return a mapping without its unset fields, and with `Max-Runtime` read as `max_runtime`.

    Raise `ValueError` if it has too many keys, or one field in two spellings.
    """
    if not isinstance(data, dict):
        return {} if isinstance(data, Null) else data
    if len(data) > _MOST_KEYS:
        raise ValueError(f"has {len(data):,} keys; check its indent")
    tidy = {}
    for key, value in data.items():
        name = key if key in fields else canonical_key(key)
        if name not in fields:
            tidy[key] = value
        elif name in tidy:
            raise ValueError(f"{name} is given twice, in different spellings; keep one")
        elif value is not None and not isinstance(value, Null):
            tidy[name] = value
    return tidy


class Section(BaseModel):
    """A mapping with fixed keys.

    A key's docstring is written for users: the JSON Schemas and the reference pages show it.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        return tidy_keys(data, cls.__pydantic_fields__)


def _text(value: object) -> str:
    if type(value) is str and value.isprintable():
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError(
            "must be a single value; put quotes around text that holds brackets or a colon"
        )
    text = str(value)
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("holds a NUL character or is not valid Unicode; remove that character")
    return text


Schema = dict[str, Any]


@dataclass(frozen=True, slots=True)
class JsonSchemaOverride:
    """An annotation that changes a field's JSON Schema to admit all that users may write there."""

    schema: Callable[[Schema], Schema]

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Schema:
        return self.schema(handler(core))


def or_as(*types: str) -> JsonSchemaOverride:
    """Return an annotation by which a field's JSON Schema also admits these JSON types."""
    return JsonSchemaOverride(
        lambda schema: {"anyOf": [schema, *({"type": each} for each in types)]}
    )


def _typed(*types: str, **about: Any) -> JsonSchemaOverride:
    return JsonSchemaOverride(lambda schema: schema | {"type": list(types), **about})


@dataclass(frozen=True, slots=True)
class _OneForList:
    """An annotation by which a list field takes a single value of this kind as a list of one."""

    kind: type

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        listing = BeforeValidator(lambda value: [value] if isinstance(value, self.kind) else value)
        return listing.__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Schema:
        several = handler(core)
        return {"anyOf": [several, several["items"]]}


@dataclass(frozen=True, slots=True)
class _OrUnlimited:
    """An annotation by which a field takes the word `unlimited` as None."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        word = BeforeValidator(lambda v: None if str(v).strip().lower() == "unlimited" else v)
        return word.__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Schema:
        return {"anyOf": [handler(core), {"const": "unlimited"}]}


@dataclass(frozen=True, slots=True)
class _AtMost:
    most: int

    def _check(self, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > self.most:
            context = {"field_type": "Dictionary", "max_length": self.most}
            raise PydanticKnownError("too_long", {**context, "actual_length": len(value)})
        return value

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return BeforeValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Schema:
        return handler(core) | {"maxProperties": self.most}


def at_most(most: int) -> _AtMost:
    """Return an annotation that limits a mapping's size.

    Unlike `max_length`, it is checked before an error is built for each item.
    """
    return _AtMost(most)


def scalar(parse: Callable[[str], T]) -> BeforeValidator:
    """Return a validator that reads a single value as text, and passes that to `parse`."""
    return BeforeValidator(lambda value: parse(_text(value)))


def matching(pattern: str, expectation: str) -> AfterValidator:
    """Return a validator that refuses text unlike the pattern, saying it "is not `expectation`"."""
    compiled = re.compile(pattern)

    def check(text: str) -> str:
        if not compiled.fullmatch(text):
            raise ValueError(f"{units.quote(text)} is not {expectation}")
        return text

    return AfterValidator(check)


def _arch(text: str) -> str:
    spelling = text.strip().lower()
    return {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}.get(spelling, spelling)


Text = Annotated[str, BeforeValidator(_text), _typed("string", "number", "boolean")]
ShortText = Annotated[Text, Field(max_length=256)]
Name = Annotated[
    Text,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}",
        "a name; use up to 63 letters, digits, dots, dashes and underscores",
    ),
]
Lowercase = scalar(lambda text: text.strip().lower())
Whole = Annotated[int, scalar(str)]
Number = Annotated[float, scalar(str)]
# Written back with a unit, since a small bare number is refused.
Size = Annotated[
    int,
    scalar(units.parse_size),
    PlainSerializer(lambda size: f"{size}B", str, "json"),
    _typed("string", "integer", examples=[SIZE_EXAMPLE]),
]
Duration = Annotated[
    float, scalar(units.parse_duration), _typed("string", "number", examples=[DURATION_EXAMPLE])
]
Version = Annotated[
    str, scalar(versions.check_version), _typed("string", "number", examples=[VERSION_EXAMPLE])
]
VersionRange = Annotated[
    str, scalar(versions.check_range), _typed("string", "number", examples=[RANGE_EXAMPLE])
]
Arch = Annotated[Literal["amd64", "arm64"], scalar(_arch)]
Stack = Annotated[Literal["cuda", "rocm"], Lowercase]
LabelKey = Annotated[
    Text, matching(r"[^\s=,]{1,128}", "a label name; use up to 128 characters, no space, = or ,")
]
Labels = Annotated[dict[LabelKey, ShortText], at_most(64)]
OneOrMore = _OneForList(str)
Entries = _OneForList(dict)
OrUnlimited = _OrUnlimited()
