"""The real daemon at an Arvados site: running containers, and taking over from Arvados."""

import hmac
import json
import signal
import threading
import time
from datetime import datetime

import psycopg
import pytest

from tests.support.arvados.server import ROOT_TOKEN
from tests.support.arvados.site import INSTANCE_SET, SMALL
from tests.support.ec2_front import error
from tests.support.system import until

WAIT = "until [ -e /run/go ]; do sleep 0.1; done"
FINAL = "Complete", "Cancelled"
RAN_ONCE = ["Locked", "Running", "Complete"]


def given_to(machine, uuid):
    return json.loads((machine.root / f"run/crunch/{uuid}.json").read_text())


def polls(server, count=2):
    """Wait until the daemon has begun `count` more polls of the queue."""

    def begun():
        return sum(
            "locked_by_uuid" in g.get("filters", "") and ">" not in g["filters"]
            for *_, g in server.calls
        )

    target = begun() + count
    until(lambda: begun() >= target)


def test_200_containers_run_once_while_instances_break_launches_fail_and_the_daemon_dies(site):
    server = site.server
    failures = [
        error("InternalError", status=500),
        error("Unavailable", status=503),
        error("InsufficientInstanceCapacity"),
    ]
    site.aws.front.intercept = lambda call: (
        call["Action"] == "RunInstances" and failures and failures.pop()
    )
    types = {
        name: SMALL | {"ProviderType": name, "VCPUs": 8, "RAM": "32GiB"}
        for name in ("m5.2xlarge", "m6i.2xlarge")
    }
    server.page_size = 60
    uuids = [server.add(f"sleep 0.{number % 4}", priority=1 + number % 3) for number in range(200)]
    daemon = site.serve(types, MaxInstances=3, TimeoutIdle="1s")

    def done(count):
        until(lambda: sum(server.state(uuid) in FINAL for uuid in uuids) >= count, 180)

    def any_machine():
        return next(
            m for m in list(site.cloud.machines.values()) if (m.root / "run/crunch").exists()
        )

    done(30)
    (any_machine().root / "run/crunch/broken").touch()
    until(lambda: daemon.log("worker mode changed"))
    for count, how in ((60, signal.SIGKILL), (110, signal.SIGTERM), (150, signal.SIGKILL)):
        done(count)
        any_machine().cut_connections()
        assert daemon.stop(how) in (0, -signal.SIGKILL)
        daemon.start()
    cancelled = [server.history[uuid] for uuid in uuids if server.state(uuid) == "Cancelled"]
    assert not cancelled, daemon.log("container cancelled")
    done(165)
    lost = until(lambda: [i for i in daemon.instances() if i["worker_state"] == "running"])[0]
    site.aws.ec2.terminate_instances(InstanceIds=[lost["instance"]])
    done(200)

    assert [server.history[uuid].count("Running") for uuid in uuids] == [1] * 200
    assert not failures
    until(lambda: set(site.aws.states()) == {"terminated"})
    assert list(map(server.state, uuids)).count("Cancelled") <= 8  # All that one instance holds.
    assert any("broken" in entry["reason"] for entry in daemon.log("worker mode changed"))


def test_a_container_that_completes_during_a_takeover_is_not_cancelled(site):
    server = site.server
    server.lock_container(uuid := server.add())
    server.containers[uuid]["state"] = "Running"

    def complete_once_listed(_method, path):
        if path.endswith(uuid) and server.state(uuid) == "Running":
            server.containers[uuid].update(state="Complete", locked_by_uuid=None)

    server.intercept = complete_once_listed
    site.serve(PollInterval="2s")
    polls(server)
    assert server.state(uuid) == "Complete"


def test_a_lock_that_may_be_a_silent_instances_is_given_back_before_a_second_start(site):
    _, silent = site.launch_as_arvados(behaviour="drain")
    (silent.root / "run/arvados-instance-secret").unlink()
    site.server.lock_container(uuid := site.server.add())
    site.serve(containers={"StaleLockTimeout": "0s"})
    site.reaches(uuid, "Complete")
    assert site.server.history[uuid] == ["Locked", "Queued", *RAN_ONCE]


