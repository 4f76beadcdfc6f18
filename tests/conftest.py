import os
from pathlib import Path

import pytest

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"


@pytest.fixture(scope="session")
def reference():
    """The folder of real data with other programs' answers, which lies beside the checkout."""
    if not REFERENCE.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no reference data in ../shared/reference")
    return REFERENCE


@pytest.fixture(scope="session")
def _cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster


@pytest.fixture
def client(_cluster):
    """An active client of a two-worker cluster."""
    with _cluster.get_client() as active:
        yield active
