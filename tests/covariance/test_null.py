import numpy as np
import pytest

from benchmarks import covariance


@pytest.mark.parametrize(
    ("simulate", "errors"),
    [
        (covariance.unequal_groups, "ReML(groups=g)"),
        (covariance.correlated_visits, "ReML(by=id)"),
        (covariance.serial_visits, "AR(1, by=id)"),
        (covariance.scans, "AR(1)"),
    ],
)
def test_a_true_null_is_rejected_at_the_nominal_rate(simulate, errors):
    case = simulate(np.random.default_rng(0), 30, 10_000)
    assert covariance.rejections(case, "independent")[0] > 3
    common, rare = covariance.rejections(case, errors)
    assert 0.85 < common < 1.15
    assert rare < 2.2  # ten rejections are expected
