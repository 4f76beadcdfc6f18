"""A small, seeded version of the error-rate benchmark."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration.permutation import Study


def rejections(study, count):
    return study(np.random.default_rng(0), count, 0, None)[0].sum()


@pytest.mark.parametrize(
    "study",
    [
        Study(missing=True),
        Study({"method": "smith", "blocks": "family", "exchange": "both"}, families=True),
        Study({"statistic": "tfce"}, missing=True),
        Study({"method": "wild", "blocks": "family"}, families=True),
    ],
)
def test_the_error_rate_is_nominal(study):
    low, high = stats.binom.interval(0.999, 150, 0.05)
    assert max(low, 1) <= rejections(study, 150) <= high


@pytest.mark.parametrize("data", [{"families": True}, {"unequal": True}])
def test_the_simulated_studies_fool_free_permutation(data):
    assert rejections(Study(**data), 100) > stats.binom.interval(0.999, 100, 0.05)[1]
