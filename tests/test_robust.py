import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import distglm as dg
from distglm.kernels import median, selection
from distglm.kernels.status import Status
from tests.support import assert_same, cohort, small_blocks

NORMS = {"bisquare": sm.robust.norms.TukeyBiweight(), "huber": sm.robust.norms.HuberT()}


@pytest.fixture(params=["panel", "rows"])
def schedule(request):
    with small_blocks("128 MiB" if request.param == "panel" else "2 KiB"):
        yield


def contaminated(n=40, size=3, missing=0.1):
    ds = cohort(n, (size,), missing=missing)
    ds["y"][:3] += 8
    return ds


def plain_irls(x, y, norm):
    """The default estimator, written straight from its definition."""
    n, p = x.shape
    h = np.diag(x @ np.linalg.pinv(x))
    w = np.ones(n)
    for _ in range(500):
        coef = np.linalg.solve(x.T * w @ x, x.T * w @ y)
        adjusted = (y - x @ coef) / np.sqrt(np.where(h < 1 - 1e-9, 1 - h, np.inf))
        scale = np.median(np.sort(abs(adjusted))[p - 1 :]) / stats.norm.ppf(0.75)
        w, before = norm.weights(adjusted / scale), w
        if abs(w - before).max() < 1e-11:
            break
    slope = norm.psi_deriv(adjusted / scale)
    k = 1 + p / n * slope.var() / slope.mean() ** 2
    variance = (
        k**2 * ((1 - h) * (scale * norm.psi(adjusted / scale)) ** 2).sum() / (n - p) / slope.mean() ** 2
    )
    return coef, np.sqrt(np.diag(variance * w.mean() * np.linalg.inv(x.T * w @ x))), scale, w


@pytest.mark.parametrize("psi", NORMS)
@pytest.mark.parametrize("leverage", [False, True])
@pytest.mark.parametrize(("n", "budget"), [(40, "128 MiB"), (300, "128 MiB"), (120, "8 KiB")])
def test_against_plain_implementations(psi, leverage, n, budget):
    ds = contaminated(n)
    with small_blocks(budget):
        fit = dg.fit("y ~ age + sex", ds, weights="w", robust=dg.Robust(psi, leverage))
        weights, mean_weight = fit.weights.compute(), fit.mean_weight.compute()
    root = np.sqrt(ds.w.values)
    for j in range(3):
        seen = ds.y[:, j].notnull().values
        x, y = (
            (np.column_stack([np.ones(n), ds.age, ds.sex == "M"]) * root[:, None])[seen],
            (ds.y.values[:, j] * root)[seen],
        )
        if leverage:
            expected = plain_irls(x, y, NORMS[psi])
        else:
            theirs = sm.RLM(y, x, NORMS[psi]).fit(tol=1e-12, conv="coefs", maxiter=500)
            expected = theirs.params, theirs.bse, theirs.scale, theirs.weights
        for ours, value in zip(
            (fit.coef[:, j], fit.se[:, j], fit.sigma[j], weights[seen, j]), expected, strict=True
        ):
            assert_allclose(ours, value, rtol=1e-6, atol=1e-8)
    assert_same(mean_weight, weights.mean("u"), rtol=1e-6)


@pytest.mark.parametrize("psi", NORMS)
@pytest.mark.parametrize("outlier", [0, 30])
def test_an_exact_line_stops_and_is_flagged(psi, outlier, schedule):
    x = np.arange(8.0)
    fit = dg.fit("y ~ x", pd.DataFrame({"x": x, "y": 2 * x + outlier * (x == 3)}), robust=psi)
    assert_allclose(fit.coef, [0, 2], atol=1e-9)
    assert (fit.status, fit.sigma) == (Status.ZERO_SCALE, 0)
    assert fit.test("x").p.isnull()
    assert fit.weights.values.tolist() == [1, 1, 1, not outlier, 1, 1, 1, 1]


def test_a_fill_value_in_the_first_row_is_only_an_outlier(schedule):
    ds = cohort(30, (1,))
    fits = [
        dg.fit("y ~ age", ds.assign(y=ds.y.where(ds.obs > 0, value)), robust="bisquare")
        for value in (1e3, 1e20)
    ]
    assert_same(fits[0].coef, fits[1].coef, rtol=1e-6)


def test_rows_of_full_leverage_and_lost_groups(schedule):
    ds = contaminated(30, 2, missing=0)
    ds["site"][0] = "alone"
    ds["y"][ds.site == "B", 1] = np.nan
    fit = dg.fit("y ~ age + site", ds, robust=dg.Robust(calibrate=False))
    assert fit.weights[0].values.tolist() == [1, 1]
    assert fit.test("site").status.values.tolist() == [0, Status.NOT_ESTIMABLE]
    alone = dg.fit("y ~ age + site", ds.isel(u=1, obs=ds.site != "B"), robust=dg.Robust(calibrate=False))
    assert_same(fit.test("age").isel(u=1), alone.test("age"), rtol=1e-6)


