import pytest

from dispatcher.model.versions import check_range, meets


@pytest.mark.parametrize(
    ("version", "wanted", "expected"),
    [
        ("12.10", "12.9", True),
        ("12.9", "12.10", False),
        ("12", "12.0", True),
        ("535.104.05", "535", True),
        ("535.104.05", "<=535", True),
        ("535.104.05", ">535", False),
        ("535.104.05", "535.104.6", False),
        ("8.6", ">=8.0,<9", True),
        ("9.0", ">=8.0, <9", False),
        ("12.4", "==12", True),
        ("12.4", "!=12.4", False),
    ],
)
def test_versions_compare_part_by_part(version, wanted, expected):
    assert meets(version, wanted) is expected


@pytest.mark.parametrize("text", ["", "twelve", "12.", "12,2", ">=", "~12", "12.x"])
def test_what_is_not_a_range_is_refused(text):
    with pytest.raises(ValueError, match="not a version or a range"):
        check_range(text)


@pytest.mark.parametrize("text", [">=9,<8", ">8,<9", "<0", "==12.4,!=12", ">8.1,<8.2"])
def test_a_range_that_no_version_meets_is_refused(text):
    with pytest.raises(ValueError, match="no version is within"):
        check_range(text)


@pytest.mark.parametrize("text", ["<8", ">8,<10", ">8.1,<=8.2", ">=8.0.1,!=8.0", ">8.1.1,<8.2"])
def test_a_narrow_range_is_accepted(text):
    assert check_range(text) == text
