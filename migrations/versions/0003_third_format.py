"""The format of release 0.3.

Each step adds to the schema, and then fills in what the existing rows need. Columns that come from
Compute are left empty: a new release has every VM described again.
"""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    _rename_columns()

    _store_addresses()
    _store_what_diagnosis_needs()
    _store_seconds_to_approval()

    _store_approvers()
    _store_approved_facts()
    _store_waived_accounts()
    _store_kept_ids()
    _store_superseded_keys()
    _store_proofs()
    _store_host_keys()

    _store_conflicts()
    _store_joins_and_highstates()
    _store_readiness()

    _store_source_names()
    _store_source_health()
    _store_pauses()

    _store_passed_gates()
    _store_sent_forms()
    _store_endpoint_activity()
    _store_home()

    _index_events()
    _index_for_the_dashboard()
    _have_vms_checked_again()


def _rename_columns() -> None:
    op.alter_column("instances", "fingerprint", new_column_name="etag")
    op.alter_column("leases", "holder", new_column_name="replica")
    op.alter_column("head", "notice", new_column_name="change_serial")


# VMs


def _store_addresses() -> None:
    _add("instances", sa.Column("external_ip", TEXT), sa.Column("hostname", TEXT))


def _store_what_diagnosis_needs() -> None:
    _add(
        "instances",
        sa.Column("startup_script", TEXT),
        sa.Column("guest_error", sa.LargeBinary),
        sa.Column("claimed_minion_id", TEXT),
    )
    for path, column, convert in (
        ("bootstrap/error", "guest_error", lambda text: text[:1000].encode()),
        ("salt/minion-id", "claimed_minion_id", _escaped_id),
    ):
        found = _select(f"SELECT ref, value FROM attributes WHERE path = '{path}'")
        rows = [{"ref": ref, "new": convert(bytes(value).decode()) or None} for ref, value in found]
        _update(f"UPDATE instances SET {column} = :new WHERE ref = :ref", rows)


def _escaped_id(text: str) -> str:
    return text.strip()[:300].encode("unicode_escape").decode()


def _store_seconds_to_approval() -> None:
    _add("instances", sa.Column("seconds_to_approval", sa.Double))
    approved = _select(
        "SELECT ref, created_at, min(approved_at) AS approved_at FROM instances"
        " JOIN keys USING (ref) WHERE approved_at IS NOT NULL GROUP BY ref, created_at",
        created_at=sa.DateTime,
        approved_at=sa.DateTime,
    )
    rows = [{"ref": ref, "seconds": (at - since).total_seconds()} for ref, since, at in approved]
    _update("UPDATE instances SET seconds_to_approval = :seconds WHERE ref = :ref", rows)


# Keys. The three steps after the first need its `approved_by`.


def _store_approvers() -> None:
    _add("keys", sa.Column("approved_by", TEXT))
    # A revoked key's approver is only in the events, if those have not been pruned.
    approvals = "SELECT ref, body FROM events WHERE type = 'key.approved' ORDER BY revision"
    last = {}
    for ref, body in _select(approvals):
        key = json.loads(bytes(body))["data"]
        last[ref, key["fingerprint"]] = key["decided_by"]
    rows = [{"ref": ref, "key": key, "who": who} for (ref, key), who in last.items() if who]
    _update("UPDATE keys SET approved_by = :who WHERE ref = :ref AND fingerprint = :key", rows)
    op.execute("UPDATE keys SET approved_by = decided_by WHERE state = 'approved'")


def _store_approved_facts() -> None:
    _add("keys", sa.Column("facts", sa.JSON))
    # The facts of earlier approvals were not kept, so each gets its VM's present ones.
    approved = _select(
        'SELECT ref, keys.fingerprint, keys.source, service_account, "group", labels, approved_at,'
        " approved_by FROM keys JOIN instances USING (ref) WHERE approved_at IS NOT NULL",
        labels=sa.JSON,
        approved_at=sa.DateTime,
    )
    rows = []
    for key in approved.mappings():
        facts = {name: key[name] for name in ("source", "service_account", "group", "labels")}
        facts |= {"taken_at": f"{key['approved_at'].isoformat()}Z", "taken_by": key["approved_by"]}
        rows.append({"ref": key["ref"], "key": key["fingerprint"], "facts": facts})
    update = "UPDATE keys SET facts = :facts WHERE ref = :ref AND fingerprint = :key"
    _update(update, rows, facts=sa.JSON)


def _store_waived_accounts() -> None:
    _add("instances", sa.Column("key_flag", sa.String(32)))
    _add("keys", sa.Column("waived_account", TEXT))
    # The first review clears this again wherever the account is listed.
    op.execute(
        "UPDATE keys SET waived_account = (SELECT coalesce(service_account, '') FROM instances"
        " WHERE instances.ref = keys.ref) WHERE state = 'approved' AND approved_by IS NOT NULL"
    )


