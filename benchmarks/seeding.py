"""Makes a settled fleet in seconds, where polling it on Google's budget would take hours.

The VMs go into the emulator, and straight into the broker's database as it would have stored them.
"""

import asyncio
import base64
import random
import textwrap
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any

from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from sqlalchemy import insert, select
from sqlalchemy.orm import selectinload

from broker import pem
from broker.config import Settings, Source
from broker.emulator import Control
from broker.instances import observations, source_health, stages
from broker.instances.facts import Facts
from broker.instances.observations import Observation
from broker.keys import trust
from broker.keys.decisions import Decisions
from broker.model import instance_ref
from broker.pollers import readings
from broker.runtime import queries
from broker.store.tables import Attribute, Instance
from broker.store.transaction import Transaction
from tests.support.broker import KEY, LABELS, PROJECT, STATUS, Broker

ZONES = ("europe-west1-b", "europe-west1-c", "europe-west1-d")
_random = random.Random(7)


@cache
def _rsa_der() -> bytes:
    key = rsa.generate_private_key(65537, 2048).public_key()
    return key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def rsa_like_key() -> str:
    """A well-formed, distinct RSA 2048 public key. Nobody has its private half."""
    der = _rsa_der()
    body = base64.b64encode(der[:100] + _random.randbytes(32) + der[132:]).decode()
    lines = "\n".join(textwrap.wrap(body, 64))
    return f"-----BEGIN PUBLIC KEY-----\n{lines}\n-----END PUBLIC KEY-----\n"


def settled(
    count: int, project: str = PROJECT, zones: tuple[str, ...] = ZONES, **attributes: str
) -> Iterator[dict[str, Any]]:
    """Specs of day-old VMs called vm-0, vm-1 and so on, each ready and with a key."""
    for n in range(count):
        yield {
            "project": project,
            "zone": zones[n % len(zones)],
            "name": f"vm-{n}",
            "labels": {**LABELS, "role": f"role-{n % 10}"},
            "group": f"group-{n // 100}",
            "template": f"template-{n // 100}",
            "age_seconds": 86_400,
            "attributes": {KEY: rsa_like_key(), STATUS: "ready", **attributes},
        }


def seed(cloud: Control, broker: Broker, specs: list[dict[str, Any]]) -> None:
    vms = cloud.create_many(specs)
    published = {
        instance_ref(vm.project, vm.zone, vm.instance_id): spec.get("attributes", {})
        for vm, spec in zip(vms, specs, strict=True)
    }
    in_force = cloud.configure()
    quick = {"latency": 0, "page_seconds": 0, "script_bytes": 0, "listings_per_minute": 10**9}
    cloud.configure(**quick)
    with broker.open_database() as database:
        for source in database.settings.sources:
            found = asyncio.run(_list(database.settings, source.project, source.labels))
            for some in queries.chunks(found, 2000):
                with database.write() as tx:
                    _store(tx, source, some, published)
        with database.write() as tx:
            for project in tx.settings.projects:
                source_health.open_project(tx, project)
                source_health.settle_project(tx, project)
    cloud.configure(**{name: in_force[name] for name in quick})


def _store(tx: Transaction, source: Source, found: list[Facts], published: dict) -> None:
    """As if each had published while it was young, and were now overdue for a read."""
    tx.now -= timedelta(hours=1)
    refs = [instance_ref(facts.project, facts.zone, facts.instance_id) for facts in found]
    observations.record(tx, [Observation(*pair) for pair in zip(refs, found, strict=True)])
    query = select(Instance).where(Instance.ref.in_(refs)).options(selectinload(Instance.keys))
    vms, attributes = tx.session.scalars(query).all(), []
    keys = {ref: pem.parse(published[ref][KEY]) for ref in refs if KEY in published.get(ref, {})}
    decisions = Decisions()
    decisions.begin(tx)
    decisions.fetch({vm.minion_id for vm in vms}, {key.digest for key in keys.values()})
    for vm in vms:
        values = published.get(vm.ref, {})
        attributes += [{"ref": vm.ref, "path": path, "value": v} for path, v in values.items()]
        vm.read_digest, vm.guest_status = readings.of(source, values).digest, values.get(STATUS)
        vm.read_at = vm.published_at = tx.now
        if key := keys.get(vm.ref):
            decisions.apply(vm, trust.publish(decisions.case(vm, key.digest), key, 0))
        else:
            stages.restage(tx, vm)
    tx.log_entries.clear()  # they would be printed among the results
    if attributes:
        tx.session.execute(insert(Attribute), attributes)


async def _list(settings: Settings, project: str, labels: dict[str, str]) -> list[Any]:
    from broker.pollers.compute import Compute

    compute, found, token = Compute(settings.compute), [], ""
    while True:
        page = await compute.list_page(project, labels, token, detailed=True)
        found += page.facts
        if not (token := page.next_token):
            return found
