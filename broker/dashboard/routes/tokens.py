"""Tokens: list, create and revoke."""

from typing import Annotated

from fastapi import Form, Path, Response
from pydantic import BaseModel

from broker.auth import tokens
from broker.dashboard import pages
from broker.errors import Problem

router = pages.router()


class Typed(BaseModel):
    name: str = ""
    scope: str = "read"
    projects: list[str] = []
    expires_in_seconds: str = ""


@router.get("/tokens")
async def show_tokens(visit: pages.Administering) -> Response:
    return await _listing(visit, Typed(), None)


@router.post("/tokens")
async def create_token(visit: pages.Administering, typed: Annotated[Typed, Form()]) -> Response:
    try:
        new = pages.parse(tokens.NewToken, typed.model_dump())
        secret = await visit.fleet.write(tokens.create, visit.who, new)
    except Problem as refusal:
        return await _listing(visit, typed, refusal)
    return visit.show("secret.html", what=f"The token {new.name}", secret=secret, then="/tokens")


@router.post("/tokens/{name}/revoke")
async def revoke_token(
    visit: pages.Administering, name: Annotated[str, Path(pattern=tokens.NAME_PATTERN)]
) -> Response:
    await visit.fleet.write(tokens.revoke, visit.who, name)
    return pages.go_to("/tokens", f"Revoked {name}.")


async def _listing(visit: pages.Visit, typed: Typed, refusal: Problem | None) -> Response:
    return visit.show(
        "tokens.html",
        refusal.status if refusal else 200,
        tokens=await visit.fleet.read(tokens.describe, visit.who),
        projects=list(filter(visit.who.sees, visit.fleet.settings.projects)),
        typed=typed,
        refusal=refusal,
    )