def test_no_convergence_gives_a_status_and_no_test(schedule):
    fit = dg.fit("y ~ age", contaminated(), robust=dg.Robust(max_iter=2))
    assert (fit.status == Status.NOT_CONVERGED).all()
    assert fit.test("age").p.isnull().all()


def test_a_bad_scan_has_the_lowest_mean_weight():
    ds = cohort(30, (200,), missing=0.1).assign_coords(obs=[f"s{k}" for k in range(30)])
    ds["y"][11] += np.random.default_rng(1).normal(0, 8, 200)
    fit = dg.fit("y ~ age", ds, robust="bisquare")
    assert fit.mean_weight.idxmin() == "s11"
    assert "s11 (0." in fit.summary()


def nulls(n, size, missing=0.0):
    rng = np.random.default_rng(7)
    y = rng.standard_normal((n, size))
    y[rng.random(y.shape) < missing] = np.nan
    return xr.Dataset(
        {"y": (("obs", "u"), y), "x": ("obs", rng.standard_normal(n)), "few": ("obs", np.arange(n) < 3)}
    )


def test_an_outlier_far_out_on_both_axes():
    ds = nulls(51, 4000)
    ds["x"][0], ds["y"][0] = 10, 10
    assert (dg.fit("y ~ x", ds).test("x").p < 0.05).mean() > 0.95
    nominal, calibrated = (
        (dg.fit("y ~ x", ds, robust=dg.Robust(calibrate=calibrate)).test("x").p < 0.05).mean()
        for calibrate in (False, True)
    )
    assert 0.035 < nominal < 0.065
    # Calibration allows for the chance that the far point is genuine, so it errs on the safe side here.
    assert 0.6 * nominal < calibrated <= nominal


@pytest.mark.parametrize(
    ("n", "h", "missing"), [(12, "x", 0), (30, "few", 0), (12, "x, few", 0), (20, "few", 0.2)]
)
def test_p_values_are_calibrated(n, h, missing):
    """python -m benchmarks.calibration goes on to .0001."""
    result = (
        dg.fit("y ~ x + few", nulls(n, 150_000, missing), robust="bisquare").test(h).dropna("u", subset=["p"])
    )
    assert result.sizes["u"] > 140_000
    for alpha in (0.05, 0.001):
        assert 0.7 < (result.p < alpha).mean() / alpha < 1.3
    if "ci_low" in result:
        assert ((result.ci_low > 0) | (result.ci_high < 0)).equals(result.p < 0.05)


def test_the_calibrated_far_tail_is_smooth():
    ds = nulls(12, 1)
    slopes = xr.DataArray(np.geomspace(1, 1e6, 200), dims="slope")
    result = dg.fit("y ~ x", ds.assign(y=ds.y + slopes * ds.x), robust="bisquare").test("x")
    steps = np.diff(result.mlog10p.values.ravel())
    assert (steps > 0).all()
    assert np.abs(np.diff(steps)).max() < 0.1


def test_a_small_group_is_calibrated_in_a_large_sample():
    def shrinkage(n):
        ds = nulls(n, 1)
        fit = dg.fit("y ~ x + few", ds.assign(y=ds.y + 2.5 * ds.few + 0.1 * ds.x), robust="bisquare")
        return [float((r := fit.test(h)).z[0] / r.stat[0]) for h in ("few", "x")]

    (few, bulk), (few_sampled, _) = shrinkage(1100), shrinkage(20_000)
    assert few < 0.99 < bulk
    assert few_sampled < 0.99


@pytest.mark.parametrize("seed", range(4))
def test_order_statistics_are_exact(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(2, 30_000).round(3 * seed)
    blocks, ranks = np.array_split(values, 3), [0, 14_999, 15_000, 29_999]

    def tally(queries):
        return [
            selection.Tally.merge([selection.Tally.of(block, bounds) for block in blocks])
            for _, bounds in queries
        ]

    found = selection.order_statistics([(0, rank) for rank in ranks], tally, {0: selection.around(0.5, 0.6)})
    assert found.tolist() == np.sort(values)[ranks].tolist()
    for n in (1, 2, 13, 14, 500, 501):
        for guess in (0, 1e-9, 0.8, 1e9):
            size = np.abs(values[:n])
            assert median.middle(size, (n - 1) // 2, n // 2, float(guess), np.empty(n)) == np.median(size)
