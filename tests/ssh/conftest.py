import pytest

from tests.cli.conftest import cli, connect  # noqa: F401
from tests.support.broker import STATUS
from tests.support.ssh import HOST_KEY, await_host_keys, generate, new_host_key
from tests.terraform.conftest import refusal, workspace  # noqa: F401


@pytest.fixture
def broker(start_broker, connect):  # noqa: F811
    return connect(start_broker())


@pytest.fixture
def pinned(broker, boot):
    """Boots a VM that is ready, and returns once its host keys are pinned."""

    def pinned(name="web-1", attributes=None, **spec):
        attributes = {STATUS: "ready", **(attributes or {HOST_KEY: new_host_key()})}
        vm = boot(name, attributes=attributes, **spec)
        await_host_keys(broker, vm, "pinned")
        return vm

    return pinned


@pytest.fixture
def identity(tmp_path):
    generate(tmp_path / "identity")
    return tmp_path / "identity"
