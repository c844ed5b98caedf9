"""Variants, builds and replicas on the real daemon, as the commands show them."""

import json
import sys

import pytest

from tests.support.daemon import Daemon, cli, local_pool
from tests.support.system import until

ONE = {"cpus": 1, "memory": "2GiB"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    (directory / "data").mkdir()
    builds = {"built": {"command": ["echo", "the site's own"]}}
    pools = {
        "old": local_pool(
            {"old": ONE | {"price": 1}}, labels={"cpu": "old"}, min_workers=3, max_workers=3
        ),
        "new": local_pool({"new": ONE | {"price": 3}}, labels={"cpu": "new"}, apps=builds),
    }
    daemon = Daemon(directory, config := {"pools": pools, "storage": {"file_roots": ["data"]}})
    daemon.config, daemon.root = config, directory / "data"
    yield daemon.start()
    daemon.clean_up()


def test_why_explain_and_apps_show_the_figures_behind_a_choice(site):
    job = {
        "app": "fit",
        "command": ["sh", "-c", "echo $BUILD $KEPT {{index}}"],
        "env": {"BUILD": "plain", "KEPT": "kept"},
        "resources": {"memory": "1GiB"},
        "expected_runtime": "1h",
        "optimize": "time",
        "variants": [
            {"name": "plain", "requires": {"labels": {"cpu": "old"}}},
            {
                "name": "tuned",
                "speed": 8,
                "env": {"BUILD": "tuned{{index}}"},
                "requires": {"labels": {"cpu": "new"}},
            },
        ],
    }
    explain = "explain", "-", "--config", site.config_file, "--json"
    before = json.loads(cli(*explain, input=json.dumps(job)).stdout)["eligible"]
    assert [
        (each["variant"], round(each["projected_runtime"]), each["basis"]) for each in before
    ] == [
        ("tuned", 450, "declared"),
        ("plain", 3600, "declared"),
    ]
    assert before[0]["projected_cost"] == pytest.approx(3 * (60 + 450) / 3600)

    ids = site.client.submit(job | {"array": 3}).ids
    assert site.ended(ids[0])["attempts"][0]["variant"] == "tuned"
    site.client.wait(ids=ids, timeout=60)

    assert site.client.logs(ids[0]) == b"tuned0 kept 0\n"
    why = site.cli("why", ids[0]).stdout
    assert "as variant tuned" in why and "on this type" in why
    until(
        lambda: (
            "instance_type"
            in [
                e["basis"]
                for e in json.loads(cli(*explain, input=json.dumps(job)).stdout)["eligible"]
            ]
        )
    )
    (app,) = (
        app
        for app in json.loads(site.cli("apps", "--json").stdout)["items"]
        if app["name"] == "fit"
    )
    assert sum(row["succeeded"] for row in app["hardware"]) == 3
    assert all(row["cost_per_job"] > 0 for row in app["hardware"])


def test_apps_says_where_a_request_is_far_above_the_use(site):
    command = [sys.executable, "-c", "bytearray(b'x') * 90_000_000"]
    job = {"app": "greedy", "command": command, "resources": {"memory": "1GiB"}, "array": 3}
    site.client.wait(submission=site.client.submit(job).id, timeout=60)

    assert (
        "greedy asks for memory: 1 GiB, and the most that any of 3 jobs used"
        in site.cli("apps").stdout
    )


def test_a_pools_own_build_runs_and_counts_for_reuse(site):
    job = {
        "app": "built",
        "command": ["echo", "upstream"],
        "requires": {"pools": ["new"]},
        "reuse": True,
    }
    assert site.run(**job)["stdout"] == "the site's own\n"
    assert site.run(**job)["reused"]

    site.config["pools"]["new"]["apps"]["built"]["command"][1] = "rebuilt"
    site.configure(site.config)
    site.reload()

    again = site.run(**job)
    assert (again["stdout"], again["reuse"]["differs"]) == ("rebuilt\n", ["pools.new.apps"])


def test_only_the_bytes_that_replicas_agree_on_are_published(site):
    job = site.run(
        "[ $DISPATCHER_ATTEMPT = 2 ] && echo wrong >out || echo right >out; cat out",
        outputs={"path": "out", "url": f"{site.root}/out"},
        requires={"pools": ["old"]},
        replicas={"count": 2, "quorum": 2},
    )

    assert [attempt["outvoted"] for attempt in job["attempts"]] == [False, True, False]
    assert (job["state"], job["stdout"], (site.root / "out").read_text()) == (
        "succeeded",
        "right\n",
        "right\n",
    )
    until(lambda: [path.name for path in site.root.iterdir()] == ["out"])
    assert site.metric("outvoted_total") == 1
