"""The documented commands for switching over and back, under a real systemd in a container."""

import os
import re
import shutil

import pytest

from tests.support.system import ROOT, need, sh, until

THEIRS, OURS = "arvados-dispatch-cloud", "dispatcher-arvados"
THEIR_UNIT = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"
OUR_PROGRAM = """#!/bin/sh
[ "$1" = serve ] || exit 0
systemd-notify --ready
exec sleep infinity
"""
"""tests/system/test_systemd.py runs the real daemon under this unit."""


@pytest.fixture
def host(podman, tmp_path):
    """Runs shell text on a pretend host that has Arvados's package, with its unit in /packaged."""
    need("systemctl", "systemd-notify")
    root = tmp_path / "root"
    files = {
        "etc/passwd": "root:x:0:0::/root:/bin/sh\n",
        "etc/group": "root:x:0:\n",
        "etc/arvados/config.yml": "",
        f"etc/systemd/system/{OURS}.service.d/notify.conf": "[Service]\nNotifyAccess=all\n",
        f"packaged/{THEIRS}.service": THEIR_UNIT,
        f"systemd/{OURS}.service": (ROOT / f"systemd/{OURS}.service").read_text(),
        "opt/dispatcher/bin/dispatcher": OUR_PROGRAM,
        "opt/dispatcher/bin/arvados-server": "#!/bin/sh\n",
    }
    for target in ("sysinit", "basic", "network-online", "multi-user"):
        files[f"packaged/{target}.target"] = "[Unit]\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755 if text.startswith("#!") else 0o644)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("var/tmp", "root"):
        (root / name).mkdir(parents=True)
    shutil.copy("/etc/os-release", root / "etc")
    root.chmod(0o755)
    id = podman(
        *("run", "--detach", "--tty", "--network=none", "--systemd=always", "--cap-add=SYS_ADMIN"),
        *("--volume=/usr:/usr:ro", "--env=SYSTEMD_UNIT_PATH=/etc/systemd/system:/packaged"),
        *("--rootfs", root, "/lib/systemd/systemd", "--unit=multi-user.target"),
    ).strip()

    def run(text):
        script = f"PATH=/opt/dispatcher/bin:/usr/bin\n{text}"
        return sh("podman", "exec", id, "sh", "-ec", script, env=os.environ | podman.env).strip()

    until(lambda: run("systemctl is-active multi-user.target || true") == "active")
    yield run
    podman("rm", "--force", "--time=0", id)


def steps(heading):
    section = (ROOT / "docs/operators/arvados.md").read_text().partition(f"## {heading}\n")[2]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]


def install_package(host):
    """What Arvados's Debian package does each time that it is installed or upgraded."""
    state = host(f"systemctl daemon-reload; systemctl show --value -p UnitFileState {THEIRS}")
    if state == "disabled":
        host(f"systemctl enable {THEIRS}; systemctl start {THEIRS}")
    elif state == "enabled":
        host(f"systemctl reload-or-try-restart {THEIRS}")


def test_an_upgrade_of_arvados_undoes_neither_the_switch_over_nor_the_switch_back(host):
    def units_that_are(state):
        ask = f"systemctl --quiet is-{state} $unit && echo $unit || true"
        return host(f"for unit in {THEIRS} {OURS}; do {ask}; done").split()

    install_package(host)
    assert units_that_are("active") == [THEIRS]
    for heading, expected in [("Switching over", OURS), ("Going back", THEIRS)]:
        host(steps(heading))
        assert units_that_are("active") == [expected]
        install_package(host)
        assert units_that_are("active") == units_that_are("enabled") == [expected]
