"""The list of jobs, a sweep's table and the actions on both, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, page, sign_in  # noqa: F401
from tests.support.daemon import Daemon, local_pool, token_of, users
from tests.support.system import barrier, until

# ruff: noqa: F811

HTML = "<img src=x onerror=alert(1)>"
HELD = {"command": ["true"], "priority": 0}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    pool = local_pool({"four": {"cpus": 4, "memory": "8GiB", "price": 3.6}}, max_workers=1)
    people = users(directory, vic={"role": "viewer"})
    daemon = Daemon(directory, {"pools": {"here": pool}, "users": people}).start()
    yield daemon
    daemon.clean_up()


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).press("Space" if role == "checkbox" else "Enter")


def shows(page, text):
    expect(page.get_by_text(text)).to_be_visible()


def agree(page, question, yes, outcome):
    expect(page.get_by_role("dialog", name=question)).to_be_visible()
    press(page, yes)
    expect(page.locator("#status")).to_contain_text(outcome)


def test_a_job_is_found_by_name_and_the_place_in_the_list_is_kept(page, lab):
    lab.client.submit([{**HELD, "name": f"fit-{n}", "app": "paged"} for n in range(160)])
    sign_in(page, lab, "jobs?app=paged")
    for position in "1 to 50 of 160", "51 to 100 of 160":
        shows(page, position)
        press(page, "Older", "link")
    shows(page, "101 to 150 of 160")
    press(page, "fit-42", "link")
    expect(page.get_by_role("heading", level=1)).to_have_text("fit-42")
    lab.submit(**HELD, app="paged")
    page.go_back()
    page.reload()
    shows(page, "102 to 151 of 161")
    press(page, "Newer", "link")
    shows(page, "52 to 101 of 161")

    for field, text, found in (
        ("Name", "T-42", "1 to 1 of 1 job"),
        ("Name", "long" * 30, "No job matches."),
        ("Name", "fit-4?", "1 to 10 of 10 jobs"),
        ("Since", "soon", "is not a time"),
        ("Since", "1h", "1 to 10 of 10 jobs"),
        ("Worker", "w-1", "No job matches."),
    ):
        page.get_by_role("textbox", name=field).fill(text)
        page.keyboard.press("Enter")
        shows(page, found)
    page.go_back()
    expect(page.get_by_role("textbox", name="Worker")).to_have_value("")


def test_a_tap_on_the_next_page_shows_its_top_and_back_returns_to_the_foot(page, lab):
    lab.client.submit([{**HELD, "app": "turned"}] * 101)
    page.set_viewport_size({"width": 375, "height": 700})
    sign_in(page, lab, "jobs?app=turned")
    older = page.get_by_role("link", name="Older")
    older.click()
    shows(page, "51 to 100 of 101")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    shows(page, "1 to 50 of 101")
    expect(older).to_be_in_viewport()

    older.press("Enter")  # By keyboard the link stays in view, to be pressed again.
    shows(page, "51 to 100 of 101")
    expect(older).to_be_in_viewport()


def test_one_job_is_given_a_priority_requeued_cancelled_too_late_and_rerun(page, lab, tmp_path):
    id = lab.submit(barrier(tmp_path / "go"), app="one", priority=0)
    sign_in(page, lab, "jobs?app=one")
    press(page, f"Priority {id}")
    page.get_by_role("spinbutton", name="Priority").fill("7")
    agree(page, f"Set the priority of job {id}?", "Set priority", f"job {id} to 7.")
    assert lab.client.job(id)["priority"] == 7

    until(lambda: any(each["started_at"] for each in lab.client.job(id)["attempts"]))
    press(page, f"Requeue {id}")
    agree(page, f"Requeue job {id}?", "Yes, requeue", f"Requeued job {id}.")
    until(lambda: len(lab.client.job(id)["attempts"]) == 2)

    press(page, f"Cancel {id}")
    (tmp_path / "go").touch()
    assert lab.ended(id)["state"] == "succeeded"
    agree(page, f"Cancel job {id}?", "Yes, cancel", f"Too late to cancel job {id}")

    press(page, f"Rerun {id}")
    page.get_by_label("Resume from the last checkpoint").check()
    agree(page, f"Rerun job {id}?", "Yes, rerun", "so none can resume")
    press(page, f"Rerun {id}")
    agree(page, f"Rerun job {id}?", "Yes, rerun", f"Submitted job {id} again, as j-")
    assert sum(lab.client.counts(app="one").values()) == 2


def test_a_bulk_action_changes_no_more_jobs_than_were_counted(page, lab):
    job = {**HELD, "app": "bulk"}
    ids = lab.client.submit([job, {**job, "array": 60}, job, job]).ids
    sign_in(page, lab, "jobs?app=bulk")
    press(page, f"Tick {ids[0]}", "checkbox")
    press(page, f"Tick sweep {ids[1]}", "checkbox")
    shows(page, "61 jobs ticked")
    press(page, "Cancel the ticked jobs")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    expect(page.get_by_role("button", name="Cancel the ticked jobs")).to_be_focused()
    assert +lab.client.counts(app="bulk") == {"queued": 63}
    page.keyboard.press("Enter")
    agree(page, "Cancel 61 jobs?", "Yes, cancel", "Cancelled 61 jobs.")

    press(page, "cancelled 61", "link")
    press(page, "Rerun all that match")
    expect(page.get_by_role("dialog", name="Rerun 61 jobs?")).to_be_visible()
    lab.client.cancel(ids=[lab.submit(**job)])  # It came after the count, and is left out.
    agree(page, "Rerun 61 jobs?", "Yes, rerun", "Submitted 61 jobs again.")

    press(page, "Rerun all that match")
    expect(page.get_by_role("dialog", name="Rerun 62 jobs?")).to_be_visible()
    lab.client.cancel(ids=ids[-1:])
    press(page, "Yes, rerun")
    expect(page.get_by_role("dialog", name="Rerun 63 jobs?")).to_contain_text("More jobs match")
    press(page, "Go back")
    assert +lab.client.counts(app="bulk") == {"cancelled": 63, "queued": 62}


def test_a_sweep_is_one_row_that_opens_to_a_table_sorted_across_its_pages(page, lab):
    grid = {"size": list(range(60)), "note": [HTML, "plain"]}
    job = {**HELD, "command": ["false"], "name": HTML + "{{index}}", "app": "swept"}
    ids = lab.client.submit({**job, "array": {"grid": grid}}).ids
    lab.client.set_priorities(100, ids=ids[4:6])
    sign_in(page, lab, "jobs?app=swept")
    expect(page.get_by_role("img", name="2 failed, 118 queued")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_count(1)
    press(page, job["name"], "link")

    sizes = page.locator("tbody tr td:nth-child(4)")
    press(page, "size", "link")
    size = page.get_by_role("columnheader", name="size")
    expect(size).to_have_attribute("aria-sort", "ascending")
    expect(size.get_by_role("link")).to_be_focused()
    page.keyboard.press("Enter")
    expect(sizes).to_have_text([str(n // 2) for n in range(119, 69, -1)])
    press(page, "Last", "link")
    shows(page, "101 to 120 of 120")
    expect(sizes).to_have_text([str(n // 2) for n in range(19, -1, -1)])
    expect(page.locator("tbody tr td:nth-child(5)").first).to_have_text(HTML)
    assert page.locator("main img").count() == 0

    lab.ended(lab.submit("false", app="swept"))
    press(page, "failed 2", "link")
    expect(sizes).to_have_text(["2", "2"])
    press(page, "Rerun all that match")
    agree(page, "Rerun 2 jobs?", "Yes, rerun", "Submitted 2 jobs again.")
    assert sum(lab.client.counts(app="swept").values()) == 123


def test_a_viewer_has_no_actions_and_both_pages_fit_a_phone(page, lab):
    job = {**HELD, "name": "long" * 40, "app": "seen"}
    lab.client.submit([job, {**job, "array": [{"wide": "w" * 300}] * 2}])
    page.set_viewport_size({"width": 375, "height": 700})
    sign_in(page, lab, "jobs?app=seen", token_of("vic"))
    for position in "1 to 3 of 3", "1 to 2 of 2":
        shows(page, position)
        assert page.locator("main section button").count() == 0
        assert page.locator("main").evaluate("main => main.scrollWidth") <= 375
        page.locator("tbody a").first.click()


def test_long_names_leave_the_actions_in_view_on_a_laptop(page, lab):
    app = "wide" * 20
    ids = lab.client.submit({**HELD, "name": "long" * 40, "app": app, "array": 2}).ids
    lab.client.cancel(ids=ids[:1])
    page.set_viewport_size({"width": 1280, "height": 700})
    sign_in(page, lab, f"jobs?app={app}")
    expect(page.get_by_role("button", name=f"Rerun sweep {ids[0]}")).to_be_in_viewport(ratio=1)
