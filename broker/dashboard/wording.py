"""What the pages call things. A tone picks a colour and an icon, so colour is never alone."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from broker.instances import views
from broker.instances.stages import LinkName
from broker.keys.reasons import KEY_FLAGS, Reason
from broker.model import RUNNING, Action, Flag, KeyState, Scope, Stage
from broker.store.tables import Instance

Tone = Literal["good", "busy", "warn", "bad", "idle"]


class Term(NamedTuple):
    label: str
    tone: Tone


STAGES: dict[str, Term] = {
    Stage.READY: Term("Ready", "good"),
    Stage.NOT_READY: Term("Starting up", "busy"),
    Stage.NOT_JOINED: Term("Not joined", "busy"),
    Stage.NOT_INSTALLED: Term("Awaiting master", "busy"),
    Stage.NO_KEY: Term("No key yet", "idle"),
    Stage.NOT_APPROVED: Term("Not approved", "warn"),
    Stage.FAILED: Term("Failed", "bad"),
    Stage.ATTRIBUTES_DISABLED: Term("Attributes off", "bad"),
    Stage.NOT_SELECTED: Term("Not selected", "idle"),
    "not_running": Term("Not running", "idle"),
    "deleted": Term("Deleted", "idle"),
}
# Any other stage shows as "Not running" while its VM isn't, since it says nothing of the present.
SHOWN_WHEN_STOPPED = (Stage.FAILED, Stage.ATTRIBUTES_DISABLED, Stage.NOT_SELECTED)
KEY_STATES = {
    KeyState.APPROVED: Term("Approved", "good"),
    KeyState.HELD: Term("Held", "warn"),
    KeyState.REJECTED: Term("Rejected", "bad"),
    KeyState.REVOKED: Term("Revoked", "idle"),
}
HOST_KEY_STATES = {
    "pinned": Term("Pinned", "good"),
    "unpinned": Term("Not pinned yet", "busy"),
    "unproven": Term("Unproven", "warn"),
    "changed": Term("Changed", "warn"),
}
HEALTHS = {
    "ok": Term("Healthy", "good"),
    "starting": Term("Starting", "busy"),
    "degraded": Term("Degraded", "warn"),
    "behind": Term("Behind", "warn"),
    "stale": Term("Stale", "warn"),
    "failing": Term("Failing", "bad"),
}
ENDPOINT_HEALTHS = {
    "ok": Term("Delivering", "good"),
    "stalled": Term("No answer yet", "warn"),
    "degraded": Term("Source removed", "warn"),
    "failing": Term("Failing", "warn"),
    "paused": Term("Paused", "idle"),
    "disabled": Term("Disabled", "bad"),
}
FLAGS = {
    Flag.LEFT_SOURCE: Term("Left its source", "idle"),
    Flag.UNWATCHED: Term("Unwatched", "idle"),
    Flag.UNLISTED_ACCOUNT: Term("Unlisted service account", "warn"),
    Flag.NOT_ADMITTED: Term("Key not admitted", "warn"),
    Flag.OVERSIZED: Term("Oversized", "warn"),
    Flag.PRIVATE_KEY: Term("Private key", "bad"),
    Flag.INVALID_NAME: Term("Odd attribute name", "warn"),
}
FLAG_MEANINGS = {
    **KEY_FLAGS,
    Flag.LEFT_SOURCE: "It no longer has its source's labels.",
    Flag.UNWATCHED: "Its source is no longer in the settings.",
    Flag.OVERSIZED: "It published over 1,000 values or 4 MiB; only its key and status are read.",
    Flag.PRIVATE_KEY: "It published a private key. The broker did not store it; replace that key.",
    Flag.INVALID_NAME: "It published an attribute whose name is unusable, so that is not stored.",
}
FLAG_TROUBLES = {
    Flag.UNLISTED_ACCOUNT: "kept an approved key under an unlisted service account",
    Flag.NOT_ADMITTED: "moved to a source whose rules refuse the approved key",
    Flag.PRIVATE_KEY: "published a private key",
    Flag.OVERSIZED: "published more than the broker stores",
    Flag.INVALID_NAME: "published an attribute with an unusable name",
}
REASONS = {
    Reason.INVALID_KEY: "Invalid key",
    Reason.BANNED: "Banned",
    Reason.UNPROVEN: "Unproven",
    Reason.KEY_CHANGED: "Key changed",
    Reason.SUPERSEDED: "Superseded",
    Reason.SERVICE_ACCOUNT: "Unlisted service account",
    Reason.TOO_LATE: "Published late",
    Reason.ID_TAKEN: "Minion id taken",
    Reason.OTHER_SOURCE: "Other source",
    Reason.DUPLICATE_KEY: "Duplicate key",
    Reason.PAUSED: "Source paused",
}
BROKEN_LINKS: dict[LinkName, str] = {
    "selected": "Not selected by a source",
    "attributes_enabled": "Guest attributes off",
    "key_published": "No key published",
    "approved": "No key approved",
    "installed": "Not installed on a master",
    "joined": "Not joined to a master",
    "ready": "Not ready",
}
CONSEQUENCES = {
    Action.APPROVE: (
        "Masters install an approved key within seconds. "
        "Whoever holds its private half then gets that minion's pillar and jobs."
    ),
    Action.REJECT: "A rejected key stays out until an operator approves it. The VM keeps running.",
    Action.BAN: "No VM, in any project, can have a banned key approved until the ban is lifted.",
    Action.UNBAN: (
        "A held key is judged afresh, and approved if nothing else stands against it. "
        "A revoked key stays revoked."
    ),
}
SCOPES = {
    Scope.READ: "reads and waits, for Terraform",
    Scope.SALT: "also reports as a master",
    Scope.APPROVE: "also decides on keys",
    Scope.ADMIN: "also manages tokens and webhooks",
}
EVENT_TONES = {
    "key.approved": "good",
    "key.held": "warn",
    "host_keys.pinned": "good",
    "host_keys.changed": "warn",
    "key.rejected": "bad",
    "key.banned": "bad",
    "minion.joined": "good",
    "minion.highstate": "good",
    "source.paused": "warn",
    "zone.failing": "bad",
    "zone.recovered": "good",
    "source.failing": "bad",
    "source.recovered": "good",
    "instance.discovered": "busy",
}


def shown_stage(stage: Stage, status: str) -> str:
    return stage if status == RUNNING or stage in SHOWN_WHEN_STOPPED else "not_running"


def stage_of(vm: Instance) -> Term:
    return STAGES["deleted" if vm.gone_at else shown_stage(vm.stage, vm.status)]


def marks_of(vm: Instance) -> Iterator[Term]:
    """What is wrong with a VM besides its stage."""
    if vm.highstate_failed:
        yield Term("Highstate failed", "bad")
    if vm.read_fault:
        yield Term("Unreadable", "bad")
    if vm.claimed_minion_id not in (None, vm.minion_id):
        yield Term("Wrong minion id", "bad")
    if vm.guest_error:
        yield Term("Boot error", "warn")
    yield from (FLAGS[flag] for flag in views.flags(vm))
