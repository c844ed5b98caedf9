import re

import yaml

from tests.support.monitoring import PROMETHEUS, alert_rules
from tests.support.system import ROOT, need, sh


def test_promtool_shows_each_alert_firing_and_not_firing():
    sh(need("promtool"), "test", "rules", PROMETHEUS / "alerts.test.yml")

    cases = yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {(check["alertname"], bool(check["exp_alerts"])) for check in checks} == {
        (rule["alert"], firing) for rule in alert_rules() for firing in (True, False)
    }


def test_each_alert_links_to_a_section_of_the_runbook_and_is_in_the_manual():
    headings = re.findall(
        r"^#+ (.+)", (ROOT / "docs/operators/runbook.md").read_text(), re.MULTILINE
    )
    sections = {
        f"docs/operators/runbook.md#{heading.lower().replace(' ', '-')}" for heading in headings
    }
    rows = re.findall(
        r"\[`(\w+)`]\((\S+)\) \| (\w+)", (ROOT / "docs/operators/monitoring.md").read_text()
    )
    shipped = {
        rule["alert"]: (rule["annotations"]["runbook"], rule["labels"]["severity"])
        for rule in alert_rules()
    }

    assert {link for link, _ in shipped.values()} <= sections
    assert shipped == {
        f"Dispatcher{name}": (f"docs/operators/{link}", level) for name, link, level in rows
    }


def test_the_waiting_reasons_that_alerts_name_are_ones_that_the_daemon_gives():
    source = "".join(
        path.read_text()
        for layer in ("core", "planner", "model")
        for path in (ROOT / "dispatcher" / layer).rglob("*.py")
    )
    patterns = re.findall(r'reason[=!]~"(.+?)"', "".join(rule["expr"] for rule in alert_rules()))
    assert patterns
    assert [name for name in "|".join(patterns).split("|") if f'"{name}"' not in source] == []
