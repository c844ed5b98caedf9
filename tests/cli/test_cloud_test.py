"""`cloud-test`, through boto3, on pretend machines."""

import json
import re
import subprocess

import pytest

from dispatcher import __version__
from dispatcher.cli.cloud_test import checks
from tests.support.daemon import local_pool
from tests.support.ec2_front import error
from tests.support.engines import IMAGE
from tests.support.s3_rules import refusal

SMALL = {"m5.large": {"cpus": 2, "memory": "8GiB", "price": 0.096}}
GPU = {"g5.xlarge": {"cpus": 4, "memory": "16GiB", "price": 1, "gpu": {"count": 1}}}
HERE = {"pools": {"here": local_pool({"small": {"cpus": 1, "memory": "1GiB", "price": 12}})}}


def failures(done):
    return {name: each["message"] for name, each in findings(done).items() if not each["ok"]}


def findings(done):
    return {each["subject"]: each for each in json.loads(done.stdout)["findings"]}


def test_a_dry_run_names_missing_permissions_and_a_quota_of_zero(aws, command):
    assert command("cloud-test", aws.config(SMALL | GPU), "--dry-run").returncode == 0
    aws.front.denied, aws.front.quotas = {"ec2:RunInstances"}, {("g", "on-demand"): 0}

    done = command("cloud-test", aws.config(SMALL | GPU), "--dry-run")

    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert (done.returncode, len(failed), aws.instances()) == (1, 2, [])
    assert "ec2:RunInstances" in failed[0] and "0 vCPUs" in failed[1]
    assert "123456789012" in done.stdout


def test_a_reservation_for_another_of_the_pools_types_fails_no_step(cloud, command):
    reservation = cloud.aws.front.capacity.reserve("g5.xlarge")
    config = cloud.config(SMALL | GPU, options={"capacity_reservations": reservation})

    for options in (["--dry-run"], ["--dry-run", "--type=m5.large"], []):
        assert failures(command("cloud-test", config, "--json", *options)) == {}

    assert [each["InstanceType"] for each in cloud.aws.instances()] == ["m5.large"]


def test_a_reservation_in_a_pool_of_the_catalog_fails_only_if_include_leaves_it_out(cloud, command):
    options = {"capacity_reservations": cloud.aws.front.capacity.reserve("g5.xlarge")}

    def failed(*include):
        config = cloud.config({}, options=options, include=include)
        return failures(command("cloud-test", config, "--json", "--dry-run", "--type=m5.large"))

    assert failed("m5.large", "g5.*") == {}
    assert "is for g5.xlarge" in str(failed("m5.large"))


def test_one_spot_instance_is_tried_with_its_gpu_and_its_notice_and_is_terminated(cloud, command):
    cloud.aws.front.spot_prices = {"g5.xlarge": 0.3}
    config = cloud.config(SMALL | GPU, min_workers=3)

    done = command("cloud-test", config, "--type=g5.xlarge", f"--image={IMAGE}", "--spot", "--json")

    found = findings(done)
    assert done.returncode == 0, done.stdout
    assert list(found) == [
        *("launch", "boot", "engine", "gpu", "job"),
        *("gpu in a container", "spot notice", "termination"),
    ]
    assert done.stderr.startswith("dispatcher: cost: about $0.03, for one g5.xlarge at $0.3")
    assert re.search(r"\$[\d.]+/h", done.stderr)[0] in found["launch"]["message"]
    assert "NVIDIA A10G" in found["gpu"]["message"] and "Linux" in found["job"]["message"]
    ((gpu,),) = cloud.gpus.values()
    assert gpu in found["gpu in a container"]["message"]
    (instance,) = cloud.aws.instances()
    assert (instance["InstanceLifecycle"], instance["State"]["Name"]) == ("spot", "terminated")


def test_a_gpu_or_a_notice_that_does_not_work_says_what_to_change(
    cloud, docker, busybox_tar, command
):
    # Its PATH misses what NVIDIA's hook brings.
    docker("import", "--change=ENV PATH=/bin", busybox_tar, image := "localhost/no-gpu:test")
    cloud.aws.front.spot_prices = {"g5.xlarge": 0.3}
    cloud.image = "rm /usr/bin/curl"

    done = command("cloud-test", cloud.config(GPU), f"--image={image}", "--spot", "--json")

    failed = failures(done)
    assert (done.returncode, list(failed)) == (1, ["gpu in a container", "spot notice"])
    assert "container toolkit" in failed["gpu in a container"]
    assert "curl: not found" in failed["spot notice"] and "needs curl" in failed["spot notice"]
    assert cloud.aws.states() == ["terminated"]


def test_an_output_an_input_and_a_checkpoint_go_through_the_bucket_and_are_removed(bucket, command):
    storage = {"buckets": ["*-logs", f"{bucket.name}/lab"], "s3": bucket.settings}

    done = command("cloud-test", {**HERE, "storage": storage})

    assert done.returncode == 0, done.stdout
    lines = done.stdout.splitlines()
    assert lines[0].strip() == (
        "cost: about $1.00, for one small at $12/h for 5m; "
        "$7.00 if every step takes until its time-out (35m)"
    )
    assert "ok      checkpoint: one attempt saved it, and the next resumed from it" in lines
    assert "-       spot notice: not tested; add --spot" in lines
    by_the_worker = [call for call in bucket.calls if call.presigned]
    assert {(call.method, call.path.endswith(".tar")) for call in by_the_worker} == {
        (method, is_checkpoint) for method in ("GET", "PUT") for is_checkpoint in (False, True)
    }
    assert all(call.path.startswith(f"/{bucket.name}/lab/") for call in by_the_worker)
    assert (bucket.keys(), bucket.unfinished_uploads()) == ([], [])


