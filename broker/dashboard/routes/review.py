"""Held keys, and deciding on them in two steps: a preview, then the action."""

from itertools import groupby
from typing import Annotated

from fastapi import Form, Response
from pydantic import AfterValidator, BaseModel, BeforeValidator

from broker.dashboard import pages
from broker.dashboard.queries import search
from broker.dashboard.templating import counted
from broker.keys import actions, previews
from broker.keys.actions import KeyAddress
from broker.keys.reasons import Reason
from broker.model import Action, instance_ref

router = pages.router()


class Choice(BaseModel):
    address: KeyAddress
    # The reasons that the operator was shown. A key that has gained another since is skipped.
    waive: frozenset[Reason]


def _split(choice: str) -> dict[str, object]:
    """A form names a key as `project/zone/instance id/fingerprint`, then any reasons waived."""
    path, _, reasons = str(choice).partition(" ")
    address = dict(zip(KeyAddress.model_fields, path.split("/", 3), strict=False))
    return {"address": address, "waive": reasons.split()}


class Decision(BaseModel):
    key: list[Annotated[Choice, BeforeValidator(_split)]] = []
    then: Annotated[str, AfterValidator(pages.local)] = "/review"


@router.get("/review")
async def show_held_keys(page: pages.Reading) -> Response:
    wanted = page.filters(search.Search).model_copy(update={"held": True})
    found = await page.runtime.read(search.find, page.who, wanted)
    return await page.show("review.html", wanted=wanted, found=found)


@router.post("/review/{action}")
async def confirm_action(
    page: pages.Approving, action: Action, decision: Annotated[Decision, Form()]
) -> Response:
    if not decision.key:
        return pages.go_to(decision.then, "Select at least one key first.")
    chosen = [choice.address for choice in decision.key]
    previewed = await page.runtime.read(previews.preview, page.who, action, chosen)
    return await page.show("confirm.html", action=action, previewed=previewed, then=decision.then)


@router.post("/review/{action}/confirmed")
async def carry_out_action(
    page: pages.Approving, action: Action, decision: Annotated[Decision, Form()]
) -> Response:
    outcomes = []
    for waive, choices in groupby(decision.key, key=lambda choice: choice.waive):
        chosen = [choice.address for choice in choices]
        outcomes += await actions.carry_out_many(page.runtime, page.who, action, chosen, waive)
    refused = [
        (instance_ref(outcome["project"], outcome["zone"], outcome["instance_id"]), outcome)
        for outcome in outcomes
        if not outcome["done"]
    ]
    summary = f"{action.done} {counted(len(outcomes) - len(refused), 'key')}."
    if not refused:
        return pages.go_to(decision.then, summary)
    seen = [ref for ref, outcome in refused if page.who.sees(outcome["project"])]
    names = {vm.ref: vm.name for vm in await page.runtime.read(search.load, seen)}
    return await page.show(
        "refused.html", summary=summary, refused=refused, names=names, then=decision.then
    )
