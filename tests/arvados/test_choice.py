"""Sizes and types, against answers that Arvados's own code gave, and some that it got wrong."""

import json
from pathlib import Path

import pytest

from dispatcher.arvados.cluster import load_cluster
from dispatcher.arvados.explain import explain_container
from tests.support.daemon import cli


def cases(name):
    lines = (Path(__file__).parent / "cases" / f"{name}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def config_of(case, directory):
    cluster = {"Containers": case["containers_config"], "InstanceTypes": case["instance_types"]}
    (path := directory / "config.yml").write_text(json.dumps({"Clusters": {"zzzzz": cluster}}))
    return path


def gist(answer):
    types = [each["instance_type"] for each in answer["eligible"]]
    return {"types": types, "ram": answer["needs"]["memory"], "scratch": answer["needs"]["disk"]}


@pytest.mark.parametrize(
    ("name", "count"), [("arvados-choose", 150), ("arvados-choose-corrected", 13)]
)
def test_each_case_gets_its_types_in_order_and_its_sizes(name, count, tmp_path):
    assert len(cases(name)) == count
    for case in cases(name):
        cluster = load_cluster(config_of(case, tmp_path))
        answer = explain_container(json.dumps(case["container"]).encode(), cluster)
        assert case["expect"].items() <= gist(answer).items(), case["name"]
        assert len(answer["eligible"] + answer["rejected"]) == len(case["instance_types"])


def test_explain_answers_for_a_containers_record(tmp_path):
    case = cases("arvados-choose")[0]
    explain = "explain", "-", "--arvados-config", config_of(case, tmp_path)

    done = cli(*explain, "--json", input=json.dumps(case["container"]))
    assert (done.returncode, gist(json.loads(done.stdout))) == (0, case["expect"])

    old = {"cuda": {"device_count": 1, "driver_version": "99.0", "hardware_capability": "6.0"}}
    done = cli(*explain, input=json.dumps({"runtime_constraints": old}))
    assert done.returncode == 1
    assert "has CUDA 12.4, needs 99.0" in done.stdout