def _store_kept_ids() -> None:
    _add("instances", _flag("id_is_kept"))
    # Adoptions left no record, and the template is unknown here. So this marks each id that an
    # operator approved, unless a template surely made it. Where the template did make it, a
    # successor inherits the id that it would have had anyway.
    op.execute(
        "UPDATE instances SET id_is_kept = true"
        " WHERE minion_id <> name || '.' || zone || '.c.' || project || '.internal'"
        " AND minion_id NOT LIKE '%' || instance_id || '%'"
        " AND ref IN (SELECT ref FROM keys WHERE approved_by IS NOT NULL)"
    )


def _store_superseded_keys() -> None:
    _add("keys", _flag("superseded"))
    # The next read shows which of its keys a VM publishes.
    several = "SELECT ref FROM keys GROUP BY ref HAVING count(*) > 1"
    op.execute(f"UPDATE instances SET read_digest = NULL WHERE ref IN ({several})")


def _store_proofs() -> None:
    _add("keys", _flag("proven"))
    _add(
        "instances",
        _flag("metadata_demands_proof"),
        _flag("proof_demanded"),
        sa.Column("proof_digest", TEXT),
        sa.Column("proof_fault", sa.LargeBinary),
    )


def _store_host_keys() -> None:
    op.create_table(
        "host_keys",
        sa.Column("ref", TEXT, nullable=False),
        sa.Column("keys", sa.JSON, nullable=False),
        sa.Column("published", sa.JSON, nullable=False),
        sa.Column("due_at", sa.DateTime),
        sa.Column("pinned_at", sa.DateTime),
        sa.Column("pinned_by", TEXT),
        sa.Column("proven", sa.Boolean, nullable=False),
        sa.Column("withheld", sa.Boolean, nullable=False),
        sa.Column("changed_at", sa.DateTime),
        sa.PrimaryKeyConstraint("ref", name="host_keys_pk"),
        _belongs_to("host_keys", "ref", "instances.ref"),
    )
    _index("unpinned_host_keys", "host_keys", ["due_at"], "due_at IS NOT NULL")
    _index("changed_host_keys", "host_keys", ["changed_at", "ref"], "changed_at IS NOT NULL")
    # These rows are overdue, so housekeeping fills them from the stored attributes, and pins them.
    op.execute(
        "INSERT INTO host_keys (ref, keys, published, due_at, proven, withheld)"
        " SELECT ref, '{}', '{}', created_at, false, false FROM instances WHERE gone_at IS NULL"
        " AND ref IN (SELECT ref FROM attributes WHERE path >= 'hostkeys/' AND path < 'hostkeys0')"
    )


# Masters and minions


