"""The emulator takes a mask that names no real field, so Google's own schema is the judge here."""

import asyncio

import httpx
from google.cloud import compute_v1
from google.protobuf import json_format

from broker import config
from broker.emulator import masks
from broker.pollers.compute import Compute


def unknown_fields(mask, message):
    fields = {field.json_name: field for field in message.fields}
    for name, below in (mask or {}).items():
        if message.GetOptions().map_entry:  # any key, then the value's fields
            name = "value"
        if name not in fields:
            yield f"{message.name}.{name}"
        elif below:
            yield from unknown_fields(below, fields[name].message_type)


def test_the_pollers_masks_name_only_fields_that_google_has(cloud, vm):
    compute, urls = Compute(config.Compute(endpoint=cloud.url)), []
    compute.session.hooks["response"].append(lambda reply, **_: urls.append(httpx.URL(reply.url)))
    for detailed in (False, True):
        asyncio.run(compute.list_page(vm.project, {"salt": "minion"}, "", detailed=detailed))
    asyncio.run(compute.get(vm.project, vm.zone, vm.name))

    listing, instance = compute_v1.InstanceAggregatedList.pb(), compute_v1.Instance.pb()
    for url, kind in zip(urls, (listing, listing, instance), strict=True):
        assert list(unknown_fields(masks.parse(url.params["fields"]), kind.DESCRIPTOR)) == []
    misspelt = masks.parse("items/*/instances(networkInterfaces/networkIp)")
    assert list(unknown_fields(misspelt, listing.DESCRIPTOR)) == ["NetworkInterface.networkIp"]


def test_the_emulator_sends_only_fields_that_google_has(cloud, api, vm):
    cloud.publish(vm, "ns/k", "v")
    cloud.fault("unreachable", zone="us-east1-b")
    listing = api("aggregated/instances", returnPartialSuccess="true")
    attributes = api(f"zones/{vm.zone}/instances/{vm.name}/getGuestAttributes")

    page = json_format.Parse(listing.text, compute_v1.InstanceAggregatedList.pb()())
    assert page.items[f"zones/{vm.zone}"].instances[0].name == vm.name
    read = json_format.Parse(attributes.text, compute_v1.GuestAttributes.pb()())
    assert read.query_value.items[0].value == "v"
