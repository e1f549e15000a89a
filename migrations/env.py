"""Alembic's entry point: the broker lends its connection; the `alembic` command makes one."""

from alembic import context
from sqlalchemy import Connection

from broker import config
from broker.store import engines, tables


def migrate(connection: Connection) -> None:
    context.configure(
        connection,
        target_metadata=tables.metadata,
        render_as_batch=True,
        user_module_prefix="columns.",
    )
    context.run_migrations()


if lent := context.config.attributes.get("connection"):
    migrate(lent)
else:
    backend = engines.connect(config.load().database.get_secret_value())
    with backend.engine.begin() as own:
        backend.begin_migration(own)
        migrate(own)
