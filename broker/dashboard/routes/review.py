"""Held keys, and deciding on them in two steps: a preview, then the action."""

from typing import Annotated

from fastapi import Form, Response
from pydantic import AfterValidator, BeforeValidator, Field

from broker.dashboard import pages
from broker.dashboard.queries import held_keys, incident
from broker.dashboard.templating import counted
from broker.errors import Problem
from broker.keys import actions, previews
from broker.keys.actions import KeyAddress
from broker.keys.reasons import WAIVED_BY_DEFAULT, Reason, Refusal
from broker.model import Action
from broker.runtime import queries
from broker.ssh import hosts

router = pages.router()

CHANGED_HOSTS = hosts.HostListing(changed=True, limit=20)


def _split(key: str) -> dict[str, str]:
    """A form names a key as `project/zone/instance id/fingerprint`."""
    return dict(zip(KeyAddress.model_fields, str(key).split("/", 3), strict=False))


class Decision(incident.Selection):
    """It names keys, or else selects the VMs whose approved keys it means."""

    key: list[Annotated[KeyAddress, BeforeValidator(_split)]] = Field(
        [], max_length=actions.MAX_KEYS
    )
    note: queries.Note = ""
    confirmation: str = ""
    then: Annotated[str, AfterValidator(pages.local)] = "/review"


@router.get("/review")
async def show_held_keys(page: pages.Reading) -> Response:
    wanted = page.filters(held_keys.Review)
    found = await page.runtime.read(held_keys.find, page.who, wanted)
    changed = (await page.runtime.read(hosts.page, page.who, CHANGED_HOSTS))["host_keys"]
    return await page.show("review.html", wanted=wanted, found=found, changed_hosts=changed)


@router.post("/review/{action}")
async def confirm_action(
    page: pages.Approving, action: Action, decision: Annotated[Decision, Form()]
) -> Response:
    if not (decision.key or decision.given):
        return pages.go_to(decision.then, "Select at least one key first.")
    return await _ask(page, action, decision)


@router.post("/review/{action}/confirmed")
async def carry_out_action(
    page: pages.Approving, action: Action, decision: Annotated[Decision, Form()]
) -> Response:
    batch = await _batch(page, decision)
    try:
        result = await previews.confirm(
            page.runtime, page.who, action, batch, decision.confirmation
        )
    except Refusal:
        return await _ask(page, action, decision, changed=True)
    # Keys that the preview showed as skipped need no second mention.
    refused = [outcome for outcome in result["keys"] if outcome["code"] == "state_changed"]
    done = "Revoked" if decision.given and action is Action.REJECT else action.done
    summary = f"{done} {counted(sum(key['done'] for key in result['keys']), 'key')}."
    if not refused:
        return pages.go_to(decision.then, summary)
    return await page.show("refused.html", summary=summary, refused=refused, then=decision.then)


async def _ask(
    page: pages.PageRequest, action: Action, decision: Decision, changed: bool = False
) -> Response:
    preview = await page.runtime.read(
        previews.preview, page.who, action, await _batch(page, decision)
    )
    for outcome in preview["keys"]:
        if outcome["name"] is None:
            raise Problem(404, "unknown_instance", outcome["detail"] or "")
    values = {"action": action, "preview": preview, "decision": decision, "changed": changed}
    return await page.show("confirm.html", **values)


async def _batch(page: pages.PageRequest, decision: Decision) -> actions.Batch:
    """A selection is looked up each time, so a member that came since the preview is noticed."""
    keys = decision.key or [
        KeyAddress.model_validate(key, extra="ignore")
        for key in await page.runtime.read(incident.approved_keys, page.who, decision)
    ]
    # "Select all" must not sweep in a key that any process may have published.
    waive = WAIVED_BY_DEFAULT - {Reason.UNPROVEN} if len(keys) > 1 else WAIVED_BY_DEFAULT
    return actions.Batch(keys=keys, waive=waive, note=decision.note.strip() or None)
