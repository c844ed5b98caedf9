"""`catalog` and `destroy`, through boto3."""

import csv
import json

from tests.support.daemon import cli
from tests.support.system import until

SMALL = {"m5.large": {"cpus": 2, "memory": "8GiB", "price": 0.096}}


def test_a_written_catalog_is_loaded_and_a_slice_of_a_gpu_is_not_taken_for_a_whole(
    aws, command, tmp_path
):
    aws.front.prices = {"g6f.large": 0.2, "g6.xlarge": 0.8}
    aws.front.spot_prices = {"g6.xlarge": 0.3}
    config = aws.config({}, catalog="types.csv", include=["g6f.large", "g6.xlarge"])

    assert command("catalog", config, "-o", tmp_path / "types.csv").returncode == 0

    whole, part = csv.DictReader((tmp_path / "types.csv").open())
    assert (whole["price"], whole["spot_price"], whole["local_disk_gb"]) == ("0.8", "0.3", "250")
    assert (part["name"], part["gpus"], part["gpu_model"]) == ("g6f.large", "1", "L4")
    job = "{image: x, resources: {gpu: {models: [L4], memory: 20GiB}}}"
    answer = json.loads(command("explain", config, "-", "--json", input=job).stdout)
    assert [each["instance_type"] for each in answer["eligible"]] == ["g6.xlarge"]
    assert [(r["instance_type"], r["reason"]) for r in answer["rejected"]] == [
        ("g6f.large", "gpu_memory")
    ]


def test_a_pool_without_types_fetches_them_once_and_keeps_them(aws, serve):
    aws.front.prices = {"m5.large": 0.5, "m5.xlarge": 0.1}
    daemon = serve(aws.config({}, include="m5.*large"))
    daemon.submit(image="x")
    until(aws.instances)
    assert aws.instances()[0]["InstanceType"] == "m5.xlarge"

    aws.front.denied = {"pricing:GetProducts"}
    daemon.stop()
    daemon.start().submit(image="x", resources={"cpus": 8})
    until(lambda: len(aws.instances()) == 2)
    assert daemon.log("catalog not renewed") == []


def test_destroy_lists_asks_and_removes_only_its_own_cluster(aws, serve, command):
    config = aws.config(SMALL, min_workers=1)
    aws.front.iam.admit(cluster="other")
    for cluster in ("other", "lab"):
        daemon = serve({**config, "cluster": cluster})
        until(lambda daemon=daemon: any(worker["instance"] for worker in daemon.client.workers()))
        refusal = cli("destroy", "--config", daemon.config_file, "--yes")
        assert "stop it first" in refusal.stderr
        daemon.stop()
    theirs, ours = (each["InstanceId"] for each in aws.instances())

    declined = command("destroy", config, input="")
    assert (declined.returncode, aws.states()) == (1, ["running"] * 2)
    assert ours in declined.stdout and "sg-" in declined.stdout and theirs not in declined.stdout

    aws.front.denied = {"ec2:DescribeVolumes"}
    partly = command("destroy", config, input="y\n")
    assert (partly.returncode, aws.states()) == (1, ["running", "terminated"])
    assert "Volumes may still be there: DescribeVolumes" in partly.stderr
    aws.front.denied = set()
    assert "has nothing in the cloud" in command("destroy", config).stderr


def test_a_slurm_that_does_not_answer_keeps_no_instance_from_destroy(aws, serve, command, tmp_path):
    config = aws.config(SMALL, min_workers=1)
    daemon = serve(config)
    until(lambda: any(worker["instance"] for worker in daemon.client.workers()))
    daemon.stop()
    options = {"environment": {"PATH": str(tmp_path)}}
    config["pools"]["hpc"] = {"driver": "slurm", "instance_types": SMALL, "options": options}

    partly = command("destroy", config, "--yes")

    assert (partly.returncode, aws.states()) == (1, ["terminated"])
    assert "pools.hpc may still be there: squeue was not found" in partly.stderr
