"""A small, seeded version of the error-rate benchmark."""

import pytest
from scipy import stats

from benchmarks.error_rates import ALPHA, CASES, Case


@pytest.mark.parametrize("name", ["freedman-lane+missing", "smith+families", "tfce+missing", "wild+families"])
def test_the_error_rate_is_nominal(name):
    low, high = stats.binom.interval(0.999, 150, ALPHA)
    assert max(low, 1) <= CASES[name].rejections(150, seed=0) <= high


@pytest.mark.parametrize("data", [{"families": True}, {"unequal": True}])
def test_the_simulated_studies_fool_free_permutation(data):
    assert Case(**data).rejections(100, seed=0) > stats.binom.interval(0.999, 100, ALPHA)[1]
