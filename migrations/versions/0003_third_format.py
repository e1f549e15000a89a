"""The format of release 0.3."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _rename_columns()
    _store_seconds_to_approval()
    _index_for_the_dashboard()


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


def _index_for_the_dashboard() -> None:
    existing = sa.text("gone_at IS NULL")
    charted = ["group", "source", "template", "stage", "seconds_to_approval", "project", "gone_at"]
    for name, columns, where in (
        ("unready_instances", ["stage"], sa.text("stage <> 'ready'")),
        ("flagged_instances", ["ref"], sa.text("""CAST(read_flags AS TEXT) LIKE '["%'""")),
        ("instances_for_charts", charted, existing),
        (
            "instances_for_sorting",
            ["ref", "name", "stage", "status", "project", "gone_at"],
            existing,
        ),
    ):
        op.create_index(name, "instances", columns, sqlite_where=where, postgresql_where=where)
