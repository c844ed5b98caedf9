"""Signing in and out across tabs, a change of role, and the status line."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, confirm, new_tab, sign_in  # noqa: F401
from tests.support.daemon import THIS_MACHINE, Daemon, token_of, users

# ruff: noqa: F811

LONG_NAME = "someone-with-a-very-long-name"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    people = users(directory, ann={"role": "admin"}, bob={}, **{LONG_NAME: {"role": "admin"}})
    daemon = Daemon(directory, {**THIS_MACHINE, "users": people}).start()
    daemon.people = people
    yield daemon
    daemon.clean_up()


def test_signing_in_and_out_reaches_every_tab_and_never_wipes_the_field(new_tab, lab):
    first, second = new_tab(), new_tab()
    second.goto(lab.url)
    expect(second.get_by_label("Token")).to_be_visible()
    sign_in(first, lab, token=token_of("bob"))
    third = new_tab()
    third.goto(f"{lab.url}/#/jobs")
    for tab in second, third:
        expect(tab.get_by_text("bob, user")).to_be_visible()

    first.get_by_role("button", name="Sign out").click()
    first.keyboard.type("half a tok")
    for tab in second, third:
        expect(tab.get_by_label("Token")).to_be_visible()
        assert token_of("bob") not in tab.evaluate("JSON.stringify([localStorage, sessionStorage])")
    # These are the events on which a page is drawn again, as when one returns from another window.
    first.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    first.evaluate("dispatchEvent(new Event('hashchange'))")
    expect(first.get_by_label("Token")).to_have_value("half a tok")

    first.get_by_label("Token").fill("mistyped")
    first.keyboard.press("Enter")
    expect(first.get_by_text("That token is not known")).to_be_visible()
    expect(first.get_by_label("Token")).to_have_value("mistyped")


def test_signing_out_elsewhere_takes_away_an_open_question(new_tab, lab):
    id = lab.submit("true", name="private", priority=0)
    asking, other = sign_in(new_tab(), lab, f"jobs/{id}"), new_tab()
    asking.get_by_label(f"Cancel {id}").click()
    expect(asking.get_by_role("dialog")).to_contain_text("private")
    other.goto(lab.url)
    other.get_by_role("button", name="Sign out").click()
    expect(asking.get_by_label("Token")).to_be_focused()
    expect(asking.get_by_text("private")).to_have_count(0)
    assert lab.client.job(id)["state"] == "queued"


def test_buttons_follow_a_change_of_role_and_a_refusal_goes_to_the_status_line(new_tab, lab):
    tab = new_tab()
    id = lab.submit("true", priority=0)
    sign_in(tab, lab, f"jobs/{id}", token_of("ann"))
    cancel = tab.get_by_label(f"Cancel {id}")
    cancel.click()

    lab.configure(
        {**THIS_MACHINE, "users": lab.people | {"ann": lab.people["ann"] | {"role": "viewer"}}}
    )
    assert lab.reload()["event"] == "config reloaded"
    expect(tab.get_by_text("ann, viewer")).to_be_visible()
    expect(cancel).to_have_count(0)

    confirm(tab)  # The question was asked before the change.
    expect(tab.locator("#status")).to_contain_text("Not done: ann has the role viewer")
    tab.get_by_role("button", name="Dismiss").click()
    expect(tab.locator("#status")).to_be_empty()

    tab.goto(f"{lab.url}/#/jobs/s-123")
    expect(tab.locator("main code")).to_have_text("dispatcher jobs --submission")


def test_the_header_and_long_names_fit_a_phone(new_tab, lab):
    tab, long = new_tab(), "x" * 120
    tab.set_viewport_size({"width": 375, "height": 700})
    id = lab.submit("true", name=long, app=long[:60], labels={"k": long[:60]}, priority=0)
    sign_in(tab, lab, f"jobs/{id}", token_of(LONG_NAME))
    expect(tab.get_by_role("heading", level=1)).to_have_text(long)
    assert tab.evaluate("document.documentElement.scrollWidth") == 375


def test_a_long_user_name_neither_hides_the_spending_nor_stretches_a_row(new_tab, lab):
    held = {"command": ["true"], "priority": 0, "app": "row"}
    for token in lab.token, token_of(LONG_NAME):
        lab.client_for(token).submit(held)
    tab = sign_in(new_tab(), lab, "jobs?app=row")
    rows = tab.get_by_role("table", name="Jobs").locator("tbody tr")
    expect(rows).to_have_count(2)
    assert rows.first.bounding_box()["height"] == pytest.approx(
        rows.last.bounding_box()["height"], abs=1
    )

    tab.set_viewport_size({"width": 375, "height": 700})
    tab.get_by_role("link", name="Overview").click()
    spent = tab.get_by_role("columnheader", name="Spent").bounding_box()
    assert spent["x"] + spent["width"] < 375
