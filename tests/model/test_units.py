import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher.model.units import (
    format_duration,
    format_size,
    format_time,
    parse_duration,
    parse_size,
)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[(text, 16 * 2**30) for text in ("16GiB", "16Gi", "16G", "16g", " 16 gib ")],
        ("16GB", 16 * 10**9),
        ("500 mb", 500 * 10**6),
        ("1.5GiB", 3 * 2**29),
        (".5T", 2**39),
        ("1111111110", 1111111110),
        ("2e9", 2 * 10**9),
        ("512B", 512),
        ("0", 0),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_small_bare_number_asks_for_its_unit():
    with pytest.raises(ValueError, match="add a unit, as in 16GiB"):
        parse_size("16")


@pytest.mark.parametrize("text", ["", "GiB", "-1G", "1,5G", "16 gigs", "1e99", "9" * 5000, "nan"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(ValueError, match=r"not a size|larger than any"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("2d", 172800), ("45", 45), ("1.5H", 5400), ("1 h 5 min", 3900)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "h", "1h30", "-5s", "1:30", "3 fortnights", "1e30", "inf"])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(ValueError, match=r"not a duration|over ten years"):
        parse_duration(text)


@given(st.integers(0, 2**50))
def test_a_written_size_reads_back_within_a_fifth_of_a_percent_or_a_mebibyte(size):
    text = format_size(size).replace(",", "").replace("bytes", "B")
    assert abs(parse_size(text) - size) <= max(size / 500, 2**20)


def test_written_forms():
    assert [format_size(size) for size in (2**34, 2 * 10**9, 32000 * 2**20)] == [
        "16 GiB",
        "2 GB",
        "32,000 MiB",
    ]
    assert [format_duration(s) for s in (0.26, 60, 5400, 90000)] == ["0.3s", "1m", "1h30m", "1d1h"]
    assert format_time(1.5) == "1970-01-01T00:00:01.500Z"
