"""Reading a cluster's config as sites really have it."""

import json
import os

import asyncssh
import pytest

from dispatcher.arvados.choice import choose
from dispatcher.arvados.cluster import load_cluster
from dispatcher.arvados.request import Request, needs_of
from dispatcher.arvados.site import prepare
from dispatcher.arvados.translation import instance_type_of, shape_of
from dispatcher.arvados.units import parse_duration, parse_size
from dispatcher.config import ConfigError
from dispatcher.model.hardware import Hardware
from tests.support.daemon import cli

CONFIG = """
Clusters:
  zzzzz:
    SystemRootToken: secretroot
    Login: {Google: {Enable: true, Enable: false}}
    SystemLogs: {LogLevel: debug}
    PostgreSQL: {Connection: {host: localhost, port: 5432, password: }}
    Services:
      Controller: {ExternalURL: "https://zzzzz.example"}
      DispatchCloud: {InternalURLs: {"http://localhost:9006": }}
    Containers:
      DispatchPrivateKey: file://KEY
      PreemptiblePriceFactor: 0.5
      ReserveExtraRAM: ~
      CloudVMs:
        ImageID: ami-0123
        timeoutIdle: 5m
        TimeoutBooting: 0s
        DriverParameters: {Region: us-east-1, SubnetID: [subnet-01], SecurityGroupIDs: {sg-01: {}}}
    InstanceTypes:
      m5.large: {VCPUs: 2, RAM: 8GiB, IncludedScratch: 1GB, AddedScratch: 2GB,
                 Scratch: 9TB, Price: 0.3}
      old: {VCPUs: 4, RAM: 16GiB, Price: 1,
            CUDA: {DriverVersion: 11.10, HardwareCapability: "7.5", DeviceCount: 1}}
      odd: {VCPUs: 4, RAM: 16GiB, Price: 0.9,
            GPU: {Stack: cuda, DriverVersion: latest, HardwareTarget: "7.5", DeviceCount: 1}}
AutoReloadConfig: true
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Return a function that writes the config with some text replaced.

    Arvados's program is faked by a script that dumps a config.
    """
    asyncssh.generate_private_key("ssh-ed25519").write_private_key(tmp_path / "key")
    dump = "Clusters: {zzzzz: {Collections: {BlobSigning: true, BlobSigningTTL: 336h}}}"
    program = tmp_path / "arvados-server"
    program.write_text(f"#!/bin/sh\n[ \"$1 $2\" = 'config-dump -config' ] && echo '{dump}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def write(old="", new=""):
        assert old in CONFIG
        text = CONFIG.replace(old, new).replace("KEY", str(tmp_path / "key"))
        (tmp_path / "config.yml").write_text(text)
        return tmp_path / "config.yml"

    return write


def needs(cluster, **constraints):
    return needs_of(Request(runtime_constraints=constraints), cluster.keys.Containers)


def test_defaults_variants_and_the_older_gpu_form(config):
    cluster = load_cluster(config())
    vms, types = cluster.vms, cluster.types
    assert (vms.TimeoutIdle, vms.TimeoutBooting, vms.MaxInstances) == (60, 600, 64)
    assert cluster.keys.Containers.ReserveExtraRAM == 550 * 2**20
    assert vms.DriverParameters.SecurityGroupIDs == ("sg-01",)
    spot = types["m5.large.preemptible"]
    assert (spot.ProviderType, spot.Price, spot.Preemptible, spot.scratch) == (
        "m5.large",
        0.15,
        True,
        3e9,
    )

    gpu = {"stack": "cuda", "device_count": 1, "hardware_target": ["7.0"], "vram": 2**33}
    assert choose(cluster, needs(cluster, gpu=gpu | {"driver_version": "11.9"})).eligible == (
        "old",
    )


def test_check_config_says_what_is_ignored_unparsable_or_not_honoured(config):
    done = cli("check-config", "--arvados-config", config())
    assert (done.returncode, done.stdout.rpartition(": ")[2]) == (0, "1 pool, 6 instance types\n")
    assert [line.split()[1] for line in done.stderr.splitlines()] == [
        "timeoutIdle",
        "AutoReloadConfig",
        "SystemLogs.LogLevel",
        "InstanceTypes.odd.GPU.DriverVersion:",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("RAM: 8GiB", "RAM: 8gb", r"line 21: .*m5.large.RAM: '8gb' is not a size"),
        ("TimeoutBooting: 0s", "TimeoutBooting: 90", "line 18: .*'90' is not a duration"),
        (
            "    InstanceTypes:",
            "    InstanceTypes: [a]\n    Other:",
            "InstanceTypes: must be a mapping",
        ),
        ("  zzzzz:", "  yyyyy: {}\n  zzzzz:", "exactly one cluster"),
        ("SystemRootToken", "Other", "SystemRootToken: is required"),
        ("file://KEY", "file:///nowhere", "DispatchPrivateKey: file:///nowhere: No such file"),
        ("file://KEY", "secretkey", "DispatchPrivateKey: .*give an SSH private key"),
        ("Region: us-east-1, ", "", "ec2 driver's region: is required"),
        pytest.param(
            "ImageID",
            f"InstanceInitCommand: {'x' * 15_500}\n        ImageID",
            r"InstanceInitCommand: is [\d,]+ bytes too long",
            id="user data",
        ),
        ("ImageID", "Driver: loopback\n        ImageID", "loopback is not supported"),
    ],
)
def test_a_mistake_names_its_key_and_no_secret(config, old, new, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        prepare(load_cluster(config(old, new)))
    assert "secret" not in str(refusal.value).partition("config.yml")[2]


def test_workers_get_arvadoss_own_program_and_its_dump_of_the_config(config, tmp_path):
    site = prepare(load_cluster(config()))
    given = json.loads(site.crunch_run.input("u", site.cluster.types["old.preemptible"], "::1", {}))
    assert site.crunch_run.binary == (tmp_path / "arvados-server").read_bytes()
    assert given["Cluster"] == {"Collections": {"BlobSigning": True, "BlobSigningTTL": "336h"}}
    assert (given["KeepBuffers"], given["EC2SpotCheck"]) == (4, True)
    assert given["Env"]["GatewayAddress"] == "[::1]:0"

    (tmp_path / "arvados-server").unlink()
    with pytest.raises(ConfigError, match="DeployRunnerBinary: neither"):
        prepare(load_cluster(config()))
    site = prepare(load_cluster(config("ImageID", 'DeployRunnerBinary: ""\n        ImageID')))
    assert site.crunch_run.list() == "sudo crunch-run --list"
    assert "LocalKeepBlobBuffersPerVCPU is not honoured" in site.warnings[-1]
    assert "AdminUsername is taken to be crunch" in site.warnings[-2]


@pytest.mark.parametrize(
    ("given", "user"),
    [("", "arvados"), ("AdminUsername: ~, ", "arvados"), ("AdminUsername: me, ", "me")],
)
def test_a_key_that_is_not_set_has_the_installed_releases_default(config, tmp_path, given, user):
    vms = {
        "DriverParameters": {"AdminUsername": "arvados"},
        "TimeoutIdle": "2m0s",
        "MaxInstances": 9,
    }
    dump = json.dumps({"Clusters": {"zzzzz": {"Containers": {"CloudVMs": vms}}}})
    (tmp_path / "arvados-server").write_text(f"#!/bin/sh\necho '{dump}'\n")
    vms = prepare(load_cluster(config("Region:", f"{given}Region:"))).cluster.vms
    assert (vms.DriverParameters.AdminUsername, vms.TimeoutIdle, vms.MaxInstances) == (user, 120, 9)
    assert (vms.ImageID, vms.DeployRunnerDirectory) == ("ami-0123", "/tmp/arvados-crunch-run")


def test_the_core_has_all_of_a_types_memory_and_tells_a_driver_from_cuda(config):
    cluster = load_cluster(config())
    assert (
        Hardware.listed(instance_type_of("old", cluster.types["old"], 0)).usable_memory
        == 16 * 2**30
    )
    for version, expected in (("99.1", ("99.1", None)), ("535.104", (None, "535.104"))):
        cuda = {"device_count": 1, "driver_version": version, "hardware_capability": "7.5"}
        gpu = shape_of(needs(cluster, cuda=cuda), ()).gpu
        assert (gpu.cuda, gpu.driver_version) == expected


def test_sizes_and_durations_are_spelt_as_in_arvados():
    sizes = {"5": 5, "16G": 16 * 10**9, "1.5 GiB": 3 * 2**29, "4.5EiB": 9 * 2**59, "1e3KB": 10**6}
    assert {text: parse_size(text) for text in sizes} == sizes
    durations = {"0": 0, "1h30m": 5400, "1.5s": 1.5, "250ms": 0.25}
    assert {text: parse_duration(text) for text in durations} == durations
