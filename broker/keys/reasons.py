"""Why a key is held or an action refused. `trust.py` says when each reason applies."""

from collections.abc import Collection, Iterable
from enum import StrEnum

from broker.model import Flag


class Refusal(Exception):
    """The trust rules forbid an action."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code, self.detail = code, detail


class Reason(StrEnum):
    INVALID_KEY = "invalid_key"
    BANNED = "banned"
    UNPROVEN = "unproven"
    KEY_CHANGED = "key_changed"
    SUPERSEDED = "superseded"
    SERVICE_ACCOUNT = "service_account"
    TOO_LATE = "too_late"
    ID_TAKEN = "id_taken"
    OTHER_SOURCE = "other_source"
    DUPLICATE_KEY = "duplicate_key"
    PAUSED = "paused"

    __repr__ = str.__repr__  # for lists of them in a terminal's log


UNWAIVABLE = frozenset({Reason.INVALID_KEY, Reason.BANNED, Reason.ID_TAKEN})
# To approve a key that its VM no longer publishes, an operator must name that reason.
WAIVED_BY_DEFAULT = frozenset(Reason) - UNWAIVABLE - {Reason.SUPERSEDED}

EXPLANATIONS = {
    Reason.INVALID_KEY: "It is not one PEM public key that Salt can use (RSA needs 2048 bits).",
    Reason.BANNED: "An operator banned this key.",
    Reason.UNPROVEN: "Its VM demands proof, and root has not vouched for this key.",
    Reason.KEY_CHANGED: "The VM published another key first.",
    Reason.SUPERSEDED: "The VM has since published another key.",
    Reason.SERVICE_ACCOUNT: "The VM's service account is not in its source's service_accounts.",
    Reason.TOO_LATE: "It appeared more than approve_within_seconds after the VM was created.",
    Reason.ID_TAKEN: "Another VM has an approved key for this minion id.",
    Reason.OTHER_SOURCE: "This minion id was last approved under another source.",
    Reason.DUPLICATE_KEY: "Another VM has or had this key approved; it may be in an image.",
    Reason.PAUSED: "An operator paused its source's approvals.",
}

# Why an approved key needs attention. It stays in force meanwhile.
KEY_FLAGS = {
    Flag.UNLISTED_ACCOUNT: "Its key is approved, but its source doesn't list its service account.",
    Flag.NOT_ADMITTED: "Its key was approved under another source, and this one's rules refuse it.",
}


def explain_reasons(reasons: Iterable[Reason]) -> str:
    return " ".join(EXPLANATIONS[reason] for reason in reasons)


def is_temporary(reasons: Collection[Reason]) -> bool:
    """Whether the VM may still get a key with no operator.

    Root may yet vouch for one, or a predecessor's deletion may yet be confirmed.
    """
    return Reason.UNPROVEN in reasons or set(reasons) - {Reason.DUPLICATE_KEY} == {Reason.ID_TAKEN}


def fix_for(reasons: Collection[Reason], vm: str, minion_id: str, fingerprint: str) -> str:
    """The command that gets a sound key approved, or that shows what is in its way."""
    if Reason.ID_TAKEN in reasons or Reason.SUPERSEDED in reasons:
        return f"broker keys list --minion-id {minion_id}"
    return f"broker keys approve {vm} --fingerprint {fingerprint}"
