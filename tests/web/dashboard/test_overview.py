"""The overview for an admin and for a user, the keyboard, the theme and a lost daemon."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, confirm, page, refresh, sign_in  # noqa: F401
from tests.support.daemon import local_pool, token_of, users
from tests.support.system import barrier

# ruff: noqa: F811

HTML = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture
def lab(serve, tmp_path):
    types = {"two": {"cpus": 2, "memory": "8GiB", "price": 3.6}}
    pool = local_pool(types, max_workers=1, allow_processes=["ann"])
    people = users(tmp_path, ann={})
    return serve({"pools": {"here": pool}, "users": people})


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(200):
        page.keyboard.press("Tab")
        if target.evaluate("each => each === document.activeElement"):
            return
    pytest.fail("the keyboard does not reach it")


def test_an_admin_sees_why_work_waits_follows_a_log_and_cancels_by_keyboard(page, lab, tmp_path):
    sign_in(page, lab)
    expect(page.get_by_text("Nothing waits.", exact=True)).to_be_visible()

    script = (
        f"echo '{HTML}'; {barrier(tmp_path / 'go')}; printf '1%%\\r\\033[1m2%%\\n' >&2; sleep 600"
    )
    id = lab.submit(script, name=HTML, app=HTML, labels={"k": HTML}, resources={"cpus": 2})
    lab.submit("true", array=2)
    lab.submit("true", priority=0)
    refresh(page)
    reasons = page.get_by_role("table", name="Waiting reasons")
    expect(reasons).to_contain_text("max_workers is 1")
    expect(reasons).to_contain_text("priority is 0")
    expect(page.get_by_role("img", name="Cost per hour. Now: dollars $3.60")).to_be_visible()

    tab_to(page, page.get_by_role("link", name=HTML))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(HTML)
    expect(page.get_by_role("log", name="stdout")).to_have_text(HTML)
    tab_to(page, cancel := page.get_by_role("button", name=f"Cancel {id}"))
    (tmp_path / "go").touch()
    expect(page.get_by_role("log", name="stderr")).to_have_text("2%")
    lab.client.set_priority(id, 777)
    expect(page.get_by_text("777", exact=True)).to_be_visible()
    expect(cancel).to_be_focused()  # A refresh does not take the focus away.
    assert page.locator("main img, main script").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")

    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("button", name="Yes, cancel"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("table", name="Attempts")).to_contain_text("cancelled")

    page.get_by_role("link", name="Overview").press("Enter")
    page.get_by_role("button", name="Pause here").press("Enter")
    confirm(page)
    expect(page.get_by_role("table", name="Pools")).to_contain_text("paused")


def test_a_user_sees_only_their_own_in_either_theme_until_the_daemon_stops(page, lab):
    lab.printed(theirs := lab.submit("echo up; sleep 600", name="the admin's"), "up")
    lab.client_for(token_of("ann")).submit({"name": "ann's", "command": ["sleep", "600"]})

    sign_in(page, lab, token=token_of("ann"))
    expect(page.get_by_role("link", name="ann's")).to_be_visible()
    assert page.get_by_text("the admin's").count() == 0
    page.goto(f"{lab.url}/#/jobs/{theirs}")
    expect(page.get_by_text("there is no job")).to_be_visible()

    def background():
        return page.evaluate("getComputedStyle(document.documentElement).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="Theme").click()
    assert background() == light

    lab.stop()
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("the daemon does not answer")
