"""Held keys, and deciding on them in two steps: a preview, then the action."""

from typing import Annotated

from fastapi import Form, Response
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from broker.dashboard import pages
from broker.dashboard.queries import search
from broker.dashboard.templating import counted
from broker.errors import Problem
from broker.keys import actions, previews
from broker.keys.actions import KeyAddress
from broker.keys.reasons import WAIVED_BY_DEFAULT, Refusal
from broker.model import Action
from broker.runtime import queries
from broker.ssh import hosts

router = pages.router()

CHANGED_HOSTS = hosts.HostListing(changed=True, limit=20)


def _split(key: str) -> dict[str, str]:
    """A form names a key as `project/zone/instance id/fingerprint`."""
    return dict(zip(KeyAddress.model_fields, str(key).split("/", 3), strict=False))


class Decision(BaseModel):
    key: list[Annotated[KeyAddress, BeforeValidator(_split)]] = Field(
        [], max_length=actions.MAX_KEYS
    )
    note: queries.Note = ""
    confirmation: str = ""
    then: Annotated[str, AfterValidator(pages.local)] = "/review"

    @property
    def batch(self) -> actions.Batch:
        return actions.Batch(keys=self.key, waive=WAIVED_BY_DEFAULT, note=self.note.strip() or None)


@router.get("/review")
async def show_held_keys(page: pages.Reading) -> Response:
    wanted = page.filters(search.Search).model_copy(update={"held": True})
    found = await page.runtime.read(search.find, page.who, wanted)
    changed = (await page.runtime.read(hosts.page, page.who, CHANGED_HOSTS))["host_keys"]
    return await page.show("review.html", wanted=wanted, found=found, changed_hosts=changed)


@router.post("/review/{action}")
async def confirm_action(
    page: pages.Approving, action: Action, decision: Annotated[Decision, Form()]
) -> Response:
    if not decision.key:
        return pages.go_to(decision.then, "Select at least one key first.")
    return await _ask(page, action, decision)


@router.post("/review/{action}/confirmed")
async def carry_out_action(
    page: pages.Approving, action: Action, decision: Annotated[Decision, Form()]
) -> Response:
    try:
        result = await previews.confirm(
            page.runtime, page.who, action, decision.batch, decision.confirmation
        )
    except Refusal:
        return await _ask(page, action, decision, changed=True)
    # Keys that the preview showed as skipped need no second mention.
    refused = [outcome for outcome in result["keys"] if outcome["code"] == "state_changed"]
    summary = f"{action.done} {counted(sum(key['done'] for key in result['keys']), 'key')}."
    if not refused:
        return pages.go_to(decision.then, summary)
    return await page.show("refused.html", summary=summary, refused=refused, then=decision.then)


async def _ask(
    page: pages.PageRequest, action: Action, decision: Decision, changed: bool = False
) -> Response:
    preview = await page.runtime.read(previews.preview, page.who, action, decision.batch)
    for outcome in preview["keys"]:
        if outcome["name"] is None:
            raise Problem(404, "unknown_instance", outcome["detail"] or "")
    values = {"action": action, "preview": preview, "decision": decision, "changed": changed}
    return await page.show("confirm.html", **values)
