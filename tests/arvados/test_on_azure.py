"""The real daemon at an Arvados site on Azure, with Microsoft's SDK and VMs that really boot."""

import base64
import contextlib
import copy
import json
import re
import secrets

import asyncssh
import pytest

from dispatcher.arvados.cluster import load_cluster
from dispatcher.arvados.drivers import driver_for
from dispatcher.documents.validate import Invalid
from tests.support.arvados.server import ROOT_TOKEN
from tests.support.arvados.site import CRUNCH_RUN, IMAGE, INSTANCE_SET, MANAGEMENT_TOKEN, Site
from tests.support.azure_arm import COMPUTE, LOCATION, NETWORK, NICS, SUBSCRIPTION, VMS, id_of
from tests.support.azure_cloud import CLIENT, SECRET, TENANT
from tests.support.machine import Machine
from tests.support.system import need, until

PARAMETERS = {
    "SubscriptionID": SUBSCRIPTION,
    "TenantID": TENANT,
    "ClientID": CLIENT,
    "ClientSecret": SECRET,
    "CloudEnvironment": "AzureStackCloud",
    "Location": LOCATION,
    "ResourceGroup": "workers",
    "Network": "lab",
    "Subnet": "batch",
    "DeleteDanglingResourcesAfter": "1ms",
}
D2 = {"ProviderType": "Standard_D2s_v5", "VCPUs": 2, "RAM": "8GiB", "IncludedScratch": "10GB"}
RAN_ONCE = ["Locked", "Running", "Complete"]


class SiteOnAzure(Site):
    """An Arvados site whose cloud is the fake Azure."""

    def __init__(self, directory, server, azure, database_port):
        self.server, self.azure, self._directory = server, azure, directory
        self.key = asyncssh.generate_private_key("ssh-ed25519")
        self.database = {"host": "127.0.0.1", "port": database_port, "user": "postgres"}
        self.daemons, self.machines = [], []

    def config(self, types, containers=(), **changes):
        vms = {
            "Driver": "azure",
            "DriverParameters": PARAMETERS,
            "ImageID": "worker",
            "SSHPort": str(self.azure.ssh_port),
            "BootProbeCommand": "test -S /run/arvados.sock",
            "DeployRunnerBinary": str(CRUNCH_RUN),
            "PollInterval": "200ms",
            "ProbeInterval": "300ms",
            "SyncInterval": "300ms",
            "TimeoutIdle": "300ms",
        }
        return {
            "SystemRootToken": ROOT_TOKEN,
            "ManagementToken": MANAGEMENT_TOKEN,
            "Services": {"Controller": {"ExternalURL": f"https://{self.server.host}"}},
            "TLS": {"Insecure": True},
            "PostgreSQL": {"Connection": self.database},
            "Containers": {
                "DispatchPrivateKey": self.key.export_private_key().decode(),
                "LocalKeepBlobBuffersPerVCPU": 0,
                "PreemptiblePriceFactor": 0.5,
                **dict(containers),
                "CloudVMs": vms | changes,
            },
            "InstanceTypes": types,
        }

    def serve(self, types, **changes):
        daemon = self.daemon(types, **changes)
        # In this process, any address but the stand-in's fails the test before it is dialled.
        driver_for(load_cluster(daemon.config_file)).instances()
        return daemon.start()

    def launch_as_arvados(self, instance_set=INSTANCE_SET):
        """Make a VM as Arvados would, and return its name. Its interface and disk outlive it."""
        name, secret = f"compute-{instance_set}-{secrets.token_hex(8)[1:]}", secrets.token_hex(20)
        own = {"InstanceSetID": instance_set, "InstanceType": "d2", "InstanceSecret": secret}
        tags = {f"Arvados{key}": value for key, value in (own | {"IdleBehavior": "run"}).items()}
        tags["created-at"] = "2020-01-01T00:00:00.123456789-05:00"
        subnet = {"id": id_of(f"{NETWORK}/virtualnetworks", "lab/subnets/batch")}
        addresses = [{"name": "ip1", "properties": {"subnet": subnet}}]
        nic = self.azure.put(NICS, f"{name}-nic", tags, ipConfigurations=addresses)
        script = f"#!/bin/sh\nprintf {secret} >/var/run/arvados-instance-secret\n"
        key = {
            "path": "/home/crunch/.ssh/authorized_keys",
            "keyData": self.key.export_public_key().decode(),
        }
        self.azure.put(
            VMS,
            name,
            tags,
            hardwareProfile={"vmSize": D2["ProviderType"]},
            storageProfile={
                "imageReference": {"id": id_of(f"{COMPUTE}/images", "worker")},
                "osDisk": {"name": f"{name}-os", "createOption": "FromImage"},
            },
            networkProfile={"networkInterfaces": [{"id": nic["id"], "properties": {}}]},
            osProfile={
                "adminUsername": "crunch",
                "linuxConfiguration": {"ssh": {"publicKeys": [key]}},
                "customData": base64.b64encode(script.encode()).decode(),
            },
        )
        return name

    def now(self, kind):
        with self.azure.lock:
            return copy.deepcopy(self.azure.all(kind))

    def boot(self, name):
        """Boot the VM as Azure would: install the admin user's key, then run the custom data."""
        system = self.now(VMS)[name]["properties"]["osProfile"]
        (key,) = system["linuxConfiguration"]["ssh"]["publicKeys"]
        (own,) = self.now(NICS)[f"{name}-nic"]["properties"]["ipConfigurations"]
        address = own["properties"]["privateIPAddress"], self.azure.ssh_port
        image = f"{IMAGE}\nmkdir ~crunch/.ssh && echo '{key['keyData']}' >{key['path']}"
        (home := self._directory / name).mkdir()
        script = self.azure.custom_data[name]
        self.machines.append(
            machine := Machine(home, address, script, 8000, None, before_boot=image)
        )
        self.server.serve_at(machine.root / "run/arvados.sock")
        return machine


