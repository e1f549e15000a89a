"""The plain values that the trust rules work on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, TypedDict

from pydantic import Field

from broker.config import Source
from broker.keys.reasons import Reason
from broker.model import Flag, KeyState, Principal, Revocation

NEVER = datetime.min.replace(tzinfo=UTC)


class ApprovedFacts(TypedDict):
    source: Annotated[str, Field(examples=["acme-prod"])]
    service_account: str | None
    group: str | None
    labels: Annotated[dict[str, str], Field(examples=[{"salt": "minion", "role": "db"}])]
    taken_at: Annotated[str, Field(description="When.", examples=["2027-01-04T10:00:00Z"])]
    taken_by: Annotated[str | None, Field(description="Null for the broker's own approval.")]


@dataclass(frozen=True, slots=True)
class Key:
    # Its VM.
    ref: str
    fingerprint: str
    public_key: str
    digest: str | None
    minion_id: str
    source: str
    pinned: bool
    first_seen_at: datetime
    # The VM's age when the key was first seen, less the time that the broker couldn't poll.
    age_seconds: float
    decided_at: datetime
    decided_by: str | None = None
    state: KeyState = KeyState.HELD
    reasons: tuple[Reason, ...] = ()
    # Root vouched for it on the VM's serial port.
    proven: bool = False
    # The last valid key that the VM published is another one; proven, if proof is demanded.
    superseded: bool = False
    approved_at: datetime | None = None
    approved_by: str | None = None
    facts: ApprovedFacts | None = field(default=None, hash=False)
    # The unlisted service account that an operator approved it with. "" is a VM that has none.
    waived_account: str | None = None
    revoked_because: Revocation | None = None
    # A master that saw a ban honours it until a record of the key says that it was lifted since.
    unbanned_at: datetime | None = None

    @property
    def id(self) -> tuple[str, str]:
        return self.ref, self.fingerprint

    @property
    def project(self) -> str:
        return self.ref.partition("/")[0]


@dataclass(frozen=True, slots=True)
class Ban:
    # Of the VM through which it was made.
    project: str
    banned_at: datetime
    banned_by: str
    lifted_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Case:
    """One VM's keys, and everything else that the rules need to judge them."""

    now: datetime
    ref: str
    keys: tuple[Key, ...]
    minion_id: str
    service_account: str | None
    source_name: str
    # None once it has left the settings.
    source: Source | None
    former_source_names: Collection[str] = ()
    group: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    paused: bool = False
    proof_demanded: bool = False
    selected: bool = True
    gone: bool = False
    # Set while its approved key needs an operator's attention.
    flag: Flag | None = None
    # Every key that was ever approved, on any VM: those with this minion id, and by digest.
    namesakes: Collection[Key] = ()
    copies: Mapping[str | None, Collection[Key]] = field(default_factory=dict)
    # The time of the last decision on any of those.
    last_decision: datetime = NEVER
    bans: Mapping[str | None, Ban] = field(default_factory=dict)

    @property
    def project(self) -> str:
        return self.ref.partition("/")[0]

    @property
    def approved_facts(self) -> ApprovedFacts | None:
        """Those of the VM's last approval."""
        last = max(self.keys, key=lambda key: key.approved_at or NEVER, default=None)
        return last.facts if last else None


@dataclass(frozen=True, slots=True)
class Operator:
    """Who takes an action, and on what terms."""

    who: Principal
    waive: Collection[Reason] = ()
    # The ids of all the keys that the action names.
    batch: Collection[tuple[str, str]] = ()
    # The same key on VMs outside the token's project limits, whether approved or not.
    unseen_copies: Collection[Key] = ()
