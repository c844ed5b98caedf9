"""An abandoned instance, on a fake machine whose power-off is merely recorded."""

import time

import pytest

from tests.support.machine import Machine
from tests.support.system import until

WAIT = "until [ -e /run/go ]; do sleep 0.1; done"
HELD = "/var/lib/dispatcher-worker/held"
LEFT_BEHIND = """mkdir -p /run/lock; cd /var/lock
    echo '{"UUID":"unlocked","PID":1}' >crunch-run-unlocked.lock
    echo '{"UUID":"stuck","PID":4000000}' >crunch-run-stuck.lock
    exec 3<crunch-run-stuck.lock; flock 3; sleep 1000 &"""
"""The locks of two crunch-runs that have exited. A stuck arv-mount still holds the second."""
CONNECT = """
import os, socket, sys, time
server = socket.create_server((sys.argv[1], int(sys.argv[2])), family=int(sys.argv[3]))
client = socket.create_connection(server.getsockname()[:2])
accepted = server.accept()[0]
open("/run/connected", "w").close()
while not os.path.exists("/run/go"):
    time.sleep(0.1)
client.close()
accepted.close()
time.sleep(1000)
"""
"""A fake machine's SSH connections are in the host's network, so this makes one in its own."""


def is_off(machine):
    return "poweroff" in machine.recorded()


def is_held(machine):
    return (machine.root / HELD.lstrip("/")).exists()


@pytest.fixture
def boot(site, tmp_path):
    """Boots machines from the user data of a real launch, with the guard's timeout cut to 2 s."""
    daemon = site.serve(TimeoutBooting="7m", TimeoutProbe="90s")
    site.reaches(uuid := site.server.add(WAIT), "Running")
    user_data = site.machine_of(uuid)[1].sh("cat /run/user-data")
    daemon.stop()
    assert user_data.count("timeout=510\n") == 1
    brief = user_data.replace("timeout=510\n", "timeout=2\n").encode()
    machines = []

    def boot_one(before_boot=""):
        (home := tmp_path / f"guarded-{len(machines)}").mkdir()
        image = f"{site.cloud.image}\n{before_boot}"
        machines.append(Machine(home, ("127.0.0.1", 0), brief, 1024, None, before_boot=image))
        until(lambda: "user data has ended" in machines[-1].console.read_text())
        return machines[-1]

    yield boot_one
    for machine in machines:
        machine.power_off()


def connected(address, port, family):
    return f"""/usr/local/bin/python3 -c '{CONNECT}' {address} {port} {family} &
        until [ -e /run/connected ]; do sleep 0.05; done"""


def test_an_instance_stays_on_only_while_connected_running_a_container_or_held(site, boot):
    port = site.aws.ssh_port
    hold = f"install -D /dev/null {HELD}"
    in_use = [boot(connected("127.0.0.1", port, 2)), boot(connected("::1", port, 10)), boot(hold)]
    in_use.append(running := boot(hold))
    site.server.serve_at(running.root / "run/arvados.sock")
    site.start_as_arvados(running, site.server.add(WAIT))
    running.sh(f"rm {HELD}")
    # It begins last, so by the time it is off the others have been up for longer.
    abandoned = boot(f"{connected('127.0.0.1', 443, 2)}\n{LEFT_BEHIND}")
    until(lambda: is_off(abandoned), timeout=30)
    assert not any(map(is_off, in_use))

    released_at = time.monotonic()
    for machine in in_use:
        machine.sh(f"touch /run/go; rm -f {HELD}")
    until(lambda: any(map(is_off, in_use)), timeout=30)
    assert time.monotonic() - released_at > 2
    until(lambda: all(map(is_off, in_use)), timeout=30)


def test_the_guard_hears_of_a_hold_and_of_its_end_under_the_other_dispatcher(site):
    daemon = site.serve()
    site.reaches(uuid := site.server.add(WAIT), "Running")
    id, machine = site.machine_of(uuid)
    assert daemon.command("hold", id).status == 200
    until(lambda: is_held(machine) and site.tags(id)["ArvadosIdleBehavior"] == "hold")

    daemon.stop()
    site.aws.ec2.create_tags(Resources=[id], Tags=[{"Key": "ArvadosIdleBehavior", "Value": "run"}])
    daemon.start()
    until(lambda: not is_held(machine))


def test_the_guard_hears_of_the_hold_of_an_instance_whose_boot_fails(site):
    daemon = site.serve(BootProbeCommand="touch /tmp/probed; false")
    site.server.add()
    ((id, machine),) = until(lambda: list(site.cloud.machines.items()))
    until((machine.root / "tmp/probed").exists)
    assert daemon.command("hold", id).status == 200
    until(lambda: is_held(machine))
