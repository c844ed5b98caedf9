import csv
import io

import pytest

from dispatcher.model.spreadsheet import as_csv


def read_back(value):
    return list(csv.reader(io.StringIO(as_csv(["a"], [{"a": value}]), newline="")))[1][0]


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@A1", "\tx", "\rx", "  =1", "\n\xa0@A1", "\uff1d1"]
)
def test_no_text_becomes_a_formula(text):
    assert read_back(text).startswith("'")


def test_nor_does_it_where_a_semicolon_parts_cells():
    assert read_back("a;=1") == "a;'=1"


def test_other_text_is_kept_as_it_is():
    assert read_back('a-1, "b"=é') == 'a-1, "b"=é'
