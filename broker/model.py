"""The few plain types that every package shares."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

STATUS_ATTRIBUTE = "bootstrap/status"
ERROR_ATTRIBUTE = "bootstrap/error"
MINION_ID_ATTRIBUTE = "salt/minion-id"

RUNNING = "RUNNING"
# TERMINATED means stopped, not deleted.
STOPPED = frozenset({"STOPPED", "SUSPENDED", "TERMINATED"})

PROJECT_PATTERN = r"[a-z0-9][a-z0-9.:-]{0,127}"
NAME_PATTERN = r"[a-z][a-z0-9-]{0,62}"
INSTANCE_ID_PATTERN = r"[0-9]{1,20}"
# Far stricter than Salt, where an id is also a file name and a glob.
MINION_ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}"


class Scope(StrEnum):
    """What a token may do. Each scope includes those before it."""

    READ = "read"
    SALT = "salt"
    APPROVE = "approve"
    ADMIN = "admin"

    def includes(self, other: Scope) -> bool:
        order = list(Scope)
        return order.index(self) >= order.index(other)


class KeyState(StrEnum):
    APPROVED = "approved"
    HELD = "held"
    REJECTED = "rejected"
    REVOKED = "revoked"


class Revocation(StrEnum):
    """Why a key was revoked. The broker itself revokes for `gone`, and for a proven rotation."""

    GONE = "gone"
    REPLACED = "replaced"
    REJECTED = "rejected"
    BANNED = "banned"


class Action(StrEnum):
    """What an operator can do to a key."""

    APPROVE = "approve"
    REJECT = "reject"
    BAN = "ban"
    UNBAN = "unban"

    @property
    def done(self) -> str:
        past = {"approve": "Approved", "reject": "Rejected", "ban": "Banned", "unban": "Unbanned"}
        return past[self]


class Flag(StrEnum):
    LEFT_SOURCE = "left_source"
    UNWATCHED = "unwatched"
    UNLISTED_ACCOUNT = "unlisted_account"
    NOT_ADMITTED = "not_admitted"
    OVERSIZED = "oversized"
    PRIVATE_KEY = "private_key"
    INVALID_NAME = "invalid_name"


class Stage(StrEnum):
    """The first broken link between a labelled VM and a working minion."""

    NOT_SELECTED = "not_selected"
    ATTRIBUTES_DISABLED = "attributes_disabled"
    NO_KEY = "no_key"
    NOT_APPROVED = "not_approved"
    NOT_INSTALLED = "not_installed"
    NOT_JOINED = "not_joined"
    NOT_READY = "not_ready"
    FAILED = "failed"
    READY = "ready"


def instance_ref(project: str, zone: str, instance_id: str) -> str:
    """A VM's identity. Names repeat; ids don't."""
    return f"{project}/{zone}/{instance_id}"


def is_ready(guest_status: str | None) -> bool:
    return (guest_status or "").strip().lower() == "ready"


def has_failed(guest_status: str | None) -> bool:
    return (guest_status or "").partition(":")[0].strip().lower() == "failed"


class Fault(NamedTuple):
    """A call to Compute that failed. A lasting fault won't pass until somebody fixes it."""

    code: str
    detail: str
    lasting: bool = False


@dataclass(frozen=True, slots=True)
class Principal:
    """Who is asking, and how much they may see and do."""

    name: str
    scope: Scope
    projects: frozenset[str] | None = None
    expires_at: datetime | None = None

    def sees(self, project: str) -> bool:
        return self.projects is None or project in self.projects

    def covers(self, projects: Iterable[str] | None) -> bool:
        """None stands for all projects."""
        return self.projects is None or (
            projects is not None and self.projects.issuperset(projects)
        )