def test_an_instance_is_as_arvados_would_make_it_and_crunch_run_gets_what_it_needs(site):
    types = {"small": SMALL | {"AddedScratch": "1.5GiB"}}
    running = {
        "PreemptiblePriceFactor": 0.5,
        "CrunchRunArgumentsList": ["--cgroup-parent-subsystem=it's memory"],
    }
    site.aws.front.spot_prices["m5.large"] = 0.03
    site.serve(
        types, containers=running, ResourceTags={"Lab": "a"}, InstanceInitCommand="touch /run/init"
    )
    site.reaches(uuid := site.server.add(WAIT, scheduling={"preemptible": True}), "Running")

    id, machine = site.machine_of(uuid)
    tags, (launch,) = site.tags(id), site.aws.front.made("RunInstances")
    expected = {"ArvadosInstanceSetID": INSTANCE_SET, "ArvadosInstanceType": "small.preemptible"}
    assert (expected | {"ArvadosIdleBehavior": "run", "Lab": "a"}).items() <= tags.items()
    assert (
        machine.sh("cat /var/run/arvados-instance-secret /run/init")
        == tags["ArvadosInstanceSecret"]
    )
    assert len(tags["ArvadosInstanceSecret"]) == 40
    assert float(launch["InstanceMarketOptions.SpotOptions.MaxPrice"]) == 0.05
    volume = (
        launch[f"BlockDeviceMapping.2.{key}"]
        for key in ("DeviceName", "Ebs.VolumeSize", "Ebs.VolumeType")
    )
    assert tuple(volume) == ("/dev/xvdt", "2", "gp2")
    assert launch["NetworkInterface.1.AssociatePublicIpAddress"] == "false"

    given = given_to(machine, uuid)
    assert json.loads(given["Env"].pop("InstanceType")) == {
        "ProviderType": "m5.large",
        "VCPUs": 2,
        "RAM": 2**33,
        "Price": 0.05,
        "Preemptible": True,
        "IncludedScratch": 10**10,
        "AddedScratch": 3 * 2**29,
        "GPU": {
            "Stack": "",
            "DriverVersion": "",
            "HardwareTarget": "",
            "DeviceCount": 0,
            "VRAM": 0,
        },
    }
    assert given.pop("Env") == {
        "ARVADOS_API_HOST": site.server.host,
        "ARVADOS_API_TOKEN": ROOT_TOKEN,
        "ARVADOS_API_HOST_INSECURE": "1",
        "GatewayAddress": f"{machine.address[0]}:0",
        "GatewayAuthSecret": hmac.new(ROOT_TOKEN.encode(), uuid.encode(), "sha256").hexdigest(),
    }
    assert given == {"KeepBuffers": 0, "EC2SpotCheck": True, "Cluster": None}
    assert ROOT_TOKEN not in site.daemons[0].log_file.read_text()


def price_known_to(machine, uuid, at):
    """Return the hourly price by which crunch-run counts a container's cost at that time."""
    file = machine.root / f"run/crunch/{uuid}.prices"
    loaded = file.read_text().split("\n")[:-1] if file.exists() else []
    history = sorted(
        (datetime.fromisoformat(each["StartTime"]).timestamp(), each["Price"])
        for line in loaded
        for each in json.loads(line)
    )
    if not history:
        return json.loads(given_to(machine, uuid)["Env"]["InstanceType"])["Price"]
    return [history[0][1], *(price for since, price in history if since <= at)][-1]


@pytest.mark.parametrize("release", ["3.2.0", "3.2.1"])
def test_the_costs_of_containers_that_share_an_instance_add_up_to_its_price(site, release):
    site.cloud.image += f"touch /etc/arvados-{release}\n"
    daemon = site.serve({"small": SMALL | {"VCPUs": 4}}, MaxInstances=1)
    site.reaches(first := site.server.add("until [ -e /run/end ]; do sleep 0.1; done"), "Running")
    (_, machine), alone_at = site.machine_of(first), time.time()
    others = [site.server.add(WAIT) for _ in range(3)]
    for uuid in others:
        site.reaches(uuid, "Running")
    shared_at = time.time()
    until(lambda: [price_known_to(machine, u, shared_at) for u in (first, *others)] == [0.025] * 4)

    daemon.stop()
    machine.sh("touch /run/go")
    for uuid in others:
        site.reaches(uuid, "Complete")
    daemon.start()
    until(lambda: price_known_to(machine, first, time.time()) == 0.1)
    assert [price_known_to(machine, first, at) for at in (alone_at, shared_at)] == [0.1, 0.025]


