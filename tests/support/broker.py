"""Real brokers for tests: one in a thread, and one in a process that can be killed."""

import asyncio
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import uvloop
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from broker import config
from broker.auth import tokens
from broker.store.database import Database

PROJECT = "acme-prod"
ZONE = "europe-west1-c"
LABELS = {"salt": "minion"}
KEY = "salt/minion-pub"
STATUS = "bootstrap/status"
SOURCE = {"project": PROJECT, "labels": LABELS, "service_accounts": ["*"]}
# A minute lasts three seconds, so a booting VM is read twice a second.
QUICK = {"speed": 20, "list_seconds": 0.2, "settled_seconds": 0.5}
COMMAND = str(Path(sys.executable).with_name("broker"))

on_both_databases = pytest.mark.parametrize("backend", ["sqlite", "postgresql"])


def eventually(check, seconds=30):
    """Poll until `check` gives something true, and return that."""
    began = time.monotonic()
    while not (result := check()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still {result!r} after {seconds} s"
        time.sleep(min(0.03 + waited / 20, 0.3))  # or polling would slow down what it waits for
    return result


def new_key():
    """A public key of a type that Salt 3008 takes, and that costs nothing to make."""
    return pem_of(ed25519.Ed25519PrivateKey.generate().public_key())


def pem_of(key, form=serialization.PublicFormat.SubjectPublicKeyInfo):
    return key.public_bytes(serialization.Encoding.PEM, form).decode()


def free_port():
    """The closed connection keeps the system from giving the port to another test for a minute."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]


def path_of(vm):
    return f"/v1/instances/{vm.project}/{vm.zone}/{vm.instance_id}"


class Broker:
    """Takes settings as in broker.toml. Its address and admin token survive a restart."""

    def __init__(self, **settings):
        self.settings = {"port": free_port(), **settings}
        self.url = f"http://127.0.0.1:{self.settings['port']}"
        self.token = self.create_token(f"admin-{self.settings['port']}", "admin")
        self.http = self.client(self.token)
        self._thread = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        from broker import service

        started = queue.Queue()

        async def run():
            stop, loop = asyncio.Event(), asyncio.get_running_loop()
            self._soon, self._stop = loop.call_soon_threadsafe, stop
            try:
                await service.run(config.Settings(**self.settings), stop, started.put)
            except Exception as error:
                started.put(error)

        thread = threading.Thread(target=uvloop.run, args=[run()], daemon=True)
        thread.start()
        if isinstance(outcome := started.get(timeout=60), Exception):
            raise outcome
        self._thread = thread
        return self

    def stop(self):
        if self._thread:
            self._soon(self._stop.set)
            self._thread.join()
            self._thread = None

    @contextmanager
    def stalled(self):
        """Keeps its event loop from running."""
        both = threading.Barrier(2, timeout=30)
        self._soon(lambda: (both.wait(), both.wait()))
        both.wait()
        yield
        both.wait()

    def restart(self, **changes):
        self.stop()
        self.settings.update(changes)
        return self.start()

    def open_database(self):
        return Database(config.Settings(**self.settings))

    def create_token(self, name, scope, **limits):
        """With no event, so that the feed holds only what a test makes happen."""
        with self.open_database() as database, database.write() as tx:
            new = tokens.NewToken(name=name, scope=scope, **limits)
            return tokens.add(tx, tokens.OWNER, new)[0]

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        # Loading the system's certificates is slow, and there is no TLS here.
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=90, trust_env=False, verify=False
        )

    def get(self, path, **query):
        response = self.http.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def instance(self, vm):
        """None while it is unknown."""
        response = self.http.get(path_of(vm))
        return response.json() if response.status_code == 200 else None

    def keys(self, vm=None, state="all"):
        found = self.get("/v1/keys", state=state)["keys"]
        return [key for key in found if vm is None or key["instance_id"] == vm.instance_id]

    def await_key(self, vm, state):
        return eventually(lambda: self.keys(vm, state))[0]

    def act(self, vm, act, fingerprint):
        return self.http.post(f"{path_of(vm)}/key/{act}", json={"fingerprint": fingerprint})

    def events(self, **query):
        found, after = [], 0
        while batch := self.get("/v1/events", after=after, **query)["events"]:
            found += batch
            after = batch[-1]["revision"]
        return found

    def wait(self, what, vm=None, **query):
        one = {"project": vm.project, "zone": vm.zone, "name": vm.name} if vm else {}
        params = {"for": what, "project": PROJECT, "timeout": 30, **one, **query}
        return self.http.get("/v1/wait", params=params)


class BrokerProcess(Broker):
    """`broker serve`, with its log in a file."""

    def __init__(self, log, **settings):
        super().__init__(**settings)
        self.log = Path(log)
        self.process = None

    def start(self):
        variables = {
            f"BROKER_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in self.settings.items()
        }
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [COMMAND, "serve"], env=os.environ | variables, stderr=log, cwd=self.log.parent
            )
        eventually(self._is_ready, 120)
        return self

    def stop(self, number=signal.SIGTERM):
        if self.process:
            self.process.send_signal(number)
            self.process.send_signal(signal.SIGCONT)
            return self.process.wait(30)
        return None

    def kill(self):
        self.stop(signal.SIGKILL)

    def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get("/readyz").is_success
        except httpx.TransportError:
            return False
