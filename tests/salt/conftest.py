import pytest

from tests.salt.folders import Folders


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path / "pki")
