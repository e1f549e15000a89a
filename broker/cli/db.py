"""Commands that back up and copy the database."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from broker.cli import options, terminal
from broker.errors import CannotStart

if TYPE_CHECKING:
    from broker.config import Settings
    from broker.store.database import Database


def missing_file(settings: Settings) -> Path | None:
    """The SQLite file that opening the database would create."""
    scheme, _, path = settings.database.get_secret_value().strip().partition(":///")
    file = Path(path.partition("?")[0]).absolute()
    return file if scheme == "sqlite" and not os.path.lexists(file) else None


def is_named(config_file: Path | None) -> bool:
    """Whether the command was told of a database, or finds one in this folder."""
    from broker import config

    if config_file or config.DEFAULT_FILE.exists() or os.environ.get("BROKER_DATABASE"):
        return True
    return missing_file(config.load()) is None


def opened(config_file: Path | None, *, create: bool = False) -> Database:
    """Without this check, a command run in the wrong folder would use a new, empty database."""
    from broker import config
    from broker.store.database import Database

    settings = config.load(config_file)
    if (file := missing_file(settings)) and not create:
        raise CannotStart(f"There is no database at {file}. Set --config or BROKER_DATABASE.")
    database = Database(settings)
    if file:
        terminal.note(f"Created the database {file}.")
    return database


@click.group()
def db() -> None:
    """Back up the database, or move it to PostgreSQL."""


@db.command()
@click.argument("file", type=click.Path(path_type=Path))
@options.config
def backup(file: Path, config: Path | None) -> None:
    """Save a snapshot of the database as a new SQLite file, even while serving.

    \b
    Example:
      broker db backup /var/backups/broker-$(date +%F).db
    """
    from broker.store import backup

    with opened(config) as database:
        backup.backup(database, file)
    terminal.say(f"Backed up {database.backend.name} to {file}.")


@db.command()
@click.argument("target")
@options.config
def copy(target: str, config: Path | None) -> None:
    """Copy everything into the empty database TARGET, and verify the copy.

    Stop the broker first. Give a password in PGPASSWORD, where other users can't see it.

    \b
    Example:
      broker db copy postgresql://broker@db.internal/broker
    """
    from pydantic import SecretStr

    from broker.store import copying
    from broker.store.database import Database

    if not target.strip().startswith(("sqlite:///", "postgres")):
        raise click.UsageError("TARGET is postgresql://USER@HOST/NAME or sqlite:///FILE.")
    with (
        opened(config) as source,
        Database(source.settings.model_copy(update={"database": SecretStr(target)})) as copied,
    ):
        rows = terminal.count(sum(copying.copy(source, copied).values()), "row")
        _name_restored_tokens(copied)
    terminal.say(f"Copied and verified {rows}. Now set `database` to {copied.backend.name}.")


@db.command()
@options.config
def restored(config: Path | None) -> None:
    """Declare that the database was rolled back in place, as by a disk's snapshot.

    Run it before any broker starts. Readers of the lost events are then told to list again.
    The broker notices every other restore by itself.
    """
    from broker.store import restores

    with opened(config) as database:
        with database.write() as tx:
            restores.set_home(tx.connection, restores.NOWHERE)
        _name_restored_tokens(database)
    terminal.say(f"Marked {database.backend.name} as restored.")


def _name_restored_tokens(database: Database) -> None:
    from broker.store import restores

    with database.read() as snapshot:
        names = restores.tokens_in_force(snapshot) if database.is_copy(snapshot) else []
    if names:
        terminal.say(f"The restore brings back these tokens: {', '.join(names)}.")
        terminal.say("Revoke again any that was revoked since the backup.")
