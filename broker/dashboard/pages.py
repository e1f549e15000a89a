"""What all pages share: rendering, security headers, and errors shown as pages."""

import re
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import AfterValidator, BaseModel, ValidationError

from broker.api import auth
from broker.dashboard import sent_forms
from broker.dashboard.templating import TEMPLATES
from broker.errors import Problem
from broker.instances import counts
from broker.model import Principal, Scope
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.ssh import hosts

_TOAST_COOKIE = "broker_toast"
# Sent by the script that keeps a page up to date.
_LIVE_HEADER = "x-live"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
}


class PageRequest:
    """One signed-in request for a page."""

    def __init__(self, request: Request, who: Principal) -> None:
        self.request = request
        self.who = who
        self.runtime: Runtime = request.app.state.runtime

    def filters[M: BaseModel](self, model: type[M]) -> M:
        """Parses the query string, ignoring parameters that a mail or chat program added."""
        query = self.request.query_params
        return parse(model, {name: query[name] for name in model.model_fields if name in query})

    def go_back(self, toast: str) -> Response:
        return go_to(_came_from(self.request), toast)

    async def show(self, template: str, status: int = 200, /, **values: object) -> Response:
        held = await self.runtime.read(counts.held_keys, self.who)
        changed = await self.runtime.read(hosts.count_changed, self.who)
        frame = {
            "who": self.who,
            "now": self.runtime.database.clock(),
            "held_keys": held.by_source.total(),
            "held_for": held.by_reason(),
            "changed_host_keys": changed.total(),
            "may_approve": self.who.scope.includes(Scope.APPROVE),
            "is_admin": self.who.scope.includes(Scope.ADMIN),
            "has_session": auth.SESSION_COOKIE in self.request.cookies,
            "live": self.request.method == "GET",
        }
        return render(self.request, template, status, **frame | values)


def render(request: Request, template: str, status: int = 200, /, **values: object) -> Response:
    toast = None if _LIVE_HEADER in request.headers else request.cookies.get(_TOAST_COOKIE)
    page = TEMPLATES.get_template(template).render(
        request=request, toast=unquote(toast or ""), came_from=_came_from(request), **values
    )
    response = HTMLResponse(page, status, _HEADERS)
    if toast:
        response.delete_cookie(_TOAST_COOKIE)
    return response


def go_to(path: str, toast: str = "") -> Response:
    """Redirects after a form. The next page shows the toast, a short message, once."""
    response = RedirectResponse(local(path), 303)
    if toast:
        response.set_cookie(_TOAST_COOKIE, quote(toast), max_age=10, httponly=True)
    return response


def local(path: str) -> str:
    """The path comes from the request, so make sure that it leads to no other site."""
    return path if re.fullmatch(r"/(?![/\\])[!-~]*", path) else "/"


def parse[M: BaseModel](model: type[M], typed: Mapping[str, object]) -> M:
    """A field left blank counts as not given."""
    trimmed = {name: v.strip() if isinstance(v, str) else v for name, v in typed.items()}
    with refusing_malformed():
        return model.model_validate({name: value for name, value in trimmed.items() if value})


@contextmanager
def refusing_malformed() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise _malformed(error, 0) from None


def router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)


class _PageRoute(auth.Route):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_page(request: Request) -> Response:
            try:
                auth.refuse_cross_site(request)
                with auth.without_cause():  # the sign-in page is open to all
                    return await handle(request)
            except RequestValidationError as error:
                return explain(request, _malformed(error, 1))
            except Problem as problem:
                return explain(request, problem)

        return handle_as_page


def explain(request: Request, problem: Problem) -> Response:
    if problem.status == 401 and request.method != "GET":
        return go_to(f"/sign-in?{urlencode({'then': _came_from(request), 'unsent': 'true'})}")
    if problem.status == 401:
        here = f"{request.url.path}?{request.url.query}".removesuffix("?")
        return go_to("/sign-in" if here == "/" else f"/sign-in?{urlencode({'then': here})}")
    title = HTTPStatus(problem.status).phrase.capitalize()
    title = "Sent already" if problem.code == "sent_twice" else title
    return render(request, "problem.html", problem.status, title=title, problem=problem)


def _came_from(request: Request) -> str:
    """The page that a form was on."""
    try:
        page = urlsplit(request.headers.get("referer", ""))
    except ValueError:
        return "/"
    return local(f"{page.path}?{page.query}".removesuffix("?"))


def _malformed(error: ValidationError | RequestValidationError, field_at: int) -> Problem:
    fault = error.errors()[0]
    field = "".join(map(str, fault["loc"][field_at : field_at + 1])) or "request"
    message = fault["msg"].removeprefix("Value error, ")
    return Problem(422, "invalid_request", f"Check the {field.replace('_', ' ')}. {message}.")


def _page_for(scope: Scope) -> Any:
    async def begin(
        request: Request, who: Annotated[Principal, Depends(auth.Needs(scope))]
    ) -> PageRequest:
        page = PageRequest(request, who)
        form = await request.form() if request.method == "POST" else None
        if form and (form_id := form.get(sent_forms.FIELD)):
            await page.runtime.write(sent_forms.claim, str(form_id))
        return page

    return Depends(begin)


Reading = Annotated[PageRequest, _page_for(Scope.READ)]
Approving = Annotated[PageRequest, _page_for(Scope.APPROVE)]
Administering = Annotated[PageRequest, _page_for(Scope.ADMIN)]
Note = Annotated[queries.Note | None, AfterValidator(lambda text: text.strip() or None), Form()]
