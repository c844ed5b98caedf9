"""docs/internals/policy.md lists the constants that the planner and the estimates really have."""

import re

from tests.support.system import ROOT


def test_the_page_lists_every_constant_and_no_other():
    files = [*ROOT.glob("dispatcher/planner/**/*.py"), *ROOT.glob("dispatcher/estimate/*.py")]
    number = r'(?m)^([A-Z_]+) = (?:\d|math\.|\{"\w+": \d)'
    defined = {name for file in files for name in re.findall(number, file.read_text())}
    tables = (ROOT / "docs/internals/policy.md").read_text().partition("## The constants")[2]
    first_cells = "".join(re.findall(r"(?m)^\| ([^|]+) \|", tables))

    assert set(re.findall(r"`([A-Z_]+)`", first_cells)) == defined != set()
