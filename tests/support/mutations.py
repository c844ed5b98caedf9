"""Sound input, spoilt a little, since input that is wholly random fails at its first byte."""

import copy

from hypothesis import strategies as st

ODD_TEXT = [
    *"\0\t\r\n \"'#%&*,-./:;<=>?@[\\]{|}~\xa0\u0663\u2028\ufeff",
    *["", "0", "-0", "-1", "1e400", "1e-400", "9" * 30, "9" * 5000, "nan", "inf", "null", "true"],
    *["[]", "{}", "..", "://", "{{x}}", "%00", "\U0001f4a5"],
]
ODD_VALUES = [
    *[None, True, 0, -1, 1e-300, 2**31, 2**62 - 1, 2**64, 1e15, 1e308],
    *["", "\0", "../x", "x" * 5000, "<b>\u2028\U0001f4a5", [], {}],
]


@st.composite
def spoilt(draw, *texts):
    """One of the texts, with a few stretches replaced."""
    text = draw(st.sampled_from(texts))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.sampled_from([0, 1, 2, 4, 12]))
        text = text[:start] + draw(st.sampled_from(ODD_TEXT)) + text[end:]
    return text


def with_each_odd_value(document):
    """The document once for each place in it and each odd value."""
    places = document.items() if isinstance(document, dict) else enumerate(document)
    for key, sound in places:
        inner = with_each_odd_value(sound) if isinstance(sound, dict | list) else ()
        for value in (*ODD_VALUES, *inner):
            changed = copy.copy(document)
            changed[key] = value
            yield changed
