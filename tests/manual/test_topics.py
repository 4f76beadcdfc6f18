"""Every page's examples run on simulated files. The tutorial has real ones, and a test of its own."""

import pytest

from tests.manual import files
from tests.manual.examples import PAGES, blocks, run_page


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    files.simulate(folder := tmp_path_factory.mktemp("simulated"))
    return folder


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name) and name != "tutorial"])
def test_the_examples_run(name, simulated, tmp_path, monkeypatch):
    files.provide(name, simulated, tmp_path)
    monkeypatch.chdir(tmp_path)
    run_page(name)
