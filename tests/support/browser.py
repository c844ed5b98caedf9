"""Chromium, driven by Playwright."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.system import need

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """It can find no host by name, so it reaches nothing but loopback."""
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=offline)


@pytest.fixture
def page(browser):
    """A script's error, a breach of the page's policy or a request to elsewhere fails the test."""
    page, faults, hosts = browser.new_page(), [], set()
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Security Policy" in message.text and faults.append(message))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert (faults, len(hosts)) == ([], 1)


@pytest.fixture
def new_tab(browser):
    """A function that opens a tab. The tabs share their storage and connections, as a user's do."""
    context, faults = browser.new_context(), []
    context.on("weberror", lambda fault: faults.append(fault.error))
    context.on("console", lambda said: "Security Policy" in said.text and faults.append(said))
    yield context.new_page
    context.close()
    assert faults == []


def sign_in(page, daemon, place="", token=None):
    """Opens a page of the dashboard, by default as the admin, and returns the tab."""
    page.goto(f"{daemon.url}/#/{place}")
    page.get_by_label("Token").fill(token or daemon.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    return page


def confirm(page):
    """Agrees to the question that the dashboard asks."""
    page.get_by_role("dialog").get_by_role("button", name="Yes, ").press("Enter")


def refresh(page):
    """Has the dashboard do now what its timer would do in a few seconds."""
    page.evaluate("dispatchEvent(new Event('changed'))")
