import pytest

from benchmarks.calibration import studies
from benchmarks.calibration.rates import Case


def ratios(design, errors, count=10_000, formula="y ~ x"):
    return Case("", studies.outcomes(design, studies.tested(formula, errors=errors))).measure(count).ratios


@pytest.mark.parametrize(
    ("design", "errors"),
    [
        (studies.groups((30, 90), (3, 1)), "ReML(groups=g)"),
        (studies.clustered([3] * 60, 0.6), "ReML(by=id)"),
        (studies.series(4, 0.6, "runs", 60), "AR(1, by=id)"),
        (studies.series(120, 0.4, "blocks"), "AR(1)"),
    ],
)
def test_a_true_null_is_rejected_at_the_nominal_rate(design, errors):
    assert ratios(design, "independent")[0] > 3
    common, rare, _ = ratios(design, errors)
    assert 0.85 < common < 1.15
    assert rare < 2.2  # ten rejections are expected


@pytest.mark.parametrize(("kind", "order"), [("white", 1), ("blocks", 2)])
def test_short_series_are_not_liberal(kind, order):
    common, rare, _ = ratios(studies.series(32, 0.4, kind), f"AR({order})", 40_000, "y ~ x + t")
    assert 0.7 < common < 1.1
    assert rare < 1.4
