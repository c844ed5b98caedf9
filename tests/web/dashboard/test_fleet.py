"""The overview, a worker's page and the page of what is free, while jobs run."""

import os
import re

from playwright.sync_api import expect

from tests.support.browser import browser, confirm, page, refresh, sign_in  # noqa: F401
from tests.support.daemon import local_pool, token_of, users
from tests.support.system import until

# ruff: noqa: F811

HTML = "<img src=x onerror=alert(1)>"
ONE = {"one": {"cpus": 1, "memory": "8GiB", "price": 3.6}}


def press(page, name, worker):
    page.get_by_role("button", name=f"{name} {worker}").press("Enter")
    if name not in ("Resume", "Retest"):
        confirm(page)


def test_a_budget_a_drain_and_a_workers_commands_to_its_end(page, serve, tmp_path):
    pool = local_pool(ONE, max_workers=1, allow_processes=["ann"])
    lab = serve(
        {"pools": {"here": pool}, "users": users(tmp_path, ann={"budget": {"amount": 4.2}})}
    )
    job = {"name": HTML, "command": ["sh", "-c", "echo up; sleep 600"], "max_runtime": "1h"}
    job["resources"] = {"cpus": 1}
    (first,) = lab.client_for(token_of("ann")).submit(job).ids
    lab.printed(first, "up")
    lab.submit("true", after=[first])
    worker = lab.client.workers()[0]["id"]

    sign_in(page, lab)
    expect(page.locator(".attention")).to_contain_text("ann: The budget of $4.20 is near the limit")
    cells = page.get_by_role("table", name="Users").get_by_role("row", name="ann").locator("td")
    spent, held = (float(re.search(r"[\d.]+", cells.nth(n).inner_text())[0]) for n in (1, 2))
    assert 0 < spent < 1 < held
    reasons = page.get_by_role("table", name="Waiting reasons")
    expect(reasons.get_by_role("cell", name="after", exact=True)).to_be_visible()

    lab.client.command_worker(worker, "drain")
    waiting = lab.submit("sleep 600", resources={"cpus": 1})
    refresh(page)
    expect(reasons).to_contain_text(f"Worker {worker} is in drain mode")
    assert "is in drain mode" in lab.cli("why", waiting).stdout
    lab.client.cancel(ids=[waiting])

    page.get_by_role("link", name="Workers", exact=True).click()
    workers = page.get_by_role("table", name="Workers")
    expect(workers).to_contain_text("1 of 1")
    workers.get_by_role("link", name=worker).click()
    badges = page.locator(".heading .badge")
    expect(badges).to_have_text(["drain"])
    expect(page.get_by_role("link", name=HTML)).to_have_attribute("href", f"#/jobs/{first}")
    press(page, "Resume", worker)
    expect(badges).to_have_text(["ready"])
    press(page, "Hold", worker)
    expect(badges).to_have_text(["hold"])
    lab.client.command_pools("pause")
    press(page, "Drain and move", worker)
    expect(badges).to_have_text(["gone"])
    assert lab.client.job(first)["state"] == "queued"
    gone = lab.client.worker(worker)
    assert gone["gone_at"] > gone["ready_at"]
    expect(page.get_by_role("term").filter(has_text="Lasted")).to_be_visible()
    assert not {"Age", "Per hour"} & set(page.get_by_role("term").all_inner_texts())
    assert page.locator(".commands button, main img").count() == 0


def test_a_worker_says_when_it_runs_more_jobs_than_it_lists(page, serve):
    lab = serve({"pools": {"here": local_pool(ONE, max_workers=1)}})
    for _ in range(2):
        lab.printed(lab.submit("echo up; sleep 600", resources={"cpus": 0.1}), "up")
    # The list is shortened to one job, since it would take 51 to fill it.
    page.route(
        re.compile("/api/v1/jobs[?]"),
        lambda route: route.continue_(url=route.request.url.replace("limit=50", "limit=1")),
    )
    sign_in(page, lab, f"workers/{lab.client.workers()[0]['id']}")
    expect(page.get_by_text("These are the newest 1 of 2.")).to_be_visible()


