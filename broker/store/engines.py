"""Connects to SQLite or PostgreSQL, and holds all that differs between the two."""

import asyncio
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from sqlite3 import Connection as SqliteConnection
from typing import Any, NamedTuple

import orjson
from sqlalchemy import URL, Connection, create_engine, event, make_url, select, text
from sqlalchemy.exc import ArgumentError, OperationalError

from broker.errors import CannotStart
from broker.store.tables import Head

READERS = 8


class Lock(NamedTuple):
    """What a writer learns as it locks the head."""

    revision: int
    change_serial: int
    home: str
    identity: str
    now: datetime | None


class Backend:
    # Whether other replicas may be serving from the same database.
    shared: bool
    # Whether it was found as `broker db backup` leaves a file.
    was_backup = False

    def __init__(self, url: URL, **options: Any) -> None:
        self.name = url.set(drivername=url.get_backend_name(), query={}).render_as_string()
        self.engine = create_engine(
            url,
            pool_size=READERS + 4,
            pool_use_lifo=True,  # each connection has a cache of its own, so use few, and warm ones
            hide_parameters=True,
            json_serializer=lambda value: orjson.dumps(value).decode(),
            json_deserializer=orjson.loads,
            **options,
        )

    def begin_read(self, connection: Connection) -> None:
        raise NotImplementedError

    def begin_write(self, connection: Connection) -> Lock:
        raise NotImplementedError

    def begin_migration(self, connection: Connection) -> None:
        """Replicas that start together take turns here."""
        raise NotImplementedError

    def identity(self, connection: Connection) -> str:
        """Stays the same for one database, and differs for a copy of it."""
        raise NotImplementedError

    def is_whole(self, connection: Connection) -> bool:
        return True

    def after_loading(self, connection: Connection) -> None:
        """Have the planner take note of many new rows."""

    def notify(self, connection: Connection) -> None:
        """Wake other replicas at commit. They also poll, so this only saves time."""

    async def listen(self, wake: Callable[[], None]) -> None:
        """Call `wake` whenever another replica notifies."""

    @contextmanager
    def serving(self, fix: str = "") -> Iterator[None]:
        yield


