"""Who is calling."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request, Security
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from broker.auth import sessions, tokens
from broker.auth.google import IAP_HEADER, GoogleCallers
from broker.errors import Problem, Unavailable
from broker.model import Principal, Scope
from broker.runtime.changes import Changes
from broker.runtime.runtime import Runtime
from broker.store.tables import Token

SESSION_COOKIE = "broker_session"

_bearer = HTTPBearer(auto_error=False, description="From `broker token create`.")


class Authenticator:
    """Remembers good tokens until any token changes, on any replica."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._principals: dict[str, Principal] = {}
        self._google = GoogleCallers(runtime.settings.google)

    def on_changes(self, changes: Changes) -> None:
        if changes.touch(Token):
            self._principals = {}

    async def by_digest(self, token_digest: str) -> Principal | None:
        who = self._principals.get(token_digest) if self._runtime.is_fresh else None
        if who and self._in_force(who):
            return who
        principals = self._principals  # dropped whole if a token changes meanwhile
        who = await self._runtime.read(tokens.principal_of, token_digest)
        if who is None or not self._in_force(who):
            return None
        principals[token_digest] = who
        return who

    async def identify(self, request: Request) -> Principal:
        credentials = await _bearer(request)
        if credentials is None:
            return await self._by_browser(request)
        if _is_google_token(credentials.credentials):
            return await self._google.by_id_token(credentials.credentials)
        who = await self.by_digest(tokens.digest(credentials.credentials))
        if who is None:
            detail = (
                "The token is unknown, expired or revoked. `broker token create` makes a new one."
            )
            raise Problem(401, "invalid_token", detail)
        return who

    async def _by_browser(self, request: Request) -> Principal:
        secret, assertion = request.cookies.get(SESSION_COOKIE), request.headers.get(IAP_HEADER)
        if secret or assertion:
            refuse_cross_site(request)
        token_digest = secret and await self._runtime.read(sessions.token_of, secret)
        if token_digest and (who := await self.by_digest(token_digest)):
            return who
        if assertion:
            return await self._google.by_iap_assertion(assertion)
        detail = "Send `Authorization: Bearer TOKEN`. `broker token create` makes a token."
        raise Problem(401, "unauthenticated", detail)

    def _in_force(self, who: Principal) -> bool:
        return who.expires_at is None or who.expires_at > self._runtime.database.clock()


def refuse_cross_site(request: Request) -> None:
    """A browser adds some credentials by itself, even to a request that another site made."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        ours = site in ("same-origin", "none")
    else:
        ours = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not ours and request.method not in ("GET", "HEAD"):
        raise Problem(403, "cross_site", "Another site made this request, so it was refused.")


@contextmanager
def without_cause() -> Iterator[None]:
    """Why the database fails can name its host, which is not for a caller whom we don't know."""
    try:
        yield
    except Unavailable as error:
        if error.code != "database_unavailable":
            raise
        raise Unavailable(
            error.code, "The database can't be used just now. Try again shortly."
        ) from None


async def caller(request: Request, scope: Scope) -> Principal:
    authenticator: Authenticator = request.app.state.authenticator
    with without_cause():
        who = await authenticator.identify(request)
    if not who.scope.includes(scope):
        detail = f"This needs the scope {scope}, and {who.name} has {who.scope}."
        raise Problem(403, "forbidden", detail)
    return who


async def still_allowed(request: Request) -> None:
    """After a long hold. A Google token can't be revoked, and may expire in an hour's wait."""
    credentials = await _bearer(request)
    by_proxy = IAP_HEADER in request.headers and SESSION_COOKIE not in request.cookies
    if not (_is_google_token(credentials.credentials) if credentials else by_proxy):
        await caller(request, Scope.READ)


def _is_google_token(secret: str) -> bool:
    return secret.count(".") == 2


def _needs(scope: Scope) -> Callable[..., Awaitable[Principal]]:
    async def check(
        request: Request, _: Annotated[HTTPAuthorizationCredentials | None, Security(_bearer)]
    ) -> Principal:
        return await caller(request, scope)

    return check


Reader = Annotated[Principal, Depends(_needs(Scope.READ))]
SaltMaster = Annotated[Principal, Depends(_needs(Scope.SALT))]
Approver = Annotated[Principal, Depends(_needs(Scope.APPROVE))]
Admin = Annotated[Principal, Depends(_needs(Scope.ADMIN))]
