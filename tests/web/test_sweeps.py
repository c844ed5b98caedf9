"""Listing sweeps as rows, sorting their jobs, and bounding bulk changes, on both databases."""

from itertools import pairwise
from urllib.parse import urlencode

import pytest

from tests.support.daemon import Daemon, local_pool, token_of, users
from tests.support.postgresql import database_for
from tests.support.system import until

HELD = {"command": ["true"], "priority": 0}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def lab(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    types = {"four": {"cpus": 4, "memory": "8GiB", "price": 3.6}}
    pool = local_pool(types, max_workers=1, allow_processes=["ann", "bob"])
    config = {"pools": {"here": pool}, "users": users(directory, ann={}, bob={})}
    daemon = Daemon(directory, config, database_for(request)).start()
    yield daemon
    daemon.clean_up()


def ask(lab, path, method="GET", body=None, by=None, **query):
    bearer = f"Bearer {token_of(by) if by else lab.token}"
    return lab.http(method, f"/api/v1/{path}?{urlencode(query)}", body, Authorization=bearer)


def rows_of(page):
    return [(row["sweep"] or row["job"])["name"] for row in page["items"]]


@pytest.mark.parametrize("by", ["app", "label"])  # A label needs another query than an app.
def test_pages_in_both_directions_have_each_sweep_once_and_count_its_jobs(lab, by):
    marked = {**HELD, "app": f"paged-{by}", "labels": {"paged": by}}
    selection = {"app": "paged-app"} if by == "app" else {"label": "paged=label"}
    sizes = {"a": 1, "b": 7, "c": 3, "d": 1, "e": 1, "f": 4, "g": 1}
    jobs = [{**marked, "name": k, **({"array": n} if n > 1 else {})} for k, n in sizes.items()]
    lab.client.submit(jobs[:5])
    lab.client.submit({**HELD, "array": 2})
    lab.client.submit(jobs[5:])

    pages = [ask(lab, "jobs/grouped", **selection, limit=2).json]
    while older := pages[-1]["older"]:
        pages.append(ask(lab, "jobs/grouped", **selection, limit=2, before=older).json)
    assert [rows_of(page) for page in pages] == [["g", "f"], ["e", "d"], ["c", "b"], ["a"]]
    assert [(page["offset"], page["total"]) for page in pages] == [(n, 18) for n in (0, 5, 7, 17)]
    assert pages[0]["newer"] is None
    for newer, page in pairwise(pages):
        back = ask(lab, "jobs/grouped", **selection, limit=2, after=page["newer"]).json
        assert (rows_of(back), back["offset"]) == (rows_of(newer), newer["offset"])


def test_a_row_has_the_whole_sweep_and_how_much_of_it_matches_and_one_match_is_a_job(lab):
    ids = lab.client.submit({**HELD, "name": "part-{{index}}", "array": 30}).ids
    lab.client.cancel(ids=ids[10:14])
    for selection, selected in ({"name": "part-1*"}, 11), ({"state": "cancelled"}, 4):
        row = ask(lab, "jobs/grouped", **selection).json["items"][0]
        counts = row["sweep"]["counts"]
        assert (row["selected"], counts["queued"], counts["cancelled"]) == (selected, 26, 4)
        assert (row["sweep"]["first_id"], row["sweep"]["last_id"]) == (ids[0], ids[-1])
    (row,) = ask(lab, "jobs/grouped", name="part-7").json["items"]
    assert (row["sweep"], row["job"]["id"]) == (None, ids[7])
    page = ask(lab, f"jobs/{ids[0]}/sweep", name="part-1*", state="queued").json
    assert (page["total"], len(page["items"]), page["counts"]["cancelled"]) == (7, 7, 4)


def test_a_user_sees_only_their_own_sweeps(lab):
    ids = lab.client_for(token_of("ann")).submit({**HELD, "name": "hers", "array": 3}).ids
    assert rows_of(ask(lab, "jobs/grouped", by="ann").json) == ["hers"]
    for selection in {}, {"name": "*"}, {"before": "z"}, {"after": "a"}:
        page = ask(lab, "jobs/grouped", by="bob", **selection).json
        assert (page["items"], page["total"], page["offset"]) == ([], 0, 0)
    assert ask(lab, f"jobs/{ids[0]}/sweep", by="bob").status == 404
    everything = {"state": "queued", "from_id": ids[0], "to_id": ids[-1]}
    assert ask(lab, "jobs/cancel", "POST", by="bob", **everything).json == {"cancelled": 0}


@pytest.mark.parametrize("name", ["lr", "cost", 'é "a".b\'[0]'])
def test_parameters_sort_as_numbers_then_as_text_with_missing_ones_last(lab, name):
    numbers, texts = ["-3", "1e-3", ".5", "2", "10", "1E2"], ["", "1x", "B", "a", "nan"]
    values = sorted([*numbers, *texts], key=lambda text: text[::-1])
    ids = lab.client.submit({**HELD, "array": [{"x": "1"}, *({name: v} for v in values)]}).ids

    def ordered(**query):
        page = ask(lab, f"jobs/{ids[3]}/sweep", sort=f"parameter:{name}", **query).json
        return [job["parameters"].get(name) for job in page["items"]]

    assert ordered() == [*numbers, *texts, None]
    assert ordered(order="descending") == [*numbers[::-1], *texts[::-1], None]
    assert ordered(offset=3, limit=2) == ["2", "10"]


def test_state_run_time_and_cost_sort_with_what_still_runs(lab):
    scripts = [{"run": each} for each in ("true", "exec sleep 600", "false", "true")]
    job = {**HELD, "command": ["sh", "-c", "{{run}}"], "array": scripts}
    succeeded, running, failed, queued = lab.client.submit(job).ids
    lab.client.set_priorities(100, ids=[succeeded, running, failed])
    ended = lab.ended(succeeded), lab.ended(failed)
    until(lambda: lab.client.job(running)["cost"] > 1.5 * max(each["cost"] for each in ended))
    until(lambda: lab.client.job(running)["attempts"][-1]["started_at"])

    def ordered(sort, order="descending"):
        page = ask(lab, f"jobs/{queued}/sweep", sort=sort, order=order).json
        return [job["id"] for job in page["items"]]

    assert ordered("index") == [queued, failed, running, succeeded]
    assert ordered("state", "ascending") == [queued, running, succeeded, failed]
    assert ordered("cost")[::3] == [running, queued]
    until(lambda: ordered("runtime")[::3] == [running, queued])
    assert ordered("runtime", "ascending")[2:] == [running, queued]

    def cost_of_jobs():
        return sum(lab.client.job(id)["cost"] for id in (succeeded, running, failed))

    before = cost_of_jobs()
    cost = ask(lab, f"jobs/{queued}/sweep").json["sweep"]["cost"]
    assert before <= cost <= cost_of_jobs()
    assert ask(lab, "jobs/requeue", "POST", id=running, at_most=0).status == 409
    lab.client.cancel(ids=[running])


def test_mistakes_are_refused(lab):
    lone, swept = lab.client.submit([HELD, {**HELD, "array": 2}]).ids[:2]
    assert "not part of an array" in ask(lab, f"jobs/{lone}/sweep").json["detail"]
    assert ask(lab, f"jobs/{swept}/sweep", sort="lr").status == 422
    assert ask(lab, "jobs/grouped", before=lone, after=lone).status == 422


def test_a_bulk_change_leaves_later_jobs_and_is_refused_if_more_match_than_were_counted(lab):
    ids = lab.client.submit({**HELD, "app": "bulk", "array": 3}).ids
    later = lab.submit(**HELD, app="bulk")
    pinned = {"app": "bulk", "to_id": ids[-1]}
    for path, method, body, status in (
        ("jobs", "PATCH", {"priority": 0}, 200),
        ("jobs/cancel", "POST", None, 200),
        ("jobs/rerun", "POST", None, 201),
    ):
        before = lab.client.counts(app="bulk")
        refused = ask(lab, path, method, body, **pinned, at_most=2)
        assert (refused.status, refused.json["code"]) == (409, "more_than_expected")
        assert lab.client.counts(app="bulk") == before
        assert ask(lab, path, method, body, **pinned, at_most=3).status == status
    assert lab.client.job(later)["state"] == "queued"
    assert +lab.client.counts(app="bulk") == {"cancelled": 3, "queued": 4}
