"""Of several VMs with one minion id, lookups give the one with the approved key first."""

import json

from tests.salt.sites import Site
from tests.support.broker import KEY, LABELS, PROJECT, SOURCE, new_key


def test_the_vm_with_the_approved_key_comes_first(tmp_path):
    zones = ["europe-west1-c", "europe-west1-b", "europe-west1-d"]
    with Site(tmp_path, sources=[{**SOURCE, "minion_id": "{name}.lan"}]) as site:
        for zone, state in zip(zones, ["approved", "held", "held"], strict=True):
            vm = site.cloud.create(PROJECT, zone, "db", labels=LABELS, attributes={KEY: new_key()})
            site.broker.await_key(vm, state)

        for kind, filters in (("instances", {}), ("keys", {"state": "all"})):
            found, cursor = [], {}
            for _ in zones:
                page = site.broker.get(
                    f"/v1/{kind}", minion_id="db.lan", limit=1, **filters, **cursor
                )
                found, cursor = found + page[kind], {"cursor": page["next"]}
            assert ([each["zone"] for each in found], page["next"]) == (zones, None)

        assert json.loads(site.command("get", "db.lan", "--json"))["zone"] == zones[0]
        why = site.broker.get("/v1/why", name="db.lan")
        assert why["instance"]["zone"] == zones[0]
        assert zones[1] in why["warnings"][-1]
