"""Tokens."""

from typing import Annotated, TypedDict

from fastapi import Query, Response
from pydantic import Field

from broker.api import problems, routing
from broker.api.auth import Admin
from broker.api.routing import Json, NoFilters, Note, TheRuntime
from broker.auth import tokens
from broker.runtime import queries

router = routing.router("Tokens")


class Tokens(TypedDict):
    tokens: list[tokens.TokenView]


class WhichToken(queries.Request):
    id: queries.Text | None = None
    """From the list. With it, a newer token of the same name is left alone."""


class Created(TypedDict):
    name: str
    token: Annotated[str, Field(description="Shown this once.")]


@router.get("/tokens", response_model=Tokens)
async def list_tokens(runtime: TheRuntime, who: Admin, _: NoFilters) -> Response:
    """Scope `admin`."""
    return Json({"tokens": await runtime.read(tokens.describe, who)})


@router.post(
    "/tokens",
    status_code=201,
    response_model=Created,
    responses=problems.documented({409: "The name is taken"}),
)
async def create_token(runtime: TheRuntime, who: Admin, new: tokens.NewToken) -> Response:
    """Scope `admin`."""
    return Json({"name": new.name, "token": await runtime.write(tokens.create, who, new)}, 201)


@router.delete(
    "/tokens/{name}",
    status_code=204,
    responses=problems.documented({409: "The token of that name has another `id`"}),
)
async def revoke_token(
    runtime: TheRuntime,
    who: Admin,
    name: tokens.Name,
    which: Annotated[WhichToken, Query()],
    note: Note,
) -> None:
    """It fails on every replica within a second. Scope `admin`."""
    await runtime.write(tokens.revoke, who, name, which.id, note)
