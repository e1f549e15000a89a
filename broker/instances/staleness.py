"""Says when a VM's stored attributes can no longer be given out as its present ones."""

from datetime import datetime, timedelta
from typing import Any

# By default a settled VM is read this often, so one failed read changes nothing.
UNREADABLE_FOR = timedelta(minutes=5)


def cause(vm: Any, now: datetime) -> str | None:
    """Takes any row of `Instance`."""
    if not vm.selected:
        return "No source selects it, so it is no longer read."
    if vm.unreadable_since and now - vm.unreadable_since > UNREADABLE_FOR:
        since = f"{vm.unreadable_since:%Y-%m-%d %H:%M} UTC"
        return f"It has been unreadable since {since}. {vm.read_fault}"
    return None
