"""The broker's own tokens. Only their hashes are stored."""

import hashlib
import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, TypedDict

from pydantic import ConfigDict, Field
from sqlalchemy import select

from broker.errors import Problem
from broker.events import admin
from broker.events.types import EventType
from broker.model import Principal, Scope
from broker.runtime import queries
from broker.runtime.queries import Time
from broker.store.tables import Token
from broker.store.transaction import Snapshot, Transaction, iso

PREFIX = "bbt_"
# Whoever can open the database may do anything.
OWNER = Principal("owner", Scope.ADMIN)


Name = Annotated[
    str,
    queries.shaped(
        "[A-Za-z0-9][A-Za-z0-9._-]{0,63}",
        "up to 64 letters, digits, dots, dashes and underscores, starting with a letter or digit",
        "terraform",
    ),
]


class NewToken(queries.Noted):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"name": "terraform", "scope": "read"}]}
    )

    name: Name
    """Events name it as the actor."""
    scope: Scope
    projects: tuple[queries.Project, ...] | None = Field(None, min_length=1, max_length=1000)
    """Without it, all that its maker sees."""
    expires_in_seconds: float | None = Field(None, gt=0, le=100 * 365 * 86_400)
    """Without it, never. A token can't outlast the token that makes it."""


class TokenView(TypedDict):
    id: Annotated[str, Field(description="Tells it from other tokens that had its name.")]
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
    secret, token = add(tx, who, new)
    admin.emit(tx, EventType.TOKEN_CREATED, who, token.projects, _view(token), new.note)
    return secret


def add(tx: Transaction, who: Principal, new: NewToken) -> tuple[str, Token]:
    """A token can do no more than its maker, and for no longer."""
    projects = who.projects if new.projects is None else new.projects
    if not who.covers(projects):
        raise Problem(403, "forbidden", "A token can't be given projects that its maker lacks.")
    lifetime = new.expires_in_seconds
    expires_at = tx.now + timedelta(seconds=lifetime) if lifetime else None
    if who.expires_at and (expires_at is None or expires_at > who.expires_at):
        detail = (
            f"A token can't outlast its maker, and {who.name} expires at {iso(who.expires_at)}. "
            "Let the new one expire sooner, or make it with a token that lasts longer."
        )
        raise Problem(403, "forbidden", detail)
    if _live(tx, new.name):
        detail = f"A token is already called {new.name}. Revoke it, or choose another name."
        raise Problem(409, "name_taken", detail)
    secret = PREFIX + secrets.token_urlsafe(32)
    token = Token(
        digest=digest(secret),
        name=new.name,
        scope=new.scope,
        projects=None if projects is None else sorted(set(projects)),
        created_at=tx.now,
        expires_at=expires_at,
    )
    tx.session.add(token)
    return secret, token


def revoke(
    tx: Transaction, who: Principal, name: str, token_id: str | None = None, note: str | None = None
) -> None:
    """With `token_id`, only the very token that the caller was shown."""
    token = _live(tx, name)
    if token is None or not who.covers(token.projects):
        raise Problem(404, "unknown_token", f"No token in force is called {name}.")
    if token_id not in (None, _view(token)["id"]):
        detail = f"Another token is called {name} now, so nothing was revoked. List them again."
        raise Problem(409, "token_changed", detail)
    token.revoked_at = tx.now
    admin.emit(tx, EventType.TOKEN_REVOKED, who, token.projects, _view(token), note)


def describe(db: Snapshot, who: Principal) -> list[TokenView]:
    found = db.session.scalars(select(Token).order_by(Token.name, Token.created_at))
    return [_view(token) for token in found if who.covers(token.projects)]


def principals_of(db: Snapshot, digests: Sequence[str]) -> list[Principal | None]:
    """Who holds each unrevoked token. The caller checks `expires_at`, as it may cache this."""
    query = select(Token).where(Token.digest.in_(digests), Token.revoked_at.is_(None))
    found = {token.digest: _principal(token) for token in db.session.scalars(query)}
    return [found.get(token_digest) for token_digest in digests]


def _principal(token: Token) -> Principal:
    projects = None if token.projects is None else frozenset(token.projects)
    return Principal(token.name, token.scope, projects, token.expires_at)


def _view(token: Token) -> TokenView:
    return {
        "id": token.digest[:16],
        "name": token.name,
        "scope": token.scope,
        "projects": token.projects,
        "created_at": iso(token.created_at),
        "expires_at": iso(token.expires_at) if token.expires_at else None,
        "revoked_at": iso(token.revoked_at) if token.revoked_at else None,
    }


def _live(db: Snapshot, name: str) -> Token | None:
    return db.session.scalar(select(Token).where(Token.name == name, Token.revoked_at.is_(None)))
