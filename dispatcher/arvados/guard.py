"""Has an instance that both dispatchers have abandoned power itself off. guard.sh is its side."""

import math

from dispatcher.arvados.keys import CloudVms
from dispatcher.fleet.shell_programs import STATE, program, start_guard

_HELD = f"{STATE}/held"


def start_command(vms: CloudVms) -> str:
    """Return shell text that starts the guard, and leaves the shell's options and umask alone.

    The guard outwaits both of the timeouts that a dispatcher allows an instance. There is none on
    Azure, which goes on billing a VM that is off.
    """
    if vms.Driver == "azure":
        return ""
    guard = program(
        __package__,
        "guard",
        held=_HELD,
        ssh_port_hex=f"{vms.SSHPort:04X}",
        timeout=str(math.ceil(vms.TimeoutBooting + vms.TimeoutProbe)),
    )
    return f"(\n{start_guard(guard)})"


def hold_command(held: bool) -> str:
    """Return a command, for root, that tells the guard whether the instance is held."""
    return f"install -D -m 644 /dev/null {_HELD}" if held else f"rm -f {_HELD}"
