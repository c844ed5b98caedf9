"""Real Docker, Podman and Apptainer, each with storage of its own, and busybox images."""

import contextlib
import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support.system import answers, free_port, need, sh, until

IMAGE = "localhost/busybox:test"
ENTRYPOINT_IMAGE = "localhost/entrypoint:test"
"""Its entrypoint is `echo entrypoint`, its command `default`, and it asks for every GPU."""


@dataclass
class Engine:
    name: str
    env: dict
    directory: Path
    images: dict = field(default_factory=dict)
    """Its own names for the images above, where it has them from a registry."""

    def __call__(self, *arguments):
        return sh(self.name, *arguments, env={**os.environ, **self.env})

    def import_images(self, tar):
        self("import", tar, IMAGE)
        changes = 'ENTRYPOINT ["/bin/echo", "entrypoint"]', 'CMD ["default"]'
        options = [f"--change={change}" for change in (*changes, "ENV NVIDIA_VISIBLE_DEVICES=all")]
        self("import", *options, tar, ENTRYPOINT_IMAGE)

    def containers(self):
        return self("ps", "--all", "--quiet").split()

    def remove_containers(self):
        if containers := self.containers():
            self("rm", "--force", *containers)


class Apptainer(Engine):
    def containers(self):
        """The processes that have some of `directory` mounted."""
        found = []
        for mounts in Path("/proc").glob("[0-9]*/mountinfo"):
            with contextlib.suppress(OSError):
                lines = mounts.read_text().splitlines()
                if any(f"/{self.directory.name}/" in x and "/apptainer/" in x for x in lines):
                    found.append(int(mounts.parent.name))
        return found


def _scratch():
    # pytest's own folders are too deep for a Unix socket's path.
    return Path(tempfile.mkdtemp(prefix="engine-"))


