"""Remember when a ban was lifted."""

import sqlalchemy as sa
from alembic import op

from broker.store import columns

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("bans", sa.Column("lifted_at", columns.Timestamp(), nullable=True))
    op.add_column("keys", sa.Column("unbanned_at", columns.Timestamp(), nullable=True))