def _store_conflicts() -> None:
    conflicts = op.create_table(
        "conflicts",
        sa.Column("master", TEXT, nullable=False),
        sa.Column("minion_id", TEXT, nullable=False),
        sa.Column("detail", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("master", "minion_id", name="conflicts_pk"),
        _belongs_to("conflicts", "master", "masters.name"),
    )
    _index("conflicts_by_minion_id", "conflicts", ["minion_id"])
    for name, details in _select("SELECT name, conflicts FROM masters", conflicts=sa.JSON).all():
        rows = [{"master": name, "minion_id": i, "detail": d.encode()} for i, d in details.items()]
        op.bulk_insert(conflicts, rows)
    op.drop_column("masters", "conflicts")


def _store_joins_and_highstates() -> None:
    op.create_table(
        "minions",
        sa.Column("ref", TEXT, nullable=False),
        sa.Column("fingerprint", TEXT, nullable=False),
        sa.Column("master", TEXT, nullable=False),
        sa.Column("joined_at", sa.DateTime),
        sa.Column("jids", sa.JSON, nullable=False),
        sa.Column("hint", sa.JSON),
        sa.PrimaryKeyConstraint("ref", "fingerprint", "master", name="minions_pk"),
        _belongs_to("minions", "ref", "instances.ref"),
        _belongs_to("minions", "master", "masters.name"),
    )
    _index("minions_by_master", "minions", ["master"])
    _add(
        "masters",
        sa.Column("engine_version", sa.BigInteger, nullable=False, server_default="1"),
        sa.Column("fingerprint", TEXT),
    )
    _add("keys", sa.Column("joined_at", sa.DateTime), _flag("join_excused"))
    _add(
        "instances",
        sa.Column("salt_master", sa.LargeBinary),
        sa.Column("joined_at", sa.DateTime),
        sa.Column("highstate", sa.JSON),
        _flag("highstate_failed"),
        sa.Column("highstate_succeeded_at", sa.DateTime),
    )
    # No engine has reported a join yet, and a fleet that works must stay ready.
    op.execute("UPDATE keys SET join_excused = installed")


def _store_readiness() -> None:
    _add("instances", _flag("ready"))
    reports = _select("SELECT sources FROM masters", sources=sa.JSON).scalars()
    served = {source for sources in reports for source in sources}
    vms = _select(
        "SELECT instances.ref, guest_status, state, installed, keys.source"
        " FROM instances LEFT JOIN keys USING (ref) WHERE guest_status IS NOT NULL"
    )
    rows = [
        {"ref": ref}
        for ref, status, state, installed, source in vms
        if bytes(status).decode().strip().lower() == "ready"
        and (state is None or (state == "approved" and (installed or source not in served)))
    ]
    _update("UPDATE instances SET ready = true WHERE ref = :ref", rows)


# Sources


def _store_source_names() -> None:
    op.create_table(
        "source_names",
        sa.Column("name", TEXT, nullable=False),
        sa.Column("project", TEXT, nullable=False),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("name", name="source_names_pk"),
    )


def _store_source_health() -> None:
    _add(
        "sources",
        sa.Column("listing_began_at", sa.DateTime),
        sa.Column("listing_seconds", sa.Double),
        sa.Column("check_lag_seconds", sa.Double),
        sa.Column("failing_zones", sa.JSON, nullable=False, server_default="[]"),
    )


def _store_pauses() -> None:
    op.create_table(
        "pauses",
        sa.Column("project", TEXT, nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("paused_at", sa.DateTime, nullable=False),
        sa.Column("paused_by", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("project", "source", name="pauses_pk"),
    )


# Waits, forms, webhooks and restores


def _store_passed_gates() -> None:
    op.create_table(
        "gates",
        sa.Column("project", TEXT, nullable=False),
        sa.Column("id", TEXT, nullable=False),
        sa.Column("question", TEXT, nullable=False),
        sa.Column("passed_at", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("project", "id", name="gates_pk"),
    )


def _store_sent_forms() -> None:
    op.create_table(
        "sent_forms",
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("sent_at", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("digest", name="sent_forms_pk"),
    )


def _store_endpoint_activity() -> None:
    _add("endpoints", sa.Column("active_at", sa.DateTime))


def _store_home() -> None:
    _add("head", sa.Column("home", TEXT, nullable=False, server_default=""))


# Indexes, and work for the first start


def _index_events() -> None:
    of_vm = ("name", "minion_id", "instance_id")
    _add("events", *(sa.Column(column, TEXT) for column in (*of_vm, "actor")))
    # In Python, since PostgreSQL's JSON refuses the NUL that a guest's value may hold.
    some = "SELECT revision, body FROM events WHERE revision > {} ORDER BY revision LIMIT 1000"
    after = 0
    while events := {revision: json.loads(body) for revision, body in _select(some.format(after))}:
        rows = [
            {"revision": revision, "actor": event["actor"]}
            | {column: event["data"].get(column) for column in of_vm}
            for revision, event in events.items()
        ]
        _update(
            "UPDATE events SET name = :name, minion_id = :minion_id, instance_id = :instance_id,"
            " actor = :actor WHERE revision = :revision",
            rows,
        )
        after = max(events)
    for column in of_vm:
        _index(f"events_by_{column}_revision", "events", [column, "revision"])
    _index("events_by_actor", "events", ["actor", "revision"], "actor IS NOT NULL")


def _index_for_the_dashboard() -> None:
    suspect = (
        "(gone_at IS NULL AND (stage <> 'ready' OR highstate_failed OR source_flag IS NOT NULL"
        " OR key_flag IS NOT NULL OR read_fault IS NOT NULL OR guest_error IS NOT NULL"
        " OR proof_fault IS NOT NULL"
        """ OR CAST(read_flags AS TEXT) LIKE '["%'"""
        " OR claimed_minion_id = NULLIF(claimed_minion_id, minion_id)))"
    )
    charted = ["group", "source", "template", "stage", "status"]
    charted += ["seconds_to_approval", "project", "gone_at"]
    sortable = ["ref", "name", "stage", "status", "project", "gone_at"]
    _index("suspect_instances", "instances", ["name"], suspect)
    _index("instances_for_charts", "instances", charted, "gone_at IS NULL")
    _index("instances_for_sorting", "instances", sortable, "gone_at IS NULL")


def _have_vms_checked_again() -> None:
    # Settings that seem new have every VM's keys reviewed.
    op.execute("UPDATE sources SET settings_digest = ''")
    # An oversized VM's next read drops the attributes kept from before, which may be out of date.
    oversized = "CAST(read_flags AS TEXT) LIKE '%oversized%'"
    op.execute(f"UPDATE instances SET read_digest = NULL, read_at = NULL WHERE {oversized}")


# Helpers


def _add(table: str, *columns: sa.Column[Any]) -> None:
    for column in columns:
        op.add_column(table, column)


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _belongs_to(table: str, column: str, parent: str) -> sa.ForeignKeyConstraint:
    name = f"{table}_{column}_fk"
    return sa.ForeignKeyConstraint([column], [parent], name=name, ondelete="CASCADE")


def _index(name: str, table: str, columns: list[str], where: str | None = None) -> None:
    clause = sa.text(where) if where else None
    op.create_index(name, table, columns, sqlite_where=clause, postgresql_where=clause)


def _select(query: str, **types: Any) -> sa.CursorResult[*tuple[Any, ...]]:
    return op.get_bind().execute(sa.text(query).columns(**types))


def _update(statement: str, rows: list[dict[str, Any]], **types: Any) -> None:
    if rows:
        typed = [sa.bindparam(name, type_=kind) for name, kind in types.items()]
        op.get_bind().execute(sa.text(statement).bindparams(*typed), rows)
