"""`usage`, against the real daemon."""

import csv
import json
import sys
from datetime import timedelta

import pytest

from dispatcher.cli.apps import advice
from dispatcher.client import ApiError, ClientError
from tests.support.daemon import local_pool, token_of, users


def test_users_see_their_own_waste_and_the_advice_that_admins_see(serve, tmp_path):
    people = users(tmp_path, ann={}, bob={}, vic={"role": "viewer"})
    types = {"one": {"cpus": 3, "memory": "8GiB", "price": 36}}
    daemon = serve({"users": people, "pools": {"p": local_pool(types, allow_processes=["ann"])}})
    ann, bob, vic = (daemon.client_for(token_of(name)) for name in people)
    job = {
        "app": "=greedy",
        "command": [sys.executable, "-c", "bytearray(b'x') * 90_000_000"],
        "resources": {"memory": "2GiB"},
        "array": 3,
    }
    submission = ann.submit(job)
    ann.wait(submission=submission.id, timeout=60)

    report = ann.usage(since="1d")
    (row,) = report["items"]
    assert (row["user"], row["app"], row["attempts"]) == ("ann", "=greedy", 3)
    assert row["cost"] == pytest.approx(ann.cost(since="1d")["total"]["work"], abs=1e-6)
    assert 0 < row["wasted"] < row["cost"] and 90e6 < row["enough_memory"] < 2**30
    assert report["oversized"] == vic.apps()[0]["oversized"] != []
    assert vic.usage(since=timedelta(hours=1))["items"] == ann.usage(ids=submission.ids)["items"]
    assert vic.usage(since="1d")["items"] == [row]

    for selection in {"since": "1d"}, {"ids": submission.ids}, {"submission": submission.id}:
        his = bob.usage(**selection)
        assert (his["items"], his["oversized"], his["total"]["attempts"]) == ([], [], 0)
    with pytest.raises(ApiError, match="sees no one else's"):
        bob.usage(user="ann")
    with pytest.raises(ApiError, match="usage cannot be grouped by 'pol'; did you mean pool"):
        ann.usage("pol")
    with pytest.raises(ApiError, match="is after until"):
        ann.usage(since="today", until="3d")
    with pytest.raises(ClientError, match="empty"):
        ann.usage(app="")

    printed = daemon.cli("usage", "--submission", submission.id).stdout
    assert "ann: =greedy asks for memory: 2 GiB, and the most that any of 3 jobs used" in printed
    assert printed.splitlines()[3].split()[:3] == ["total", "-", "3"]
    text = daemon.cli("usage", "--by", "app", "--since", "1d", "--csv").stdout
    assert next(csv.DictReader(text.splitlines()))["app"] == "'=greedy"
    reply = daemon.http("GET", "/api/v1/usage?by=app&since=1d&format=csv")
    assert reply.body.decode().splitlines() == text.splitlines()
    nothing = daemon.cli("usage", "--user", "anne", "--json")
    assert json.loads(nothing.stdout)["items"] == [] and "check the names" in nothing.stderr


def test_advice_rounds_what_was_used_and_keeps_requests_exact():
    row = {"user": "ann", "app": "nap", "step": None, "variant": "default", "resource": "memory"}
    row |= {"asked": 2 * 10**9, "most_used": 221_184, "enough": 1280 * 2**20, "jobs": 19}
    assert advice(row) == (
        "ann: nap asks for memory: 2 GB, and the most that any of 19 jobs used was 216 KiB;"
        " 1,280 MiB would do."
    )
