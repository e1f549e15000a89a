"""Notices that the database is a copy of an earlier state, and keeps revisions from repeating.

Readers may hold revisions that the original reached after the copy was made. So the first write to
a copy skips far ahead, and the feed refuses every revision that was skipped.

A database knows that it is a copy because `Head.home` is not its backend's identity.
"""

import structlog
from sqlalchemy import Connection, or_, select, update

from broker.store.tables import Head, Token
from broker.store.transaction import Snapshot, Transaction

EVENT_TYPE = "database.restored"
# The home of a backup, which is at home nowhere.
NOWHERE = "backup"

log = structlog.get_logger()


def set_home(connection: Connection, home: str) -> None:
    connection.execute(update(Head).values(home=home))


def skip_ahead(tx: Transaction, identity: str) -> None:
    last_revision = tx.revision
    # No history gains a revision each microsecond, so this also passes those of earlier restores.
    # It stays below 2**53, which JSON's readers hold exactly.
    tx.revision = max(int(tx.now.timestamp() * 1e6), 2 * 10**9 + last_revision)
    tx.emit(EVENT_TYPE, {"project": None, "last_revision": last_revision})
    set_home(tx.connection, identity)
    log.warning(
        "the database was restored; revoke again any token that was revoked since the backup",
        tokens=tokens_in_force(tx),
    )


def tokens_in_force(db: Snapshot) -> list[str]:
    unexpired = or_(Token.expires_at.is_(None), Token.expires_at > db.now)
    query = select(Token.name).where(Token.revoked_at.is_(None), unexpired).order_by(Token.name)
    return list(db.session.scalars(query))
