"""Every shuffle's statistic, against plain refits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.oneway import anova_oneway

import distglm as dg
from distglm.kernels import normal_scores
from tests.resampling import plain
from tests.support import cohort

FORMULA = "y ~ age + sex + site"
TESTED = {"Intercept": [0], "age": [1], "site": [3, 4]}


def design(ds):
    return np.column_stack([np.ones(ds.sizes["obs"]), ds.age, ds.sex == "M", ds.site == "B", ds.site == "C"])


def check(result, null, atol=1e-8):
    uncorrected, single, step_down = plain.p_values(null)
    assert_allclose(result.null_max, np.nanmax(null, axis=1), atol=atol, rtol=atol)
    assert_allclose(result.p_perm, uncorrected, atol=1e-12)
    assert_allclose(result.p_adj, step_down if result.attrs["step_down"] else single, atol=1e-12)


@pytest.mark.parametrize("missing", [0, 0.04])
@pytest.mark.parametrize("method", ["freedman-lane", "smith"])
@pytest.mark.parametrize(
    ("h", "alternative", "shuffle"),
    [
        ("age", "two-sided", None),
        ("age", "less", "both"),
        ("site", "two-sided", None),
        ("Intercept", "greater", None),
    ],
)
def test_p_values_are_those_of_plain_refits(drawn, missing, method, h, alternative, shuffle):
    ds = cohort(24, (9,), missing=missing)
    fit, options = dg.fit(FORMULA, ds), {"alternative": alternative, "method": method, "shuffle": shuffle}
    result = fit.permute(h, 50, **options)
    null = plain.shuffled_statistics(
        design(ds), ds.y.values, TESTED[h], *drawn(result), method == "smith", z=missing > 0
    )
    null = -null if alternative == "less" else abs(null) if (h, alternative) == ("age", "two-sided") else null
    check(result, null)
    check(fit.permute(h, 50, step_down=True, **options), null)
    xr.testing.assert_equal(result[list(fit.test(h))], fit.test(h, alternative))
    assert result.attrs["null_scale"] == ("z" if missing else result.attrs["test"])


@pytest.mark.filterwarnings("ignore:Precision loss")  # SciPy, on groups that are constant
def test_many_tied_and_correlated_outcomes_are_counted_exactly(drawn):
    rng = np.random.default_rng(0)
    x = np.arange(30) % 2
    y = (rng.random((30, 3000)) + 0.3 * rng.random((30, 1)) + 0.1 * x[:, None] > 0.7).astype(np.float32)
    result = dg.fit("y ~ x", xr.Dataset({"y": (("obs", "u"), y), "x": ("obs", x)})).permute(
        "x", 200, step_down=True
    )
    groups = x[drawn(result)[0]] == 1
    check(
        result, np.array([abs(stats.ttest_ind(y[g].astype(float), y[~g].astype(float))[0]) for g in groups])
    )


def test_shuffles_that_lose_a_group_are_not_counted(drawn):
    ds = cohort(18, (4,))
    ds.y[7:, 0] = ds.y[:9, 1] = np.nan
    result = dg.fit(FORMULA, ds).permute("sex", 150)
    null = plain.shuffled_statistics(design(ds), ds.y.values, [2], *drawn(result), z=True)
    assert np.isnan(null).any()
    check(result, abs(null), atol=1e-7)


def test_weights_dropped_rows_and_a_null_value(drawn):
    ds = cohort(25, (5,))
    ds.w[3], ds.age[8] = 0, np.nan
    result = dg.fit(FORMULA, ds, weights="w").permute("age = 0.02", 60)
    kept = ds.drop_isel(obs=[3, 8])
    root, y = np.sqrt(kept.w.values)[:, None], (kept.y - 0.02 * kept.age).values
    check(result, abs(plain.shuffled_statistics(design(kept) * root, y * root, [1], *drawn(result))))


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("h", ["sex", "site"])
def test_variance_groups_give_welch(drawn, h, missing):
    ds = cohort(36, (3,), missing=missing)
    ds["y"] = ds.y * (1 + 2 * (ds[h] == ds[h][0]))
    labels = pd.factorize(ds[h].values, sort=True)[0]

    def welch(x, y, tested):
        samples = [y[(labels == k) & ~np.isnan(y)] for k in range(labels.max() + 1)]
        found = stats.ttest_ind(*samples[::-1], equal_var=False) if h == "sex" else anova_oneway(samples)
        return found.statistic, np.ravel(found.df)[-1]

    result = dg.fit(f"y ~ {h}", ds).permute(h, 30, variance_groups=h)
    x, tested = np.eye(labels.max() + 1)[labels], list(range(1, labels.max() + 1))
    x[:, 0] = 1
    null = plain.shuffled_statistics(x, ds.y.values, tested, *drawn(result), statistic=welch, z=True)
    assert_allclose(result.stat_perm, null[0])
    check(result, abs(null) if h == "sex" else null)


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("h", ["age", "site"])
@pytest.mark.parametrize("blocks", [None, "family"])
def test_wild_bootstrap_shuffles_the_sandwich_statistic(drawn, blocks, h, missing):
    ds = cohort(36, (3,), missing=missing).assign(family=("obs", np.arange(36) // 3))

    def sandwich(x, y, tested):
        seen = ~np.isnan(y)
        groups = ds.family.values[seen]
        model = sm.OLS(y[seen], x[seen])
        found = (
            model.fit(cov_type="cluster", cov_kwds={"groups": groups})
            if blocks
            else model.fit(cov_type="HC3")
        )
        stat = found.tvalues[tested[0]] if h == "age" else found.f_test(np.eye(5)[tested]).fvalue
        return stat, np.unique(groups).size - 1 if blocks else found.df_resid

    result = dg.fit(FORMULA, ds).permute(h, 25, method="wild", blocks=blocks)
    orders, signs = drawn(result)
    assert (signs[:, ::3] == signs[:, 1::3]).all() == bool(blocks)
    null = plain.shuffled_statistics(
        design(ds), ds.y.values, TESTED[h], orders, signs, False, sandwich, missing > 0
    )
    check(result, abs(null) if h == "age" else null)


@pytest.mark.parametrize(
    ("h", "method"), [("age", "freedman-lane"), ("site", "freedman-lane"), ("age", "smith")]
)
def test_robust_fits_are_repeated_for_every_shuffle(drawn, h, method):
    ds = cohort(40, (2,))
    ds.y[0] += 30
    x, norm = design(ds), sm.robust.norms.HuberT()
    fit = dg.fit(FORMULA, ds, robust=dg.Robust("huber", leverage=False, calibrate=False))
    result, nuisance = fit.permute(h, 15, method=method), np.delete(x, TESTED[h], 1)
    designs = [
        np.insert(nuisance, 1, plain.residual(nuisance, x[:, 1])[order], axis=1)
        if method == "smith"
        else x[order]
        for order in drawn(result)[0]
    ]
    null = []
    for y in ds.y.values.T:
        errors = sm.RLM(y, nuisance, norm).fit(tol=1e-12, maxiter=300).resid
        fits = [sm.RLM(errors, each, norm).fit(tol=1e-12, maxiter=300) for each in designs]
        null.append([abs(f.tvalues[1]) if h == "age" else f.f_test(np.eye(5)[3:]).fvalue for f in fits])
    check(result, np.transpose(null), atol=1e-4)


@pytest.mark.parametrize(("q", "joint"), [(1, False), (1, True), (7, True)])
def test_tabulated_z_is_accurate(q, joint):
    rng = np.random.default_rng(0)
    stat = 10 ** rng.uniform(-4, 4, 4000) * (1 if joint else rng.choice([-1, 1], 4000))
    df = rng.choice([1, 2, 9, 300, 100_000], 4000)
    expected = normal_scores.exact_scores(stat, df, q, joint)
    assert_allclose(normal_scores.scores(stat, df, q, joint), expected, rtol=2e-8, atol=2e-8)
