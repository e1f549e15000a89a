"""Tells systemd how the broker is doing. Outside its unit, these do nothing."""

import os
import socket
from contextlib import suppress
from pathlib import Path


def report_ready() -> None:
    """With `Type=notify`, `systemctl start` waits for this."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", address.replace("@", "\0", 1))


def report_reload(outcome: str) -> None:
    """A signal has no reply, so the unit's `ExecReload` waits for this file."""
    if folder := os.environ.get("RUNTIME_DIRECTORY"):
        with suppress(OSError):
            Path(folder, "reloaded").write_text(f"{outcome}\n")