class Sqlite(Backend):
    shared = False

    def __init__(self, url: URL) -> None:
        if url.host or url.database in (None, "", ":memory:"):
            raise CannotStart("Setting database: SQLite needs a file, as in sqlite:///broker.db")
        self.path = Path(str(url.database))
        try:
            # SQLite gives its journal the mode of this file.
            if not self.path.exists():
                self.path.touch(mode=0o600)
        except OSError as error:
            raise CannotStart(f"Can't create the database {self.path}: {error.strerror}") from None
        if self.path.is_file() and self.path.stat().st_mode & 0o077:
            with suppress(OSError):  # it may be another user's, or on a read-only disk
                self.path.chmod(0o600)
        self._inode = self.path.stat().st_ino if self.path.exists() else None
        url = url.set(drivername="sqlite")
        super().__init__(url, connect_args={"timeout": 30, "isolation_level": None})
        event.listen(self.engine, "connect", self._configure)

    def _configure(self, connection: SqliteConnection, _: object) -> None:
        if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
            self.was_backup = connection.execute("PRAGMA page_count").fetchone() != (0,)
        for pragma in (
            "journal_mode = WAL",
            "synchronous = FULL",
            "foreign_keys = ON",
            f"journal_size_limit = {64 * 2**20}",  # it grows while a backup is being read
        ):
            connection.execute(f"PRAGMA {pragma}")

    def begin_read(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    def begin_write(self, connection: Connection) -> Lock:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        head = select(Head.revision, Head.change_serial, Head.home)
        revision, change_serial, home = connection.execute(head).one()
        return Lock(revision, change_serial, home, self.identity(connection), None)

    def identity(self, connection: Connection) -> str:
        return f"file {self._inode}"

    def begin_migration(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def is_whole(self, connection: Connection) -> bool:
        return bool(connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() == "ok")

    @contextmanager
    def serving(self, fix: str = "Stop it; replicas need PostgreSQL.") -> Iterator[None]:
        """The kernel drops this lock with its process, so any lease found under it is dead."""
        try:
            descriptor = os.open(f"{self.path.resolve()}.lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise CannotStart(f"Can't open the lock {error.filename}: {error.strerror}") from None
        with os.fdopen(descriptor) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CannotStart(f"Another broker is serving {self.path}. {fix}") from None
            yield


class Postgres(Backend):
    shared = True

    _LOCK_HEAD = text(
        "SELECT set_config('lock_timeout', '1s', true);"
        "LOCK TABLE head IN EXCLUSIVE MODE;"
        "SELECT set_config('lock_timeout', '0', true)"
    )
    # A timeout for idle transactions would miss a writer that froze halfway through a statement.
    _EVICT_FROZEN_WRITER = text(
        "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)"
        " WHERE relation = 'head'::regclass AND datname = current_database()"
        " AND mode = 'ExclusiveLock' AND granted AND wait_event_type = 'Client'"
        " AND state_change < clock_timestamp() - interval '3 seconds'"
    )
    # Loading a dump makes a new table. A recovery or a failover begins a new timeline.
    _IDENTITY = (
        "'table ' || CAST(CAST('head' AS regclass) AS oid)"
        " || ' on timeline ' || left(pg_walfile_name(pg_current_wal_lsn()), 8)"
    )
    _READ_HEAD = text(
        f"SELECT revision, change_serial, home, {_IDENTITY}, clock_timestamp() FROM head"
    )
    _LOCK_NOT_AVAILABLE = "55P03"
    _LOCK_ATTEMPTS = 20

    def __init__(self, url: URL) -> None:
        patience = {"connect_timeout": "5", "tcp_user_timeout": "10000", "keepalives_idle": "10"}
        url = url.set(drivername="postgresql+psycopg", query={**patience, **url.query})
        super().__init__(url, pool_pre_ping=True)

    def begin_read(self, connection: Connection) -> None:
        connection.execution_options(isolation_level="REPEATABLE READ")

    def begin_write(self, connection: Connection) -> Lock:
        attempts = self._LOCK_ATTEMPTS
        while True:
            try:
                connection.execute(self._LOCK_HEAD)
                break
            except OperationalError as error:
                attempts -= 1
                if not attempts or getattr(error.orig, "sqlstate", "") != self._LOCK_NOT_AVAILABLE:
                    raise
                connection.rollback()
                connection.execute(self._EVICT_FROZEN_WRITER)
        revision, change_serial, home, identity, now = connection.execute(self._READ_HEAD).one()
        return Lock(revision, change_serial, home, identity, now.astimezone(UTC))

    def identity(self, connection: Connection) -> str:
        return str(connection.scalar(text(f"SELECT {self._IDENTITY}")))

    def begin_migration(self, connection: Connection) -> None:
        connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('broker migration'))"))

    def after_loading(self, connection: Connection) -> None:
        connection.execute(text("ANALYZE"))

    def notify(self, connection: Connection) -> None:
        connection.execute(text("NOTIFY broker"))

    async def listen(self, wake: Callable[[], None]) -> None:
        import psycopg  # SQLite's users needn't load it

        url = self.engine.url.set(drivername="postgresql").render_as_string(hide_password=False)
        while True:
            try:
                async with await psycopg.AsyncConnection.connect(url, autocommit=True) as listener:
                    await listener.execute("LISTEN broker")
                    async for _ in listener.notifies():
                        wake()
            except psycopg.Error:
                await asyncio.sleep(1)


def connect(database: str) -> Backend:
    backends = {"sqlite": Sqlite, "postgresql": Postgres, "postgres": Postgres}
    try:
        url = make_url(database.strip())
        # The rest of such a password would be taken for the host, and shown in errors.
        if url.username and database.count("@") > 1:
            raise CannotStart("Setting database: write an @ in the user or the password as %40")
        return backends[url.get_backend_name()](url)
    except ArgumentError, KeyError, ValueError:
        raise CannotStart(
            "Setting database: expected sqlite:///FILE or postgresql://USER@HOST/NAME"
        ) from None
