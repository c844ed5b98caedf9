"""An array: one spec that stands for many jobs, each with its own values for the placeholders."""

import re
from collections.abc import Iterable, Mapping, Sequence

Element = Mapping[str, str]
"""One job's parameters, with its `index`."""

_PLACEHOLDER = re.compile(r"\{\{ *([A-Za-z_]\w*) *\}\}")


def elements(array: int | Sequence[Element]) -> list[Element]:
    if isinstance(array, int):
        return [{"index": str(index)} for index in range(array)]
    return [{**parameters, "index": str(index)} for index, parameters in enumerate(array)]


def fill(text: str, element: Element) -> str:
    """In one pass, so a value that looks like a placeholder stays as it is."""
    return _PLACEHOLDER.sub(lambda match: element[match[1]], text) if "{{" in text else text


def longest_values(array: int | Sequence[Element], texts: Iterable[str]) -> Element:
    """For each placeholder in the texts. Raises `ValueError` if some job has no value for one."""
    size = array if isinstance(array, int) else len(array)
    longest = {"index": str(size - 1)}
    for name in sorted({name for text in texts for name in _PLACEHOLDER.findall(text)} - {"index"}):
        values = [None] if isinstance(array, int) else [each.get(name) for each in array]
        if None in values:
            raise ValueError(
                f"array: item {values.index(None)} has no value for {{{{{name}}}}}; "
                f"give each one, as in array: [{{{name}: a}}, {{{name}: b}}]"
            )
        longest[name] = max(map(str, values), key=lambda value: len(value.encode()))
    return longest


def filled_size(text: str, element: Element) -> int:
    """In bytes, without building what may be huge."""
    added = (len(element[m[1]].encode()) - len(m[0]) for m in _PLACEHOLDER.finditer(text))
    return len(text.encode()) + sum(added)
