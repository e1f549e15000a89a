"""`broker doctor --report`: how the real API behaves where the emulator has to guess.

It only reads, in at most 16 calls. Each answer is a fixed word, a status or a fault's code, never
text from Compute, so the report can be shared.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, NamedTuple

import requests

from broker.config import Settings, Source
from broker.emulator import SWITCHES
from broker.errors import CannotStart
from broker.instances.facts import Facts
from broker.model import RUNNING
from broker.pollers.compute import CALL_SECONDS, Compute, ComputeError, NoSuchInstance, Oversized
from broker.pollers.replies import Page

ABSENT = "broker-doctor-absent"
VMS_TRIED = 3

# What the pollers rely on. The emulator has no switch for these.
_RELIED_ON = {
    "brief_listing": "accepted",
    "detailed_listing": "accepted",
    "field_mask": "honoured",
    "label_filter": "honoured",
    "any_value_filter": "honoured",
    "get_by_id": "found",
    "missing_instance": "recognised",
    "read_everything": "accepted",
    "missing_attribute": "recognised",
    "serial_port": "accepted",
}
_SWITCHES_TRIED = (
    "pages",
    "empty_label_filter",
    "no_attributes",
    "etag_header",
    "read_by_id",
    "read_without_query",
    "namespace_without_slash",
    "single_key_shape",
    "empty_value",
    "serial_line_ends",
)


class Behaviour(NamedTuple):
    behaviour: str
    seen: str
    emulated: str


async def observe(settings: Settings) -> list[Behaviour]:
    if not settings.sources:
        raise CannotStart("The report needs a source. Pass --project and --label.")
    trial = _Trial(settings, settings.sources[0])
    await trial.run()
    emulated = _RELIED_ON | {name: SWITCHES[name][0] for name in _SWITCHES_TRIED}
    return [Behaviour(name, trial.seen.get(name, "not seen"), e) for name, e in emulated.items()]


class _Trial:
    """Makes the pollers' own calls, with their masks and filter, and looks at the raw replies."""

    def __init__(self, settings: Settings, source: Source) -> None:
        self.seen: dict[str, str] = {}
        self._source = source
        # Reads may count against the guest's own limit of 3 a second.
        self._pause = 0.5 / settings.compute.speed
        self._compute = Compute(settings.compute)
        self._compute.session.hooks["response"].append(self._keep)
        self._reply = requests.Response()

    async def run(self) -> None:
        vms = await self._listings()
        if not vms:
            return
        await self._lookups(vms[0])
        await self._port(max(vms, key=lambda vm: (vm.status == RUNNING, vm.metadata_demands_proof)))
        for vm in sorted(vms, key=lambda vm: vm.status != RUNNING)[:VMS_TRIED]:
            await asyncio.sleep(self._pause)
            reading = self._compute.read(self._source.project, vm.zone, vm.name, None)
            values = await self._attempt("read_everything", reading)
            if values:
                await self._reads(vm, next(iter(values)))
            elif values is not None:
                self.seen["no_attributes"] = "empty" if self._reply.ok else "not_found"
                continue
            return

    def _keep(self, reply: requests.Response, **_: object) -> None:
        self._reply, _body = reply, reply.content  # read now, or the adapter would use it up

    async def _attempt[T](self, behaviour: str, call: Awaitable[T]) -> T | None:
        try:
            result = await call
        except ComputeError as error:
            self.seen[behaviour] = f"failed: {error.fault.code}"
        except (NoSuchInstance, Oversized) as error:
            self.seen[behaviour] = f"failed: {type(error).__name__}"
        else:
            self.seen[behaviour] = "accepted"
            return result
        return None

    async def _list(self, behaviour: str, labels: dict[str, str], *, detailed: bool) -> Page | None:
        listing = self._compute.list_page(self._source.project, labels, "", detailed=detailed)
        return await self._attempt(behaviour, listing)

    async def _listings(self) -> list[Facts]:
        labels = self._source.labels
        brief = await self._list("brief_listing", labels, detailed=False)
        if brief:
            masked = "kind" not in self._reply.json()
            self.seen["field_mask"] = "honoured" if masked else "ignored"
            if brief.next_token:
                sizes = {0: "some_empty", 500: "full"}
                self.seen["pages"] = sizes.get(len(brief.vms), "short")
        page = await self._list("detailed_listing", labels, detailed=True)
        if page and page.facts:
            fit = all(self._source.selects(vm.labels) for vm in page.facts)
            self.seen["label_filter"] = "honoured" if fit else "ignored"
            wider = await self._list("any_value_filter", dict.fromkeys(labels, "*"), detailed=False)
            if wider:
                self.seen["any_value_filter"] = "honoured" if wider.vms else "finds nothing"
            await self._empty_label(page.facts)
        return page.facts if page else []

    async def _empty_label(self, vms: list[Facts]) -> None:
        labels = (label for vm in vms for label in vm.labels.items())
        key = next((key for key, value in labels if not value), None)
        if key and (page := await self._list("empty_label_filter", {key: "*"}, detailed=True)):
            matched = any(vm.labels.get(key) == "" for vm in page.facts)
            unsure = "not seen" if page.next_token else "missed"
            self.seen["empty_label_filter"] = "matched" if matched else unsure

    async def _lookups(self, vm: Facts) -> None:
        for behaviour, handle, if_found, if_not in (
            ("get_by_id", vm.instance_id, "found", "not_found"),
            ("missing_instance", ABSENT, "found", "recognised"),
        ):
            lookup = self._compute.get(self._source.project, vm.zone, handle)
            found = await self._attempt(behaviour, lookup)
            if self.seen[behaviour] == "accepted":
                self.seen[behaviour] = if_found if found else if_not

    async def _port(self, vm: Facts) -> None:
        reading = self._compute.read_port(self._source.project, vm.zone, vm.name)
        if "\n" in (text := await self._attempt("serial_port", reading) or ""):
            self.seen["serial_line_ends"] = "crlf" if text[text.rindex("\n") - 1] == "\r" else "lf"

    async def _reads(self, vm: Facts, path: str) -> None:
        """Goes on from a read of everything, which found `path`."""
        first = self._reply
        self.seen["etag_header"] = "sent" if "ETag" in first.headers else "absent"
        for item in first.json()["queryValue"]["items"]:
            if not item.get("value"):
                self.seen["empty_value"] = "sent" if "value" in item else "omitted"

        await asyncio.sleep(self._pause)
        reading = self._compute.read(self._source.project, vm.zone, vm.name, f"{ABSENT}/key")
        if await self._attempt("missing_attribute", reading) is not None:
            self.seen["missing_attribute"] = "answers 200" if self._reply.ok else "recognised"

        instances = first.url.partition("?")[0].rsplit("/", 2)[0]
        for behaviour, handle, query in (
            ("read_by_id", vm.instance_id, ""),
            ("read_without_query", vm.name, None),
            ("namespace_without_slash", vm.name, path.partition("/")[0]),
            ("single_key_shape", vm.name, path),
        ):
            await asyncio.sleep(self._pause)
            with suppress(requests.RequestException):
                reply = await asyncio.to_thread(
                    self._compute.session.get,
                    f"{instances}/{handle}/getGuestAttributes",
                    params={"queryPath": query},
                    timeout=CALL_SECONDS,
                )
                self.seen[behaviour] = _outcome(reply, behaviour)


def _outcome(reply: requests.Response, behaviour: str) -> str:
    if not reply.ok:
        words = {400: "invalid", 404: "not_found"}
        return words.get(reply.status_code, f"failed: {reply.status_code}")
    body: dict[str, Any] = reply.json()
    has_items = bool(body.get("queryValue", {}).get("items"))
    if behaviour == "single_key_shape":
        return "items" if has_items else "variable_value"
    return "values" if has_items else "empty"
