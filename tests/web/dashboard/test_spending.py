"""The spending page and the users' budgets, against the commands' figures."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, page, refresh, sign_in  # noqa: F401
from tests.support.daemon import Daemon, local_pool, token_of, users
from tests.support.postgresql import database_for
from tests.support.system import until

# ruff: noqa: F811

HTML = "<img src=x onerror=alert(1)>"
AMOUNTS = "total", "work", "boot", "idle", "traffic"


@pytest.fixture(scope="module")
def lab(request, tmp_path_factory):
    """Its jobs have ended and its worker is gone, so its figures stand still."""
    directory = tmp_path_factory.mktemp("spending")
    pool = local_pool({"four": {"cpus": 4, "memory": "8GiB", "price": 3600}}, max_workers=1)
    config = {
        "pools": {"here": pool},
        "users": users(directory, ann={}, vic={"role": "viewer"}),
        "scheduling": {"max_hourly_cost": "unlimited"},
    }
    pool["allow_processes"] = ["ann"]
    lab = Daemon(directory, config, database_for(request)).start()
    job = {"command": ["sleep", "0.2"], "resources": {"cpus": 1, "memory": "1GiB"}}
    lab.client_for(token_of("ann")).submit(job | {"app": HTML, "labels": {"grant": HTML}})
    for _ in range(2):
        lab.run(**job, app="fold", labels={"grant": "g7", "team": "x"}, reuse=True)
    lab.client.wait(timeout=120)
    for worker in lab.client.workers():
        lab.client.command_worker(worker["id"], "terminate")
    until(lambda: not lab.client.workers())
    yield lab
    lab.clean_up()


def command(lab, *arguments):
    return json.loads(lab.cli(*arguments, "--since", "6d", "--json").stdout)


def amount(text):
    return float(re.search(r"\$([\d,.]+)", text)[1].replace(",", ""))


def tile(page, name):
    return page.locator(".tile").filter(has=page.get_by_text(name, exact=True)).locator("strong")


def rows_of(page, name):
    rows = page.get_by_role("table", name=name).locator("tbody tr")
    return [row.locator("td").all_inner_texts() for row in rows.all()]


def assert_shows(page, report, title):
    table = page.get_by_role("table", name="Costs")
    expect(table.get_by_role("columnheader").first).to_have_text(title)
    rows, key = rows_of(page, "Costs"), report["columns"][0]
    for row, item in zip(rows, [*report["items"], report["total"] | {key: "Total"}], strict=True):
        assert row[0] == item[key] or (item[key] is None and row[0].startswith("no"))
        expected = [item[name] for name in AMOUNTS]
        assert list(map(amount, row[1:6])) == pytest.approx(expected, abs=0.0051)


def test_a_viewer_gets_the_figures_of_cost_and_usage(page, lab):
    page.set_viewport_size({"width": 375, "height": 700})
    sign_in(page, lab, "spending?period=7d", token_of("vic"))
    for title in "User", "App", "Pool", "Day", "Label":
        page.get_by_role("navigation", name="Group by").get_by_role("link", name=title).click()
        assert_shows(page, command(lab, "cost", "--by", title.lower()), title)
    page.get_by_label("Label's key").fill("grant")
    page.keyboard.press("Enter")
    costs = command(lab, "cost", "--by", "label:grant")
    assert_shows(page, costs, "grant")

    status = page.locator("main").get_by_role("status")
    expect(status).to_contain_text(f"{costs['since']} to {costs['until']}")
    expect(page.get_by_role("img", name="Cost by day")).to_be_visible()
    assert costs["reuse_saving"] > 0
    assert "Reuse saved $" in lab.cli("cost", "--since", "6d").stdout
    for name, value in ("Total", costs["total"]["total"]), ("Reuse saved", costs["reuse_saving"]):
        assert amount(tile(page, name).inner_text()) == pytest.approx(value, abs=0.0051)
    usage = command(lab, "usage")
    for row, item in zip(rows_of(page, "Waste"), [*usage["items"], usage["total"]], strict=True):
        assert (row[0], row[1]) == (item.get("user", "Total"), item.get("app", ""))
        assert amount(row[3]) == pytest.approx(item["cost"], abs=0.0051)
        if item["wasted"] is not None:
            assert amount(row[2]) == pytest.approx(item["wasted"], abs=0.0051)
    assert page.locator("main img").count() == 0
    assert page.evaluate("document.querySelector('main').scrollWidth") <= 375

    page.get_by_role("table", name="Costs").get_by_role("link", name=HTML).click()
    assert_shows(page, command(lab, "cost", "--label", f"grant={HTML}"), "User")


def test_two_dates_choose_the_period_and_a_wrong_one_is_explained(page, lab):
    def show(since, until):
        for label, days_ago in ("From", since), ("To", until):
            day = datetime.now(UTC).date() - timedelta(days_ago)
            page.get_by_label(label, exact=True).fill(day.isoformat())
        page.get_by_role("button", name="Show").click()

    sign_in(page, lab, "spending")
    show(9, 5)
    expect(page.get_by_text("Nothing was spent in this period.")).to_have_count(2)
    show(5, 9)
    expect(page.locator("main").get_by_role("alert")).to_contain_text("is after until")


def test_a_user_sees_their_own_and_reports_are_fetched_once(page, lab):
    held, asked = [], []

    def hold(route):
        held.append(route)

    page.route("**/api/v1/cost?*", hold)
    page.on("request", lambda request: asked.append(request.url.split("/")[-1].split("?")[0]))
    sign_in(page, lab, "spending?period=7d", token_of("ann"))
    expect(page.locator("main").get_by_role("status")).to_have_text("Loading…")
    expect(page.get_by_role("table", name="Waste")).not_to_contain_text("fold")
    until(lambda: page.title() and len(held) == 2)  # Routes are handled only within a call.
    for route in held:
        route.continue_()
    assert_shows(page, command(lab, "cost", "--by", "app", "--user", "ann"), "App")

    for _ in range(3):
        refresh(page)
    page.get_by_role("link", name="Overview").click()
    expect(tile(page, "Cost today")).to_be_visible()
    assert (asked.count("cost"), asked.count("usage")) == (2, 1)


def test_the_overview_shows_the_spending_of_a_user_with_no_budget(page, lab):
    sign_in(page, lab, "", token_of("vic"))
    row = page.get_by_role("table", name="Users").get_by_role("row", name="ann")
    expect(row).to_contain_text("no budget")
    spent = lab.client.cost(user="ann")["total"]["total"]
    assert amount(row.inner_text()) == pytest.approx(spent, abs=0.0051)
