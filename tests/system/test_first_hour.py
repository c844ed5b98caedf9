"""docs/getting-started/first-hour.md, followed as it is written.

The researcher's commands cannot see the daemon's or the worker's files. The worker is reached by
SSH, and has Podman and a fake GPU driver. Only the address and the image's name are replaced.
"""

import io
import json
import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import asyncssh
import pytest
from playwright.sync_api import expect

from dispatcher.admin.certificate import self_signed
from tests.support import jupyter
from tests.support.browser import browser  # noqa: F401
from tests.support.daemon import Daemon
from tests.support.system import ROOT, answers, free_port, need, until

PAGE = (ROOT / "docs/getting-started/first-hour.md").read_text()
FILES = "train.py", "requirements.txt", ".gitignore", "runs.csv", "sweep.yaml"


def tqdm_wheel():
    """Stands in for a package index."""
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as files:
        files.writestr("tqdm.py", "def trange(n, disable): return range(n)")
        files.writestr("tqdm-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tqdm\nVersion: 1")
        files.writestr("tqdm-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        files.writestr("tqdm-1.dist-info/RECORD", "")
    return wheel.getvalue()


def python_image(registry):
    """Python, pip and Jupyter are this environment's, which the engine mounts in each container."""
    offline = {
        "LabApp": {"news_url": "", "extension_manager": "readonly"},
        "LanguageServerManager": {"autodetect": False},
    }
    files = {f"/{name}": Path(f"/usr/{name}") for name in ("lib", "lib64")}
    files["/etc/passwd"] = "root:x:0:0::/tmp:/bin/sh\n"
    files["/etc/hosts"] = "127.0.0.1 localhost\n"
    files["/etc/jupyter/jupyter_config.json"] = json.dumps(offline)
    files["/wheels/tqdm-1-py3-none-any.whl"] = tqdm_wheel()
    env = [f"PATH={sys.prefix}/bin:/bin", "HOME=/tmp", "PYTHONPATH=/opt/packages"]
    env += ["PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels", "PIP_TARGET=/opt/packages"]
    return registry.push("python", "3", {"Env": env}, files)


@pytest.fixture
def host(tmp_path, podman, nvidia, attachable):
    """A real sshd on loopback, whose sessions find the engine and the GPU. Yields its pool."""
    (directory := tmp_path / "lab" / "host").mkdir(parents=True)
    attachable(nvidia.install())
    mounts = [f"{each['path']}:{each['path']}:ro" for each in jupyter.volumes().values()]
    engine_config = Path(podman.env["CONTAINERS_CONF"]).read_text()
    engine_config = engine_config.replace("[containers]", f"[containers]\nvolumes = {mounts}")
    (directory / "containers.conf").write_text(engine_config)
    env = podman.env | {"CONTAINERS_CONF": directory / "containers.conf"}
    env |= {"LD_LIBRARY_PATH": nvidia.directory, "DOCKER_HOST": os.environ["DOCKER_HOST"]}
    host_key, key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    host_key.write_private_key(directory / "host-key")
    (directory / "host-key").chmod(0o600)
    key.write_private_key(directory / "key")
    key.write_public_key(directory / "authorized")
    port = free_port()
    (directory / "sshd.conf").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {directory}/host-key
        AuthorizedKeysFile {directory}/authorized
        SetEnv {" ".join(f"{name}={value}" for name, value in env.items())}
        UsePAM no
        StrictModes no
        PidFile none
    """)
    os.makedirs("/run/sshd", exist_ok=True)
    with subprocess.Popen([need("sshd", root=True), "-D", "-f", directory / "sshd.conf"]) as sshd:
        until(lambda: answers(port))
        entry = {"address": "127.0.0.1", "port": port, "user": "root"}
        entry |= {"host_key": host_key.export_public_key().decode(), "directory": str(directory)}
        options = {"hosts": [entry], "ssh_key_file": str(directory / "key")}
        yield {"driver": "static", "engine": "podman", "options": options}
        sshd.terminate()


@pytest.fixture
def daemon(tmp_path, host, registry):
    certificate, key = self_signed("127.0.0.1")
    (cert_file := tmp_path / "lab/cert.pem").write_bytes(certificate)
    (key_file := tmp_path / "lab/key.pem").write_bytes(key)
    tls = {"cert_file": str(cert_file), "key_file": str(key_file)}
    registries = {registry.address: {"insecure": True}}
    config = {"pools": {"lab": host}, "tls": tls, "registries": registries}
    daemon = Daemon(tmp_path / "lab", config | {"listen": f"127.0.0.1:{free_port()}"})
    daemon.ca_file = str(cert_file)
    yield daemon.start()
    daemon.client.cancel(states=["queued", "running"])
    daemon.clean_up()


class Laptop:
    """A shell with a home of its own, from which all of the lab's files are hidden."""

    def __init__(self, tmp_path, replacements):
        self.folder = tmp_path / "laptop/project"
        self.folder.mkdir(parents=True)
        self._hidden, self._replacements = tmp_path / "lab", replacements
        self._env = {"HOME": str(self.folder.parent), "PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
        blocks = re.findall(r"```(\w+)\n(.*?)```", self._replaced(PAGE), re.DOTALL)
        self.steps = []
        """Each command that is left: its text, the lines shown for it, and new files before it."""
        names, files = iter(FILES), {}
        for kind, text in blocks:
            if kind != "console":
                files[next(names)] = text
            for step in re.split(r"(?m)^\$ ", text)[1:]:
                command, *shown = step.splitlines()
                self.steps.append((command, shown, files))
                files = {}

    def _replaced(self, text):
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return text

    def start(self, command):
        script = f"mount -t tmpfs -o mode=0 none {self._hidden}; touch ~/id; id=$(cat ~/id)\n"
        script += f'{command}\necho "$id" >~/id'
        return subprocess.Popen(
            [need("unshare"), "--mount", "bash", "-ec", script],
            cwd=self.folder,
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, command, typed=""):
        with self.start(command if typed else f"exec </dev/null; {command}") as process:
            printed, _ = process.communicate(typed, timeout=200)
        assert process.returncode == 0, f"$ {command}\n{printed}"
        return printed

    def follow(self, typed=""):
        """Runs the page's next command, which must print the lines that the page shows."""
        command, shown, files = self.steps.pop(0)
        for name, text in files.items():
            (self.folder / name).write_text(text)
        printed = self.run(command, typed)
        lines = iter(map(without_particulars, printed.splitlines()))
        for line in (without_particulars(each) for each in shown if each != "..."):
            assert line in lines, f"$ {command}\n{printed}"


def without_particulars(line):
    line = re.sub(r"\b([js])-\w{11}", r"\1-ID", " ".join(line.split()))
    return re.sub(r"(?<=GiB\) 1 ).*", "", line)  # The worker's CPUs and memory are this machine's.


@pytest.mark.timeout(600)
def test_the_page_can_be_followed_from_a_laptop(daemon, registry, browser, tmp_path):  # noqa: F811
    added = daemon.cli("users", "add", "ann", "--config", daemon.config_file).stdout
    fingerprint, token = re.search(r"--fingerprint (\S+)\s+Token: (\S+)", added).groups()
    replacements = {"https://head.lab.example:9006": daemon.url, "sha256:ebd21cc7": fingerprint}
    replacements["registry.lab.example/python:3"] = python_image(registry)
    replacements["$id 8888"] = "$id 0:8888"  # Another test may have that port.
    laptop = Laptop(tmp_path, replacements)
    assert laptop.run(f"ls -A {tmp_path}/lab") == ""
    until(lambda: [worker["state"] for worker in daemon.client.workers()] == ["ready"])

    laptop.follow(typed=token)
    while "forward" not in laptop.steps[0][0]:
        laptop.follow()

    command, _, _ = laptop.steps.pop(0)
    with laptop.start(command) as forward:
        try:
            address = next(line.strip() for line in forward.stdout if line.startswith("http://"))
            logs = until(lambda: re.search(r"token=(\w+)", laptop.run("dispatcher logs $id")))
            use_the_notebook(browser, address, logs[1])
        finally:
            os.killpg(forward.pid, signal.SIGINT)

    while laptop.steps:
        laptop.follow()
    (saved,) = laptop.folder.glob("results/*/Untitled.ipynb")
    assert "(1, 'tqdm', True)" in saved.read_text()
    setups = [daemon.client.logs(job["id"], "stderr") for job in daemon.client.jobs()]
    assert [b"Running setup" in log for log in setups] == [True, False, False, False, False]


def use_the_notebook(browser, address, token):  # noqa: F811
    context = browser.new_context()
    context.set_default_timeout(120_000)
    page = context.new_page()
    page.goto(address)
    page.locator("#password_input").fill(token)
    page.locator("#login_submit").click()
    expect(page.locator(".jp-DirListing-content")).to_contain_text("train.py", timeout=120_000)
    page.get_by_text("New", exact=True).click()
    with context.expect_page() as opened:
        page.get_by_role("menuitem", name="Python 3").click()
    notebook = opened.value
    notebook.wait_for_selector(
        '.jp-Notebook-ExecutionIndicator[data-status="idle"]', state="attached"
    )
    code = "import os, tqdm; len(os.listdir('/gpus')), tqdm.__name__, os.path.exists('runs.csv')"
    notebook.locator(".jp-Cell .cm-content").first.fill(code)
    notebook.keyboard.press("Shift+Enter")
    output = notebook.locator(".jp-OutputArea-output")
    expect(output).to_contain_text("(1, 'tqdm', True)", timeout=120_000)
    with notebook.expect_response(
        lambda reply: reply.request.method == "PUT" and "Untitled" in reply.url
    ):
        notebook.keyboard.press("Control+s")
    context.close()
