"""instances.aggregatedList and instances.list: pages, partial results and cached rendering."""

import base64
import bisect
import itertools
import operator
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass

import orjson
from pydantic import TypeAdapter

from broker.emulator import errors, filters, masks
from broker.emulator.cloud import listing_order
from broker.emulator.gate import Exchange
from broker.emulator.instance import Instance, region_of
from broker.emulator.replies import requested_mask
from broker.emulator.resources import API, Json, instance_resource, present

MAX_RESULTS = 500
MASKS_CACHED = 3
PARTIAL_BY_DEFAULT_SINCE = "2026-09-01"
# A real listing names every zone, most of them empty. These few represent the empty ones.
ALWAYS_LISTED = {"asia-east1-a", "europe-west1-b", "us-central1-a"}


@dataclass(frozen=True)
class Position:
    """Where a page starts, both as the last name before it and as an offset."""

    zone: str = ""
    name: str = ""
    offset: int = 0
    pages: int = 0

    def token(self) -> str:
        return base64.b64encode(orjson.dumps(astuple(self))).decode()


_TOKEN = TypeAdapter(tuple[str, str, int, int])


def aggregated_list(exchange: Exchange) -> Json:
    project = exchange.call.project
    partial = _allows_partial_results(exchange)
    down = {f.zone for f in exchange.listing_faults if f.kind == "unreachable" and f.zone}
    if down and not partial:
        raise errors.unavailable()
    page, token = _page(exchange)
    zones = exchange.project.zones | ALWAYS_LISTED | down
    missing = exchange.cloud.settings.missing_zone_warning
    unreachables = sorted(down) if missing == "UNREACHABLE" else []
    if exchange.cloud.settings.unreachable_spelling == "region":  # then nothing names the zone
        zones -= set(unreachables)
    items: Json = {
        f"zones/{zone}": _warning(missing if zone in down else "NO_RESULTS_ON_PAGE", zone)
        for zone in sorted(zones)
    }
    for zone, instances in itertools.groupby(page, operator.attrgetter("zone")):
        scope = f"zones/{zone}"
        items[scope] = {"instances": _render(exchange, instances, "items", scope, "instances")}
    path = f"projects/{project}/aggregated/instances"
    return present(
        {
            "kind": "compute#instanceAggregatedList",
            "id": path,
            "items": items,
            "nextPageToken": token,
            "unreachables": [_spell_unreachable(exchange, zone) for zone in unreachables],
            "selfLink": f"{API}/{path}",
        }
    )


def zonal_list(exchange: Exchange) -> Json:
    page, token = _page(exchange)
    path = f"{exchange.zone_path}/instances"
    listing = present(
        {
            "kind": "compute#instanceList",
            "id": path,
            "items": _render(exchange, page, "items"),
            "nextPageToken": token,
            "selfLink": f"{API}/{path}",
        }
    )
    if exchange.cloud.settings.empty_zonal_items == "sent":
        listing.setdefault("items", [])
    return listing


def _allows_partial_results(exchange: Exchange) -> bool:
    request, settings = exchange.request, exchange.cloud.settings
    asked = request.query_params.get("returnPartialSuccess")
    version = request.headers.get("x-goog-api-version", "")
    if version >= PARTIAL_BY_DEFAULT_SINCE:
        if asked is not None and settings.version_with_partial_success == "invalid":
            raise errors.invalid("returnPartialSuccess", asked, f"Unknown in version {version}.")
        return True
    if asked is not None:
        return asked.lower() == "true"
    return not version and settings.unversioned_listing == "partial"


def _page(exchange: Exchange) -> tuple[list[Instance], str | None]:
    page, token = _select(exchange)
    settings = exchange.cloud.settings
    exchange.extra_seconds = (
        max(0, settings.page_seconds - settings.latency) * len(page) / MAX_RESULTS
    )
    return page, token


def _select(exchange: Exchange) -> tuple[list[Instance], str | None]:
    query, settings, zone = (
        exchange.request.query_params,
        exchange.cloud.settings,
        exchange.call.zone,
    )
    if (order := query.get("orderBy")) and zone and query.get("filter"):
        raise errors.invalid("orderBy", order, "It can't be combined with a filter.")
    if order and order != "name":
        raise errors.invalid("orderBy", order, "The emulator only sorts by name.")
    selected = filters.parse(query.get("filter", ""), settings)
    start = _position(query.get("pageToken", ""))
    size = _page_size(query.get("maxResults", "0"))
    if settings.pages == "short":
        size = max(1, size // 3)
    elif settings.pages == "some_empty" and start.pages % 2 == 0:
        return [], Position(start.zone, start.name, start.offset, start.pages + 1).token()

    ordered = exchange.project.ordered
    first, end = 0, len(ordered)
    if zone:
        first = bisect.bisect_left(ordered, zone, key=operator.attrgetter("zone"))
        end = bisect.bisect_right(ordered, zone, key=operator.attrgetter("zone"))
    if settings.page_position == "offset":
        first = max(first, start.offset)
    else:
        first = max(first, bisect.bisect(ordered, (start.zone, start.name), key=listing_order))

    page: list[Instance] = []
    faults = exchange.listing_faults
    for offset in range(first, end):
        instance = ordered[offset]
        if not selected(instance):
            continue
        if faults and any(f.covers(instance.project, instance.zone, instance.name) for f in faults):
            continue
        if len(page) == size:
            return page, Position(page[-1].zone, page[-1].name, offset, start.pages + 1).token()
        page.append(instance)
    return page, None


def _position(token: str) -> Position:
    try:
        return Position(*_TOKEN.validate_json(base64.b64decode(token))) if token else Position()
    except ValueError:
        raise errors.invalid("pageToken", token, "Supplied restart token is invalid.") from None


def _page_size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,3}", text) or int(text) > MAX_RESULTS:
        raise errors.invalid("maxResults", text, f"Must be between 0 and {MAX_RESULTS}.")
    return int(text) or MAX_RESULTS


def _render(
    exchange: Exchange, instances: Iterable[Instance], *path: str
) -> orjson.Fragment | None:
    """The instances as one JSON array, masked as the request asks for what lies at `path`."""
    mask = masks.below(requested_mask(exchange), *path)
    mask_key = repr(mask)
    parts = []
    for instance in instances:
        if (part := instance.rendered.get(mask_key)) is None:
            resource = instance_resource(instance, exchange.cloud.settings)
            # orjson over-allocates, and these are kept; the copy is of the exact size.
            part = bytes(memoryview(orjson.dumps(masks.apply(mask, resource))))
            if len(instance.rendered) == MASKS_CACHED:
                instance.rendered.clear()
            instance.rendered[mask_key] = part
        parts.append(part)
    return orjson.Fragment(b"[%b]" % b",".join(parts)) if parts else None


def _warning(code: str, zone: str) -> Json:
    scope = f"zones/{zone}"
    message = {
        "NO_RESULTS_ON_PAGE": f"No results for the scope '{scope}'.",
        "UNREACHABLE": f"The scope '{scope}' could not be reached.",
        "PARTIAL_SUCCESS": f"Some results for the scope '{scope}' may be missing.",
    }[code]
    data = [{"key": "scope", "value": scope}]
    return {"warning": {"code": code, "message": message, "data": data}}


def _spell_unreachable(exchange: Exchange, zone: str) -> str:
    return {
        "scope": f"zones/{zone}",
        "name": zone,
        "url": f"{API}/projects/{exchange.call.project}/zones/{zone}",
        "region": f"regions/{region_of(zone)}",
        "opaque": "some locations",
    }[exchange.cloud.settings.unreachable_spelling]