def test_a1_a2_a3_arvadoss_instances_are_adopted_with_their_containers_running(site):
    server, listing = site.server, threading.Event()
    id, machine = site.launch_as_arvados()
    stranger, _ = site.launch_as_arvados(instance_set="another cluster's")
    running, locked, vanished = server.add(WAIT), server.add(), server.add()
    site.start_as_arvados(machine, running)
    server.lock_container(locked)
    server.lock_container(vanished)
    server.containers[vanished]["state"] = "Running"
    secret = machine.root / "run/arvados-instance-secret"
    secret.rename(hidden := secret.with_name("hidden"))
    site.aws.front.intercept = lambda call: (
        "Filter.1.Name" in call
        and call["Action"] == "DescribeInstances"
        and not listing.is_set()
        and error("InternalError", status=500)
    )
    daemon = site.serve(BootProbeCommand="false")

    polls(server, 3)  # A2: with no listing, no lock is judged.
    listing.set()
    until(lambda: [each["worker_state"] for each in daemon.instances()] == ["unknown"])
    polls(server, 3)  # A1: nor while an instance has not answered.
    assert [server.history[uuid] for uuid in (locked, vanished)] == [["Locked"]] * 2
    assert not list(machine.root.glob("tmp/arvados-crunch-run/*"))
    hidden.rename(secret)

    site.reaches(vanished, "Cancelled")
    site.reaches(locked, "Complete")  # A3: on that instance, though its boot probe fails.
    until(lambda: daemon.instances()[0]["running_container_uuids"] == [running])
    machine.sh("touch /run/go")
    site.reaches(running, "Complete")
    assert server.history[running] == server.history[locked] == RAN_ONCE
    assert [each["instance"] for each in daemon.instances()] == [id]
    assert site.aws.states() == ["running"] * 2
    assert not (site.cloud.machines[stranger].root / "tmp/arvados-crunch-run").exists()


def test_a_switch_harms_nothing_while_the_api_or_the_clouds_offers_fail(site):
    server = site.server
    _, machine = site.launch_as_arvados()
    held, _ = site.launch_as_arvados(behaviour="hold")
    site.aws.ec2.stop_instances(InstanceIds=[held])
    site.start_as_arvados(machine, running := server.add(WAIT, vcpus=2))
    site.aws.front.denied.add("ec2:DescribeImages")
    server.intercept = lambda *_: 502
    before = len(server.calls)
    daemon = site.serve(TimeoutProbe="2s", containers={"StaleLockTimeout": "0s"})
    until(lambda: len(server.calls) > before + 20)
    assert "DescribeImages" in daemon.http("GET", "/_health/ping").json["error"]

    server.intercept = lambda method, path: method == "GET" and path.endswith(running) and 502
    daemon.stop()
    daemon.configure(site.config(containers={"StaleLockTimeout": "0s"}))
    daemon.start()
    until(lambda: any(i["running_container_uuids"] == [running] for i in daemon.instances()))
    waiting = server.add()
    until(
        lambda: "DescribeImages" in daemon.status(waiting)
    )  # Its size is unknown, so none joins it.
    machine.sh("touch /run/go")
    site.reaches(waiting, "Complete")
    assert server.history[running] == RAN_ONCE
    assert site.aws.states() == ["running", "stopped"]


