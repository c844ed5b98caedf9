"""The page of one job: its logs, timeline, usage and downloads, and the way back from it."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, confirm, new_tab, sign_in  # noqa: F401
from tests.support.daemon import THIS_MACHINE, Daemon, local_pool, token_of, users
from tests.support.system import barrier, until

# ruff: noqa: F811

SCRIPT = "<script>localStorage.ran = localStorage.token</script>"
PAGES = {
    "report.html": f"<!doctype html><h1>Report</h1>{SCRIPT}",
    "plot.svg": f'<svg xmlns="http://www.w3.org/2000/svg">{SCRIPT}</svg>',
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    pool = local_pool({"four": {"cpus": 4, "memory": "8GiB", "price": 3.6}}, max_workers=2)
    config = {
        "pools": {"here": pool},
        "users": users(directory, vic={"role": "viewer"}),
        "retention": {"log_size": "1MiB"},
    }
    daemon = Daemon(directory, config).start()
    yield daemon
    daemon.clean_up()


def save(tab, name):
    with tab.expect_download() as started:
        tab.get_by_role("button", name=f"Download {name}").press("Enter")
    return started.value


def reply_of(job):
    """The pattern of the URL from which a job's page reads the job."""
    return re.compile(f"/api/v1/jobs/{job['id']}([?]|$)")


def test_tabs_follow_more_logs_than_a_browser_has_connections_and_cancel(new_tab, lab, tmp_path):
    # The second line's last character arrives in two pieces.
    script = f"printf 'one\\ncaf\\303'; {barrier(tmp_path / 'go')}; printf '\\251\\n'; sleep 600"
    id = lab.submit(script)
    tabs = [sign_in(new_tab(), lab, f"jobs/{id}"), *(new_tab() for _ in range(3))]
    for tab in tabs[1:]:
        tab.goto(f"{lab.url}/#/jobs/{id}")
    for tab in tabs:
        expect(tab.get_by_role("log", name="stdout")).to_have_text("one caf")
    (tmp_path / "go").touch()
    for tab in tabs:
        expect(tab.get_by_role("log", name="stdout")).to_have_text("one café")
    tabs[-1].get_by_role("button", name=f"Cancel {id}").click()
    confirm(tabs[-1])
    expect(tabs[0].get_by_role("table", name="Attempts")).to_contain_text("cancelled")


def test_a_long_log_says_that_it_is_cut_and_the_rest_can_be_had(new_tab, lab):
    job = lab.run("seq -f 'this is line %g of the log' 5001")
    tab = sign_in(new_tab(), lab, f"jobs/{job['id']}", token_of("vic"))
    log, note = tab.get_by_role("log", name="stdout"), tab.get_by_text("are not shown")
    expect(log).to_contain_text("line 5001 ")
    expect(note).to_be_visible()
    assert log.text_content().startswith("this is line ")
    while (shown := log.text_content()) != job["stdout"]:
        assert job["stdout"].endswith(shown)
        tab.get_by_role("button", name="Show earlier stdout").press("Enter")
        until(lambda shown=shown: log.text_content() != shown)
    expect(note).to_have_count(0)
    expect(log).to_be_focused()
    expect(tab.get_by_text("Nothing was written.")).to_be_visible()

    download = save(tab, "stdout")
    assert download.suggested_filename == f"{job['id']}.attempt-1.stdout.log"
    assert download.path().read_text() == job["stdout"]


def test_a_view_keeps_up_with_a_flood_and_holds_only_its_end(new_tab, lab, tmp_path):
    id = lab.submit(f"echo first; {barrier(tmp_path / 'go')}; seq 1000000; echo last")
    log = sign_in(new_tab(), lab, f"jobs/{id}").get_by_role("log", name="stdout")
    expect(log).to_have_text("first")
    (tmp_path / "go").touch()
    until(lambda: log.text_content().endswith("\n1000000\nlast\n"))
    assert len(log.text_content()) < 400_000
    expect(log.page.get_by_text("are not shown")).to_be_visible()


