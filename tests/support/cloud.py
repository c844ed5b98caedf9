"""EC2 as moto serves it, and behind it machines that really boot from each launch's user data."""

import abc
import base64
import contextlib
import functools
import os
import subprocess
import sys
import threading
import urllib.request

import boto3
import pytest

from tests.support.ec2_front import Ec2Front
from tests.support.iam import OPERATOR
from tests.support.machine import METADATA_URL, Machine
from tests.support.nvidia import FakeDriver
from tests.support.system import answers, free_port, need, oldest_python, until

REGION = "us-east-1"


@pytest.fixture(scope="session")
def moto_server(tmp_path_factory):
    port = free_port()
    checks = "EC2_ENABLE_INSTANCE_TYPE", "ENABLE_AMI", "ENABLE_KEYPAIR"
    env = {**os.environ, **{f"MOTO_{check}_VALIDATION": "true" for check in checks}}
    serve = "import gc; gc.set_threshold(200_000); from moto.server import main; main()"
    command = [sys.executable, "-c", serve, "--host=127.0.0.1", f"--port={port}"]
    with (tmp_path_factory.mktemp("moto") / "log").open("wb") as log:
        server = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    until(lambda: answers(port))
    yield f"http://127.0.0.1:{port}"
    server.kill()
    server.wait()


class Aws:
    def __init__(self, front):
        self.front = front
        self.url = url = front.url
        self.ssh_port = free_port()
        self.ec2 = boto3.client("ec2", REGION, endpoint_url=url, **OPERATOR)
        self.ssm = boto3.client("ssm", REGION, endpoint_url=url, **OPERATOR)

    def loopback_subnet(self):
        return self.subnets[0]

    def config(self, types, idle_timeout="1s", options=(), **pool):
        """Its instances get loopback addresses, at a port where only a `Cloud` listens."""
        place = {"region": REGION, "endpoint_url": self.url, "metadata_endpoint": METADATA_URL}
        place |= {"subnets": self.subnets[:1], "ssh_port": self.ssh_port, **dict(options)}
        pool = {"driver": "ec2", "options": place, "instance_types": types, **pool}
        return {
            "cluster": "lab",
            "scheduling": {"idle_timeout": idle_timeout},
            "pools": {"aws": pool},
        }

    @functools.cached_property
    def subnets(self):
        """In two zones. moto invents addresses, and only those in these are safe to dial."""
        vpc = self.ec2.create_vpc(CidrBlock="127.10.0.0/16")["Vpc"]["VpcId"]
        made = (
            self.ec2.create_subnet(VpcId=vpc, CidrBlock=block, AvailabilityZone=REGION + zone)
            for zone, block in (("a", "127.10.0.0/20"), ("b", "127.10.16.0/20"))
        )
        return [each["Subnet"]["SubnetId"] for each in made]

    def states(self):
        return [each["State"]["Name"] for each in self.instances()]

    def instances(self):
        reservations = self.ec2.describe_instances()["Reservations"]
        return [instance for each in reservations for instance in each["Instances"]]

    def attribute(self, instance, name):
        reply = self.ec2.describe_instance_attribute(InstanceId=instance, Attribute=name)
        return reply[name[0].upper() + name[1:]]["Value"]

    def parameter(self, name):
        return self.ssm.get_parameter(Name=name)["Parameter"]["Value"]


@contextlib.contextmanager
def new_account(moto_server):
    urllib.request.urlopen(f"{moto_server}/moto-api/reset", b"").close()
    with contextlib.closing(Ec2Front(moto_server)) as front:
        yield Aws(front)


@pytest.fixture
def aws(moto_server):
    with new_account(moto_server) as account:
        yield account


class InstanceWatcher(abc.ABC):
    """Boots a machine for each instance that moto has, and stops it when that is terminated.

    As on EC2, a machine that is asked to terminate has stopped by the time it is listed as such.
    """

    def __init__(self, aws, directory):
        self.aws = aws
        self.machines = {}
        self._directory = directory
        self.config = aws.config
        self._stopping, self._failure = threading.Event(), None
        self._booted = set()
        aws.front.before_terminating = self._power_off
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()

    def _watch(self):
        try:
            while not self._stopping.wait(0.3):
                for instance in self.aws.instances():
                    self._tend(instance)
        except BaseException as failure:
            self._failure = failure

    def _tend(self, instance):
        id, running = instance["InstanceId"], instance["State"]["Name"] == "running"
        if running and id not in self._booted:
            self._booted.add(id)
            assert instance["PrivateIpAddress"].startswith("127.10.")
            (home := self._directory / id).mkdir()
            place = instance["PrivateIpAddress"], self.aws.ssh_port
            user_data = base64.b64decode(self.aws.attribute(id, "userData"))
            self.machines[id] = self._boot(instance, home, place, user_data)
        elif not running:
            self._power_off(id)

    def _power_off(self, id):
        if machine := self.machines.pop(id, None):
            machine.power_off()

    @abc.abstractmethod
    def _boot(self, instance, home, place, user_data):
        """Returns a machine whose sshd answers at `place`."""

    def close(self):
        self._stopping.set()
        self._thread.join()
        for id, machine in list(self.machines.items()):
            self._power_off(id)
            print(machine.console.read_text(errors="replace"))
        if self._failure:
            raise self._failure


class Cloud(InstanceWatcher):
    """Its machines are namespaces, which boot in a second."""

    def __init__(self, aws, directory, docker, nvidia_library):
        self.gpus = {}
        """The UUIDs in each instance."""
        self.memory_mib = {}
        """What a type boots with, where that is not 97% of its listing."""
        self.install_gpus = lambda driver, count: driver.install(count)
        self.alter_user_data = lambda user_data: user_data
        self.image = ""
        """Shell text that alters the stock image."""
        self.on_boot = lambda machine: None
        self._docker, self._library = docker, nvidia_library
        super().__init__(aws, directory)

    def _boot(self, instance, home, place, user_data):
        id, kind = instance["InstanceId"], instance["InstanceType"]
        (facts,) = self.aws.ec2.describe_instance_types(InstanceTypes=[kind])["InstanceTypes"]
        if "GpuInfo" in facts:
            driver = FakeDriver(home / "nvidia", self._library)
            self.gpus[id] = self.install_gpus(driver, facts["GpuInfo"]["Gpus"][0]["Count"])
        memory = self.memory_mib.get(kind, facts["MemoryInfo"]["SizeInMiB"] * 97 // 100)
        user_data = self.alter_user_data(user_data)
        machine = Machine(home, place, user_data, memory, self._docker, before_boot=self.image)
        self.on_boot(machine)
        return machine


@pytest.fixture
def cloud(aws, tmp_path, docker, nvidia_library):
    need("unshare", "nsenter", "sshd", "ssh-keygen", "useradd", "catatonit", "pgrep", root=True)
    oldest_python()
    running = Cloud(aws, tmp_path, docker, nvidia_library)
    yield running
    running.close()
    docker.remove_containers()
