"""The format of release 0.3."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _rename_columns()
    _store_seconds_to_approval()
    _give_conflicts_a_table()
    _store_joins_and_highstates()
    _notice_restores()
    _remember_source_names()
    _notice_stalled_endpoints()
    _make_events_searchable()
    _store_how_listings_go()
    _store_addresses()
    _remember_passed_gates()
    _read_oversized_vms_again()
    _keep_approvers_and_pauses()
    _pin_host_keys()
    _store_proofs()
    _store_what_diagnosis_needs()
    _remember_sent_forms()
    _store_failing_zones()
    _index_for_the_dashboard()
    _store_approved_facts()


def _pin_host_keys() -> None:
    op.create_table(
        "host_keys",
        sa.Column("ref", _text(), nullable=False),
        sa.Column("keys", sa.JSON(), nullable=False),
        sa.Column("published", sa.JSON(), nullable=False),
        sa.Column("due_at", sa.DateTime()),
        sa.Column("pinned_at", sa.DateTime()),
        sa.Column("pinned_by", _text()),
        sa.Column("proven", sa.Boolean(), nullable=False),
        sa.Column("withheld", sa.Boolean(), nullable=False),
        sa.Column("changed_at", sa.DateTime()),
        sa.PrimaryKeyConstraint("ref", name="host_keys_pk"),
        _belongs_to("host_keys", "ref", "instances.ref"),
    )
    for name, columns in (("unpinned", ["due_at"]), ("changed", ["changed_at", "ref"])):
        where = sa.text(f"{columns[0]} IS NOT NULL")
        op.create_index(
            f"{name}_host_keys", "host_keys", columns, sqlite_where=where, postgresql_where=where
        )
    # Rows that are overdue. Housekeeping fills them from the stored attributes, and pins them.
    op.execute(
        "INSERT INTO host_keys (ref, keys, published, due_at, proven, withheld)"
        " SELECT ref, '{}', '{}', created_at, false, false FROM instances WHERE gone_at IS NULL"
        " AND ref IN (SELECT ref FROM attributes WHERE path >= 'hostkeys/' AND path < 'hostkeys0')"
    )
    _mark_kept_ids()


def _rename_columns() -> None:
    op.alter_column("instances", "fingerprint", new_column_name="etag")
    op.alter_column("leases", "holder", new_column_name="replica")
    op.alter_column("head", "notice", new_column_name="change_serial")


def _store_seconds_to_approval() -> None:
    op.add_column("instances", sa.Column("seconds_to_approval", sa.Double(), nullable=True))
    approved = sa.text(
        "SELECT ref, created_at, min(approved_at) AS approved_at"
        " FROM instances JOIN keys USING (ref) WHERE approved_at IS NOT NULL"
        " GROUP BY ref, created_at"
    ).columns(created_at=sa.DateTime, approved_at=sa.DateTime)
    rows = [
        {"ref": ref, "seconds": (approved_at - created_at).total_seconds()}
        for ref, created_at, approved_at in op.get_bind().execute(approved)
    ]
    if rows:
        update = sa.text("UPDATE instances SET seconds_to_approval = :seconds WHERE ref = :ref")
        op.get_bind().execute(update, rows)


def _store_what_diagnosis_needs() -> None:
    op.add_column("instances", sa.Column("startup_script", _text()))
    op.add_column("instances", sa.Column("guest_error", sa.LargeBinary))
    op.add_column("instances", sa.Column("claimed_minion_id", _text()))
    db = op.get_bind()
    published = sa.text("SELECT ref, value FROM attributes WHERE path = :path")
    for path, column, convert in (
        ("bootstrap/error", "guest_error", lambda text: text[:1000].encode()),
        ("salt/minion-id", "claimed_minion_id", _escaped_id),
    ):
        found = db.execute(published, {"path": path})
        rows = [{"ref": ref, "new": convert(bytes(value).decode()) or None} for ref, value in found]
        if rows:
            db.execute(sa.text(f"UPDATE instances SET {column} = :new WHERE ref = :ref"), rows)


def _escaped_id(text: str) -> str:
    return text.strip()[:300].encode("unicode_escape").decode()


def _store_failing_zones() -> None:
    zones = sa.Column("failing_zones", sa.JSON, nullable=False, server_default="[]")
    op.add_column("sources", zones)


def _remember_sent_forms() -> None:
    op.create_table(
        "sent_forms",
        sa.Column("digest", _text(), nullable=False),
        sa.Column("sent_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="sent_forms_pk"),
    )


def _index_for_the_dashboard() -> None:
    existing = sa.text("gone_at IS NULL")
    suspect = sa.text(
        "(gone_at IS NULL AND (stage <> 'ready' OR highstate_failed OR source_flag IS NOT NULL"
        " OR key_flag IS NOT NULL OR read_fault IS NOT NULL OR guest_error IS NOT NULL"
        """ OR CAST(read_flags AS TEXT) LIKE '["%'"""
        " OR NULLIF(claimed_minion_id, minion_id) = claimed_minion_id))"
    )
    charted = ["group", "source", "template", "stage", "status"]
    charted += ["seconds_to_approval", "project", "gone_at"]
    for name, columns, where in (
        ("suspect_instances", ["name"], suspect),
        ("instances_for_charts", charted, existing),
        (
            "instances_for_sorting",
            ["ref", "name", "stage", "status", "project", "gone_at"],
            existing,
        ),
    ):
        op.create_index(name, "instances", columns, sqlite_where=where, postgresql_where=where)


def _text() -> sa.Text:
    return sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _belongs_to(table: str, column: str, parent: str) -> sa.ForeignKeyConstraint:
    name = f"{table}_{column}_fk"
    return sa.ForeignKeyConstraint([column], [parent], name=name, ondelete="CASCADE")


def _give_conflicts_a_table() -> None:
    conflicts = op.create_table(
        "conflicts",
        sa.Column("master", _text(), nullable=False),
        sa.Column("minion_id", _text(), nullable=False),
        sa.Column("detail", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("master", "minion_id", name="conflicts_pk"),
        _belongs_to("conflicts", "master", "masters.name"),
    )
    op.create_index("conflicts_by_minion_id", "conflicts", ["minion_id"])
    reports = sa.text("SELECT name, conflicts FROM masters").columns(conflicts=sa.JSON)
    for name, details in op.get_bind().execute(reports).all():
        rows = [{"master": name, "minion_id": i, "detail": d.encode()} for i, d in details.items()]
        op.bulk_insert(conflicts, rows)
    op.drop_column("masters", "conflicts")


def _store_joins_and_highstates() -> None:
    op.create_table(
        "minions",
        sa.Column("ref", _text(), nullable=False),
        sa.Column("fingerprint", _text(), nullable=False),
        sa.Column("master", _text(), nullable=False),
        sa.Column("joined_at", sa.DateTime()),
        sa.Column("jids", sa.JSON(), nullable=False),
        sa.Column("hint", sa.JSON()),
        sa.PrimaryKeyConstraint("ref", "fingerprint", "master", name="minions_pk"),
        _belongs_to("minions", "ref", "instances.ref"),
        _belongs_to("minions", "master", "masters.name"),
    )
    op.create_index("minions_by_master", "minions", ["master"])
    no = sa.false()
    for table, column in (
        ("masters", sa.Column("engine_version", sa.BigInteger, nullable=False, server_default="1")),
        ("masters", sa.Column("fingerprint", _text())),
        ("keys", sa.Column("joined_at", sa.DateTime)),
        ("keys", sa.Column("join_excused", sa.Boolean, nullable=False, server_default=no)),
        ("instances", sa.Column("salt_master", sa.LargeBinary)),
        ("instances", sa.Column("ready", sa.Boolean, nullable=False, server_default=no)),
        ("instances", sa.Column("joined_at", sa.DateTime)),
        ("instances", sa.Column("highstate", sa.JSON)),
        ("instances", sa.Column("highstate_failed", sa.Boolean, nullable=False, server_default=no)),
        ("instances", sa.Column("highstate_succeeded_at", sa.DateTime)),
    ):
        op.add_column(table, column)

    # No engine has reported a join yet, and a fleet that works must stay ready.
    op.execute("UPDATE keys SET join_excused = installed")
    db = op.get_bind()
    reports = sa.text("SELECT sources FROM masters").columns(sources=sa.JSON)
    served = {source for sources in db.scalars(reports) for source in sources}
    vms = sa.text(
        "SELECT instances.ref, guest_status, state, installed, keys.source"
        " FROM instances LEFT JOIN keys USING (ref) WHERE guest_status IS NOT NULL"
    )
    ready = [
        {"ref": ref}
        for ref, status, state, installed, source in db.execute(vms)
        if bytes(status).decode().strip().lower() == "ready"
        and (state is None or (state == "approved" and (installed or source not in served)))
    ]
    if ready:
        db.execute(sa.text("UPDATE instances SET ready = TRUE WHERE ref = :ref"), ready)


def _notice_restores() -> None:
    op.add_column("head", sa.Column("home", _text(), nullable=False, server_default=""))


def _remember_source_names() -> None:
    op.create_table(
        "source_names",
        sa.Column("name", _text(), nullable=False),
        sa.Column("project", _text(), nullable=False),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("name", name="source_names_pk"),
    )


def _notice_stalled_endpoints() -> None:
    op.add_column("endpoints", sa.Column("active_at", sa.DateTime))


def _make_events_searchable() -> None:
    of_vm = ("name", "minion_id", "instance_id")
    for column in (*of_vm, "actor"):
        op.add_column("events", sa.Column(column, _text()))
    # In Python, since PostgreSQL's JSON refuses the NUL that a guest's value may hold.
    connection, after = op.get_bind(), 0
    some = sa.text(
        "SELECT revision, body FROM events WHERE revision > :after ORDER BY 1 LIMIT 1000"
    )
    fill = sa.text(
        "UPDATE events SET name = :name, minion_id = :minion_id, instance_id = :instance_id,"
        " actor = :actor WHERE revision = :revision"
    )
    while rows := connection.execute(some, {"after": after}).all():
        events = {revision: json.loads(body) for revision, body in rows}
        values = [
            {"revision": revision, "actor": event["actor"]}
            | {column: event["data"].get(column) for column in of_vm}
            for revision, event in events.items()
        ]
        connection.execute(fill, values)
        after = max(events)
    for column in of_vm:
        op.create_index(f"events_by_{column}_revision", "events", [column, "revision"])
    has_actor = sa.text("actor IS NOT NULL")
    op.create_index(
        "events_by_actor",
        "events",
        ["actor", "revision"],
        sqlite_where=has_actor,
        postgresql_where=has_actor,
    )


def _store_how_listings_go() -> None:
    op.add_column("sources", sa.Column("listing_began_at", sa.DateTime(), nullable=True))
    op.add_column("sources", sa.Column("listing_seconds", sa.Double(), nullable=True))
    op.add_column("sources", sa.Column("check_lag_seconds", sa.Double(), nullable=True))


def _store_addresses() -> None:
    for name in ("external_ip", "hostname"):
        op.add_column("instances", sa.Column(name, _text()))


def _remember_passed_gates() -> None:
    op.create_table(
        "gates",
        sa.Column("project", _text(), nullable=False),
        sa.Column("id", _text(), nullable=False),
        sa.Column("question", _text(), nullable=False),
        sa.Column("passed_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("project", "id", name="gates_pk"),
    )


def _read_oversized_vms_again() -> None:
    """Their next read drops the attributes that were kept from before, which may be out of date."""
    oversized = "CAST(read_flags AS TEXT) LIKE '%oversized%'"
    op.execute(f"UPDATE instances SET read_digest = NULL, read_at = NULL WHERE {oversized}")


def _keep_approvers_and_pauses() -> None:
    op.create_table(
        "pauses",
        sa.Column("project", _text(), nullable=False),
        sa.Column("source", _text(), nullable=False),
        sa.Column("paused_at", sa.DateTime(), nullable=False),
        sa.Column("paused_by", _text(), nullable=False),
        sa.PrimaryKeyConstraint("project", "source", name="pauses_pk"),
    )
    op.add_column("instances", sa.Column("key_flag", sa.String(32)))
    op.add_column("keys", sa.Column("approved_by", _text()))
    op.add_column("keys", sa.Column("waived_account", _text()))
    op.add_column(
        "keys", sa.Column("superseded", sa.Boolean(), nullable=False, server_default=sa.false())
    )

    # A revoked key's approver is only in the events, if those have not been pruned.
    approvals = "SELECT ref, body FROM events WHERE type = 'key.approved' ORDER BY revision"
    last = {}
    for ref, body in op.get_bind().execute(sa.text(approvals)):
        key = json.loads(bytes(body))["data"]
        last[ref, key["fingerprint"]] = key["decided_by"]
    if rows := [{"ref": ref, "key": key, "who": who} for (ref, key), who in last.items() if who]:
        update = "UPDATE keys SET approved_by = :who WHERE ref = :ref AND fingerprint = :key"
        op.get_bind().execute(sa.text(update), rows)
    op.execute("UPDATE keys SET approved_by = decided_by WHERE state = 'approved'")
    # The first review clears this again wherever the account is listed.
    op.execute(
        "UPDATE keys SET waived_account = (SELECT coalesce(service_account, '') FROM instances"
        " WHERE instances.ref = keys.ref) WHERE state = 'approved' AND approved_by IS NOT NULL"
    )
    # Have every VM reviewed, and each that has several keys show again which it publishes.
    op.execute("UPDATE sources SET settings_digest = ''")
    several = "SELECT ref FROM keys GROUP BY ref HAVING count(*) > 1"
    op.execute(f"UPDATE instances SET read_digest = NULL WHERE ref IN ({several})")


def _store_proofs() -> None:
    for table, name in (
        ("keys", "proven"),
        ("instances", "metadata_demands_proof"),
        ("instances", "proof_demanded"),
    ):
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("instances", sa.Column("proof_digest", _text()))
    op.add_column("instances", sa.Column("proof_fault", sa.LargeBinary))


def _mark_kept_ids() -> None:
    op.add_column(
        "instances",
        sa.Column("id_is_kept", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    # Adoptions left no record, and the template is unknown here. So this marks each id that an
    # operator approved, unless a template surely made it. Where the template did make it, a
    # successor inherits the id that it would have had anyway.
    op.execute(
        "UPDATE instances SET id_is_kept = true"
        " WHERE minion_id <> name || '.' || zone || '.c.' || project || '.internal'"
        " AND minion_id NOT LIKE '%' || instance_id || '%'"
        " AND ref IN (SELECT ref FROM keys WHERE approved_by IS NOT NULL)"
    )


def _store_approved_facts() -> None:
    """The facts of earlier approvals were not kept, so each gets its VM's present ones."""
    op.add_column("keys", sa.Column("facts", sa.JSON))
    approved = sa.text(
        'SELECT ref, keys.fingerprint, keys.source, service_account, "group", labels, approved_at,'
        " approved_by FROM keys JOIN instances USING (ref) WHERE approved_at IS NOT NULL"
    ).columns(labels=sa.JSON, approved_at=sa.DateTime)
    rows = []
    for key in op.get_bind().execute(approved).mappings():
        facts = {name: key[name] for name in ("source", "service_account", "group", "labels")}
        facts |= {"taken_at": f"{key['approved_at'].isoformat()}Z", "taken_by": key["approved_by"]}
        rows.append({"ref": key["ref"], "key": key["fingerprint"], "facts": facts})
    if rows:
        update = sa.text("UPDATE keys SET facts = :facts WHERE ref = :ref AND fingerprint = :key")
        op.get_bind().execute(update.bindparams(sa.bindparam("facts", type_=sa.JSON)), rows)