@pytest.fixture
def endpoints(azure, tmp_path, monkeypatch):
    keys = "resourceManagerEndpoint", "activeDirectoryEndpoint"
    (path := tmp_path / "cloud.json").write_text(json.dumps(dict.fromkeys(keys, f"{azure.url}/")))
    monkeypatch.setenv("AZURE_ENVIRONMENT_FILEPATH", str(path))
    return path


@pytest.fixture
def site(arvados, azure, endpoints, postgresql, tmp_path):
    need("unshare", "nsenter", "sshd", "useradd", "catatonit", "pgrep", "sudo", "curl", root=True)
    running = SiteOnAzure(tmp_path, arvados, azure, postgresql)
    yield running
    with contextlib.ExitStack() as stack:
        for machine in running.machines:
            stack.callback(machine.power_off)
        for daemon in running.daemons:
            stack.callback(daemon.clean_up)
    assert not arvados.refused


@pytest.fixture
def driver_with(tmp_path):
    """Return a function that builds the Azure driver, which makes no call to the cloud."""

    def build(image="worker", **changes):
        vms = {"Driver": "azure", "ImageID": image, "DriverParameters": PARAMETERS | changes}
        document = {"Clusters": {"zzzzz": {"Containers": {"CloudVMs": vms}}}}
        (path := tmp_path / "config.yml").write_text(json.dumps(document))
        return driver_for(load_cluster(path))

    return build


