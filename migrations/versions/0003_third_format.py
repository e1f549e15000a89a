"""The format of release 0.3."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _rename_columns()


def _rename_columns() -> None:
    op.alter_column("instances", "fingerprint", new_column_name="etag")
    op.alter_column("leases", "holder", new_column_name="replica")
    op.alter_column("head", "notice", new_column_name="change_serial")
