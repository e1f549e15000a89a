"""The facts that an approval vouches for. Masters serve them as pillar, so they decide roles."""

from collections.abc import Mapping
from typing import Any

NAMES = ("source", "service_account", "group", "labels")


def differences(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> dict[str, Any]:
    """Each fact that differs, as `from` and `to`."""
    if not (old and new):
        return {}
    return {name: {"from": old[name], "to": new[name]} for name in NAMES if old[name] != new[name]}
