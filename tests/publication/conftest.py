import pytest

from tests.publication.cases import Watched


@pytest.fixture
def url():
    Watched.store.clear()
    return "watched://bucket/out.zarr"


@pytest.fixture
def watch(monkeypatch):
    return lambda function: monkeypatch.setattr(Watched, "before", staticmethod(function))


@pytest.fixture(params=["exchange", "renames", "url"])
def place(request, url, tmp_path, monkeypatch):
    """Where a store can be, once for each way of publishing."""
    if request.param == "renames":
        monkeypatch.setattr("distglm.storage.publication_local.exchange", lambda *_: False)
    return url if request.param == "url" else tmp_path / "site" / "out.zarr"
