import pytest

from tests.support.receiver import LOOPBACK


@pytest.fixture
def broker(start_broker):
    return start_broker(webhooks=LOOPBACK)
