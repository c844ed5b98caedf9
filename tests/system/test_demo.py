import re
import sys

from tests.support.system import ROOT, sh


def test_the_demo_says_where_each_job_ran_and_what_it_cost():
    output = sh(sys.executable, ROOT / "deploy/demo/demo.py")
    assert re.search(r"assemble +succeeded +0 +memory +w-\w+ .*\$0\.000", output)
    assert "The pretend bill is $0.0" in output
