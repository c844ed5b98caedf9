"""Real Docker, Podman and Apptainer, each with storage of its own, and busybox images."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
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
    launcher: tuple = ()
    """What runs a command in its network namespace, if it has one."""

    def __call__(self, *arguments, **options):
        return sh(*self.launcher, self.name, *arguments, env={**os.environ, **self.env}, **options)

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
    for mount in sorted((m for m in mounts if f"{m}/".startswith(f"{directory}/")), reverse=True):
        subprocess.run(["umount", "--lazy", mount], check=False)
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(scope="session")
def busybox_tar(tmp_path_factory):
    return make_busybox_tar(tmp_path_factory.mktemp("busybox"))


def make_busybox_tar(root):
    """Fills the empty directory `root`, and returns a tar of it that lies beside it."""
    busybox = need("busybox")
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
    with new_podman() as engine:
        engine.import_images(busybox_tar)
        yield engine


@contextlib.contextmanager
def new_podman(size=None, bridge=False):
    """One with no images. With a `size`, its `directory` is a disk of that many bytes.

    What Podman keeps under /run is not on that disk, as on a real machine.
    """
    need("podman", "runc", "catatonit", root=True)
    directory = _scratch()
    if size:
        sh("mount", "-t", "tmpfs", "-o", f"size={size}", "small", directory)
        (directory / "run").mkdir()
        sh("mount", "-t", "tmpfs", "run", directory / "run")
    (directory / "containers.conf").write_text(f"""
        [containers]
        netns = "{"bridge" if bridge else "none"}"
        default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
        [network]
        network_config_dir = "{directory}/networks"
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        tmp_dir = "{directory}/run/libpod"
    """)
    (directory / "storage.conf").write_text(f"""
        [storage]
        driver = "overlay"
        graphroot = "{directory}/graph"
        runroot = "{directory}/run/storage"
    """)
    env = {
        "CONTAINERS_CONF": str(directory / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(directory / "storage.conf"),
    }
    engine = Engine("podman", env, directory)
    try:
        if bridge:
            (namespace := directory / "netns").touch()
            sh("unshare", f"--net={namespace}", "true")
            engine.launcher = "nsenter", f"--net={namespace}"
        yield engine
        engine.remove_containers()
    finally:
        _unmount_and_remove(directory)


@pytest.fixture(scope="session")
def docker(busybox_tar):
    with new_docker() as engine:
        engine.import_images(busybox_tar)
        yield engine


@contextlib.contextmanager
def new_docker(bridge=False):
    """One with no images."""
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
    if not bridge:
        command += ["--iptables=false", "--bridge=none", "--ip-forward=false", "--ip-masq=false"]
    path = f"{directory}:{os.environ['PATH']}:/usr/sbin"
    engine = Engine("docker", {"DOCKER_HOST": host}, directory)
    with (directory / "log").open("wb") as log:
        # In a network namespace of its own, it can neither reach nor change the host's network.
        process = subprocess.Popen(["unshare", "--net", *command], stderr=log, env={"PATH": path})
    try:
        until(lambda: "API listen on" in (directory / "log").read_text() or process.poll())
        yield engine
        engine.remove_containers()
    finally:
        process.terminate()
        process.wait(60)
        _unmount_and_remove(directory)


@dataclass
class Registry:
    """It speaks plain HTTP, and asks for no password."""

    address: str
    busybox_tar: Path
    config: Path | None = None
    last_digest: str = ""
    """Of the manifest that was pushed last."""

    def push(self, name, tag, settings=None, files=None):
        """Busybox, with an OCI `config` and more files' contents by path. Returns its reference."""
        oci, repository = "application/vnd.oci.image", f"http://{self.address}/v2/{name}"

        def upload(data, kind):
            place = _send("POST", f"{repository}/blobs/uploads/", b"")
            _send("PUT", f"{place}&digest={_digest(data)}", data)
            return {"mediaType": f"{oci}.{kind}", "digest": _digest(data), "size": len(data)}

        layers = [self.busybox_tar.read_bytes(), *([_layer(files)] if files else [])]
        arch = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
        config = {"architecture": arch, "os": "linux", "config": settings or {}}
        config["rootfs"] = {"type": "layers", "diff_ids": list(map(_digest, layers))}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{oci}.manifest.v1+json",
            "config": upload(json.dumps(config).encode(), "config.v1+json"),
            "layers": [upload(gzip.compress(x, 1, mtime=0), "layer.v1.tar+gzip") for x in layers],
        }
        body = json.dumps(manifest).encode()
        _send("PUT", f"{repository}/manifests/{tag}", body, manifest["mediaType"])
        self.last_digest = _digest(body)
        return f"{self.address}/{name}:{tag}"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _send(method, url, data, kind="application/octet-stream"):
    request = urllib.request.Request(url, data, {"Content-Type": kind}, method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.headers["Location"]


def _layer(files):
    """A content is text or bytes, or a `Path` for a symlink's target."""
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            if isinstance(content, Path):
                member.type, member.linkname = tarfile.SYMTYPE, str(content)
                tar.addfile(member)
            else:
                data = content.encode() if isinstance(content, str) else content
                member.size, member.mode = len(data), 0o755
                tar.addfile(member, io.BytesIO(data))
    return layer.getvalue()


@pytest.fixture(scope="session")
def registry(busybox_tar, tmp_path_factory):
    need("docker-registry")
    directory, port = tmp_path_factory.mktemp("registry"), free_port()
    storage = {"filesystem": {"rootdirectory": str(directory)}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    (directory / "config").write_text(json.dumps(config))
    with (directory / "log").open("wb") as log:
        command = ["docker-registry", "serve", directory / "config"]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        until(lambda: answers(port))
        yield Registry(f"127.0.0.1:{port}", busybox_tar, directory / "config")
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="session")
def apptainer(registry, tmp_path_factory):
    """It is on the PATH only of the tests that take its `env`."""
    path = f"{os.environ['PATH']}:/opt/apptainer/bin"
    need(shutil.which("apptainer", path=path) or "apptainer", root=True)
    entrypoint = {"Entrypoint": ["/bin/echo", "entrypoint"], "Cmd": ["default"]}
    entrypoint |= {"Env": ["CUDA_VISIBLE_DEVICES=0,1"], "WorkingDir": "/bin"}
    images = {
        IMAGE: registry.push("busybox", "test"),
        ENTRYPOINT_IMAGE: registry.push("entrypoint", "test", entrypoint),
    }
    settings = str(tmp_path_factory.mktemp("settings"))
    env = {"PATH": path, "APPTAINER_NO_HTTPS": "true", "APPTAINER_CONFIGDIR": settings}
    return Apptainer("apptainer", env, tmp_path_factory.getbasetemp(), images)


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
