"""Job arrays: one spec that stands for many jobs, each with its own values for placeholders."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from dispatcher import cancellation

Element = Mapping[str, str]
"""One job's parameters, with its `index`."""

Array = int | Sequence[Element]

MAX_JOBS = 100_000
"""The most jobs in one submission, and so in one array."""
MOST_PARAMETERS = 1000
"""The most parameters that one job of an array may have."""

BRACES = '"{{"'
"""The placeholder name that stands for two literal opening braces."""

_PLACEHOLDER = re.compile(r'\{\{ *("\{\{"|[^{} ](?:[^{}]{0,254}[^{} ])?) *\}\}')
_NAME = re.compile(r"[^\W\d][\w .-]*")
"""What counts as a placeholder's name even if no parameter has it.

Braces around any other text are left alone, as Go's templates need, unless that text names a
parameter.
"""


def elements(array: Array) -> list[Element]:
    """Return the parameters of each of the array's jobs."""
    if isinstance(array, int):
        return [{"index": str(index)} for index in range(array)]
    return [{**parameters, "index": str(index)} for index, parameters in enumerate(array)]


def first_element(array: Array) -> Element:
    """Return the parameters of the array's first job, without building the others."""
    return elements(1 if isinstance(array, int) else array[:1])[0]


def describe(element: Element) -> str:
    """Return a job's parameters, without its index, as in `lr=0.1 note='a b'`."""
    pairs = ((name, value) for name, value in element.items() if name != "index")
    return " ".join(f"{_word(name)}={_word(value)}" for name, value in pairs)


def _word(text: str) -> str:
    return text if text.isalnum() else shlex.quote(text)


def _value(match: re.Match[str], element: Element) -> str:
    return "{{" if match[1] == BRACES else element.get(match[1], match[0])


def fill(text: str, element: Element) -> str:
    """Return the text with its placeholders filled in from the element.

    That takes one pass, so a value that looks like a placeholder stays as it is.
    """
    cancellation.check()  # Every loop over an array's jobs comes here.
    return _PLACEHOLDER.sub(lambda match: _value(match, element), text) if "{{" in text else text


def fill_with(text: str, value: str) -> str:
    """Return the text with that one value in place of every placeholder."""
    return _PLACEHOLDER.sub(lambda match: "{{" if match[1] == BRACES else value, text)


def braced_in(texts: Iterable[str]) -> set[str]:
    """Return all that the texts have in double braces, and that a parameter could fill in."""
    return {name for text in texts if "{{" in text for name in _PLACEHOLDER.findall(text)}


def is_name(braced: str) -> bool:
    """Return whether this text in double braces is a placeholder even if no parameter has it."""
    return bool(_NAME.fullmatch(braced))


def names_in(texts: Iterable[str], parameters: Element) -> set[str]:
    """Return the names of the placeholders in the texts."""
    return {name for name in braced_in(texts) if name in parameters or is_name(name)}


def longest_values(array: Array, texts: Iterable[str]) -> Element:
    """Return the longest value that any job of the array has for each placeholder in the texts.

    Raise `ValueError` if some job has no value for one.
    """
    size = array if isinstance(array, int) else len(array)
    longest = {"index": str(size - 1)}
    for name in sorted(names_in(texts, first_element(array)) - {"index"}):
        values = [None] if isinstance(array, int) else [each.get(name) for each in array]
        if None in values:
            raise ValueError(
                f"array: item {values.index(None)} has no value for {{{{{name}}}}}; "
                f"give each one, as in array: [{{{name}: a}}, {{{name}: b}}], "
                f"or write {{{{{BRACES}}}}} for plain braces"
            )
        longest[name] = max(map(str, values), key=lambda value: len(value.encode()))
    return longest


def filled_size(text: str, element: Element) -> int:
    """Return the bytes that `fill` would give, without building a text that may be huge."""
    matches = _PLACEHOLDER.finditer(text)
    added = (len(_value(match, element).encode()) - len(match[0].encode()) for match in matches)
    return len(text.encode()) + sum(added)
