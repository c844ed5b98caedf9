"""The lab's own machines: pretend ones with a real sshd, and an account that is not root."""

import asyncssh
import pytest

from tests.support.machine import Machine
from tests.support.system import need, until


class Lab:
    def __init__(self, directory):
        self.machines = []
        self._directory = directory
        self._key = asyncssh.generate_private_key("ssh-ed25519")
        self._key.write_private_key(directory / "lab-key")

    def add_host(self):
        """Returns its entry for the config."""
        (home := self._directory / f"host-{len(self.machines)}").mkdir()
        setup = f"""#!/bin/sh -e
            useradd --create-home --password '*' lab
            mkdir ~lab/.ssh
            echo '{self._key.export_public_key().decode().strip()}' >~lab/.ssh/authorized_keys
            chown -R lab ~lab/.ssh
            echo account made
        """
        machine = Machine(home, ("127.0.0.1", 0), setup.encode(), 8192, None)
        self.machines.append(machine)
        until(lambda: "account made" in machine.console.read_text())
        key = machine.sh("cat /etc/ssh/ssh_host_ed25519_key.pub")
        return {"address": "127.0.0.1", "port": machine.address[1], "user": "lab", "host_key": key}

    def config(self, *hosts, **pool):
        options = {"hosts": hosts, "ssh_key_file": str(self._directory / "lab-key")}
        pool = {"driver": "static", "options": options, "allow_processes": True, **pool}
        return {"pools": {"lab": pool}}


@pytest.fixture
def lab(tmp_path):
    need("unshare", "nsenter", "sshd", "ssh-keygen", "useradd", "catatonit", "pgrep", root=True)
    machines = Lab(tmp_path)
    yield machines
    for machine in machines.machines:
        machine.power_off()