def test_outputs_download_by_a_link_without_the_token_and_never_run(new_tab, lab):
    writes = "; ".join(f"printf %s '{text}' >out/{name}" for name, text in PAGES.items())
    job = lab.run(f"mkdir out; {writes}; cd out; seq 150 | xargs touch", outputs=[{"path": "out/"}])
    tab = sign_in(new_tab(), lab, f"jobs/{job['id']}")
    expect(tab.get_by_text("These are the first 100 of 152.")).to_be_visible()
    for name, text in PAGES.items():
        tab.get_by_label("Filter by path").fill(name)
        download = save(tab, f"out/{name}")
        assert (download.suggested_filename, download.path().read_text()) == (name, text)
        assert download.url.startswith(f"{lab.url}/api/") and lab.token not in download.url

        # A link that is opened as a page is saved too.
        other = new_tab()
        other.goto(lab.url)
        with other.expect_download():
            other.evaluate("url => { location.href = url }", download.url)
        assert other.url == f"{lab.url}/"
    assert tab.evaluate("localStorage.ran") is None

    # The page is held as it was, so that the click comes before it learns of the removal.
    stale = lab.client.job(job["id"])
    tab.route(reply_of(job), lambda route: route.fulfill(json=stale))
    lab.client.remove_files(ids=[job["id"]])
    tab.get_by_role("button", name="Download out/plot.svg").click()
    expect(tab.locator("#status")).to_contain_text("no longer")


def test_what_has_expired_or_been_overwritten_says_so_and_has_no_download(new_tab, serve, tmp_path):
    (root := tmp_path / "published").mkdir()
    storage = {"file_roots": [str(root)]}
    config = {**THIS_MACHINE, "storage": storage}
    lab = serve(config | {"storage": storage | {"users": {"retention": "1s"}}})
    published = [{"path": name, "url": f"file://{root}/{name}"} for name in ("intact", "replaced")]
    id = lab.run("echo 1 | tee intact kept replaced", outputs=[*published, {"path": "kept"}])["id"]
    later = lab.run("echo 2 >replaced", outputs=published[1:])["id"]
    tab = sign_in(new_tab(), lab, f"jobs/{id}")
    outputs = tab.get_by_role("table", name="Outputs")
    expect(outputs.get_by_role("row", name="kept")).to_contain_text("no longer kept")
    expect(outputs.get_by_role("row", name="replaced")).to_contain_text(f"overwritten by {later}")
    expect(outputs.get_by_role("button")).to_have_count(1)
    assert save(tab, "intact").path().read_text() == "1\n"
    expect(tab.get_by_text("2 files can no longer be downloaded.")).to_be_visible()
    expect(tab.get_by_text("gets them all")).to_have_count(0)
    assert "no longer kept: 1 output\n" in lab.cli("show", id).stdout

    lab.configure(config | {"retention": {"logs": "1s"}})
    lab.reload()
    until(lambda: lab.http("GET", f"/api/v1/jobs/{id}/logs").status == 410)
    tab.reload()
    expect(tab.get_by_text("these logs have been deleted")).to_have_count(2)
    expect(tab.locator(".logs").get_by_role("button")).to_have_count(0)


def test_an_outvoted_replica_is_marked_and_its_log_is_not_the_jobs(new_tab, serve):
    pool = local_pool({"one": {"cpus": 1, "memory": "2GiB", "price": 1}}, max_workers=3)
    lab = serve({"pools": {"here": pool}})
    job = lab.run(
        "[ $DISPATCHER_ATTEMPT = 2 ] && echo wrong >out || echo right >out; cat out",
        outputs=[{"path": "out"}],
        replicas={"count": 2, "quorum": 2},
    )
    tab = sign_in(new_tab(), lab, f"jobs/{job['id']}")
    badges = tab.get_by_role("table", name="Attempts").locator(".badge")
    expect(badges).to_have_text(["succeeded", "outvoted", "succeeded"])

    # With three replicas at once, the wrong one may be the last. An edited reply shows that order.
    job["attempts"].pop()
    tab.route(reply_of(job), lambda route: route.fulfill(json=job))
    tab.reload()
    expect(badges).to_have_text(["succeeded", "outvoted"])
    expect(tab.get_by_role("log", name="stdout")).to_have_text("right")
    tab.get_by_role("link", name="attempt 2").press("Enter")
    expect(tab.get_by_role("log", name="stdout")).to_have_text("wrong")


