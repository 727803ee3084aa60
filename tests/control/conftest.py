import pytest

from tests.support.records import opened


@pytest.fixture
def store(tmp_path, store_url):
    with opened(tmp_path, store_url) as store:
        store.registry.describe("a", {"system": "", "tools": []})
        yield store
