"""What all pages share: rendering, the browser's policy, and errors shown as pages."""

import re
from collections.abc import Callable, Coroutine, Mapping
from http import HTTPStatus
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, unquote, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from broker.api import auth
from broker.dashboard.queries import summary
from broker.dashboard.queries.counts import Census
from broker.dashboard.templating import TEMPLATES
from broker.errors import Problem
from broker.model import Principal, Scope
from broker.runtime.runtime import Runtime

M = TypeVar("M", bound=BaseModel)

_NOTICE_COOKIE = "broker_notice"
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
        self.census: Census = request.app.state.census

    def filters(self, model: type[M]) -> M:
        """From the query, which may also hold whatever a mail or chat program added to a link."""
        query = self.request.query_params
        return parse(model, {name: query[name] for name in model.model_fields if name in query})

    def show(self, template: str, status: int = 200, /, **values: object) -> Response:
        frame = {
            "who": self.who,
            "now": self.runtime.database.clock(),
            "held_keys": summary.held_keys(self.census, self.who),
            "may_approve": self.who.scope.includes(Scope.APPROVE),
            "is_admin": self.who.scope.includes(Scope.ADMIN),
            "has_session": auth.SESSION_COOKIE in self.request.cookies,
        }
        return render(self.request, template, status, **frame, **values)


def render(request: Request, template: str, status: int = 200, /, **values: object) -> Response:
    notice = None if _LIVE_HEADER in request.headers else request.cookies.get(_NOTICE_COOKIE)
    page = TEMPLATES.get_template(template).render(
        request=request, notice=unquote(notice or ""), **values
    )
    response = HTMLResponse(page, status, _HEADERS)
    if notice:
        response.delete_cookie(_NOTICE_COOKIE)
    return response


def go_to(path: str, notice: str = "") -> Response:
    """After a form. The next page shows the notice once."""
    response = RedirectResponse(local(path), 303)
    if notice:
        response.set_cookie(_NOTICE_COOKIE, quote(notice), max_age=10, httponly=True)
    return response


def local(path: str) -> str:
    """Where to go next is the visitor's word, and must not lead to another site."""
    return path if re.fullmatch(r"/(?![/\\])[!-~]*", path) else "/"


def parse(model: type[M], typed: Mapping[str, object]) -> M:
    """A field left blank counts as not given."""
    trimmed = {name: v.strip() if isinstance(v, str) else v for name, v in typed.items()}
    try:
        return model.model_validate({name: value for name, value in trimmed.items() if value})
    except ValidationError as error:
        raise _malformed(error, 0) from None


def router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_for_a_person(request: Request) -> Response:
            try:
                auth.refuse_cross_site(request)
                with auth.without_cause():  # the sign-in page is open to all
                    return await handle(request)
            except RequestValidationError as error:
                return _explain(request, _malformed(error, 1))
            except Problem as problem:
                return _explain(request, problem)

        return handle_for_a_person


def _explain(request: Request, problem: Problem) -> Response:
    if problem.status == 401:
        here = f"{request.url.path}?{request.url.query}".removesuffix("?")
        comes_back = request.method == "GET" and here != "/"
        return go_to(f"/sign-in?{urlencode({'then': here})}" if comes_back else "/sign-in")
    title = HTTPStatus(problem.status).phrase.capitalize()
    return render(request, "problem.html", problem.status, title=title, problem=problem)


def _malformed(error: ValidationError | RequestValidationError, field_at: int) -> Problem:
    fault = error.errors()[0]
    field = "".join(map(str, fault["loc"][field_at : field_at + 1])) or "request"
    message = fault["msg"].removeprefix("Value error, ")
    return Problem(422, "invalid_request", f"Check the {field.replace('_', ' ')}. {message}.")


def _page_for(scope: Scope) -> Any:
    async def begin(request: Request) -> PageRequest:
        page = PageRequest(request, await auth.caller(request, scope))
        await page.census.catch_up()
        return page

    return Depends(begin)


Reading = Annotated[PageRequest, _page_for(Scope.READ)]
Approving = Annotated[PageRequest, _page_for(Scope.APPROVE)]
Administering = Annotated[PageRequest, _page_for(Scope.ADMIN)]
