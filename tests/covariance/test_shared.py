import json
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse, stats

import distglm as dg
from tests.covariance import dense
from tests.support import analyses, assert_same, in_our_order


def visits(count=4, n_subjects=16, missing=0.08, seed=0):
    """Three simulated visits in shuffled rows. The first outcome is complete."""
    rng = np.random.default_rng(seed)
    subject, visit = np.divmod(rng.permutation(3 * n_subjects), 3)
    y = rng.standard_normal((subject.size, count)) + rng.standard_normal((n_subjects, count))[subject]
    y *= (1 + subject % 2)[:, None] * rng.uniform(1, 50, count)
    y[:, 1:][rng.random((subject.size, count - 1)) < missing] = np.nan
    return dense.dataset(y, x=rng.standard_normal(subject.size), id=subject, visit=visit, g=subject % 2)


def models_of(options):
    by, groups = options.get("group"), options.get("variance_by")
    if options["correlation"] == "ar1":
        return [dg.AR(1, by=by), dg.AR(1, by=by, pooled=True)]
    if options["correlation"] == "ar1_known":
        return [dg.Covariance(ar=options["rho"], by=by)]
    return [dg.ReML(by=by, groups=groups)]


@pytest.mark.parametrize("case", ["orthodont", "ovary"])
def test_nlme(reference, case):
    for data, analysis in analyses(reference, case, "gls_reml"):
        for errors in models_of(analysis["options"]):
            fit = dg.fit(analysis["formula"].replace("pi", str(np.pi)), data, errors=errors)
            for name in ("coef", "se"):
                expected = analysis["values"][name]
                expected = in_our_order(expected, fit) if case == "orthodont" else list(expected.values())
                assert_allclose(getattr(fit, name), expected, rtol=analysis["rtol"])


@pytest.mark.parametrize("name", ["two_groups", "repeated", "repeated_subjects", "serial"])
def test_spm(reference, name):
    folder = reference / "images/spm_reml"
    arrays = np.load(folder / "expected.npz")
    saved = {key.removeprefix(f"{name}_"): arrays[key] for key in arrays}
    listed = json.loads((folder / "expected.json").read_text())["analyses"]
    values = next(each["values"] for each in listed if each["name"] == name)
    x, q, contrast = saved["X"], saved["Q"], np.squeeze(saved["contrast"])
    h = np.array(values.get("h_converged", values["h"]))
    v = np.tensordot(values["h"], q, 1)

    model = dense.with_design(saved["Y"], x)
    assert_allclose(dg.fit(*model, errors=dg.Covariance(v)).test(contrast).stat, saved["gls_stat"], rtol=1e-7)
    ordinary = dg.fit(*model, errors=dg.Covariance(v, whiten=False)).test(contrast)
    assert_allclose(ordinary.df, values["ols_df"][1], rtol=1e-8)
    if values["statistic"] == "t":
        assert_allclose(ordinary.stat, saved["ols_stat"], rtol=1e-7)

    # Outcomes whose products add up to YY, and whose whitened variances are equal at SPM's answer.
    forming = np.eye(len(x)) - x @ np.linalg.pinv(x)
    sizes, axes = np.linalg.eigh(saved["YY"])
    y = axes * np.sqrt(np.maximum(sizes, 0))
    precision = np.linalg.pinv(forming @ np.tensordot(h, q, 1) @ forming, 1e-10)
    y = y @ np.linalg.eigh(y.T @ precision @ y)[1] @ linalg.hadamard(128)[: len(x)]
    found = dg.fit(*dense.with_design(y, x), errors=dg.ReML(list(q))).variance_components.weight.values
    if values["h_identifiable"]:
        assert_allclose(found / found.sum(), h / h.sum(), rtol=2e-5)
    else:
        ours, theirs = (forming @ np.tensordot(each, q, 1) @ forming for each in (found, h))
        assert_allclose(ours / np.trace(ours) * len(x), theirs / np.trace(theirs) * len(x), atol=1e-3)


