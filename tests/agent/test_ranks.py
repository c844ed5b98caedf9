"""A rank of a gang: it waits for its peers, and only they can reach it."""

import contextlib
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.agent.conftest import NOBODY
from tests.agent.test_tunnels import visit  # noqa: F401 (a fixture)
from tests.support.system import need, sh, until

GROUP = 2_140_000_007
RANK_1 = {"gang": {"rank": 1, "group": GROUP}}
SERVE = "cd $(mktemp -d); echo page >index.html; exec busybox httpd -f -p 8080"
UDP_SERVER = """
import socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind((sys.argv[1], int(sys.argv[2])))
print("listening", flush=True)
while True:
    query, client = server.recvfrom(512)
    record = bytes.fromhex("c00c 0001 0001 0000003c 0004 c0000207")
    try:
        server.sendto(query[:2] + bytes.fromhex("8180 0001 0001") + query[8:] + record, client)
    except PermissionError:
        print("refused", client[0], flush=True)
"""
"""Answers each datagram as a name server would, with the address 192.0.2.7."""
UDP_CLIENT = """
import socket, sys
client = socket.socket(type=socket.SOCK_DGRAM)
client.settimeout(float(sys.argv[3]))
client.sendto(b"hello", (sys.argv[1], int(sys.argv[2])))
client.recv(512)
"""


def alone(daemon):
    daemon.replies["gang"].append({"answer": {"addresses": ["127.0.0.1"] * 2, "allowed": []}})


def fetches(namespace, address, port=8080, seconds=60):
    command = ["nsenter", f"--net={namespace}", need("curl"), "-s", "--noproxy", "*"]
    command += ["--max-time", str(seconds), f"http://{address}:{port}/"]
    return subprocess.run(command, capture_output=True, check=False).stdout == b"page\n"


def gets_datagram(namespace, address, port, seconds=60):
    command = ["nsenter", f"--net={namespace}", sys.executable, "-Sc", UDP_CLIENT, address]
    done = subprocess.run([*command, str(port), str(seconds)], capture_output=True, check=False)
    return done.returncode == 0