def test_a_bucket_that_refuses_an_upload_says_what_to_allow(bucket, command):
    bucket.intercept = lambda call: refusal(403, "AccessDenied") if call.method == "POST" else None
    config = {**HERE, "storage": {"s3": bucket.settings}}

    failed = failures(command("cloud-test", config, f"--storage={bucket.url}", "--json"))

    assert list(failed) == ["storage"]
    assert "AccessDenied" in failed["storage"] and "PutObject" in failed["storage"]


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_a_missing_bucket_is_found_before_anything_is_launched(aws, bucket, command, options):
    bucket.intercept = lambda call: refusal(404, "NoSuchBucket")
    config = aws.config(SMALL) | {"storage": {"buckets": bucket.name, "s3": bucket.settings}}

    failed = failures(command("cloud-test", config, "--json", *options))

    assert (list(failed), aws.instances()) == (["storage"], [])
    assert "does not exist" in failed["storage"] and "correct its name" in failed["storage"]


def test_a_workers_upload_that_is_refused_leaves_the_later_steps_untested(bucket, command):
    bucket.intercept = lambda call: refusal(403, "AccessDenied") if call.presigned else None
    config = {**HERE, "storage": {"s3": bucket.settings}}

    done = command("cloud-test", config, f"--storage={bucket.url}", "--json")

    assert "a route to the store" in failures(done)["output"]
    assert {"input", "checkpoint"} <= json.loads(done.stdout)["untested"].keys()


def test_a_report_replaces_no_other_file(aws, command, tmp_path):
    (precious := tmp_path / "notes.json").write_text('{"mine": 1}')
    done = command("cloud-test", aws.config(SMALL), f"--report={precious}")
    assert (done.returncode, precious.read_text()) == (2, '{"mine": 1}')


def test_with_no_bucket_its_files_go_through_a_file_root(command, tmp_path):
    (root := tmp_path / "root").mkdir()
    done = command("cloud-test", {**HERE, "storage": {"file_roots": [str(root)]}}, "--json")
    assert done.returncode == 0, done.stdout
    assert root.as_uri() in findings(done)["output"]["message"]
    assert list(root.iterdir()) == []


@pytest.mark.parametrize(
    ("faults", "passes", "words"),
    [
        ({}, True, "read it back"),
        ({"cuinit": 100}, False, "cuInit gives CUDA error 100"),
        ({"context": 999}, False, "cuDevicePrimaryCtxRetain gives CUDA error 999"),
    ],
)
def test_where_there_is_python_the_gpus_memory_is_written_and_read(nvidia, faults, passes, words):
    nvidia.install()
    nvidia.fail(**faults)
    done = subprocess.run(
        ["sh", "-ec", checks.GPU_SCRIPTS["cuda"]], capture_output=True, text=True, check=False
    )
    assert (done.returncode == 0) == passes
    assert words in done.stdout + done.stderr


def test_the_report_tells_what_failed_and_holds_no_secret(cloud, command, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a-session-token")
    (tmp_path / "key").write_text("a-jobs-secret\n")
    (tmp_path / "key").chmod(0o600)
    config = cloud.config(SMALL, boot_script="echo logging in with hunter2-password; exit 3")
    config["secrets"] = {"key": {"file": "key"}}
    file = tmp_path / "report.json"

    done = command("cloud-test", config, f"--report={file}")

    assert "hunter2-password" in done.stdout and "hunter2" not in file.read_text()
    report = json.loads(file.read_text())
    assert (report["ok"], report["finished"], report["version"]) == (False, True, __version__)
    assert "boot_script exited with 3" in report["findings"][1]["message"]
    assert report["workers"][0]["instance_type"] == "m5.large"

    # The cloud's own words may quote anything that it was sent.
    said = "a-session-token a-jobs-secret AKIAIOSFODNN7EXAMPLE arn:aws:iam::123456789012:user/x "
    said += "https://ann:pass@host/key?X-Amz-Signature=abc123 stays"
    cloud.aws.front.intercept = lambda call: (
        error("UnauthorizedOperation", said, 403) if call["Action"] == "RunInstances" else None
    )
    command("cloud-test", config, f"--report={file}")
    (launch,) = json.loads(file.read_text())["findings"]
    assert (
        "[removed] [removed] [removed] arn:aws:iam::[removed]:user/x "
        "https://[removed]@host/key?[removed] stays"
    ) in launch["message"]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--report=/nonexistent/report.json", "--report: cannot write"),
        ("--storage=s3://another/", "is not within storage.buckets (ours)"),
        ("--type=m5.larg", "the nearest: m5.large"),
        ("--storage=ours", "must start with s3://"),
    ],
)
def test_a_mistake_in_an_option_is_found_before_anything_is_launched(aws, command, option, words):
    done = command("cloud-test", aws.config(SMALL) | {"storage": {"buckets": "ours"}}, option)
    assert (done.returncode, aws.instances()) == (2, [])
    assert words in done.stderr


def test_it_says_why_an_instance_was_not_reached_and_what_to_check(aws, command):
    done = command("cloud-test", aws.config(SMALL, boot_timeout="1s"), "--json")

    found = findings(done)
    assert (done.returncode, found["boot"]["ok"], found["termination"]["ok"]) == (1, False, True)
    for words in ("SSH to ec2-user@127.10.", "the security group", "Its console ends"):
        assert words in found["boot"]["message"]
    assert aws.states() == ["terminated"]


def test_it_says_why_nothing_could_be_launched(aws, command):
    aws.front.quotas = {("g", "on-demand"): 0}
    done = command("cloud-test", aws.config(GPU))
    assert done.returncode == 1
    assert "next try" not in done.stdout
    assert "VcpuLimitExceeded" in done.stdout and "Ask the cloud for a higher quota" in done.stdout
