"""Dashboard sessions. Each stands for a token, so it can do no more and lasts no longer.

The browser holds a random secret, never the token, and any replica can look that secret up.
"""

import secrets
from datetime import timedelta

from sqlalchemy import delete

from broker.auth import tokens
from broker.errors import Problem
from broker.store.tables import SignIn
from broker.store.transaction import Snapshot, Transaction

SESSION_LASTS = timedelta(hours=12)
LINK_LASTS = timedelta(hours=1)
LINK_PATH = "/sign-in/once"


def one_time_link(tx: Transaction, token_secret: str) -> str:
    """The path and query of an address that signs in once, as this token."""
    return f"{LINK_PATH}?code={_issue(tx, tokens.digest(token_secret), is_link=True)}"


def begin(tx: Transaction, token_digest: str, replacing: str | None = None) -> str:
    """Returns the secret for the browser's cookie. The session of its present cookie ends."""
    if replacing:
        end(tx, replacing)
    return _issue(tx, token_digest, is_link=False)


def find_link(db: Snapshot, code: str) -> SignIn:
    link = _in_force(db, code, is_link=True)
    if link is None:
        raise Problem(401, "link_spent", "This link was used or has expired. Sign in with a token.")
    return link


def begin_by_link(tx: Transaction, code: str, replacing: str | None = None) -> str:
    link = find_link(tx, code)
    tx.session.delete(link)
    return begin(tx, link.token_digest, replacing)


def token_of(db: Snapshot, secret: str) -> str | None:
    """The digest of the token that a session stands for. The caller checks the token itself."""
    session = _in_force(db, secret, is_link=False)
    return session.token_digest if session else None


def end(tx: Transaction, secret: str) -> None:
    tx.session.execute(delete(SignIn).where(SignIn.digest == tokens.digest(secret)))


def _issue(tx: Transaction, token_digest: str, *, is_link: bool) -> str:
    tx.session.execute(delete(SignIn).where(SignIn.expires_at < tx.now))
    secret = secrets.token_urlsafe(32)
    tx.session.add(
        SignIn(
            digest=tokens.digest(secret),
            token_digest=token_digest,
            is_link=is_link,
            expires_at=tx.now + (LINK_LASTS if is_link else SESSION_LASTS),
        )
    )
    return secret


def _in_force(db: Snapshot, secret: str, *, is_link: bool) -> SignIn | None:
    found = db.session.get(SignIn, tokens.digest(secret))
    return found if found and found.is_link == is_link and found.expires_at > db.now else None
