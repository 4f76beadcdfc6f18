"""Against dense REML and the classical tests, with invariants, failures and refusals."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.stats.oneway import anova_oneway

import distglm as dg
from benchmarks.calibration import studies
from benchmarks.calibration.rates import Case
from distglm.kernels.status import Status
from tests.support import small_blocks

NESTED = "y ~ time + x + (1 | site/family) + (1 + time | subject)"
MODELS = [("y ~ time + x + (1 | subject)", None), (NESTED, None), ("y ~ time + x", "Welch(site)")]


def study(n_outcomes=4, seed=0, missing=0.1):
    rng = np.random.default_rng(seed)
    subject = rng.permutation(np.repeat(np.arange(36), rng.integers(2, 6, 36)))
    time, family, site = rng.uniform(0, 3, subject.size), subject // 2, subject // 6

    def effect(codes):
        return rng.standard_normal((codes.max() + 1, n_outcomes))[codes]

    y = effect(np.arange(subject.size)) + effect(subject) + effect(subject) * time[:, None]
    y += 2 * effect(family) + 3 * effect(site)
    y[rng.random(y.shape) < missing] = np.nan
    columns = {
        "subject": subject,
        "family": family % 3,
        "site": site,
        "time": time,
        "x": rng.random(time.size),
    }
    return xr.Dataset({"y": (("obs", "v"), y), **{name: ("obs", each) for name, each in columns.items()}})


def dense(frame, parts, start):
    """The REML variances of V = sum(v * part), and the coefficient of time with its error and df."""
    x, y = np.column_stack([np.ones(len(frame)), frame.time, frame.x]), frame.y.to_numpy()

    def pieces(v):
        inverse = np.linalg.inv(np.tensordot(v, parts, 1))
        cov = np.linalg.inv(x.T @ inverse @ x)
        return inverse - inverse @ x @ cov @ x.T @ inverse, cov, cov @ x.T @ inverse

    def score(v):
        p = pieces(v)[0]
        return np.array([np.sum(p * part) - y @ p @ part @ p @ y for part in parts])

    v = optimize.root(score, start, tol=1e-12).x
    p, cov, hat = pieces(v)
    hessian = [[2 * y @ p @ a @ p @ b @ p @ y - np.trace(p @ a @ p @ b) for a in parts] for b in parts]
    slope = np.array([hat[1] @ part @ hat[1] for part in parts])
    return v, hat[1] @ y, cov[1, 1] ** 0.5, cov[1, 1] ** 2 / (slope @ np.linalg.solve(hessian, slope))


@pytest.mark.parametrize(
    ("formula", "errors"),
    [*MODELS, ("y ~ time + x + (time || subject)", None), ("y ~ time + x + (0 + time | site)", None)],
)
def test_against_dense_reml(formula, errors):
    ds = study(8)
    fit = dg.fit(formula, ds, errors=errors)
    test, components = fit.test("time"), fit.variance_components
    interior = np.flatnonzero(~components.boundary)
    assert interior.size and not test.status.any()
    for j in interior[:3]:
        frame, found = ds.isel(v=j).to_dataframe().dropna(), components.isel(v=j)
        frame = frame.assign(**{"site:family": 3 * frame.site + frame.family, "Intercept": 1.0})

        def part(label, frame=frame):
            if errors or label == "Residual":
                return np.diag(1.0 * (frame.site == int(label))) if errors else np.eye(len(frame))
            group, names = label.split(": ")
            first, second = frame[names.split(", ")[0]], frame[names.split(", ")[-1]]
            product = np.equal.outer(*[frame[group].to_numpy()] * 2) * np.outer(first, second)
            return product + product.T if ", " in names else product

        values = pd.concat([found[name].to_series() for name in ("variance", "covariance") if name in found])
        v, *expected = dense(
            frame, np.array([part(label) for label in values.index]), 1.02 * values.to_numpy()
        )
        assert_allclose(values, v, rtol=1e-4, atol=1e-5)
        assert_allclose([test.effect[j], test.se[j], test.df[j]], expected, rtol=1e-4)


def test_welch_is_the_classical_test():
    ds = study(5)
    three = ds.isel(obs=ds.site.values < 3)
    result = dg.fit("y ~ C(site)", three, errors=dg.Welch("site")).test("C(site)")
    for j in range(5):
        frame = three.isel(v=j).to_dataframe().dropna()
        expected = anova_oneway(frame.y, frame.site, use_var="unequal")
        assert_allclose(
            [result.stat[j], result.df[j], result.p[j]], [expected.statistic, expected.df[1], expected.pvalue]
        )
    two = ds.isel(obs=ds.site.values < 2)
    result = dg.fit("y ~ site", two, errors=dg.Welch("site")).test("site")
    groups = (two.y.values[two.site.values == k] for k in (1, 0))
    expected = stats.ttest_ind(*groups, equal_var=False, nan_policy="omit")
    assert_allclose([result.stat, result.df], [expected.statistic, expected.df], rtol=1e-10)


def test_a_constant_group_leaves_only_the_tests_that_others_inform():
    frame = pd.DataFrame({"g": list("aaaabbbbb"), "y": [2.0, 2, 2, 2, 1, 5, 3, 8, 4]})
    fit = dg.fit("y ~ g", frame, errors=dg.Welch("g"))
    assert_allclose(
        [fit.test("g").stat, fit.test("g").df], [stats.ttest_1samp(frame.y[4:], 2).statistic, 4], 1e-5
    )
    assert fit.variance_components.boundary and fit.test("Intercept").status == Status.NOT_ESTIMABLE


@pytest.mark.parametrize(("formula", "errors"), MODELS)
def test_order_units_and_chunks_do_not_matter(formula, errors, tmp_path):
    ds = study(12)
    expected = dg.fit(formula, ds, errors=errors).test("time")
    other = ds.assign(y=1e6 + 1e3 * ds.y, time=2000 + ds.time / 10).isel(obs=slice(None, None, -1))
    with small_blocks():
        fit = dg.fit(formula, other.chunk(obs=10, v=5), errors=errors)
    dg.save(fit, tmp_path / "fit.zarr")
    loaded = dg.load(tmp_path / "fit.zarr", data=other)
    assert_allclose(loaded.test("time")[["stat", "df"]].to_array(), expected[["stat", "df"]].to_array(), 1e-4)
    xr.testing.assert_allclose(loaded.variance_components, fit.variance_components)
    marginal = loaded.coef[0] + loaded.coef[1] * other.time + loaded.coef[2] * other.x
    assert_allclose(loaded.residuals, other.y - marginal, atol=1e-4)


def test_on_a_cluster(client):
    ds = study(6)
    found = dg.fit(MODELS[0][0], ds.chunk(v=2)).test("time, x").p
    assert_allclose(found[3], dg.fit(MODELS[0][0], ds.isel(v=3)).test("time, x").p)


@pytest.mark.parametrize("effects", ["(1 | subject)", "(1 | site/subject)"])
def test_a_boundary_fit_is_least_squares(effects):
    ds = study(1, missing=0).isel(v=0)
    frame = ds.to_dataframe()
    frame["y"] -= frame.groupby("subject").y.transform("mean")
    fit, plain = dg.fit(f"y ~ x + {effects}", frame), dg.fit("y ~ x", frame).test("x")
    assert fit.status == 0 and fit.variance_components.boundary and not fit.variance_components.icc.any()
    assert_allclose([fit.test("x").stat, fit.test("x").df], [plain.stat, plain.df], 1e-6)


@pytest.mark.parametrize("effects", ["(1 | subject)", "(1 + time | subject)"])
def test_outcomes_without_a_result_say_why(effects):
    ds = study(8, missing=0)
    y, subject = ds.y.values, ds.subject.values
    ds["late"] = ("obs", 1.0 * (subject >= 30))
    y[:, 0], y[:, 1], y[0, 2], y[:, 3] = np.nan, 3.0, np.inf, np.sin(subject)
    y[pd.Series(subject).duplicated(), 4] = np.nan
    y[subject >= 30, 5] = np.nan
    fit = dg.fit(f"y ~ late + time + {effects}", ds, mask=ds.v < 7)
    failures = [Status.NO_DATA, Status.CONSTANT, Status.INFINITE, Status.ZERO_SCALE, Status.NO_RESIDUAL_DF]
    assert fit.status.values.tolist() == [*failures, Status.NOT_ESTIMABLE, Status.OK, Status.MASKED]
    tested = [False] * 5 + [True, True, False]
    assert fit.test("time").p.notnull().values.tolist() == tested
    assert fit.variance_components.variance.notnull().any("component").values.tolist() == tested
    alone = dg.fit(f"y ~ time + {effects}", ds.isel(v=5, obs=subject < 30)).test("time")
    assert_allclose([fit.test("time").stat[5], fit.test("time").df[5]], [alone.stat, alone.df], 1e-5)
    assert fit.test("late").status[5] == Status.NOT_ESTIMABLE


@pytest.mark.parametrize(
    ("formula", "errors", "message"),
    [
        ("y ~ x + (1 | site) + (1 | family)", None, "crossed"),
        ("y ~ x + (1 | row)", None, "can't be told"),
        ("y ~ C(site) + (1 | site)", None, "can't be told"),
        ("y ~ x + (1 | subject) + (1 | site:subject)", None, "can't be told"),
        ("y ~ x + (1 + half | subject)", None, "can't be told"),
        ("y ~ x + (1 | one)", None, "two groups"),
        ("y ~ x + (one | subject)", None, "collinear"),
        ("y ~ x + (C(family) || site)", None, "is a factor"),
        ("y ~ x + (1 | site + family)", None, "Can't read"),
        ("y ~ x + (1 | subjct)", None, "subject"),
        ("y ~ x", "Welch(one)", "2 to 100 groups"),
        ("y ~ first", "Welch(first)", "exactly"),
    ],
)
def test_refusals(formula, errors, message):
    frame = study(1).isel(v=0).to_dataframe()
    frame = frame.assign(row=range(len(frame)), one=1, half=frame.subject % 2, first=1 * (frame.index == 0))
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit(formula, frame, errors=errors)


def test_an_effect_of_site_does_not_excuse_repeated_subjects():
    ds = study().assign_attrs(subject_id="subject")
    with pytest.raises(dg.DistGLMError, match="repeats"):
        dg.fit("y ~ x + (1 | site)", ds)
    assert not dg.fit("y ~ x + (1 | site/subject)", ds).status.any()


def null_ratios(design, formula, count, errors=None):
    return Case("", studies.outcomes(design, studies.tested(formula, errors=errors))).measure(count).ratios


@pytest.mark.parametrize(
    ("design", "effects", "errors"),
    [
        (studies.groups((30, 60), (3, 1)), "z", "Welch(g)"),
        (studies.visits(60, "intercept"), "time + (1 | id)", None),
        (studies.visits(60, "slope"), "time + (time | id)", None),
        (studies.visits(120, "nested"), "time + (1 | family/id)", None),
    ],
)
def test_null_rejections(design, effects, errors):
    assert 0.7 < null_ratios(design, f"y ~ x + {effects}", 4000, errors)[0] < 1.3
    assert null_ratios(design, "y ~ x", 4000)[0] > 2


@pytest.mark.parametrize(
    ("kind", "effects", "count"), [("intercept", "1", 100_000), ("slope", "time", 20_000)]
)
def test_ten_subjects_are_not_liberal(kind, effects, count):
    common, rare, _ = null_ratios(studies.visits(10, kind), f"y ~ x + time + ({effects} | id)", count)
    assert 0.8 < common < 1.2 and rare < 1.3


@pytest.mark.parametrize("slope", [False, True])
def test_the_guard_follows_from_the_expected_information(slope):
    """The inflation is Kenward and Roger's, half of it as observed. Singular fits take their df from it too."""
    ds = studies.simulate(studies.visits(8, "intercept"), np.random.default_rng(1), np.zeros(60), "missing")
    ds["y"] += 2 * ds.z - 0.7 * ds.y.groupby(ds.id).mean().sel(id=ds.id).drop_vars("id")
    fit = dg.fit(f"y ~ z + time + ({'time' if slope else 1} | id)", ds)
    result, components, changed = fit.test("z"), fit.variance_components, 0
    assert components.boundary.any()
    for j in np.flatnonzero(result.status == 0):
        frame, own = ds.isel(v=j).to_dataframe().dropna(), components.isel(v=j)
        x, y, t = (
            np.column_stack([frame.z, frame.time, np.ones(len(frame))]),
            frame.y.values,
            frame.time.values,
        )
        same = 1.0 * np.equal.outer(frame.id.values, frame.id.values)
        parts = np.array([same, same * np.outer(t, t), np.eye(len(y)), same * np.add.outer(t, t)])
        parts, values = (parts, [*own.variance, *own.covariance]) if slope else (parts[::2], own.variance)
        v = np.tensordot(np.array(values), parts, 1)
        inverse = np.linalg.inv(v)
        hat = np.linalg.solve(x.T @ inverse @ x, x.T @ inverse)
        p, variance = inverse - inverse @ x @ hat, hat[0] @ v @ hat[0]
        spread = 2 * np.linalg.inv(np.einsum("aij,bji->ab", p @ parts, p @ parts))
        moves, slopes = hat[0] @ parts @ p, hat[0] @ parts @ hat[0]
        added = np.sum(spread * (moves @ (v + np.outer(y, y)) @ moves.T)) / variance
        df = min(
            result.df[j], max(2 * variance**2 / (slopes @ spread @ slopes), 1) if own.boundary else np.inf
        )
        usual = 2 * stats.t.sf(abs(result.stat[j]), result.df[j])
        guard = 2 * stats.t.sf(abs(result.stat[j]) / np.sqrt(1 + max(added - 0.002, 0)), df) / 1.05
        assert_allclose(result.mlog10p[j], -np.log10(max(usual, guard)), rtol=0.03)
        changed += guard > 2 * usual
    assert changed > 10
