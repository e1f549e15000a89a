"""The first format."""

import sqlalchemy as sa
from alembic import op

from broker.store import columns

revision = "0001"
down_revision = None

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
ENUM = sa.String(32)


def upgrade() -> None:
    op.create_table(
        "asks",
        sa.Column("id", TEXT, nullable=False),
        sa.Column("project", TEXT, nullable=False),
        sa.Column("expires_at", columns.Timestamp(), nullable=False),
        sa.Column("question", sa.JSON(), nullable=False),
        sa.Column("answer", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("asks_pk")),
    )
    with op.batch_alter_table("asks", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("asks_by_expires_at"), ["expires_at"], unique=False)

    op.create_table(
        "bans",
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("project", TEXT, nullable=False),
        sa.Column("banned_at", columns.Timestamp(), nullable=False),
        sa.Column("banned_by", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("bans_pk")),
    )
    op.create_table(
        "endpoints",
        sa.Column("id", TEXT, nullable=False),
        sa.Column("url", TEXT, nullable=False),
        sa.Column("description", TEXT, nullable=True),
        sa.Column("types", sa.JSON(), nullable=False),
        sa.Column("sources", sa.JSON(), nullable=False),
        sa.Column("projects", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("created_at", columns.Timestamp(), nullable=False),
        sa.Column("created_by", TEXT, nullable=False),
        sa.Column("secret", TEXT, nullable=False),
        sa.Column("old_secret", TEXT, nullable=True),
        sa.Column("old_secret_until", columns.Timestamp(), nullable=True),
        sa.Column("state", ENUM, nullable=False),
        sa.Column("cursor", sa.BigInteger(), nullable=False),
        sa.Column("replays", sa.BigInteger(), nullable=False),
        sa.Column("attempts", sa.BigInteger(), nullable=False),
        sa.Column("failures", sa.BigInteger(), nullable=False),
        sa.Column("failing_since", columns.Timestamp(), nullable=True),
        sa.Column("retry_at", columns.Timestamp(), nullable=True),
        sa.Column("problem", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("endpoints_pk")),
    )
    op.create_table(
        "events",
        sa.Column("revision", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("id", TEXT, nullable=False),
        sa.Column("type", ENUM, nullable=False),
        sa.Column("timestamp", columns.Timestamp(), nullable=False),
        sa.Column("project", TEXT, nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("ref", TEXT, nullable=True),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("revision", name=op.f("events_pk")),
    )
    with op.batch_alter_table("events", schema=None) as batch_op:
        batch_op.create_index(
            batch_op.f("events_by_ref_revision"), ["ref", "revision"], unique=False
        )
        batch_op.create_index(
            batch_op.f("events_by_type_revision"), ["type", "revision"], unique=False
        )

    op.create_table(
        "head",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("pruned_revision", sa.BigInteger(), nullable=False),
        sa.Column("notice", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("head_pk")),
    )
    op.create_table(
        "instances",
        sa.Column("ref", TEXT, nullable=False),
        sa.Column("project", TEXT, nullable=False),
        sa.Column("zone", TEXT, nullable=False),
        sa.Column("instance_id", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("status", TEXT, nullable=False),
        sa.Column("fingerprint", TEXT, nullable=False),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.Column("created_at", columns.Timestamp(), nullable=False),
        sa.Column("started_at", columns.Timestamp(), nullable=False),
        sa.Column("service_account", TEXT, nullable=True),
        sa.Column("attributes_enabled", sa.Boolean(), nullable=True),
        sa.Column("group", TEXT, nullable=True),
        sa.Column("template", TEXT, nullable=True),
        sa.Column("container_image", columns.AnyText(), nullable=True),
        sa.Column("internal_ip", TEXT, nullable=True),
        sa.Column("disks", sa.JSON(), nullable=False),
        sa.Column("status_since", columns.Timestamp(), nullable=False),
        sa.Column("gone_at", columns.Timestamp(), nullable=True),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("minion_id", TEXT, nullable=False),
        sa.Column("selected", sa.Boolean(), nullable=False),
        sa.Column("source_flag", ENUM, nullable=True),
        sa.Column("stage", ENUM, nullable=False),
        sa.Column("read_at", columns.Timestamp(), nullable=True),
        sa.Column("read_digest", TEXT, nullable=True),
        sa.Column("read_flags", sa.JSON(), nullable=False),
        sa.Column("read_fault", columns.AnyText(), nullable=True),
        sa.Column("unreadable_since", columns.Timestamp(), nullable=True),
        sa.Column("published_at", columns.Timestamp(), nullable=True),
        sa.Column("guest_status", columns.AnyText(), nullable=True),
        sa.PrimaryKeyConstraint("ref", name=op.f("instances_pk")),
    )
    with op.batch_alter_table("instances", schema=None) as batch_op:
        batch_op.create_index(
            "existing_instances",
            ["source", "stage", "project", "gone_at"],
            unique=False,
            sqlite_where=sa.text("gone_at IS NULL"),
            postgresql_where=sa.text("gone_at IS NULL"),
        )
        batch_op.create_index(
            "gone_instances",
            ["gone_at"],
            unique=False,
            sqlite_where=sa.text("gone_at IS NOT NULL"),
            postgresql_where=sa.text("gone_at IS NOT NULL"),
        )
        batch_op.create_index(batch_op.f("instances_by_group"), ["group"], unique=False)
        batch_op.create_index(batch_op.f("instances_by_minion_id"), ["minion_id"], unique=False)
        batch_op.create_index(batch_op.f("instances_by_name"), ["name"], unique=False)
        batch_op.create_index(
            batch_op.f("instances_by_project_zone_name_instance_id"),
            ["project", "zone", "name", "instance_id"],
            unique=True,
        )

    op.create_table(
        "leases",
        sa.Column("name", TEXT, nullable=False),
        sa.Column("holder", TEXT, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", columns.Timestamp(), nullable=False),
        sa.Column("handover", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("leases_pk")),
    )
    op.create_table(
        "masters",
        sa.Column("name", TEXT, nullable=False),
        sa.Column("reported_at", columns.Timestamp(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("sources", sa.JSON(), nullable=False),
        sa.Column("salt_version", columns.AnyText(), nullable=True),
        sa.Column("problem", columns.AnyText(), nullable=True),
        sa.Column("conflicts", sa.JSON(), nullable=False),
        sa.Column("unknown", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("masters_pk")),
    )
    op.create_table(
        "notices",
        sa.Column("serial", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("body", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("serial", name=op.f("notices_pk")),
    )
    op.create_table(
        "outages",
        sa.Column("source", TEXT, nullable=False),
        sa.Column("extent", TEXT, nullable=False),
        sa.Column("ended_at", columns.Timestamp(), nullable=False),
        sa.Column("began_at", columns.Timestamp(), nullable=False),
        sa.PrimaryKeyConstraint(
            "source", "extent", "ended_at", "began_at", name=op.f("outages_pk")
        ),
    )
    op.create_table(
        "sources",
        sa.Column("name", TEXT, nullable=False),
        sa.Column("project", TEXT, nullable=False),
        sa.Column("settings_digest", TEXT, nullable=False),
        sa.Column("listed_at", columns.Timestamp(), nullable=True),
        sa.Column("unreachable", sa.JSON(), nullable=False),
        sa.Column("faults", sa.JSON(), nullable=False),
        sa.Column("failing_since", columns.Timestamp(), nullable=True),
        sa.PrimaryKeyConstraint("name", name=op.f("sources_pk")),
    )
    op.create_table(
        "tokens",
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("scope", ENUM, nullable=False),
        sa.Column("projects", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("created_at", columns.Timestamp(), nullable=False),
        sa.Column("expires_at", columns.Timestamp(), nullable=True),
        sa.Column("revoked_at", columns.Timestamp(), nullable=True),
        sa.PrimaryKeyConstraint("digest", name=op.f("tokens_pk")),
    )
    with op.batch_alter_table("tokens", schema=None) as batch_op:
        batch_op.create_index(
            "one_live_token_for_a_name",
            ["name"],
            unique=True,
            sqlite_where=sa.text("revoked_at IS NULL"),
            postgresql_where=sa.text("revoked_at IS NULL"),
        )

    op.create_table(
        "attempts",
        sa.Column("endpoint", TEXT, nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("at", columns.Timestamp(), nullable=False),
        sa.Column("event_id", TEXT, nullable=False),
        sa.Column("type", TEXT, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=True),
        sa.Column("status", sa.BigInteger(), nullable=True),
        sa.Column("error", TEXT, nullable=True),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["endpoint"], ["endpoints.id"], name=op.f("attempts_endpoint_fk"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("endpoint", "number", name=op.f("attempts_pk")),
    )
    op.create_table(
        "attributes",
        sa.Column("ref", TEXT, nullable=False),
        sa.Column("path", TEXT, nullable=False),
        sa.Column("value", columns.AnyText(), nullable=False),
        sa.ForeignKeyConstraint(
            ["ref"], ["instances.ref"], name=op.f("attributes_ref_fk"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("ref", "path", name=op.f("attributes_pk")),
    )
    op.create_table(
        "keys",
        sa.Column("ref", TEXT, nullable=False),
        sa.Column("fingerprint", TEXT, nullable=False),
        sa.Column("public_key", TEXT, nullable=False),
        sa.Column("digest", TEXT, nullable=True),
        sa.Column("minion_id", TEXT, nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("pinned", sa.Boolean(), nullable=False),
        sa.Column("first_seen_at", columns.Timestamp(), nullable=False),
        sa.Column("age_seconds", sa.Double(), nullable=False),
        sa.Column("decided_at", columns.Timestamp(), nullable=False),
        sa.Column("decided_by", TEXT, nullable=True),
        sa.Column("state", ENUM, nullable=False),
        sa.Column("reasons", sa.JSON(), nullable=False),
        sa.Column("approved_at", columns.Timestamp(), nullable=True),
        sa.Column("revoked_because", ENUM, nullable=True),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("installed", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["ref"], ["instances.ref"], name=op.f("keys_ref_fk"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("ref", "fingerprint", name=op.f("keys_pk")),
    )
    with op.batch_alter_table("keys", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("keys_by_digest"), ["digest"], unique=False)
        batch_op.create_index(batch_op.f("keys_by_fingerprint"), ["fingerprint"], unique=False)
        batch_op.create_index(batch_op.f("keys_by_minion_id"), ["minion_id"], unique=False)
        batch_op.create_index(batch_op.f("keys_by_revision"), ["revision"], unique=False)
        batch_op.create_index(
            batch_op.f("keys_by_state_installed"), ["state", "installed"], unique=False
        )
        batch_op.create_index(
            "one_approved_key_for_a_minion_id",
            ["minion_id"],
            unique=True,
            sqlite_where=sa.text("state = 'approved'"),
            postgresql_where=sa.text("state = 'approved'"),
        )
        batch_op.create_index(
            "one_approved_key_for_an_instance",
            ["ref"],
            unique=True,
            sqlite_where=sa.text("state = 'approved'"),
            postgresql_where=sa.text("state = 'approved'"),
        )
        batch_op.create_index(
            "one_pinned_key_for_an_instance",
            ["ref"],
            unique=True,
            sqlite_where=sa.text("pinned"),
            postgresql_where=sa.text("pinned"),
        )

    op.create_table(
        "labels",
        sa.Column("ref", TEXT, nullable=False),
        sa.Column("key", TEXT, nullable=False),
        sa.Column("value", TEXT, nullable=False),
        sa.ForeignKeyConstraint(
            ["ref"], ["instances.ref"], name=op.f("labels_ref_fk"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("ref", "key", name=op.f("labels_pk")),
    )
    with op.batch_alter_table("labels", schema=None) as batch_op:
        batch_op.create_index(
            batch_op.f("labels_by_key_value_ref"), ["key", "value", "ref"], unique=False
        )

    op.create_table(
        "sign_ins",
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("token_digest", TEXT, nullable=False),
        sa.Column("is_link", sa.Boolean(), nullable=False),
        sa.Column("expires_at", columns.Timestamp(), nullable=False),
        sa.ForeignKeyConstraint(
            ["token_digest"],
            ["tokens.digest"],
            name=op.f("sign_ins_token_digest_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("digest", name=op.f("sign_ins_pk")),
    )
    op.execute("INSERT INTO head (id, revision, pruned_revision, notice) VALUES (1, 0, 0, 0)")
