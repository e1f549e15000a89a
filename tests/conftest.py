"""Fixtures for all tests: an emulated cloud, a database, and brokers on both."""

import gc
import logging
import os
import subprocess
from contextlib import ExitStack

import pytest
from hypothesis import settings

# Google's libraries read these as they are imported, and would else try the real metadata address.
for variable in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"):
    os.environ[variable] = "127.0.0.1:9"
for variable in [name for name in os.environ if name.startswith("BROKER_") and "TOOLS" not in name]:
    del os.environ[variable]

from broker import logs  # noqa: E402
from broker.emulator import Control, Emulator  # noqa: E402
from tests.support.broker import LABELS, PROJECT, QUICK, SOURCE, ZONE, Broker, BrokerProcess  # noqa: E402
from tests.support.postgres import Postgres  # noqa: E402
from tests.support.receiver import Receiver  # noqa: E402
from tests.support.tools import tool  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """As `broker serve` does. Else the collector walks every library, and brokers stand still."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _logging():
    logs.configure(logging.WARNING)


@pytest.fixture
def emulator():
    with Emulator() as emulator:
        yield emulator


@pytest.fixture
def cloud(emulator):
    with Control(emulator.url) as control:
        yield control


@pytest.fixture
def boot(cloud):
    """Create a VM that the default source selects."""

    def boot(name="web-1", project=PROJECT, zone=ZONE, **spec):
        return cloud.create(project, zone, name, **{"labels": LABELS, **spec})

    return boot


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def backend():
    """Tests that should hold on both databases use the mark `on_both_databases`."""
    return "sqlite"


@pytest.fixture
def database_url(backend, tmp_path, request):
    if backend == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return f"sqlite:///{tmp_path}/broker.db"


@pytest.fixture
def start_broker(cloud, database_url, tmp_path, caplog):
    """Takes settings. `compute` adds to quick defaults; `process=True` runs `broker serve`."""
    with ExitStack() as running:

        def start(process=False, compute=None, **given):
            compute = {"endpoint": cloud.url, **QUICK, **(compute or {})}
            given = {"database": database_url, "sources": [SOURCE], "compute": compute, **given}
            broker = BrokerProcess(tmp_path / "broker.log", **given) if process else Broker(**given)
            return running.enter_context(broker)

        yield start
    # A job that failed in a test's last moments is logged only as its broker stops.
    logged = [*caplog.get_records("call"), *caplog.get_records("teardown")]
    assert [record.msg for record in logged if "job failed" in str(record.msg)] == []


@pytest.fixture
def broker(start_broker):
    return start_broker()


@pytest.fixture
def certify(tmp_path):
    """Makes the settings for a self-signed certificate that is good for loopback."""

    def certify(name="broker", passphrase=None):
        cert, key = tmp_path / f"{name}.crt", tmp_path / f"{name}.key"
        command = [tool("openssl"), "req", "-x509", "-newkey", "ec", "-subj", "/CN=broker"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-passout", f"pass:{passphrase}"] if passphrase else ["-nodes"]
        subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
        return {"tls_cert": cert, "tls_key": key}

    return certify


@pytest.fixture
def start_receiver():
    with ExitStack() as running:
        yield lambda *replies, **options: running.enter_context(Receiver(*replies, **options))


@pytest.fixture
def receiver(start_receiver):
    return start_receiver()
