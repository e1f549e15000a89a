"""One VM."""

from fastapi import Response

from broker.api.routing import AddressInPath
from broker.dashboard import pages
from broker.dashboard.queries import instance_page
from broker.instances import listing
from broker.instances.refresh import Prompts

router = pages.router()

PATH = "/vms/{project}/{zone}/{instance}"


@router.get(PATH)
async def show_instance(visit: pages.Reading, address: AddressInPath) -> Response:
    known = await visit.fleet.read(instance_page.compile_for, visit.who, address)
    return visit.show("instance.html", **known._asdict())


@router.post(f"{PATH}/refresh")
async def refresh_instance(visit: pages.Reading, address: AddressInPath) -> Response:
    vm = await visit.fleet.read(listing.find, visit.who, address)
    prompts: Prompts = visit.request.app.state.prompts
    await prompts.by_name(visit.who, vm.project, vm.zone, vm.name)
    return pages.go_to(f"/vms/{vm.ref}", f"{vm.name} will be read ahead of its turn.")
