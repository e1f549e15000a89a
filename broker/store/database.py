"""Opens the database, brings its format up to date, and lends snapshots and transactions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Self

import structlog
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, exc, select
from sqlalchemy.orm import Session

from broker.config import Settings
from broker.errors import CannotStart, Problem, Unavailable
from broker.store import engines, restores
from broker.store.tables import Head
from broker.store.transaction import Snapshot, Transaction

_system_clock = partial(datetime.now, UTC)
# PostgreSQL raises InternalError while it is read-only, as it can be during a failover.
_PASSING = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)

log = structlog.get_logger()


class Database:
    def __init__(self, settings: Settings, clock: Callable[[], datetime] = _system_clock) -> None:
        self.settings = settings
        self.clock = clock
        # How far the database's clock was ahead of this machine's, at the last write.
        self._ahead = timedelta()
        self.backend = engines.connect(settings.database.get_secret_value())
        try:
            with self._opening():
                self._migrate()
        except CannotStart:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.engine.dispose()

    def now(self) -> datetime:
        """The time by the database's clock, which all replicas go by."""
        return self.clock() + self._ahead

    def verify(self) -> None:
        """Damage that went unseen could hide a ban or an approval."""
        with self._opening(), self.backend.engine.connect() as connection:
            if not (self.backend.is_whole(connection) and connection.scalar(select(Head.id))):
                raise self._damaged("it fails its integrity check")

    def is_copy(self, db: Snapshot) -> bool:
        """Whether it is a backup, or was restored and has not been written to since."""
        home = db.session.scalar(select(Head.home))
        return home != self.backend.identity(db.connection)

    @contextmanager
    def read(self) -> Iterator[Snapshot]:
        with self._connection() as connection:
            self.backend.begin_read(connection)
            with Session(connection, autoflush=False) as session:
                yield Snapshot(session, self.settings, self.now())

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        with self._connection() as connection:
            head = self.backend.begin_write(connection)
            self._ahead = head.now - self.clock() if head.now else timedelta()
            with Session(connection) as session:
                # Replicas agree on the database's time, not on their own.
                now = head.now or self.clock()
                tx = Transaction(session, self.settings, now, head.revision, head.change_serial)
                if head.home != head.identity:
                    restores.skip_ahead(tx, head.identity)
                yield tx
                session.flush()
                if tx.finish():
                    self.backend.notify(connection)
                connection.commit()
        for message, fields in tx.log_entries:
            log.info(message, **fields)

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            with self.backend.engine.connect() as connection:
                yield connection
        except exc.DataError as error:
            raise Problem(
                422, "invalid_request", f"A value is unusable: {cause(error)}."
            ) from error
        except (exc.DBAPIError, exc.TimeoutError) as error:
            if isinstance(error, _PASSING) or _is_damage(error):
                raise unavailable(cause(error)) from error
            raise

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except exc.DBAPIError as error:
            if _is_damage(error):
                raise self._damaged(cause(error)) from None
            raise CannotStart(
                f"Can't open the database {self.backend.name}: {cause(error)}. "
                "Check the setting `database`, and that the broker may write there."
            ) from error

    def _damaged(self, sign: str) -> CannotStart:
        return CannotStart(
            f"The database {self.backend.name} is damaged, or is not the broker's: {sign}. "
            "Check the setting `database`, or restore a backup."
        )

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", "broker:migrations")
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        with self.backend.engine.connect() as connection:
            self.backend.begin_migration(connection)
            found = MigrationContext.configure(connection).get_current_revision()
            if found is not None and found not in known:
                raise CannotStart(
                    f"The database {self.backend.name} was written by a newer release (format "
                    f"{found}; this one knows {known[0]}). Upgrade the broker, or restore a backup."
                )
            if found != known[0]:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
                if not connection.scalar(select(Head.home)):  # new, or from before format 0003
                    here = self.backend.identity(connection)
                    restores.set_home(
                        connection, restores.NOWHERE if self.backend.was_backup else here
                    )
                connection.commit()


def unavailable(why: str) -> Unavailable:
    detail = f"The database can't be used just now ({why}). Try again shortly."
    return Unavailable("database_unavailable", detail)


def _is_damage(error: exc.SQLAlchemyError) -> bool:
    code: str = getattr(getattr(error, "orig", None), "sqlite_errorname", "")
    return code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def cause(error: BaseException) -> str:
    """The driver's own words, without the statement."""
    while isinstance(error, Problem | CannotStart) and error.__cause__:
        error = error.__cause__
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