def test_containers_complete_on_arvadoss_vm_and_on_ours_and_neither_leaves_anything(site, azure):
    server, stranger = site.server, site.launch_as_arvados(instance_set="0" * 32)
    not_ours = azure.names()
    inherited = site.launch_as_arvados()
    old_machine = site.boot(inherited)
    site.start_as_arvados(
        old_machine, old := server.add("until [ -e /run/go ]; do sleep 0.1; done")
    )
    new = server.add(scheduling={"preemptible": True})
    daemon = site.serve({"d2": D2 | {"Price": 0.1}})

    (name,) = until(lambda: site.now(VMS).keys() - {stranger, inherited})
    vm, nic = site.now(VMS)[name], site.now(NICS)[f"{name}-nic"]
    machine = site.boot(name)
    site.reaches(new, "Complete")

    # All that Arvados goes by, to adopt it and to clear up after it.
    assert re.fullmatch(f"compute-{INSTANCE_SET}-[a-z0-9]{{15}}", name)
    assert {key: value for key, value in vm["tags"].items() if key.startswith("Arvados")} == {
        "ArvadosInstanceSetID": INSTANCE_SET,
        "ArvadosInstanceType": "d2.preemptible",
        "ArvadosIdleBehavior": "run",
        "ArvadosInstanceSecret": machine.sh("cat /var/run/arvados-instance-secret"),
    }
    assert re.fullmatch(r"[\d-]{10}T[\d:.]+\+00:00", nic["tags"]["created-at"])
    assert vm["properties"]["osProfile"]["adminUsername"] == "crunch"
    assert vm["properties"]["priority"] == "Spot"
    assert "poweroff" not in machine.sh("cat /run/user-data")

    tags = site.now(VMS)[inherited]["tags"]
    assert daemon.command("drain", inherited).status == 200
    until(lambda: site.now(VMS)[inherited]["tags"] == tags | {"ArvadosIdleBehavior": "drain"})
    old_machine.sh("touch /run/go")
    site.reaches(old, "Complete")

    def left():
        with azure.lock:
            return azure.names()

    until(lambda: left() == not_ours)
    assert [server.history[uuid] for uuid in (old, new)] == [RAN_ONCE] * 2
    assert len(azure.made("PUT", VMS)) == 1


@pytest.mark.parametrize(("setting", "at_once"), [(2, 2), (0, 20)])
def test_no_more_vms_are_made_at_once_than_the_config_and_the_image_allow(
    site, azure, setting, at_once
):
    azure.prompt, wanted = False, at_once + 2
    inherited = site.launch_as_arvados()  # Arvados's dispatcher had begun to make it.
    uuids = [site.server.add(vcpus=2) for _ in range(wanted)]
    daemon = site.serve(
        {"d2": D2 | {"Price": 0.1}},
        containers={"StaleLockTimeout": "0s"},
        MaxConcurrentInstanceCreateOps=setting,
        TimeoutIdle="1h",
    )
    until(lambda: "waits its turn" in daemon.status(uuids[-1]) and len(site.now(VMS)) >= at_once)
    with azure.lock:
        azure.set_state(inherited, "Succeeded", "running")
    until(lambda: len(site.now(VMS)) > at_once)
    with azure.lock:
        azure.settle()
    until(lambda: len(site.now(VMS)) == wanted)
    assert azure.most_creating == at_once


@pytest.mark.parametrize("name", ["AZURECLOUD", "AzureUSGovernment", "azurechinacloud"])
def test_a_cloud_may_have_any_name_that_arvados_takes(driver_with, name):
    assert driver_with(CloudEnvironment=name)


@pytest.mark.parametrize(
    "content", [None, "{", "[]", '{"resourceManagerEndpoint": "", "activeDirectoryEndpoint": ""}']
)
def test_a_cloud_of_ones_own_is_never_taken_for_the_public_one(driver_with, endpoints, content):
    endpoints.write_text(content) if content else endpoints.unlink()
    with pytest.raises(Invalid, match=r"CloudEnvironment: .*AZURE_ENVIRONMENT_FILEPATH"):
        driver_with()


def test_an_unmanaged_image_is_refused_before_the_switch(driver_with, endpoints):
    with pytest.raises(Invalid, match="is not an image; give the name"):
        driver_with(image="https://blobs.example/old.vhd")
