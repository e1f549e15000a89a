"""The Compute API's routes that read VMs and their guest attributes."""

import random

from pydantic import BaseModel
from starlette.routing import Route

from broker.emulator import errors, listing
from broker.emulator.gate import Exchange, Gate
from broker.emulator.instance import Attribute, Instance
from broker.emulator.replies import route
from broker.emulator.resources import API, Json, instance_resource
from broker.emulator.settings import Settings
from broker.emulator.specs import PortNumber

INSTANCE = "/zones/{zone}/instances/{vm}"


def routes(gate: Gate) -> list[Route]:
    return [
        route(gate, "GET", f"{INSTANCE}/getGuestAttributes", "getGuestAttributes", _attributes),
        route(gate, "GET", f"{INSTANCE}/serialPort", "getSerialPortOutput", _serial_output),
        route(gate, "GET", INSTANCE, "get", _get),
        route(gate, "GET", "/aggregated/instances", "aggregatedList", listing.aggregated_list),
        route(gate, "GET", "/zones/{zone}/instances", "list", listing.zonal_list),
    ]


def _get(exchange: Exchange) -> Json:
    return instance_resource(exchange.instance(), exchange.cloud.settings)


class _SerialQuery(BaseModel):
    port: PortNumber = 1
    start: int = 0


def _serial_output(exchange: Exchange) -> Json:
    instance, settings = exchange.instance(), exchange.cloud.settings
    query = _SerialQuery.model_validate(dict(exchange.request.query_params))
    if instance.status != "RUNNING" and settings.serial_while_stopped == "not_ready":
        raise errors.not_ready(instance.path)
    contents, start, end = instance.serial_output(query.port, query.start)
    return {
        "kind": "compute#serialPortOutput",
        "contents": contents,
        "start": str(start),
        "next": str(end),
        "selfLink": f"{API}/{instance.path}/serialPortOutput",
    }


def _attributes(exchange: Exchange) -> Json:
    instance, settings = exchange.instance(), exchange.cloud.settings
    query = exchange.request.query_params
    if exchange.request.path_params["vm"] == instance.id and settings.read_by_id == "not_found":
        raise errors.not_found(instance.path.removesuffix(instance.name) + instance.id)
    _require_readable(instance, settings)
    if settings.guest_limit_counts == "guest_and_api":
        instance.count_query()

    if path := query.get("variableKey"):
        answer = {"variableKey": path} | _value("variableValue", _one(instance, path), settings)
    elif "queryPath" in query or settings.read_without_query == "values":
        path = query.get("queryPath", "")
        answer = {"queryPath": path} | _query(instance, path, settings)
    else:
        raise errors.invalid("queryPath", "", "Either queryPath or variableKey must be given.")
    link = f"{API}/{instance.path}/guestAttributes/{path}"
    return {"kind": "compute#guestAttributes", **answer, "selfLink": link}


def _require_readable(instance: Instance, settings: Settings) -> None:
    outcome = {
        "STOPPING": settings.read_while_stopping,
        "SUSPENDED": settings.read_while_suspended,
    }.get(instance.status)
    if outcome == "not_ready":
        raise errors.not_ready(instance.path)
    if outcome == "unavailable":
        raise errors.unavailable()


def _query(instance: Instance, path: str, settings: Settings) -> Json:
    namespace, slash, key = path.partition("/")
    if key:
        attribute = _one(instance, path)
        if settings.single_key_shape == "variable_value":
            return _value("variableValue", attribute, settings)
        found, may_be_empty = {namespace: {key: attribute}}, False
    elif not path:
        found, may_be_empty = instance.namespaces, settings.no_attributes == "empty"
    elif namespace in instance.namespaces and (
        slash or settings.namespace_without_slash == "values"
    ):
        found = {namespace: instance.namespaces[namespace]}
        may_be_empty = settings.emptied_namespace == "empty"
    else:
        raise errors.attribute_not_found(path)

    items = [
        {"namespace": namespace, "key": key} | _value("value", attribute, settings)
        for namespace, keys in found.items()
        for key, attribute in keys.items()
    ]
    if not items and not may_be_empty:
        raise errors.attribute_not_found(path)
    if settings.attribute_order == "shuffled":
        random.shuffle(items)
    return {"queryValue": {"items": items} if items else {}}


def _one(instance: Instance, path: str) -> Attribute:
    if (attribute := instance.attribute(path)) is None:
        raise errors.attribute_not_found(path)
    return attribute


def _value(field: str, attribute: Attribute, settings: Settings) -> Json:
    return {field: attribute.text} if attribute.value or settings.empty_value == "sent" else {}