def test_a_job_that_has_moved_on_is_not_listed_or_counted_as_its_old_workers(page, serve):
    lab = serve({"pools": {"here": local_pool(ONE, max_workers=2)}})
    job = {"script": "echo up; sleep 600", "resources": {"cpus": 0.4}}
    lab.printed(stays := lab.submit(**job), "up")
    lab.printed(moves := lab.submit(**job), "up")
    (worker,) = {lab.client.job(id)["attempts"][0]["worker"] for id in (stays, moves)}
    lab.client.command_worker(worker, "hold")
    lab.client.requeue(ids=[moves])
    until(lambda: any(each["started_at"] for each in lab.client.job(moves)["attempts"][1:]))

    sign_in(page, lab, "workers")
    page.get_by_role("row", name=worker).get_by_role("link", name="1", exact=True).click()
    expect(page.get_by_role("table", name="Jobs").get_by_role("link")).to_have_text([stays])
    page.get_by_role("link", name="All that have run here").click()
    expect(page.get_by_text("All 2 that match")).to_be_visible()
    cancel = page.get_by_role("button", name="Cancel all that match")
    cancel.click()
    expect(page.get_by_role("dialog", name="Cancel 1 job?")).to_contain_text("on that worker now")
    confirm(page)
    expect(page.locator("#status span")).to_have_text("Cancelled 1 job.")
    until(lambda: not lab.client.worker(worker)["running"])
    cancel.click()
    expect(page.locator("#status")).to_contain_text("None of these jobs is on that worker now.")
    assert lab.client.job(moves)["state"] == "running"


def test_a_barred_worker_says_until_when_and_a_retest_clears_it(page, serve):
    # The lab's machine is the bad one, since a rented worker that is barred is replaced.
    machine = {"driver": "local", "allow_processes": True}
    pools = {"lab": machine, "rented": local_pool(ONE, max_workers=1)}
    lab = serve({"pools": pools}, env=os.environ | {"PATH": "/nonexistent"})
    (bad,) = until(lambda: [each for each in lab.client.workers() if each["state"] == "ready"])
    lab.submit("case $PWD in */pools/lab/*) exit 1; esac", array=50, app="fit")
    until(lambda: lab.client.worker(bad["id"])["barred"])
    troubled = lab.http("GET", "/api/v1/workers?troubled=true").json["items"]
    (barred,) = (each for each in troubled if each["barred"])
    lab.client.cancel(app="fit")

    sign_in(page, lab, f"workers/{bad['id']}")
    badges = page.locator(".heading .badge")
    expect(badges).to_have_text(["barred"])
    state = page.get_by_role("region", name="State")
    expect(state).to_contain_text(re.compile(r"barred from .* until .*\d:\d\d.*, since it kept"))

    # The states that take a cluster or a cloud are shown from an edited reply.
    path = re.compile(f"/api/v1/workers/{bad['id']}([?]|$)")
    page.route(path, lambda route: route.fulfill(json=barred))
    later = barred["barred"][0]["until"]
    barred.update(barred=[], resting_until=later, expires_at=later)
    refresh(page)
    expect(badges).to_have_text(["resting"])
    expect(state).to_contain_text(re.compile("rests until .*It expires on"))
    reason = {"code": "queued", "message": "waits in Slurm's queue"}
    barred.update(resting_until=None, state="booting", queued=True, reason=reason)
    refresh(page)
    expect(badges).to_have_text(["queued"])
    expect(state).to_contain_text("It waits in Slurm's queue.")

    page.unroute(path)
    refresh(page)
    expect(badges).to_have_text(["barred"])
    press(page, "Retest", bad["id"])
    expect(badges).to_have_text(["ready"])
    press(page, "Terminate", bad["id"])
    expect(badges).to_have_text(["gone"])


def test_a_user_sees_free_gpus_and_a_viewer_sees_idle_ones(page, serve, nvidia, tmp_path):
    nvidia.install(3)
    for gpu in range(3):
        nvidia.set(gpu, utilisation=0)
    people = users(tmp_path, ann={}, vic={"role": "viewer"})
    pools = {"here": {"driver": "local", "allow_processes": ["ann"]}}
    lab = serve({"pools": pools, "users": people}, env=os.environ | {"PATH": "/nonexistent"})
    # It ignores the stop, and so keeps its flag.
    job = lab.submit(
        "trap '' TERM; echo up; while :; do sleep 1; done",
        resources={"cpus": 0.1, "memory": "64MiB", "gpu": 1},
        gpu_idle_timeout="1s",
        stop_grace="10m",
    )
    lab.printed(job, "up")

    sign_in(page, lab, "available", token_of("ann"))
    expect(page.get_by_role("table", name="Free now")).to_contain_text("2 GPUs, ")
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, lab, token=token_of("vic"))
    trouble = page.locator(".attention li").filter(has=page.get_by_role("link", name=job))
    expect(trouble).to_contain_text("GPU did nothing")
    trouble.get_by_role("link").first.click()
    expect(page.get_by_role("table", name="GPUs").locator("tbody tr")).to_have_count(3)
    assert page.locator("main button").count() == 0
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.get_by_role("link", name="All workers").click()
    expect(page.get_by_role("table", name="Workers")).to_be_visible()
    assert page.locator("main button").count() == 0
