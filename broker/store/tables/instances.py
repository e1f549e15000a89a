"""VMs and their keys. The constraints here hold even if the code above them is wrong."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey, Index
from sqlalchemy.orm import Mapped, attribute_keyed_dict, mapped_column, relationship

from broker.model import STOPPED, Flag, KeyState, Revocation, Stage
from broker.store.columns import AnyText, Base, index_where, unique_where
from broker.store.tables.ssh import HostKeys

# The few VMs that may need attention. A query must use these very words for the database to use
# their index. With `<>` in the last two terms, PostgreSQL would expect most rows to match.
# SQLite ignores the index if a comparison has its column on the right.
SUSPECT = (
    "(gone_at IS NULL AND (stage <> 'ready' OR highstate_failed OR source_flag IS NOT NULL"
    " OR key_flag IS NOT NULL OR read_fault IS NOT NULL OR guest_error IS NOT NULL"
    " OR proof_fault IS NOT NULL"
    """ OR CAST(read_flags AS TEXT) LIKE '["%'"""
    " OR claimed_minion_id = NULLIF(claimed_minion_id, minion_id)))"
)


def _instance_key() -> Mapped[str]:
    return mapped_column(ForeignKey("instances.ref", ondelete="CASCADE"), primary_key=True)


class Instance(Base):
    __tablename__ = "instances"
    __table_args__ = (
        Index(None, "project", "zone", "name", "instance_id", unique=True),
        # Partial, or SQLite would take `gone_at IS NULL` for the narrowest way into every query.
        index_where(
            "existing_instances", "gone_at IS NULL", "source", "stage", "project", "gone_at"
        ),
        index_where("suspect_instances", SUSPECT, "name"),
        # These two hold all that the dashboard's charts and its list read, so it skips the table.
        index_where(
            "instances_for_charts",
            "gone_at IS NULL",
            *("group", "source", "template", "stage", "status"),
            *("seconds_to_approval", "project", "gone_at"),
        ),
        index_where(
            "instances_for_sorting",
            "gone_at IS NULL",
            *("ref", "name", "stage", "status", "project", "gone_at"),
        ),
        index_where("gone_instances", "gone_at IS NOT NULL", "gone_at"),
    )

    ref: Mapped[str] = mapped_column(primary_key=True)

    # Compute's facts, field for field as in `instances.facts.Facts`.
    project: Mapped[str]
    zone: Mapped[str]
    instance_id: Mapped[str]
    name: Mapped[str] = mapped_column(index=True)
    status: Mapped[str]
    etag: Mapped[str]
    labels: Mapped[dict[str, str]]
    created_at: Mapped[datetime]
    started_at: Mapped[datetime]
    service_account: Mapped[str | None]
    attributes_enabled: Mapped[bool | None]
    group: Mapped[str | None] = mapped_column(index=True)
    template: Mapped[str | None]
    container_image: Mapped[str | None] = mapped_column(AnyText)
    internal_ip: Mapped[str | None]
    external_ip: Mapped[str | None]
    hostname: Mapped[str | None]
    disks: Mapped[list[dict[str, str | bool]]] = mapped_column(JSON)
    salt_master: Mapped[str | None] = mapped_column(AnyText)
    metadata_demands_proof: Mapped[bool] = mapped_column(default=False)
    startup_script: Mapped[str | None]
    status_since: Mapped[datetime]
    gone_at: Mapped[datetime | None]

    # Where the settings place it.
    source: Mapped[str]
    minion_id: Mapped[str] = mapped_column(index=True)
    # Its id came from a master, at its own adoption or a predecessor's, and not from the template.
    id_is_kept: Mapped[bool] = mapped_column(default=False)
    selected: Mapped[bool]
    source_flag: Mapped[Flag | None]
    # By its metadata or by its source.
    proof_demanded: Mapped[bool] = mapped_column(default=False)
    key_flag: Mapped[Flag | None]
    stage: Mapped[Stage]
    # From its creation to the first approval of one of its keys.
    seconds_to_approval: Mapped[float | None]

    # How reading it goes.
    read_at: Mapped[datetime | None]
    read_digest: Mapped[str | None]
    read_flags: Mapped[list[str]]
    read_fault: Mapped[str | None] = mapped_column(AnyText)
    # Of what its serial port last showed, and why that leaves something unproven.
    proof_digest: Mapped[str | None]
    proof_fault: Mapped[str | None] = mapped_column(AnyText)
    unreadable_since: Mapped[datetime | None]
    published_at: Mapped[datetime | None]
    guest_status: Mapped[str | None] = mapped_column(AnyText)
    guest_error: Mapped[str | None] = mapped_column(AnyText)
    claimed_minion_id: Mapped[str | None]  # escaped, since PostgreSQL's text can't hold a NUL

    # What masters report. `ready` is what a wait for `ready` needs; see `stages.restage`.
    ready: Mapped[bool] = mapped_column(default=False)
    joined_at: Mapped[datetime | None]  # with the key that is approved now
    highstate: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    highstate_failed: Mapped[bool] = mapped_column(default=False)
    highstate_succeeded_at: Mapped[datetime | None]

    keys: Mapped[dict[str, Key]] = relationship(
        collection_class=attribute_keyed_dict("fingerprint"), cascade="all, delete-orphan"
    )
    host_keys: Mapped[HostKeys | None] = relationship(cascade="all, delete-orphan")
    label_index: Mapped[list[Label]] = relationship(cascade="all, delete-orphan")

    @property
    def is_minion(self) -> bool:
        return bool(self.keys or self.salt_master)

    def is_routine(self, columns: set[str]) -> bool:
        # A wait for a stopped VM goes on until the VM has been read since it stopped.
        return not columns or (columns == {"read_at"} and self.status not in STOPPED)


class Label(Base):
    """`Instance.labels` again, in a form that an index can search."""

    __tablename__ = "labels"
    __table_args__ = (Index(None, "key", "value", "ref"),)

    ref: Mapped[str] = _instance_key()
    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class Attribute(Base):
    """What a guest says. Nothing here is trusted."""

    __tablename__ = "attributes"

    ref: Mapped[str] = _instance_key()
    path: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str] = mapped_column(AnyText)


class Key(Base):
    """What the broker decided, field for field as in `keys.case.Key`.

    A key that was ever approved is kept for good, since later decisions turn on it.
    """

    __tablename__ = "keys"
    __table_args__ = (
        unique_where("one_approved_key_for_a_minion_id", "minion_id", "state = 'approved'"),
        unique_where("one_approved_key_for_an_instance", "ref", "state = 'approved'"),
        unique_where("one_pinned_key_for_an_instance", "ref", "pinned"),
        Index(None, "state", "installed"),
    )

    ref: Mapped[str] = _instance_key()
    fingerprint: Mapped[str] = mapped_column(primary_key=True, index=True)
    public_key: Mapped[str]
    digest: Mapped[str | None] = mapped_column(index=True)
    minion_id: Mapped[str] = mapped_column(index=True)
    source: Mapped[str]
    pinned: Mapped[bool]
    proven: Mapped[bool] = mapped_column(default=False)
    first_seen_at: Mapped[datetime]
    age_seconds: Mapped[float]
    decided_at: Mapped[datetime]
    decided_by: Mapped[str | None]
    state: Mapped[KeyState]
    reasons: Mapped[list[str]]
    superseded: Mapped[bool]
    approved_at: Mapped[datetime | None]
    approved_by: Mapped[str | None]
    facts: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    waived_account: Mapped[str | None]
    revoked_because: Mapped[Revocation | None]
    unbanned_at: Mapped[datetime | None]

    # Of its last event, and whether a master has reported applying that.
    revision: Mapped[int] = mapped_column(index=True)
    installed: Mapped[bool]
    # When its minion first joined any master.
    joined_at: Mapped[datetime | None]
    # An engine that reports no joins has installed it, so its minion may have joined unseen.
    join_excused: Mapped[bool] = mapped_column(default=False)


class Ban(Base):
    """A lifted ban is kept, for masters that still remember it."""

    __tablename__ = "bans"

    digest: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str]
    banned_at: Mapped[datetime]
    banned_by: Mapped[str]
    lifted_at: Mapped[datetime | None]


class Pause(Base):
    """While a source has one, the broker approves none of its keys by itself."""

    __tablename__ = "pauses"

    project: Mapped[str] = mapped_column(primary_key=True)
    source: Mapped[str] = mapped_column(primary_key=True)
    paused_at: Mapped[datetime]
    paused_by: Mapped[str]
