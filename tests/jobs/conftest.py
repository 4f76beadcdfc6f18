import logging

import pytest

from tests.jobs.study import Study


@pytest.fixture
def study(tmp_path, caplog):
    caplog.set_level(logging.INFO, "distglm")
    return Study(tmp_path)
