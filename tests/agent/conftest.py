import base64
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from dispatcher.agent import protocol
from dispatcher.agent.base import guard
from dispatcher.fleet.bundle import agent_bundle
from tests.support import counterpart, loopback
from tests.support.engines import IMAGE
from tests.support.system import need, sh

NOBODY = 65534
TUNER = """if True:
    import json, sys
    tuned, sys.argv = json.loads(sys.argv[1]), sys.argv[-2:]
    sys.path.insert(0, sys.argv[0])
    from dispatcher_agent import __main__
    for name, value in tuned.items():
        module, constant = name.rsplit(".", 1)
        getattr(module := sys.modules[f"dispatcher_agent.{module}"], constant)
        setattr(module, constant, value)
    __main__.main()"""


class Agent:
    """The shipped zipapp as a process, spoken to in its own protocol."""

    def __init__(self, directory, epoch, launcher, python, daemon):
        bundle = agent_bundle()
        self.program = directory / f"{epoch}-{bundle.name}"
        self.program.write_bytes(bundle.content)
        self.attempts = directory / "agent" / "store" / "attempts"
        self.daemon = daemon
        self.heard = []
        self.images = {}
        """Other names for images."""
        command = [*launcher, python, "-I", "-S", self.program, directory / "agent"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.logs = {"stdout": b"", "stderr": b""}
        self.send("hello", protocol=protocol.VERSION, store="store", epoch=epoch)
        self.greeting = self.receive()

    def send(self, op, **fields):
        self.process.stdin.write(protocol.encode(op, **fields))
        self.process.stdin.flush()

    def receive(self):
        message = json.loads(self.process.stdout.readline())
        if message["op"] == "log":
            self.logs[message["stream"]] += base64.b64decode(message["data"])
        elif message["op"] == "ask":
            if (reply := self.daemon().reply(message["question"])) is not None:
                self.send("answer", serial=message["serial"], **reply)
        else:
            self.heard.append(message)
        return message

    def until(self, condition):
        """Serve the agent's RPC requests until `condition` holds."""
        while not condition():
            assert self.receive()["op"] != "ended", (self.heard[-1], self.logs)

    def start(self, *steps, attempt="a-1", again=False, **spec):
        """A step is a shell script, or the fields that differ from a plain process's."""
        plain = {"image": None, "keep_entrypoint": False, "env": {}, "workdir": None}
        plain |= {"ignore_failure": False}
        steps = [{"argv": ["sh", "-c", step]} if isinstance(step, str) else step for step in steps]
        limits = {"cpus": 1, "memory": 2**29, "gpus": [], "max_runtime": None, "stop_grace": 60}
        whole = {"steps": [plain | step for step in steps], "mounts": [], "engine": None}
        whole |= {"container": "c-1", "log_size": 2**26}
        for step in whole["steps"]:
            step["image"] = self.images.get(step["image"], step["image"])
        self.send("start", attempt=attempt, order=whole | limits | spec, again=again)

    def exec(self, attempt, argv, **options):
        return Exec(self, attempt, argv, **options)

    def next(self, op):
        while (message := self.receive())["op"] != op:
            pass
        return message

    def measure(self, retest=False):
        self.send("measure", retest=retest)
        return self.next("measured")["machine"]

    def gpus_once(self, condition):
        """The first readings from now on of which it holds."""
        while not condition(readings := self.next("gpus")["gpus"]):
            pass
        return readings

    def line(self):
        """Waits for a first whole line on stdout."""
        while b"\n" not in self.logs["stdout"]:
            assert self.receive()["op"] != "ended", self.logs
        return self.logs["stdout"].decode().partition("\n")[0]

    def result(self):
        message = self.next("ended")
        logs, self.logs = self.logs, dict.fromkeys(self.logs, b"")
        return message | {name: data.decode(errors="replace") for name, data in logs.items()}

    def run(self, *steps, attempt="a-1", **spec):
        self.start(*steps, attempt=attempt, **spec)
        result = self.result()
        self.send("forget", attempt=attempt)
        return result


class Exec:
    """A second agent, which runs one command."""

    def __init__(self, agent, attempt, argv, epoch=1, terminal=None, launcher=()):
        command = [*launcher, *agent.process.args]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.output = {"stdout": b"", "stderr": b""}
        who = {"protocol": protocol.VERSION, "store": "store", "epoch": epoch}
        self.send("exec", **who, attempt=attempt, argv=argv, terminal=terminal)

    send = Agent.send

    def type(self, data):
        self.send("input", data=base64.b64encode(data).decode())

    def receive(self):
        message = json.loads(self.process.stdout.readline())
        if message["op"] == "output":
            self.output[message["stream"]] += base64.b64decode(message["data"])
        return message

    def printed(self, text):
        while text not in self.output["stdout"]:
            assert (message := self.receive())["op"] in ("output", "pong"), (message, self.output)

    def result(self):
        while (message := self.receive())["op"] not in ("exited", "refused"):
            pass
        self.process.communicate()
        return message | self.output


class Runs:
    """Shell scripts with data, each in an attempt of its own, under one engine or none."""

    def __init__(self, agent, engine):
        self.agent, self.engine = agent, engine

    def start(self, script, step=None, spec=None, **data):
        self.attempt = f"a-{uuid.uuid4()}"
        step = {"image": self.engine and IMAGE, "argv": ["sh", "-c", script]} | (step or {})
        spec = {"engine": self.engine and self.engine.name, **(spec or {})}
        self.agent.start(step, attempt=self.attempt, data=counterpart.data(**data), **spec)

    def exec(self, *argv, **options):
        return self.agent.exec(self.attempt, argv, **options)

    def __call__(self, script, step=None, spec=None, **data):
        self.start(script, step, spec, **data)
        return self.agent.result()


@pytest.fixture
def bucket():
    return counterpart.Bucket()


@pytest.fixture
def daemon(bucket, tmp_path):
    """A stand-in for the daemon, which answers the agent's RPC requests."""
    (shared := tmp_path / "shared").mkdir()
    with loopback.Server(bucket) as server:
        yield counterpart.Counterpart(bucket, server.url, shared)


@pytest.fixture
def under(request, monkeypatch):
    """An engine by name, as an indirect parameter. Left alone it is none: a plain process."""
    if not (name := getattr(request, "param", None)):
        return None
    engine = request.getfixturevalue(name)
    for variable, value in engine.env.items():
        monkeypatch.setenv(variable, value)
    return engine


@pytest.fixture
def new_runs(under, connect, daemon):
    def connected(**options):
        agent = connect(**options)
        agent.images = under.images if under else {}
        return Runs(agent, under)

    return connected


@pytest.fixture
def runs(new_runs):
    return new_runs()


@pytest.fixture
def unprivileged(under, new_runs):
    """An agent that runs as `nobody`. Under Docker it is in the group of the socket."""
    directory = Path(tempfile.mkdtemp())
    os.chown(directory, NOBODY, NOBODY)
    groups = "--clear-groups"
    if under and under.name == "docker":
        under.directory.chmod(0o711)
        groups = f"--groups={(under.directory / 'docker.sock').stat().st_gid}"
    launcher = [
        need("setpriv"),
        f"--reuid={NOBODY}",
        f"--regid={NOBODY}",
        groups,
        "env",
        f"HOME={directory}",
    ]
    launcher.append(f"APPTAINER_CONFIGDIR={directory}/.apptainer")
    if under and under.name == "apptainer":
        # udev opens /dev/fuse to all users. Without udev, the agent's own mounts get such a node.
        fuse = f"mount -t tmpfs dev {directory}/dev && mknod -m 666 {directory}/dev/fuse c 10 229"
        script = f'{fuse} && mount --bind {directory}/dev/fuse /dev/fuse && exec "$@"'
        (directory / "dev").mkdir()
        launcher = ["unshare", "--mount", "sh", "-c", script, "sh", *launcher]
    python = shutil.which("python3", path="/usr/bin") or sys.executable
    yield new_runs(launcher=launcher, python=python, directory=directory)
    shutil.rmtree(directory)


@pytest.fixture
def rootless(new_runs, busybox_tar):
    """An agent that is `nobody`, with a Podman of its own. It has no subordinate ids."""
    need("podman", "runc", "catatonit", root=True)
    home = Path(tempfile.mkdtemp())
    shutil.copy(busybox_tar, home / "image.tar")
    (home / "run").mkdir(mode=0o700)
    (home / "containers.conf").write_text("""
        [containers]
        netns = "none"
        default_ulimits = ["nofile=1024:1024"]
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        events_logger = "file"
    """)
    (home / "storage.conf").write_text(f"""
        [storage]
        driver = "vfs"
        graphroot = "{home}/graph"
        runroot = "{home}/run/storage"
    """)
    sh("chown", "-R", "65534:65534", home)
    launcher = [need("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    launcher += ["env", f"--chdir={home}", f"HOME={home}", f"XDG_RUNTIME_DIR={home}/run"]
    launcher += [f"CONTAINERS_CONF={home}/containers.conf"]
    launcher += [f"CONTAINERS_STORAGE_CONF={home}/storage.conf"]
    try:
        sh(*launcher, "podman", "import", home / "image.tar", IMAGE)
        yield new_runs(launcher=launcher, python="/usr/bin/python3", directory=home)
        sh(*launcher, "podman", "rm", "--all", "--force")
    finally:
        for pause in home.glob("run/libpod/tmp/pause.pid"):
            os.kill(int(pause.read_text()), signal.SIGKILL)
        shutil.rmtree(home, ignore_errors=True)


@pytest.fixture
def any_runs(request, under):
    """By an agent that is `root`, or by one that is `unprivileged`, as an indirect parameter."""
    return request.getfixturevalue("runs" if request.param == "root" else "unprivileged")


@pytest.fixture
def image(under, registry, busybox_tar, tmp_path):
    """Makes one with more files and settings, and returns its name."""

    def made(files, workdir=None, user="0", env=(), volume=None, name="made"):
        if under.name == "apptainer":
            return registry.push(name, "test", {"WorkingDir": workdir, "Env": list(env)}, files)
        (root := tmp_path / f"root-{name}").mkdir()
        for path, content in files.items():
            (file := root / path).parent.mkdir(parents=True, exist_ok=True)
            file.symlink_to(content) if isinstance(content, Path) else file.write_text(content)
        tar = shutil.copy(busybox_tar, tmp_path)
        if files:
            sh("tar", "-C", root, "-rf", tar, *os.listdir(root))
        changes = [f"USER {user}", *(f"ENV {each}" for each in env)]
        changes += [f"WORKDIR {workdir}"] if workdir else []
        changes += [f"VOLUME {volume}"] if volume else []
        under("import", *(f"--change={each}" for each in changes), tar, f"localhost/{name}:test")
        return f"localhost/{name}:test"

    return made


@pytest.fixture
def connect(tmp_path, request):
    agents = []

    def new_agent(epoch=1, launcher=(), python=sys.executable, directory=tmp_path, tuned=None):
        """`tuned` replaces the agent's constants, given as `module.NAME`."""
        if tuned:
            launcher = [*launcher, python, "-c", TUNER, json.dumps(tuned)]
        daemon = functools.partial(request.getfixturevalue, "daemon")
        agents.append(Agent(directory, epoch, launcher, python, daemon))
        return agents[-1]

    yield new_agent
    for agent in agents:
        agent.process.kill()
        agent.process.communicate()
    shutil.rmtree(tmp_path / "agent", ignore_errors=True)


@pytest.fixture
def watchful(connect):
    """Makes agents that look at their GPUs often, and are quick to measure: they find no engine."""

    def new_agent(epoch=1, engines=False, **tuned):
        quick = {
            "gpu.monitor.INTERVAL": 0.03,
            "gpu.reports.INTERVAL": 0.1,
            "supervisor.usage.SHORTEST_SPAN": 0.2,
        }
        quick |= {"gpu.attribution._HOSTS_PID_NAMESPACE": os.readlink("/proc/self/ns/pid")}
        launcher = () if engines else ("env", "PATH=/nonexistent")
        return connect(epoch, launcher, tuned=quick | tuned)

    return new_agent


@pytest.fixture
def notice(tmp_path):
    """Touching it announces a preemption. It is linked to as the boot script would."""
    (tmp_path / guard.NOTICE_LINK).symlink_to(file := tmp_path / "notice")
    return file


@pytest.fixture
def agent(connect):
    return connect()