def test_an_arm_image_is_launched_and_a_type_that_is_not_offered_is_waited_for(site):
    image = site.aws.parameter(
        "/aws/service/ecs/optimized-ami/amazon-linux-2023/arm64/recommended/image_id"
    )
    types = {"small": SMALL | {"ProviderType": "m6g.large"}}
    site.aws.front.alter = lambda call, body: (
        body.replace(b"x86_64", b"arm64") if call["Action"] == "DescribeImages" else body
    )
    spot, plain = site.server.add(scheduling={"preemptible": True}), site.server.add()
    daemon = site.serve(types, containers={"PreemptiblePriceFactor": 0.5}, ImageID=image)
    site.reaches(plain, "Complete")
    assert "does not offer small.preemptible" in daemon.status(spot)


def test_a4_instances_of_a_type_that_is_gone_drain_unless_they_are_held(site):
    busy, machine = site.launch_as_arvados("gone")
    held, _ = site.launch_as_arvados("gone", "hold")
    site.start_as_arvados(machine, uuid := site.server.add(WAIT))
    daemon = site.serve(TimeoutIdle="100ms")

    def states():
        return {i["instance"]: (i["worker_state"], i["idle_behavior"]) for i in daemon.instances()}

    until(lambda: states() == {busy: ("running", "drain"), held: ("idle", "hold")})
    machine.sh("touch /run/go")
    until(lambda: states() == {held: ("idle", "hold")})
    assert site.server.history[uuid] == RAN_ONCE


def test_a5_a7_a_process_that_survives_is_stopped_before_its_container_runs_again(site):
    server, (_, machine) = site.server, site.launch_as_arvados()
    site.start_as_arvados(machine, uuid := server.add(WAIT))
    (machine.root / f"run/crunch/{uuid}.deaf").touch()
    calls = machine.root / "run/crunch/calls"
    server.containers[uuid].update(
        state="Queued", locked_by_uuid=None, command=["sh", "-c", "true"]
    )
    locked_while = []
    server.intercept = lambda _, path: (
        path.endswith("/lock") and locked_while.append(site.aws.states()[0])
    )
    daemon = site.serve(TimeoutTERM="1500ms")

    until(lambda: calls.read_text().count("--kill 15") >= 2)
    site.reaches(uuid, "Complete")
    assert locked_while == ["terminated"]
    assert "did not exit within TimeoutTERM" in daemon.log("worker mode changed")[0]["reason"]


def test_a6_a8_the_ways_in_which_a_container_can_end_badly(site):
    server, daemon = site.server, site.serve(TimeoutStaleRunLock="100ms")
    site.reaches(unwanted := server.add(WAIT), "Running")
    server.containers[unwanted]["priority"] = 0
    site.reaches(unwanted, "Cancelled")

    (machine,) = site.cloud.machines.values()
    (early := machine.root / "run/crunch/fail-early").touch()
    retried = server.add()
    until(lambda: "Queued" in server.history[retried])
    early.unlink()
    site.reaches(retried, "Complete")

    site.reaches(crashed := server.add(WAIT), "Running")
    machine.sh(f"cd /run/crunch; touch {crashed}.stuck; kill -9 $(cat {crashed}.pid)")
    site.reaches(crashed, "Cancelled")  # A6
    until(lambda: site.aws.states() == ["terminated"] and not daemon.instances())

    def lose_the_instance(_, path):  # A8: it goes between the lock and the start.
        if path.endswith("/lock") and len(site.aws.states()) == 2:
            site.aws.ec2.terminate_instances(InstanceIds=[daemon.instances()[0]["instance"]])
            until(lambda: not site.cloud.machines)

    server.intercept = lose_the_instance
    site.reaches(late := server.add(), "Complete")
    assert server.history[late].count("Running") == 1
    assert site.aws.states() == ["terminated", "terminated", "running"]