@contextlib.contextmanager
def name_server(namespace, address):
    command = ["nsenter", f"--net={namespace}", sys.executable, "-Sc", UDP_SERVER, address, "53"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"listening\n"
            yield
        finally:
            server.kill()


@pytest.fixture
def own_directory():
    directory = Path(tempfile.mkdtemp())
    yield directory
    shutil.rmtree(directory)


@pytest.mark.parametrize(
    ("under", "is_root"),
    [(None, True), ("podman", True), ("apptainer", True), ("docker", False)],
    indirect=["under"],
)
def test_only_peers_reach_a_rank_and_the_workers_other_ports_are_left_alone(
    under,
    is_root,
    own_directory,
    new_runs,
    daemon,
    switch,
    visit,  # noqa: F811
):
    worker, peer, stranger = (switch.new_namespace() for _ in range(3))
    account = []
    if not is_root:
        worker = f"/proc/{(under.directory / 'pidfile').read_text()}/ns/net"
        os.chown(own_directory, NOBODY, NOBODY)
        under.directory.chmod(0o711)
        group = (under.directory / "docker.sock").stat().st_gid
        account = [need("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", f"--groups={group}"]
        account += ["env", f"HOME={own_directory}"]
    inside = ["nsenter", f"--net={worker}"]
    python = shutil.which("python3", path="/usr/bin") or sys.executable
    if under and under.name == "apptainer":  # It pulls from a registry on the host's loopback.
        new_runs(directory=own_directory)("true")
    runs = new_runs(launcher=[*inside, *account], python=python, directory=own_directory)
    own, peers, strangers = map(switch.plug, (worker, peer, stranger))
    answer = {"addresses": [peers, own], "allowed": [own, peers]}
    daemon.replies["gang"] += [{"later": True}, {"answer": answer}]
    (own_directory / "index.html").write_text("page\n")
    other = subprocess.Popen([*inside, "busybox", "httpd", "-f", "-p", "8081", "-h", own_directory])
    try:
        spec = RANK_1 | ({"user": {"uid": 1204, "gid": 1200}} if under and is_root else {})
        runs.start(f"echo $MASTER_ADDR $GLOO_SOCKET_IFNAME; {SERVE}", spec=spec)
        assert runs.agent.line() == f"{peers} lan0"
        assert daemon.count("gang") == 2 and not runs.agent.logs["stderr"]
        until(lambda: fetches(peer, own))
        until(lambda: fetches(stranger, own, 8081))
        assert not fetches(stranger, own, seconds=0.5)
        if under and under.name != "apptainer":
            get = "wget -qO- 127.0.0.1:8080; timeout 1 wget -qO- 127.0.0.1:8081"
            assert runs.exec("sh", "-c", get).result()["stdout"] == b"page\n"
        for namespace, address in (stranger, strangers), (worker, "127.0.0.53"):
            with name_server(namespace, address):
                found = runs.exec("busybox", "nslookup", "-type=a", "lab.example", address)
                assert b"192.0.2.7" in found.result()["stdout"]

        assert visit(runs, "forward", port=8080).receive()["op"] == "ready"
        assert "another program" in visit(runs, "forward", port=8081).receive()["message"]
    finally:
        other.kill()
        other.wait()
    runs.agent.send("stop", attempt=runs.attempt)
    assert runs.agent.result()["outcome"] == "cancelled"
    for tables in "iptables", "ip6tables":
        assert "dispatcher" not in sh(*inside, need(tables), "-S")


def test_a_rank_answers_only_its_peers_datagrams_and_can_still_look_up_names(
    new_runs, daemon, switch
):
    worker, peer, stranger = (switch.new_namespace() for _ in range(3))
    runs = new_runs(launcher=["nsenter", f"--net={worker}"])
    own, peers, strangers = map(switch.plug, (worker, peer, stranger))
    daemon.replies["gang"].append({"answer": {"addresses": [peers, own], "allowed": [own, peers]}})
    look_up = f"busybox nslookup -type=a lab.example {strangers} | grep -om1 192.0.2.7"
    serve = shlex.join([sys.executable, "-Sc", UDP_SERVER, "0.0.0.0", "8080"])
    with name_server(stranger, strangers), name_server(worker, own):
        runs.start(f"{look_up}; exec {serve}", spec=RANK_1)
        runs.agent.until(lambda: b"listening\n" in runs.agent.logs["stdout"])

        assert not gets_datagram(stranger, own, 8080, seconds=0.2)
        assert gets_datagram(peer, own, 8080) and gets_datagram(worker, "127.0.0.1", 8080)
        assert gets_datagram(stranger, own, 53)
    runs.agent.send("stop", attempt=runs.attempt)
    assert runs.agent.result()["stdout"] == f"192.0.2.7\nlistening\nrefused {strangers}\n"


def test_a_rank_that_cannot_have_a_firewall_says_so(unprivileged, daemon):
    addresses = ["198.51.100.1", "127.0.0.1"]
    daemon.replies["gang"].append({"answer": {"addresses": addresses[::-1], "allowed": addresses}})
    result = unprivileged("true", spec=RANK_1)
    assert result["outcome"] == "succeeded"
    assert "Other machines can reach this rank's ports" in result["stderr"]


@pytest.mark.parametrize("under", ["docker"], indirect=True)
def test_on_a_cloud_worker_a_ranks_root_cannot_leave_its_group(new_runs, daemon, tmp_path):
    (rules := tmp_path / "firewall").write_text("--gid-owner")
    runs = new_runs(tuned={"engine.ranks.BOOT_FIREWALL": str(rules)})
    alone(daemon)
    said = runs("id -u; id -g; grep CapBnd /proc/self/status", spec=RANK_1)["stdout"].split()
    set_gid = 1 << 6
    assert said[:2] == ["0", str(GROUP)] and not int(said[-1], 16) & set_gid

    rules.write_text("--uid-owner")
    alone(daemon)
    refused = runs("echo ran", spec=RANK_1)
    assert (refused["outcome"], refused["stdout"]) == ("lost", "")


@pytest.mark.parametrize("under", ["docker"], indirect=True)
def test_a_rank_gets_the_workers_rdma_devices(new_runs, daemon, tmp_path, monkeypatch):
    (devices := tmp_path / "dev/infiniband").mkdir(parents=True)
    os.mknod(devices / "uverbs0", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    monkeypatch.setenv("DISPATCHER_DEVICE_ROOT", str(tmp_path))
    alone(daemon)
    result = new_runs()("ls /dev/infiniband; ulimit -l", spec=RANK_1)
    most = sh("sh", "-c", "ulimit -l unlimited; ulimit -Hl")
    assert result["stdout"] == f"uverbs0\n{most}", result
