"""Tokens: list, create and revoke."""

from typing import Annotated

from fastapi import Form, Response
from pydantic import BaseModel

from broker.auth import tokens
from broker.dashboard import pages
from broker.errors import Problem

router = pages.router()


class FormValues(BaseModel):
    name: str = ""
    scope: str = "read"
    projects: list[str] = []
    expires_in_seconds: str = ""
    note: str = ""


@router.get("/tokens")
async def show_tokens(page: pages.Administering) -> Response:
    return await _listing(page, FormValues(), None)


@router.post("/tokens")
async def create_token(page: pages.Administering, typed: Annotated[FormValues, Form()]) -> Response:
    try:
        new = pages.parse(tokens.NewToken, typed.model_dump())
        secret = await page.runtime.write(tokens.create, page.who, new)
    except Problem as refusal:
        return await _listing(page, typed, refusal)
    return await page.show(
        "secret.html", what=f"The token {new.name}", secret=secret, then="/tokens"
    )


@router.post("/tokens/{name}/revoke")
async def revoke_token(
    page: pages.Administering,
    name: tokens.Name,
    token_id: Annotated[str, Form()] = "",
    note: pages.Note = None,
) -> Response:
    await page.runtime.write(tokens.revoke, page.who, name, token_id or None, note)
    return pages.go_to("/tokens", f"Revoked {name}.")


async def _listing(page: pages.PageRequest, typed: FormValues, refusal: Problem | None) -> Response:
    return await page.show(
        "tokens.html",
        refusal.status if refusal else 200,
        tokens=await page.runtime.read(tokens.describe, page.who),
        projects=list(filter(page.who.sees, page.runtime.settings.projects)),
        typed=typed,
        refusal=refusal,
    )
