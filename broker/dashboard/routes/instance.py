"""One VM."""

from fastapi import Response

from broker.api.routing import AddressInPath
from broker.dashboard import pages
from broker.dashboard.queries import instance_page
from broker.instances import listing
from broker.instances.refresh import Refresher

router = pages.router()

PATH = "/vms/{project}/{zone}/{instance}"


@router.get(PATH)
async def show_instance(page: pages.Reading, address: AddressInPath) -> Response:
    known = await page.runtime.read(instance_page.load, page.who, address)
    return await page.show("instance.html", **known._asdict())


@router.post(f"{PATH}/refresh")
async def refresh_instance(page: pages.Reading, address: AddressInPath) -> Response:
    vm = await page.runtime.read(listing.find, page.who, address)
    refresher: Refresher = page.request.app.state.refresher
    await refresher.by_name(page.who, vm.project, vm.zone, vm.name)
    toast = f"{vm.name} will be read ahead of its turn."
    if not vm.selected:
        toast = f"No source selects {vm.name}, so it is not read. Its labels will be checked again."
    return pages.go_to(f"/vms/{vm.ref}", toast)
