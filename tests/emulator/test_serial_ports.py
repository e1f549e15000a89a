"""instances.getSerialPortOutput, through Google's own client."""

from types import SimpleNamespace

import pytest
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import compute_v1

from broker.emulator import serial


@pytest.fixture
def read(cloud, vm):
    client = compute_v1.InstancesClient(
        credentials=AnonymousCredentials(), client_options={"api_endpoint": cloud.url}
    )

    def read(**query):
        where = {"project": vm.project, "zone": vm.zone, "instance": vm.name}
        output = client.get_serial_port_output(where | query)
        return output.contents, output.start, output.next_

    return read


def test_each_port_is_read_from_any_position(cloud, vm, read):
    cloud.write_serial(vm, "console", port=1)
    cloud.write_serial(vm, "one\n")
    cloud.write_serial(vm, b"tw\xff")

    assert read() == ("console", 0, 7)
    assert read(port=2) == ("", 0, 0)
    assert read(port=4) == read(port=4, start=-99) == ("one\r\ntw\ufffd", 0, 8)
    assert read(port=4, start=5) == read(port=4, start=-3) == ("tw\ufffd", 5, 8)
    assert read(port=4, start=8) == read(port=4, start=99) == ("", 8, 8)
    with pytest.raises(exceptions.BadRequest, match="port"):
        read(port=5)


def test_only_the_last_megabyte_is_kept(cloud, vm, read):
    cloud.write_serial(vm, "lost" + "x" * 2**20)
    assert read(port=4) == ("x" * 2**20, 4, 2**20 + 4)


def test_a_delayed_write_arrives(cloud, vm, read, monkeypatch):
    monkeypatch.setattr(serial, "time", SimpleNamespace(monotonic=lambda: 0))
    cloud.configure(serial_delay=1)
    cloud.write_serial(vm, "late")
    assert read(port=4) == ("", 0, 0)
    monkeypatch.setattr(serial, "time", SimpleNamespace(monotonic=lambda: 1))
    assert read(port=4) == ("late", 0, 4)


def test_a_successor_has_empty_ports(cloud, vm, read):
    cloud.write_serial(vm, "old")
    cloud.recreate(vm, keep_id=True)
    assert read(port=4) == ("", 0, 0)


def test_the_permission_is_one_of_its_own(cloud, vm, api, read):
    cloud.fault("no_permission", method="getSerialPortOutput")
    with pytest.raises(exceptions.Forbidden, match=r"'compute\.instances\.getSerialPortOutput'"):
        read(port=4)
    assert api(f"zones/{vm.zone}/instances/{vm.name}").status_code == 200
