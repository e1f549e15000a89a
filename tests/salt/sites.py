"""An emulated project, a broker on it, and masters and VMs made to order."""

import itertools
import os
import subprocess
from contextlib import ExitStack

import pytest

from broker import pem
from broker.emulator import Control, Emulator
from tests.support.broker import COMMAND, KEY, LABELS, PROJECT, QUICK, SOURCE, ZONE, Broker, new_key
from tests.support.guest import Guest
from tests.support.salt import Master, eventually, key_pair, minion_settings
from tests.support.tools import SALT_VERSIONS

NAMES = (f"web-{number}" for number in itertools.count(1))
# `make test` runs these on the newest alone. The boots and `make test-all` have both.
QUICK_VERSIONS = [SALT_VERSIONS[1], pytest.param(SALT_VERSIONS[0], marks=pytest.mark.slow)]


def id_of(vm):
    return f"{vm.name}.{vm.zone}.c.{vm.project}.internal"


def fingerprint(public_key):
    return pem.parse(public_key).fingerprint


class Site(ExitStack):
    def __init__(self, folder, compute=(), **settings):
        super().__init__()
        self.database = folder / "data/broker.db"
        self.database.parent.mkdir()
        self.cloud = self.enter_context(Control(self.enter_context(Emulator()).url))
        compute = {"endpoint": self.cloud.url, **QUICK, **dict(compute)}
        settings = {"sources": [SOURCE], "compute": compute, **settings}
        self.broker = self.enter_context(Broker(database=f"sqlite:///{self.database}", **settings))
        self.token = self.broker.create_token("masters", "salt")

    def master(self, version, engine=(), **settings):
        """Not yet started."""
        engine = {"url": self.broker.url, "token": self.token, **dict(engine)}
        return self.enter_context(Master(version, engine, **settings))

    def vm(self, project=PROJECT, **spec):
        return self.cloud.create(project, ZONE, next(NAMES), **{"labels": LABELS, **spec})

    def vm_with_key(self, public_key=None, **spec):
        """A VM that only publishes: (vm, key)."""
        public_key = (public_key or key_pair()[1]).strip()
        return self.vm(attributes={KEY: public_key}, **spec), public_key

    def metadata_for(self, master):
        finger = fingerprint((master.pki / "master.pub").read_text())
        return {"bootstrap-salt-master": "127.0.0.1", "bootstrap-salt-master-finger": finger}

    def guest(self, master, vm=None, /, **settings):
        """A VM with Salt in its image, not yet booted."""
        guest = Guest(vm or self.vm(metadata=self.metadata_for(master)))
        guest.install_salt(master.version, **minion_settings(master), **settings)
        return guest

    def act(self, vm, act, public_key):
        answer = self.broker.act(vm, act, fingerprint(public_key))
        assert answer.status_code == 200, answer.text

    def command(self, *arguments):
        """What `broker ...` prints."""
        client = {"BROKER_URL": self.broker.url, "BROKER_TOKEN": self.broker.token}
        done = subprocess.run(
            [COMMAND, *arguments], env=os.environ | client, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def report(self, master):
        """The master's last report, once there is one."""
        return eventually(
            lambda: [
                m for m in self.broker.get("/v1/masters")["masters"] if m["name"] == master.name
            ]
        )[0]

    def conflict(self, master, minion_id):
        conflicts = self.report(master)["conflicts"]
        return next((c["detail"] for c in conflicts if c["minion_id"] == minion_id), None)

    def await_applied(self, master):
        """Until the master has dealt with every decision so far."""
        keys = self.broker.keys()
        revision = max((key["revision"] for key in keys), default=0)
        eventually(lambda: self.report(master)["revision"] >= revision)

    def approve_many(self, count, masters):
        """Have these masters all learn of many keys at one moment. Returns them by minion id."""
        place = {"project": PROJECT, "zone": ZONE, "labels": LABELS}
        with ExitStack() as stack:
            for master in masters:
                stack.enter_context(master.frozen())
            self.cloud.create_many(
                {**place, "name": f"vm-{n}", "attributes": {KEY: new_key()}} for n in range(count)
            )
            eventually(lambda: len(self.broker.keys(state="approved")) == count)
        for master in masters:
            self.await_applied(master)
        return {key["minion_id"]: key["public_key"].strip() for key in self.broker.keys()}
