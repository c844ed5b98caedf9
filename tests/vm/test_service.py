"""Follows docs/operators/service.md on a new machine. The tests go on from each other, in order.

The packages that the page names are in the image already, and pip finds wheels on a disk.
"""

import json
import re
import shutil
import textwrap

import pytest

from tests.support.system import ROOT, free_port, lacking, sh
from tests.vm import jobs
from tests.vm.guest import BUSYBOX, IMAGE_FOLDER, Guest, eventually

PAGE = (ROOT / "docs/operators/service.md").read_text()
PREPARE = """
mount -o ro /dev/disk/by-label/files /mnt
cp -r /mnt/source /root/dispatcher
printf '[global]\\nno-index = true\\nfind-links = /mnt/wheels\\n' >/etc/pip.conf
mv /usr/bin/docker /root/docker
"""


def follow(guest, words):
    """Runs the one block of commands on the page that has these words."""
    blocks = re.findall(r"^ *```sh\n(.*?)^ *```", PAGE, re.S | re.M)
    (block,) = (textwrap.dedent(each) for each in blocks if words in each)
    return guest.sh(f"cd /root/dispatcher; bash -e <<'END'\n{block}END")


def api(guest, path, body=None):
    """curl starts far quicker than the command does."""
    curl = 'curl -sS --fail-with-body -H "Authorization: Bearer $(cat /var/lib/dispatcher/token)"'
    curl += f" 'http://127.0.0.1:9006/api/v1/{path}'"
    if body:
        curl += f" -H 'Content-Type: application/json' --data @- <<'END'\n{json.dumps(body)}\nEND"
    return guest.sh(curl)


def ready_worker(guest, condition):
    def found():
        workers = json.loads(api(guest, "workers"))["items"]
        return next((w for w in workers if w["state"] == "ready" and condition(w)), None)

    return eventually(found)


def submit(guest, script, **job):
    job = {"image": BUSYBOX, "command": ["sh", "-c", script], "resources": jobs.SMALL, **job}
    return json.loads(api(guest, "jobs", job))["ids"][0]


def ended(guest, id):
    eventually(lambda: json.loads(api(guest, f"jobs/{id}?wait=30"))["ended_at"])
    logs = {name: api(guest, f"jobs/{id}/logs?stream={name}") for name in ("stdout", "stderr")}
    return {**json.loads(api(guest, f"jobs/{id}")), **logs}


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    if not (IMAGE_FOLDER / "wheels").exists():
        lacking("wheels for the guest; run `make test-vm`")
    home = tmp_path_factory.mktemp("host")
    shutil.copytree(IMAGE_FOLDER / "wheels", home / "files/wheels")
    for name in sh("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\n"
    ):
        if (ROOT / name).is_file():
            (copy := home / "files/source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)
    machine = Guest(home, ("127.0.0.1", free_port()), b"#!/bin/sh\n", cdrom=home / "files")
    try:
        eventually(lambda: machine.boots)
        machine.sh(PREPARE)
        yield machine
    finally:
        print(machine.run("journalctl --no-pager -n 200 -u 'dispatcher*'")[1])
        machine.power_off()


def test_the_install_steps_end_with_a_job_that_has_run(guest):
    follow(guest, "python3 -m venv")
    guest.sh("systemctl enable --now dispatcher-agent")
    follow(guest, "one-machine.yaml /etc")
    assert "hello" in follow(guest, "dispatcher run -- echo hello").splitlines()


def test_a_worker_whose_podman_is_not_set_up_says_what_it_lacks(guest):
    warnings = " ".join(ready_worker(guest, bool)["warnings"])
    assert "not held to the CPUs and memory" in warnings and "enable-linger" in warnings
    assert "no subordinate ids" in warnings
    assert "not held to the CPUs and memory" in guest.sh("dispatcher workers")


def test_after_the_steps_for_rootless_podman_its_limits_hold(guest):
    follow(guest, "--add-subuids")
    guest.sh("systemctl reload dispatcher")
    ready_worker(guest, lambda worker: worker["engines"] == ["podman"] and not worker["warnings"])
    job = ended(guest, submit(guest, jobs.LIMITS))
    assert (job["stdout"], job["stderr"]) == (jobs.SMALL_LIMITS, "")


def test_an_upgrade_brings_a_new_agent_and_disturbs_no_job(guest):
    id = submit(guest, "echo ready; until [ -e /tmp/go ]; do sleep 1; done; echo done")
    eventually(lambda: "ready" in api(guest, f"jobs/{id}/logs"))
    agent = "cat /var/lib/dispatcher-agent/*/agent"
    old_agent = json.loads(guest.sh(agent))[0]

    guest.sh("systemctl restart dispatcher-agent")
    eventually(lambda: not guest.succeeds(f"kill -0 {old_agent}"))
    guest.sh("""echo '__version__ = "99.0"' >/root/dispatcher/dispatcher/__init__.py""")
    follow(guest, "rm -rf build")

    assert '"version": "99.0"' in guest.sh(
        "journalctl -u dispatcher -o cat | grep serving | tail -n 1"
    )
    ready_worker(guest, bool)
    guest.sh(f"dispatcher exec {id} -- touch /tmp/go")
    job = ended(guest, id)
    assert (job["stdout"], len(job["attempts"])) == ("ready\ndone\n", 1)


def test_a_reboot_publishes_no_half_result_and_brings_all_back(guest):
    id = submit(guest, "trap 'exit 0' TERM; echo ready; while :; do sleep 1 & wait; done")
    eventually(lambda: "ready" in api(guest, f"jobs/{id}/logs"))

    guest.reboot()

    def first_outcome():
        return json.loads(api(guest, f"jobs/{id}"))["attempts"][0]["outcome"]

    assert eventually(first_outcome) == "lost"
    guest.sh(f"dispatcher cancel {id}")
    assert ended(guest, submit(guest, jobs.LIMITS))["stdout"] == jobs.SMALL_LIMITS


def test_after_the_steps_for_docker_it_runs_the_jobs(guest):
    guest.sh("mv /root/docker /usr/bin/docker; systemctl start docker")  # As its package does.
    follow(guest, "usermod -aG docker")
    ready_worker(guest, lambda worker: worker["engines"][0] == "docker")
    assert ended(guest, submit(guest, jobs.LIMITS))["stdout"] == jobs.SMALL_LIMITS
    assert "busybox" in guest.sh("docker images")


def test_the_files_that_the_example_configs_name_can_be_made(guest):
    follow(guest, "openssl rand")
    guest.sh("cd /etc/dispatcher; runuser -u dispatcher -- cat admin.token key.pem lab_ed25519")
