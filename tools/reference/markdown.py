"""What the generated pages share: wrapping, and the error for a gap in them."""

import re
import textwrap

_WIDTH = 110
_UNBROKEN = re.compile(r"`[^`]*`|\[[^]]*\]\(")


class Incomplete(Exception):
    """The code has a key, an option or a command that a page could not describe."""


def wrapped(text: str, bullet: bool = False) -> str:
    """Return a paragraph or a list item, wrapped so that no line breaks inside code or a link."""
    joined = _UNBROKEN.sub(lambda span: span[0].replace(" ", "\0"), " ".join(text.split()))
    lines = textwrap.fill(
        joined,
        _WIDTH,
        initial_indent="- " if bullet else "",
        subsequent_indent="  " if bullet else "",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace("\0", " ")


def series(items: list[str], conjunction: str) -> str:
    """Return the items as in `a, b or c`."""
    *others, last = items
    return f"{', '.join(others)} {conjunction} {last}" if others else last
