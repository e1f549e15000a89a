"""The facts that an approval vouches for. Masters serve them as pillar, so they decide roles."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from pydantic import Field

NAMES = ("source", "service_account", "group", "labels")


class ApprovedFacts(TypedDict):
    source: Annotated[str, Field(examples=["acme-prod"])]
    service_account: str | None
    group: str | None
    labels: Annotated[dict[str, str], Field(examples=[{"salt": "minion", "role": "db"}])]
    taken_at: Annotated[str, Field(description="When.", examples=["2027-01-04T10:00:00Z"])]
    taken_by: Annotated[str | None, Field(description="Null for the broker's own approval.")]


def differences(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> dict[str, Any]:
    """Each fact that differs, as `from` and `to`."""
    if not (old and new):
        return {}
    return {name: {"from": old[name], "to": new[name]} for name in NAMES if old[name] != new[name]}