def test_a9_a10_at_quota_containers_go_in_order_and_each_is_locked_once(site):
    server = site.server
    site.aws.front.quotas[("standard", "on-demand")] = 2
    first = server.add(WAIT, vcpus=2)
    rest = [server.add(vcpus=2) for _ in range(3)]
    daemon = site.serve()
    site.reaches(first, "Running")
    until(lambda: "quota" in daemon.status(rest[0]))
    urgent = server.add(vcpus=2, priority=2**60)
    until(lambda: "quota" in daemon.status(urgent))
    assert daemon.metric("at_quota") == 1
    assert daemon.metric("containers_not_allocated_over_quota") == 4

    site.machine_of(first)[1].sh("touch /run/go")
    site.reaches(rest[-1], "Complete")
    locks = [path.split("/")[-2] for _, path, _ in server.calls if path.endswith("lock")]
    assert locks == [first, urgent, *rest]
    assert site.aws.states() == ["running"]
    assert len(site.aws.front.made("RunInstances")) <= 4


def test_a11_a12_supervisors_and_a_503_hold_work_back_and_cost_no_instance(site):
    server, workflow = site.server, {"supervisor": True}
    throttled = [error("RequestLimitExceeded", status=503)]
    site.aws.front.intercept = lambda call: (
        call["Action"] == "RunInstances" and throttled and throttled.pop()
    )
    idle, _ = site.launch_as_arvados("dear")
    daemon = site.serve({"big": SMALL | {"VCPUs": 8}, "dear": SMALL | {"Price": 9}}, MaxInstances=4)
    running = [server.add(WAIT, scheduling=workflow) for _ in range(2)]
    for uuid in running:
        site.reaches(uuid, "Running")
    urgent = server.add(WAIT, scheduling=workflow, priority=9)
    site.reaches(server.add(), "Complete")
    assert "At most 2 workflows" in daemon.status(urgent)
    instances = site.aws.states()

    server.intercept = lambda _, path: path.endswith("/lock") and 503
    plain = server.add()
    until(lambda: daemon.metric("max_concurrent_containers") == 1)
    server.intercept = lambda *_: None
    until(lambda: "At most 1 container" in daemon.status(plain))
    assert site.aws.states() == instances == ["running"] * len(instances)
    assert {i["instance"]: i["worker_state"] for i in daemon.instances()}[idle] == "idle"
    for machine in site.cloud.machines.values():
        machine.sh("touch /run/go")
    for uuid in (urgent, plain):
        site.reaches(uuid, "Complete")
        assert server.history[uuid] == RAN_ONCE


def test_a13_a14_a15_a_refusal_rules_out_no_more_than_it_must(site):
    server, front = site.server, site.aws.front
    full, other = site.aws.subnets
    front.quotas[("g", "on-demand")] = 0
    front.spot_prices["m5.large"] = 0.03

    def refuse(call):
        spot, subnet = (
            "InstanceMarketOptions.MarketType" in call,
            call.get("NetworkInterface.1.SubnetId"),
        )
        if spot and subnet == full:
            return error("InsufficientInstanceCapacity", status=500)
        if spot or (subnet == full and call["InstanceType"] == "m5.large"):
            return error(
                "InvalidParameterValue",
                f"The subnet {subnet} does not have sufficient free Ipv4 addresses",
            )
        return None

    front.intercept = refuse
    types = {"small": SMALL, "cheap": SMALL | {"ProviderType": "g4dn.xlarge", "Price": 0.09}}
    spot, plain = server.add(scheduling={"preemptible": True}, priority=2), server.add()
    daemon = site.serve(
        types,
        containers={"PreemptiblePriceFactor": 0.5},
        DriverParameters={"SubnetID": [full, other]},
    )

    site.reaches(plain, "Complete")
    assert [(each["InstanceType"], each["SubnetId"]) for each in site.aws.instances()] == [
        ("m5.large", other)
    ]
    assert "InsufficientInstanceCapacity" in daemon.status(spot)
    tokens = [call["ClientToken"] for call in front.made("RunInstances")]
    assert len(tokens) == len(set(tokens))  # A15: the SDK repeated none.


