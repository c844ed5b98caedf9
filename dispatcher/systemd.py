"""Tells systemd how a service is doing. Outside systemd this does nothing."""

import contextlib
import os
import socket


def notify(*assignments: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            with contextlib.suppress(OSError):  # The service must not fail for want of a listener.
                abstract = address.startswith("@")
                sender.sendto(
                    "\n".join(assignments).encode(), f"\0{address[1:]}" if abstract else address
                )
