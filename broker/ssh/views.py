"""A VM's host keys as users see them, in answers and in events alike."""

from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from broker.instances.views import Identity, identity
from broker.runtime.queries import Time
from broker.ssh import parsing
from broker.store.transaction import iso

Standing = Literal["none", "unproven", "unpinned", "pinned", "changed"]
Keys = Annotated[dict[str, str], Field(examples=[{"ssh-ed25519": "ssh-ed25519 AAAAC3NzaC1l..."}])]
Fingerprints = Annotated[dict[str, str], Field(examples=[{"ssh-ed25519": "SHA256:uNiVztksCs..."}])]


class Change(TypedDict):
    host_keys: Keys
    fingerprints: Fingerprints
    at: Time


class HostKeys(Identity):
    source: str
    state: Standing
    host_keys: Annotated[Keys, Field(description="Those that are served.")]
    fingerprints: Fingerprints
    proven: Annotated[bool, Field(description="Whether root vouched for them.")]
    pinned_at: Time | None
    pinned_by: Annotated[str | None, Field(description="The operator who accepted them, if any.")]
    changed: Annotated[Change | None, Field(description="What the VM publishes instead.")]


def served(row: Any) -> parsing.KeySet:
    """Takes any row that has these columns of `HostKeys`, even if they are null."""
    return {} if row.withheld else row.keys or {}


def host_keys(vm: Any, row: Any) -> HostKeys:
    keys, changed = served(row), _change(row) if row.changed_at else None
    return {
        **identity(vm),
        "source": vm.source,
        "state": _standing(row),
        "host_keys": keys,
        "fingerprints": parsing.fingerprints(keys),
        "proven": bool(row.proven),
        "pinned_at": iso(row.pinned_at) if row.pinned_at else None,
        "pinned_by": row.pinned_by,
        "changed": changed,
    }


def _change(row: Any) -> Change:
    fingerprints = parsing.fingerprints(row.published)
    return {"host_keys": row.published, "fingerprints": fingerprints, "at": iso(row.changed_at)}


def _standing(row: Any) -> Standing:
    if row.withheld:
        return "unproven"
    if row.changed_at:
        return "changed"
    if not row.keys:
        return "none"
    return "pinned" if row.pinned_at else "unpinned"