def test_a16_a17_mounts_are_fetched_once_and_what_cannot_run_is_cancelled_with_the_reason(site):
    server = site.server
    roomy = server.add(mounts={"/tmp": {"kind": "tmp", "capacity": 10**10}})
    garbled, huge = (
        server.add(mounts={"/tmp": {"kind": "tmp", "capacity": "lots"}}),
        server.add(vcpus=64),
    )
    others, held = server.add(), server.add(priority=0)
    server.lock_container(others, by="another token")
    daemon = site.serve({"small": SMALL, "roomy": SMALL | {"AddedScratch": "1GB", "Price": 1}})

    site.reaches(roomy, "Complete")
    assert [each["arvados_instance_type"] for each in daemon.instances()] == ["roomy"]
    errors = [server.containers[uuid]["runtime_status"]["error"] for uuid in (garbled, huge)]
    assert "mounts./tmp.capacity" in errors[0]
    assert errors[1].startswith(
        "constraints not satisfiable by any configured instance type (small: has 2"
    )
    assert [server.state(uuid) for uuid in (garbled, huge, others, held)] == [
        "Cancelled",
        "Cancelled",
        "Locked",
        "Queued",
    ]
    assert sum(given == {"select": '["mounts"]'} for *_, given in server.calls) == 3


@pytest.mark.parametrize("python", [True, False])
def test_containers_that_share_an_instance_have_gpus_of_their_own(site, python):
    def first_is_broken_and_second_is_late(driver, count):
        if python and not site.cloud.gpus:
            driver.set(0, remap_failed=1)
        elif python:
            driver.fail(init=9)
        return driver.install(count)

    site.cloud.install_gpus = first_is_broken_and_second_is_late
    site.cloud.image += "" if python else "rm -f /usr/local/bin/python3 /usr/bin/python3"
    gpus = {"Stack": "cuda", "DriverVersion": "12.4", "HardwareTarget": "8.6", "DeviceCount": 4}
    types = {"gpus": SMALL | {"ProviderType": "g5.12xlarge", "VCPUs": 48, "GPU": gpus}}
    cuda = {"driver_version": "11.0", "hardware_capability": "8.0"}
    uuids = [site.server.add(WAIT, cuda=cuda | {"device_count": count}) for count in (1, 2, 1)]
    daemon = site.serve(types, MaxInstances=1, MaxRunningContainersPerInstance=2)
    if python:
        until(lambda: daemon.log("worker not ready"))
        site.cloud.machines[list(site.cloud.gpus)[-1]].sh("rm /opt/nvidia/answers/init.error")

    for uuid in uuids[:2]:
        site.reaches(uuid, "Running")
    id, machine = site.machine_of(uuids[0])
    devices = [given_to(machine, u)["Env"]["CUDA_VISIBLE_DEVICES"].split(",") for u in uuids[:2]]
    known = site.cloud.gpus[id] if python else ["0", "1", "2", "3"]
    assert devices == [known[:1], known[1:3]]
    assert site.aws.states() == (["terminated", "running"] if python else ["running"])
    assert bool(daemon.log("GPUs not verified: the image has no Python 3.9")) is not python
    until(lambda: "max_workers is 1" in daemon.status(uuids[2]))

    daemon.stop()  # Which GPUs they have is now forgotten, and a measurement fails.
    daemon.configure(site.config(types, MaxInstances=1))
    machine.sh("sed -i '2i echo Welcome' /usr/local/bin/python3 || true")
    daemon.start()
    until(lambda: "max_workers is 1" in daemon.status(uuids[2]))
    (instance,) = daemon.instances()
    assert instance["running_container_uuids"] == uuids[:2]
    assert instance["idle_behavior"] == ("drain" if python else "run")


def test_the_databases_lock_keeps_two_dispatchers_apart(site):
    with psycopg.connect(**site.database, autocommit=True) as arvadoss:
        arvadoss.execute("SELECT pg_advisory_lock(10005)")
        daemon = site.daemon().begin()
        until(lambda: daemon.log("waiting for the dispatch lock"))
        assert not site.server.calls
        arvadoss.execute("SELECT pg_advisory_unlock(10005)")
        until(lambda: daemon.log("serving"))
        assert arvadoss.execute("SELECT pg_try_advisory_lock(10005)").fetchone() == (False,)

        arvadoss.execute("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE objid = 10005")
        assert daemon.process.wait(60) == 1
    assert "the dispatch lock was lost" in daemon.log_file.read_text()