def test_a_gang_has_a_lane_and_logs_for_each_rank_and_charts_its_usage(new_tab, lab, tmp_path):
    script = (
        "echo rank $DISPATCHER_NODE_RANK; mkdir -p saved; echo 1 | tee saved/step >model; "
        + barrier(tmp_path / "go")
    )
    id = lab.submit(
        script,
        nodes=2,
        array=[{"rate": "<b>0.1</b>"}],
        resources={"cpus": 2, "memory": "1GiB"},
        outputs=[{"path": "model"}],
        checkpoint={"path": "saved/", "every": 1},
    )
    until(lambda: lab.http("GET", f"/api/v1/jobs/{id}/files?checkpoint=true").json["items"])
    tab = sign_in(new_tab(), lab, f"jobs/{id}")
    expect(tab.get_by_text("<b>0.1</b>", exact=True)).to_be_visible()
    expect(tab.get_by_role("log", name="stdout")).to_have_text("rank 0")
    tab.get_by_role("link", name="rank 1").press("Enter")
    expect(tab.get_by_role("log", name="stdout")).to_have_text("rank 1")
    for name in r"Memory: peak .+, asked 1 GiB", r"CPUs: peak .+, asked 2":
        expect(tab.get_by_role("img", name=re.compile(name))).to_be_visible()
    expect(tab.get_by_role("table", name="Checkpoint")).to_contain_text("checkpoint.")

    (tmp_path / "go").touch()
    phases = "queued .+, preparing .+, running .+"
    for lane in f"rank 0: {phases}, uploading", f"rank 1: {phases}":
        expect(tab.get_by_role("img", name=re.compile(lane))).to_be_visible()
    first = lab.ended(id)["attempts"][0]
    times = [first[f"{event}_at"] for event in ("assigned", "started", "exited", "ended")]
    assert times == sorted(times)
    tab.get_by_role("link", name="Its sweep").press("Enter")
    expect(tab.get_by_role("columnheader", name="rate")).to_be_visible()


def test_a_failed_jobs_checkpoint_downloads_and_a_rerun_resumes_from_it(new_tab, lab, tmp_path):
    script = (
        "cat saved/step && exit; mkdir -p saved; echo step-7 >step; mv step saved; "
        f"{barrier(tmp_path / 'go')}; exit 1"
    )
    id = lab.submit(script, checkpoint={"path": "saved/", "every": 1})
    until(lambda: lab.http("GET", f"/api/v1/jobs/{id}/files?checkpoint=true").json["items"])
    (tmp_path / "go").touch()
    lab.ended(id)
    tab = sign_in(new_tab(), lab, f"jobs/{id}")
    assert b"step-7" in save(tab, "checkpoint.tar").path().read_bytes()

    tab.get_by_role("button", name=f"Rerun {id}").press("Enter")
    tab.get_by_label("Resume from the last checkpoint").check()
    confirm(tab)
    tab.locator("#status").get_by_role("link").press("Enter")
    expect(tab.get_by_role("log", name="stdout")).to_have_text("step-7")


def test_going_back_from_a_job_keeps_the_place_in_the_list(new_tab, lab):
    ids = lab.client.submit([{"command": ["true"], "app": "many", "priority": 0}] * 50).ids
    lab.client.cancel(app="many")
    tab = sign_in(new_tab(), lab, "jobs?app=many&state=cancelled")
    list_url, last = tab.url, tab.get_by_role("link", name=ids[0])
    last.scroll_into_view_if_needed()
    position = tab.evaluate("scrollY")
    assert position > 0
    for go_back in tab.go_back, tab.get_by_role("link", name="Back").click:
        last.press("Enter")
        expect(tab.get_by_text("it was cancelled before it ran")).to_be_visible()
        tab.reload()
        go_back()
        expect(last).to_be_focused()
        assert (tab.url, tab.evaluate("scrollY")) == (list_url, position)
