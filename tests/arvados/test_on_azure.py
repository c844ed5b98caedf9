"""A cluster's Azure parameters reach the real SDK."""

import json

import asyncssh

from dispatcher.arvados.cluster import load_cluster
from dispatcher.arvados.site import prepare
from dispatcher.model.records import PendingLaunch
from drivers.azure import options
from tests.support.azure_arm import LOCATION, SUBSCRIPTION
from tests.support.azure_cloud import CLIENT, SECRET, TENANT


def test_a_vm_is_named_tagged_and_listed_as_arvadoss_are(azure, tmp_path, monkeypatch):
    monkeypatch.setitem(options.CLOUDS, "AzurePublicCloud", options.Cloud(azure.url, azure.url))
    account = {
        "SubscriptionID": SUBSCRIPTION,
        "TenantID": TENANT,
        "ClientID": CLIENT,
        "ClientSecret": SECRET,
    }
    place = {"Location": LOCATION, "ResourceGroup": "workers", "Network": "lab", "Subnet": "batch"}
    vms = {
        "Driver": "azure",
        "ImageID": "worker",
        "DeployRunnerBinary": "",
        "DriverParameters": account | place,
    }
    key = asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()
    cluster = {
        "SystemRootToken": "root",
        "PostgreSQL": {"Connection": {"host": "localhost"}},
        "Services": {
            "Controller": {"ExternalURL": "https://localhost"},
            "DispatchCloud": {"InternalURLs": {"http://localhost:9006": {}}},
        },
        "Containers": {
            "DispatchPrivateKey": key,
            "LocalKeepBlobBuffersPerVCPU": 0,
            "CloudVMs": vms,
        },
        "InstanceTypes": {
            "d2": {
                "ProviderType": "Standard_D2s_v5",
                "VCPUs": 2,
                "RAM": "8GiB",
                "Price": 0.1,
                "Preemptible": True,
            }
        },
    }
    (path := tmp_path / "config.yml").write_text(json.dumps({"Clusters": {"zzzzz": cluster}}))
    site = prepare(load_cluster(path))
    cloud = site.cloud

    (offer,) = cloud.offers(cloud.driver.offers(cloud.provider_types()))
    pending = PendingLaunch(token="one", pool="arvados", offer=offer, count=1, boot_script=None)
    cloud.driver.launch(cloud.launch(pending, "store"))

    (instance,) = cloud.driver.instances()
    assert instance.id.startswith(f"compute-{site.cluster.instance_set}-")
    assert (offer.spot, cloud.offer_of(instance, [offer])) == (True, offer)
    assert cloud.tag(instance, "InstanceSecret") in str(azure.custom_data[instance.id])
