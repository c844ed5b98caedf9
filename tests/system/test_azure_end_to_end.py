"""The daemon as a process, with Microsoft's SDK on the stand-in, and a VM that really boots."""

import json

from dispatcher.config import load_config
from dispatcher.fleet import teardown
from tests.support.azure_arm import NICS, VMS
from tests.support.azure_cloud import SMALL, driver_of, launch_of
from tests.support.machine import Machine
from tests.support.system import need, until

DEARER = {"Standard_D4s_v5": {"cpus": 4, "memory": "16GiB", "price": 0.12}}


def test_a_job_outlasts_a_failed_allocation_and_nothing_is_left(azure, serve, tmp_path):
    need("unshare", "nsenter", "sshd", "ssh-keygen", "useradd", "catatonit", "pgrep", root=True)
    azure.sold_out = set(SMALL)
    pool = {**azure.pool(SMALL | DEARER), "allow_processes": True}
    daemon = serve({"cluster": "lab", "scheduling": {"idle_timeout": "0s"}, "pools": {"p": pool}})
    id = daemon.submit("id -un")

    def allocated():
        with azure.lock:
            azure.settle()
            vms = azure.all(VMS).items()
            return [
                name for name, vm in vms if vm["properties"]["provisioningState"] == "Succeeded"
            ]

    (name,) = until(allocated)
    with azure.lock:
        (own,) = azure.all(NICS)[f"{name}-nic"]["properties"]["ipConfigurations"]
    address = own["properties"]["privateIPAddress"], azure.ssh_port
    (home := tmp_path / name).mkdir()
    no_engine = "rm -f /usr/bin/docker /usr/local/bin/docker"
    machine = Machine(home, address, azure.custom_data[name], 16000, None, before_boot=no_engine)
    try:
        job = daemon.ended(id)
        assert (job["state"], daemon.client.logs(id)) == ("succeeded", b"azureuser\n")
        until(lambda: len(azure.made("DELETE", VMS)) >= 2 and not allocated())
    finally:
        machine.power_off()

    assert job["attempts"][0]["instance_type"] == "Standard_D4s_v5"
    assert len(azure.made("PUT", VMS)) == 2 and azure.names() == set()
    (refusal,) = daemon.log("launch refused")
    assert refusal["code"] == "no_capacity" and "AllocationFailed" in refusal["reason"]


def test_a_teardown_leaves_nothing(azure, tmp_path):
    driver, azure.most_vms = driver_of(azure), 1
    driver.launch(launch_of(driver, count=2))
    azure.reserved.clear()
    (path := tmp_path / "config.json").write_text(
        json.dumps({"cluster": "lab", "pools": {"renamed": azure.pool()}})
    )
    config = load_config(path)
    assert [each.resource.kind for each in teardown.find(config)] == [
        "instance",
        "network interface",
    ]
    assert teardown.remove(config, print) == [] and azure.names() == set()
