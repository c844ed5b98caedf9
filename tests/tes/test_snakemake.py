"""A real Snakemake, through its TES plug-in, with Podman and with moto for its storage."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import token_of
from tests.support.s3 import Bucket
from tests.support.system import need, sh
from tests.support.tes import Site

HOME = Path("/opt/snakemake")
SNAKEFILE = """
rule gather:
    input: expand("shout/{word}.txt", word=["fan", "out"])
    output: "all.txt"
    shell: "cat {input} >{output}; echo $DISPATCHER_JOB_ID >>{output}"

rule words:
    output: "words.txt"
    shell: "echo fan in and out | tr ' ' '\\\\n' >{output}"

rule shout:
    input: "words.txt"
    output: "shout/{word}.txt"
    shell: "grep {wildcards.word} {input} | tr a-z A-Z >{output}"
"""
# The last job of each rule waits for the three from which its size is learned. The large
# one needs enough to be given over the 2 GiB that come with a CPU in any case.
OVERSIZED = """
rule all:
    input: "small/3", "large/3"
""" + "".join(
    f"""
rule {name}:
    input: lambda w: expand("{name}/{{n}}", n=range(3)) if w.n == "3" else []
    output: "{name}/{{n}}"
    resources: mem_mb=6000
    shell: "python -c 'held = bytes([1]) * ({mib} << 20)'; echo $DISPATCHER_MEMORY_MIB >{{output}}"
"""
    for name, mib in {"small": 1, "large": 1300}.items()
)
# The plug-in idles for 40 s before its first poll, and has no option for that.
SNAKEMAKE_WITHOUT_DELAY = """if True:
    import snakemake.cli, snakemake_executor_plugin_tes as plugin
    plugin.common_settings.init_seconds_before_status_checks = 0
    snakemake.cli.main()"""


@pytest.fixture
def site(request, tmp_path, podman):
    """A rule gives each task this machine's Python and Snakemake, in place of a large image."""
    python = need(str(HOME / "bin" / "python"))
    prefix = Path(sh(python, "-c", "import sys; print(sys.base_prefix)").strip())
    paths = {"usr": "/usr", "snakemake": str(HOME)}
    paths |= {} if prefix.is_relative_to("/usr") else {"python": str(prefix)}
    settings = Path(podman.env["CONTAINERS_CONF"]).read_text()
    (own := tmp_path / "containers.conf").write_text(settings.replace('"none"', '"host"'))
    rule = {"match": {"name": "snakejob.*"}, "set": {"volumes": paths, **request.param}}
    volumes = {name: {"path": path, "users": "ann"} for name, path in paths.items()}
    made = Site(tmp_path, podman.env | {"CONTAINERS_CONF": str(own)}, None, [rule], volumes=volumes)
    yield made
    made.daemon.clean_up()


@pytest.fixture
def bucket(s3_server):
    with contextlib.closing(Bucket(s3_server)) as made:
        yield made


def run_workflow(snakefile, site, registry, bucket, tmp_path):
    """Run the workflow to its success, and return its tasks, newest first."""
    files = {f"/{name}": Path(f"/usr/{name}") for name in ("lib", "lib64", "bin/bash")}
    # Each job would fetch the storage plug-in, which it has already.
    files["/bin/pip"] = "#!/bin/sh\n"
    files["/etc/passwd"] = "root:x:0:0::/tmp:/bin/sh\n"
    env = [f"PATH=/bin:{HOME}/bin:/usr/bin", "AWS_EC2_METADATA_DISABLED=true", "HOME=/tmp"]
    image = registry.push("snakemake", "test", {"Env": env}, files)
    (work := tmp_path / "workflow").mkdir()
    (work / "Snakefile").write_text(snakefile)
    options = {
        "executor": "tes",
        "tes-url": site.daemon.url,
        "container-image": image,
        "default-storage-provider": "s3",
        "default-storage-prefix": bucket.url,
        # Snakemake has keys of its own, so it is not held to the daemon's IAM policy.
        "storage-s3-endpoint-url": bucket.direct_url,
        "jobs": 2,
        "scheduler": "greedy",
        "seconds-between-status-checks": 1,
    }
    keys = {f"SNAKEMAKE_STORAGE_S3_{name}_KEY": "testing" for name in ("ACCESS", "SECRET")}

    done = subprocess.run(
        [
            HOME / "bin/python",
            "-c",
            SNAKEMAKE_WITHOUT_DELAY,
            *(f"--{k}={v}" for k, v in options.items()),
        ],
        cwd=work,
        env={**os.environ, **keys, "SNAKEMAKE_TES_TOKEN": token_of("ann"), "HOME": str(work)},
        capture_output=True,
        text=True,
        check=False,
        timeout=200,
    )
    tasks = site.tes.list(view="FULL")["tasks"]
    assert done.returncode == 0, done.stderr + json.dumps([task["logs"] for task in tasks])
    return tasks


def read(bucket, key):
    return bucket.client.get_object(Bucket=bucket.name, Key=key)["Body"].read().decode()


@pytest.mark.parametrize("site", [{"app": "snakemake"}], indirect=True, ids=["app"])
def test_a_workflow_of_three_rules_with_a_fan_out(site, registry, bucket, tmp_path):
    tasks = run_workflow(SNAKEFILE, site, registry, bucket, tmp_path)

    assert read(bucket, "all.txt") == f"FAN\nOUT\n{tasks[0]['id']}\n"
    assert [task["name"].split(".")[1] for task in tasks] == ["gather", "shout", "shout", "words"]
    assert site.daemon.client.counts(app="snakemake")["succeeded"] == 4


@pytest.mark.parametrize("site", [{"right_size": True}], indirect=True, ids=["right_size"])
def test_one_tes_rule_right_sizes_each_step_by_its_own_use(site, registry, bucket, tmp_path):
    tasks = run_workflow(OVERSIZED, site, registry, bucket, tmp_path)

    small, large = ([int(read(bucket, f"{r}/{n}")) for n in range(4)] for r in ("small", "large"))
    assert small[:3] == large[:3] == [6144] * 3
    assert small[3] < large[3] < 6144
    assert [(task["state"], len(task["logs"])) for task in tasks] == [("COMPLETE", 1)] * 8
