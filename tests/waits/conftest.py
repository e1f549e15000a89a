from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def later():
    with ThreadPoolExecutor(50) as threads:
        yield threads.submit
