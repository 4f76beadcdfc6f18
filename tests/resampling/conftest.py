import pytest

from distglm.kernels.shuffles import Shuffles


@pytest.fixture
def drawn(monkeypatch):
    """A function that gives the orders and signs of the last test's shuffles."""
    made, original = [], Shuffles.of

    def record(*args, **kwargs):
        made.append(original(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(Shuffles, "of", record)
    return lambda result: made[-1].draw(range(result.sizes["shuffle"]))