def _unmount_and_remove(directory):
    mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
    for mount in sorted((m for m in mounts if m.startswith(f"{directory}/")), reverse=True):
        subprocess.run(["umount", "--lazy", mount], check=False)
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(scope="session")
def busybox_tar(tmp_path_factory):
    busybox, root = need("busybox"), tmp_path_factory.mktemp("busybox")
    root.chmod(0o755)
    for name in ("bin", "tmp"):
        (root / name).mkdir()
    shutil.copy(busybox, root / "bin")
    for applet in set(sh(busybox, "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    tar = root.with_suffix(".tar")
    sh("tar", "-C", root, "-cf", tar, ".")
    return tar


@pytest.fixture(scope="session")
def podman(busybox_tar):
    need("podman", "runc", "catatonit", root=True)
    directory = _scratch()
    (directory / "containers.conf").write_text(f"""
        [containers]
        netns = "none"
        default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        tmp_dir = "{directory}/tmp"
    """)
    (directory / "storage.conf").write_text(f"""
        [storage]
        driver = "overlay"
        graphroot = "{directory}/graph"
        runroot = "{directory}/run"
    """)
    env = {
        "CONTAINERS_CONF": str(directory / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(directory / "storage.conf"),
    }
    engine = Engine("podman", env, directory)
    engine.import_images(busybox_tar)
    yield engine
    engine.remove_containers()
    _unmount_and_remove(directory)


@pytest.fixture(scope="session")
def docker(busybox_tar):
    dockerd = need("dockerd", "docker", root=True)
    directory = _scratch()
    hook = directory / "nvidia-container-runtime-hook"
    hook.write_text(f"#!/bin/sh\nexec {sys.executable} {Path(__file__).parent}/nvidia_hook.py\n")
    hook.chmod(0o755)
    (directory / "daemon.json").write_text("{}")
    host = f"unix://{directory}/docker.sock"
    command = [dockerd, f"--host={host}", f"--config-file={directory}/daemon.json"]
    command += [
        f"--{option}={directory}/{option}" for option in ("data-root", "exec-root", "pidfile")
    ]
    command += ["--iptables=false", "--bridge=none", "--ip-forward=false", "--ip-masq=false"]
    path = f"{directory}:{os.environ['PATH']}:/usr/sbin"
    engine = Engine("docker", {"DOCKER_HOST": host}, directory)
    with (directory / "log").open("wb") as log:
        # In a network namespace of its own, it can neither reach nor change the host's network.
        process = subprocess.Popen(["unshare", "--net", *command], stderr=log, env={"PATH": path})
    try:
        until(lambda: "API listen on" in (directory / "log").read_text() or process.poll())
        engine.import_images(busybox_tar)
        yield engine
        engine.remove_containers()
    finally:
        process.terminate()
        process.wait(60)
        _unmount_and_remove(directory)


def _push(repository, tar, settings):
    def digest(data):
        return f"sha256:{hashlib.sha256(data).hexdigest()}"

    def send(method, url, data, kind="application/octet-stream"):
        request = urllib.request.Request(url, data, {"Content-Type": kind}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.headers["Location"]

    def upload(data, kind):
        place = send("POST", f"{repository}/blobs/uploads/", b"")
        send("PUT", f"{place}&digest={digest(data)}", data)
        return {"mediaType": f"{oci}.{kind}", "digest": digest(data), "size": len(data)}

    oci, layer = "application/vnd.oci.image", tar.read_bytes()
    arch = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    config = {"architecture": arch, "os": "linux", "config": settings}
    config["rootfs"] = {"type": "layers", "diff_ids": [digest(layer)]}
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{oci}.manifest.v1+json",
        "config": upload(json.dumps(config).encode(), "config.v1+json"),
        "layers": [upload(gzip.compress(layer, 1), "layer.v1.tar+gzip")],
    }
    send(
        "PUT", f"{repository}/manifests/test", json.dumps(manifest).encode(), manifest["mediaType"]
    )


@pytest.fixture(scope="session")
def apptainer(busybox_tar, tmp_path_factory):
    """It is on the PATH only of the tests that take its `env`."""
    path = f"{os.environ['PATH']}:/opt/apptainer/bin"
    need(shutil.which("apptainer", path=path) or "apptainer", "docker-registry", root=True)
    directory, port = tmp_path_factory.mktemp("registry"), free_port()
    storage = {"filesystem": {"rootdirectory": str(directory)}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    (directory / "config").write_text(json.dumps(config))
    with (directory / "log").open("wb") as log:
        command = ["docker-registry", "serve", directory / "config"]
        registry = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        until(lambda: answers(port))
        entrypoint = {"Entrypoint": ["/bin/echo", "entrypoint"], "Cmd": ["default"]}
        entrypoint |= {"Env": ["CUDA_VISIBLE_DEVICES=0,1"], "WorkingDir": "/bin"}
        images = {}
        for image, settings in {IMAGE: {}, ENTRYPOINT_IMAGE: entrypoint}.items():
            name = image.removeprefix("localhost/").removesuffix(":test")
            _push(f"http://127.0.0.1:{port}/v2/{name}", busybox_tar, settings)
            images[image] = f"127.0.0.1:{port}/{name}:test"
        env = {"PATH": path, "APPTAINER_NO_HTTPS": "true", "APPTAINER_CONFIGDIR": str(directory)}
        yield Apptainer("apptainer", env, tmp_path_factory.getbasetemp(), images)
    finally:
        registry.terminate()
        registry.wait()


@pytest.fixture
def attachable():
    """Describes GPUs to Podman, each as a device /gpus/UUID that is really /dev/null."""
    files = []

    def describe(uuids):
        devices = [
            {
                "name": id,
                "containerEdits": {
                    "deviceNodes": [{"path": f"/gpus/{id}", "hostPath": "/dev/null"}]
                },
            }
            for id in uuids
        ]
        files.append(Path(f"/run/cdi/dispatcher-test-{uuids[0]}.json"))
        files[-1].parent.mkdir(exist_ok=True)
        spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
        files[-1].write_text(json.dumps(spec))

    yield describe
    for file in files:
        file.unlink()
