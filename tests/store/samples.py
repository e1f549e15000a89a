"""A small fleet that leaves something in every table worth keeping.

`python -m tests.store.samples` saves it as formats/FORMAT.sqlite. Do that for each new format,
and never again once the format is released: later releases must open that very file.
"""

import sqlite3
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from broker.auth import sessions
from broker.dashboard import sent_forms
from broker.emulator import Control, Emulator
from broker.instances import outages
from tests.support.broker import (
    KEY,
    LABELS,
    PROJECT,
    QUICK,
    SOURCE,
    ZONE,
    Broker,
    eventually,
    new_key,
)
from tests.support.master import PlayedMaster
from tests.support.ssh import HOST_KEY, new_host_key

FORMATS = Path(__file__).with_name("formats")
WEBHOOKS = {"allow_networks": ["127.0.0.0/8"]}
AWKWARD = "nul \0, snow ☃, CRLF \r\n"
KEY_STATES = {"banned": "revoked", "deleted": "revoked", "late": "held", "web": "approved"}


def populate(cloud, broker):
    def boot(name, state, **spec):
        attributes = {KEY: new_key(), "app/text": AWKWARD, HOST_KEY: new_host_key()}
        vm = cloud.create(PROJECT, ZONE, name, labels=LABELS, attributes=attributes, **spec)
        return vm, broker.await_key(vm, state)

    # The broker's own address refuses every delivery, which leaves an attempt and a cursor.
    hook = broker.http.post("/v1/webhooks", json={"url": f"{broker.url}/nowhere"}).json()
    endpoint = f"/v1/webhooks/{hook['id']}"
    web, web_key = boot("web", "approved")
    boot("late", "held", age_seconds=86_400)
    banned, key = boot("banned", "approved")
    broker.act(banned, "ban", key["fingerprint"]).raise_for_status()
    deleted, _ = boot("deleted", "approved")
    cloud.delete(deleted)
    broker.await_key(deleted, "revoked")
    eventually(lambda: broker.get(f"{endpoint}/attempts")["attempts"])
    broker.http.post(f"{endpoint}/pause").raise_for_status()
    master = PlayedMaster(broker)
    master.highstate(web, failed=["nginx"])
    master.install(conflicts=[{"minion_id": web_key["minion_id"], "detail": AWKWARD}])
    broker.wait("key", count=1, gate="rollout").raise_for_status()
    broker.http.post(f"/v1/sources/{PROJECT}/pause").raise_for_status()
    broker.create_token("limited", "read", projects=[PROJECT], expires_in_seconds=3600)
    with broker.open_database() as database, database.write() as tx:
        sessions.one_time_link(tx, broker.token)
        sent_forms.claim(tx, "a form")
        outages.add(tx, PROJECT, ZONE, tx.now - timedelta(seconds=1))


def save():
    with (
        tempfile.TemporaryDirectory() as folder,
        Emulator() as emulator,
        Control(emulator.url) as cloud,
    ):
        file, compute = f"{folder}/broker.db", {"endpoint": cloud.url, **QUICK}
        settings = {"sources": [SOURCE], "compute": compute, "webhooks": WEBHOOKS}
        with Broker(database=f"sqlite:///{file}", **settings) as broker:
            populate(cloud, broker)
        with closing(sqlite3.connect(file)) as database:
            [[version]] = database.execute("SELECT version_num FROM alembic_version")
            sample = FORMATS / f"{version}.sqlite"
            sample.unlink(missing_ok=True)
            database.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 512")
            database.execute("VACUUM INTO ?", [str(sample)])
    print(sample)


if __name__ == "__main__":
    save()
