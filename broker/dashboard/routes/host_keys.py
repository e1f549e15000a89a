"""Accepting a VM's changed SSH host keys."""

from typing import Annotated

from fastapi import Form, Response
from pydantic import BaseModel

from broker.api.routing import AddressInPath
from broker.dashboard import pages
from broker.ssh import pins

router = pages.router()


class Decision(BaseModel):
    # Those that the page showed, with spaces between.
    fingerprints: str
    note: str = ""
    then: str = "/review"


@router.post("/vms/{project}/{zone}/{instance}/host-keys/accept")
async def accept_host_keys(
    page: pages.Approving, address: AddressInPath, decision: Annotated[Decision, Form()]
) -> Response:
    given = pages.parse(
        pins.Acceptance, {"fingerprints": decision.fingerprints.split(), "note": decision.note}
    )
    pinned = await page.runtime.write(pins.accept, page.who, address, given)
    return pages.go_to(decision.then, f"Pinned the new host keys of {pinned['name']}.")
