"""The broker's own tokens. Only their hashes are stored."""

import hashlib
import secrets
from datetime import timedelta
from typing import Annotated

from pydantic import Field
from sqlalchemy import select
from typing_extensions import TypedDict

from broker.errors import Problem
from broker.model import Principal, Scope
from broker.runtime import queries
from broker.runtime.queries import Time
from broker.store.tables import Token
from broker.store.transaction import Snapshot, Transaction, iso

PREFIX = "bbt_"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
# Whoever can open the database may do anything.
OWNER = Principal("owner", Scope.ADMIN)


class NewToken(queries.Request):
    name: str = Field(pattern=NAME_PATTERN, examples=["terraform"])
    """Events name it as the actor."""
    scope: Scope
    projects: tuple[queries.Project, ...] | None = Field(None, min_length=1, max_length=1000)
    """Without it, all that its maker sees."""
    expires_in_seconds: float | None = Field(None, gt=0, le=100 * 365 * 86_400)


class TokenView(TypedDict):
    name: Annotated[str, Field(examples=["terraform"])]
    scope: Scope
    projects: list[str] | None
    created_at: Time
    expires_at: Time | None
    revoked_at: Time | None


def digest(secret: str) -> str:
    # A token is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def create(tx: Transaction, who: Principal, new: NewToken) -> str:
    projects = who.projects if new.projects is None else new.projects
    if not who.covers(projects):
        raise Problem(403, "forbidden", "A token can't be given projects that its maker lacks.")
    if _live(tx, new.name):
        detail = f"A token is already called {new.name}. Revoke it, or choose another name."
        raise Problem(409, "name_taken", detail)
    secret = PREFIX + secrets.token_urlsafe(32)
    lifetime = new.expires_in_seconds
    tx.session.add(
        Token(
            digest=digest(secret),
            name=new.name,
            scope=new.scope,
            projects=None if projects is None else sorted(set(projects)),
            created_at=tx.now,
            expires_at=tx.now + timedelta(seconds=lifetime) if lifetime else None,
        )
    )
    return secret


def revoke(tx: Transaction, who: Principal, name: str) -> None:
    token = _live(tx, name)
    if token is None or not who.covers(token.projects):
        raise Problem(404, "unknown_token", f"No token in force is called {name}.")
    token.revoked_at = tx.now


def describe(db: Snapshot, who: Principal) -> list[TokenView]:
    return [
        {
            "name": token.name,
            "scope": token.scope,
            "projects": token.projects,
            "created_at": iso(token.created_at),
            "expires_at": iso(token.expires_at) if token.expires_at else None,
            "revoked_at": iso(token.revoked_at) if token.revoked_at else None,
        }
        for token in db.session.scalars(select(Token).order_by(Token.name, Token.created_at))
        if who.covers(token.projects)
    ]


def principal_of(db: Snapshot, token_digest: str) -> Principal | None:
    """Who holds an unrevoked token. The caller checks `expires_at`, as it may cache this."""
    token = db.session.get(Token, token_digest)
    if token is None or token.revoked_at:
        return None
    projects = None if token.projects is None else frozenset(token.projects)
    return Principal(token.name, token.scope, projects, token.expires_at)


def _live(db: Snapshot, name: str) -> Token | None:
    return db.session.scalar(select(Token).where(Token.name == name, Token.revoked_at.is_(None)))