def test_haxby_with_a_known_correlation(reference):
    saved = np.load(reference / "images/haxby_slice/expected.npz")
    y = nib.load(reference / "images/haxby_slice/run-01_bold.nii.gz").get_fdata()[saved["mask"]].T
    fit = dg.fit(*dense.with_design(y, saved["run1_ols_design"]), errors="Covariance(ar=0.3)")
    assert_allclose(fit.test("x4 - x3").stat, saved["run1_gls_t"], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("kind", ["dense", "sparse", "text"])
def test_known_covariance_with_gaps(kind):
    ds = visits()
    ds = ds.assign(w=1.0 + ds.g, x=ds.x.where(np.arange(48) != 4))
    v = (0.6 * np.eye(48) + 0.4 * (ds.id.values[:, None] == ds.id.values)) * np.sqrt(np.outer(ds.w, ds.w))
    options = {"correlation": 0.4, "by": "id", "variances": "w"}
    options = options if kind == "text" else {"matrix": v if kind == "dense" else sparse.coo_array(v)}
    whitened, ordinary = (
        dg.fit("y ~ x", ds, errors=dg.Covariance(**options, whiten=w)).test("x") for w in (True, False)
    )
    for j, y in enumerate(ds.y.values.T):
        seen = ~np.isnan(y + ds.x.values)
        x, y, own = np.column_stack([np.ones(48), ds.x])[seen], y[seen], v[np.ix_(seen, seen)]
        assert_allclose(
            [whitened.stat[j], whitened.df[j]], [dense.t_of(x, y, own, 1), len(y) - 2], rtol=1e-10
        )
        inverse = np.linalg.pinv(x)
        forming = np.eye(len(y)) - x @ inverse
        rv = forming @ own
        se = np.sqrt(inverse[1] @ own @ inverse[1] * (y @ forming @ y) / np.trace(rv))
        assert_allclose(
            [ordinary.se[j], ordinary.df[j]], [se, np.trace(rv) ** 2 / np.trace(rv @ rv)], rtol=1e-10
        )


def test_pooling_with_gaps_matches_dense_reml():
    ds = visits()
    fit = dg.fit("y ~ x", ds, errors="ReML(by=id, groups=g)")
    x, same = np.column_stack([np.ones(48), ds.x]), ds.id.values[:, None] == ds.id.values

    def covariance(point):
        scale = np.exp(point[1] * ds.g.values / 2)
        return (np.eye(48) + point[0] * same) * np.outer(scale, scale)

    found = dense.reml(x, ds.y.values.T, covariance, [1.0, 1.0])
    parameters = fit.variance_components
    assert_allclose(parameters.weight[1] / parameters.weight[0], found[0], rtol=2e-5)
    assert_allclose(parameters.variance_ratio.sel(variance_group="1"), np.exp(found[1]), rtol=2e-5)
    assert_allclose(
        fit.test("x").stat, [dense.t_of(x, y, covariance(found), 1) for y in ds.y.values.T], atol=2e-5
    )


def test_one_outcome_gives_welchs_and_the_paired_test():
    one = visits(n_subjects=15).isel(v=0).sortby(["id", "visit"])
    result = dg.fit("y ~ g", one, errors=dg.ReML(groups="g")).test("g")
    welch = stats.ttest_ind(one.y[one.g == 1], one.y[one.g == 0], equal_var=False)
    assert_allclose([result.stat, result.df], [welch.statistic, welch.df], rtol=1e-5)
    paired = stats.ttest_rel(one.y[one.visit == 2], one.y[one.visit == 0])
    for formula in ("y ~ C(visit)", "y ~ C(visit) + C(id)"):
        fit = dg.fit(formula, one, errors=dg.ReML(by="id", time="visit"))
        result = fit.test("C(visit)[T.2]")
        assert_allclose([result.stat, result.df], [paired.statistic, 14], rtol=1e-5)
    # Beside a mean for each subject, the data say nothing about the variance between subjects.
    assert np.isnan(fit.test("Intercept").p)


@pytest.mark.parametrize(
    "errors",
    [
        "ReML(by=id, time=visit)",
        "ReML(by=id, time=visit, structure=serial, groups=g)",
        "ReML(groups=g, whiten=False)",
        "Covariance(ar=-0.4, by=id, time=visit)",
    ],
)
def test_order_units_chunks_and_saving_change_nothing(errors, tmp_path):
    ds = visits(12, missing=0.02)
    expected = dg.fit("y ~ x + g", ds, errors=errors)
    other = (
        ds.drop_vars("y").assign(y=ds.y.pad(v=(0, 2), constant_values=0.0)).isel(obs=slice(None, None, -1))
    )
    other = other.assign(y=other.y * 10.0 ** np.arange(-7, 7)).chunk(obs=20, v=5)
    dg.save(dg.fit("y ~ x + g", other, errors=errors), tmp_path / "fit.zarr")
    loaded = dg.load(tmp_path / "fit.zarr")
    for h in ("x", "x, g"):
        assert_same(loaded.test(h)[["stat", "df"]].isel(v=slice(12)), expected.test(h)[["stat", "df"]], 1e-6)
    assert_same(*(each.variance_components.drop_dims("v") for each in (loaded, expected)), 1e-6)


@pytest.mark.parametrize("make", [lambda v: dg.ReML({"a": v, "b": v**2}), dg.Covariance])
def test_given_matrices_are_not_needed_after_saving(make, tmp_path):
    ds = visits(6)
    fit = dg.fit("y ~ x", ds, errors=make(1.0 + ds.g.values))
    dg.save(fit, tmp_path / "fit.zarr")
    assert_same(dg.load(tmp_path / "fit.zarr").test("x"), fit.test("x"))


@pytest.mark.parametrize("errors", ["ReML(groups=g)", "AR(1, by=id, time=visit)"])
def test_a_cluster_gives_the_same(errors, request):
    ds = visits(6).chunk(v=2)
    expected = dg.fit("y ~ x", ds, errors=errors).test("x")
    request.getfixturevalue("client")
    assert_same(dg.fit("y ~ x", ds, errors=errors).test("x"), expected)


def test_a_lost_column_costs_only_its_own_contrast():
    ds = visits()
    ds.y[0] = np.nan
    ds["spike"] = ("obs", 1.0 * (np.arange(48) == 0))
    for errors in ("ReML(by=id)", "ReML(by=id, whiten=False)"):
        assert_same(
            *(dg.fit(formula, ds, errors=errors).test("x") for formula in ("y ~ x", "y ~ x + spike")), 1e-6
        )


def test_a_component_that_the_design_absorbs_changes_nothing():
    ds = visits()
    expected = dg.fit("y ~ x + C(id)", ds).test("x")
    assert_same(dg.fit("y ~ x + C(id)", ds, errors="ReML(by=id)").test("x"), expected, 1e-7)


def test_a_known_autoregression_equals_its_matrix():
    ds = visits().assign(one=("obs", np.ones(48)))
    matrix = dense.ar_correlation([-0.7], ds.visit.values, ds.id.values)
    expected = dg.fit("y ~ x", ds, errors=dg.Covariance(matrix)).test("x")
    for variances in (None, "one"):
        errors = dg.Covariance(ar=-0.7, by="id", time="visit", variances=variances)
        assert_same(dg.fit("y ~ x", ds, errors=errors).test("x"), expected)


def test_blocks_need_no_square_matrix():
    dg.fit("y ~ x", visits(2), errors="ReML(by=id)")
    ds = visits(2, n_subjects=20_000)
    tracemalloc.start()
    weight = dg.fit("y ~ x", ds, errors="ReML(by=id, groups=g)").variance_components.weight
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    assert_allclose(weight[1] / weight[0], 1, rtol=0.05)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        (lambda: dg.Covariance(np.ones((48, 48))), "positive definite"),
        (lambda: dg.Covariance(np.eye(47)), "47 rows"),
        (lambda: dg.Covariance(np.tri(48)), "symmetric"),
        (lambda: "Covariance(site)", "matrix of numbers"),
        (lambda: "Covariance(ar=1)", "between"),
        (lambda: "Covariance(correlation=0.2)", "needs by"),
        (lambda: "Covariance(variances=x)", "positive"),
        (lambda: "ReML()", "needs"),
        (lambda: "ReML(g)", "keyword"),
        (lambda: "ReML(by=id, time=g)", "repeats"),
        (lambda: "ReML(by=id, time=x)", "parameters"),
        (lambda: "ReML(by=id, structure=compund)", "compound"),
    ],
)
def test_refusals(errors, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit("y ~ x", visits(), errors=errors())
