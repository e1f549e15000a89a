"""Who is calling."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.openapi.models import HTTPBearer
from fastapi.routing import APIRoute
from fastapi.security.base import SecurityBase
from fastapi.security.utils import get_authorization_scheme_param

from broker.api.shares import Visit
from broker.auth import sessions, tokens
from broker.auth.google import IAP_HEADER, GoogleCallers
from broker.auth.refusals import RefusalLog
from broker.errors import Problem, Unavailable
from broker.model import Principal, Scope
from broker.runtime.batcher import Batcher
from broker.runtime.changes import Changes
from broker.runtime.runtime import Runtime
from broker.store.tables import Token

SESSION_COOKIE = "broker_session"


class Authenticator:
    """Remembers good tokens until any token changes, on any replica."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._principals: dict[str, Principal] = {}
        # However many unknown tokens come, one query at a time looks them up.
        self._lookups = Batcher(runtime.read, tokens.principals_of)
        self._google_callers = GoogleCallers(runtime.settings.google)
        self._refusals = RefusalLog()

    @property
    def google(self) -> GoogleCallers:
        if self._google_callers.settings is not self._runtime.settings.google:
            self._google_callers = GoogleCallers(self._runtime.settings.google)
        return self._google_callers

    def on_changes(self, changes: Changes) -> None:
        if changes.touch(Token):
            self._principals = {}

    def recognise(self, request: Request) -> Principal | None:
        """Who last showed this token. It is enough to choose a queue, and allows nothing."""
        return self._principals.get(tokens.digest(_bearer(request)))

    async def by_digest(self, token_digest: str) -> Principal | None:
        who = self._principals.get(token_digest) if self._runtime.is_fresh else None
        if who and self._in_force(who):
            return who
        principals = self._principals  # dropped whole if a token changes meanwhile
        who = await self._lookups.submit(token_digest)
        if who is None or not self._in_force(who):
            return None
        principals[token_digest] = who
        return who

    def log_refusal(self, request: Request, refusal: Problem) -> None:
        client = request.client.host if request.client else ""
        self._refusals.add(client, f"{request.method} {request.scope['path']}", refusal)

    async def identify(self, request: Request) -> Principal:
        secret = _bearer(request)
        if not secret:
            return await self._by_browser(request)
        if _is_google_token(secret):
            return await self.google.by_id_token(secret)
        who = await self.by_digest(tokens.digest(secret))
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
            return await self.google.by_iap_assertion(assertion)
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
    try:
        with without_cause():
            who = await authenticator.identify(request)
        Visit.of(request).identify(who)
        if not who.scope.includes(scope):
            detail = f"This needs the scope {scope}, and {who.name} has {who.scope}."
            raise Problem(403, "forbidden", detail)
    except Problem as refusal:
        if refusal.status in (401, 403) and refusal.code != "unauthenticated":
            authenticator.log_refusal(request, refusal)
        raise
    return who


async def still_allowed(request: Request) -> None:
    """After a long hold. A Google token may expire meanwhile, so only its caller is checked."""
    secret = _bearer(request)
    by_proxy = IAP_HEADER in request.headers and SESSION_COOKIE not in request.cookies
    if not (_is_google_token(secret) if secret else by_proxy):
        await caller(request, Scope.READ)
    elif who := Visit.of(request).who:
        request.app.state.authenticator.google.require_unchanged(who)


def _bearer(request: Request) -> str:
    scheme, secret = get_authorization_scheme_param(request.headers.get("authorization"))
    return secret if scheme.lower() == "bearer" else ""


def _is_google_token(secret: str) -> bool:
    return secret.count(".") == 2


class Needs(SecurityBase):
    """A dependency that gives the caller. A `Route` checks its scope before it reads the body."""

    model = HTTPBearer(description="From `broker token create`.")
    scheme_name = "HTTPBearer"

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    async def __call__(self, request: Request) -> Principal:
        # Again, since the token may have been revoked while a slow body came.
        return await caller(request, self.scope)


class Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, scopes = super().get_route_handler(), list(_scopes_needed(self.dependant))
        if self.body_field is None:
            return handle

        async def handle_once_allowed(request: Request) -> Response:
            for scope in scopes:
                await caller(request, scope)
            return await handle(request)

        return handle_once_allowed


def _scopes_needed(dependant: Dependant) -> Iterator[Scope]:
    if isinstance(dependant.call, Needs):
        yield dependant.call.scope
    for dependency in dependant.dependencies:
        yield from _scopes_needed(dependency)


Reader = Annotated[Principal, Depends(Needs(Scope.READ))]
SaltMaster = Annotated[Principal, Depends(Needs(Scope.SALT))]
Approver = Annotated[Principal, Depends(Needs(Scope.APPROVE))]
Admin = Annotated[Principal, Depends(Needs(Scope.ADMIN))]
