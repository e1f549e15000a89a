"""The pages that are open to all: the API's reference, and signing in by a token or a link."""

from typing import Annotated

from fastapi import Form, Request, Response

from broker.api.auth import SESSION_COOKIE, Authenticator
from broker.api.routing import TheRuntime
from broker.auth import sessions, tokens
from broker.dashboard import pages
from broker.errors import Problem

router = pages.router()


@router.get("/docs")
async def show_reference(request: Request) -> Response:
    return pages.render(request, "reference.html")


@router.get("/favicon.ico")
async def show_icon() -> Response:
    """Browsers ask for this with any response that is not HTML, such as an attribute's value."""
    return pages.go_to("/static/icon.svg")


@router.get("/sign-in")
async def ask_for_token(request: Request, then: str = "/", unsent: bool = False) -> Response:
    refusal = (
        "You were signed out, so nothing was done. Sign in, and try again." if unsent else None
    )
    return pages.render(request, "sign_in.html", then=then, refusal=refusal)


@router.post("/sign-in")
async def sign_in(
    request: Request,
    runtime: TheRuntime,
    token: Annotated[str, Form()] = "",
    then: Annotated[str, Form()] = "/",
) -> Response:
    authenticator: Authenticator = request.app.state.authenticator
    token_digest = tokens.digest(token.strip())
    if await authenticator.by_digest(token_digest) is None:
        refusal = "This token is unknown, expired or revoked."
        authenticator.log_refusal(request, Problem(401, "invalid_token", refusal))
        return pages.render(request, "sign_in.html", 403, then=then, refusal=refusal)
    earlier = request.cookies.get(SESSION_COOKIE)
    return _start_session(request, await runtime.write(sessions.begin, token_digest, earlier), then)


@router.get(sessions.LINK_PATH)
async def sign_in_by_link(request: Request, runtime: TheRuntime, code: str = "") -> Response:
    earlier = request.cookies.get(SESSION_COOKIE)
    try:
        await runtime.read(sessions.find_link, code)  # a stranger must not get the write lock
        secret = await runtime.write(sessions.begin_by_link, code, earlier)
    except Problem as spent:
        request.app.state.authenticator.log_refusal(request, spent)
        return pages.render(request, "sign_in.html", 403, then="/", refusal=spent.detail)
    return _start_session(request, secret, "/")


@router.post("/sign-out")
async def sign_out(request: Request, runtime: TheRuntime) -> Response:
    secret = request.cookies.get(SESSION_COOKIE)
    if secret and await runtime.read(sessions.token_of, secret):
        await runtime.write(sessions.end, secret)
    response = pages.go_to("/sign-in", "You are signed out.")
    response.delete_cookie(SESSION_COOKIE)
    return response


def _start_session(request: Request, secret: str, then: str) -> Response:
    # Behind a proxy that ends TLS, the browser's Origin header still shows https.
    over_tls = "https" in (request.url.scheme, request.headers.get("origin", "").partition(":")[0])
    response = pages.go_to(then)
    response.set_cookie(
        SESSION_COOKIE,
        secret,
        max_age=int(sessions.SESSION_LASTS.total_seconds()),
        secure=over_tls,
        httponly=True,
        samesite="lax",  # a link from an alert should open signed in
    )
    return response
