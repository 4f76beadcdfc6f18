"""The analyses that read the data again, each against the plain answers of its case."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from distglm.kernels.shuffles import Shuffles
from tests.combinations import plain
from tests.combinations.checks import close, each_outcome, estimates, t_and_f
from tests.combinations.studies import SHAPE, SIZE, flat
from tests.resampling.plain import as_z
from tests.resampling.test_maps import by_cluster, enhanced


def _each_row(case, found, function, what, scale=None):
    def spread(answer):
        out = np.full(case.used.size, np.nan)
        out[answer.sample.rows] = function(answer)
        return out

    valid = np.isin(np.arange(SIZE), [j for j, each in case.answers.items() if each.sample.df])
    found, expected = flat(found.transpose("obs", ...)), each_outcome(case, spread, case.used.shape)
    close(case, np.where(valid, found, np.nan), np.where(valid, expected, np.nan), what, scale)


def _fitted(answer):
    return answer.sample.z @ answer.coef / answer.sample.root


def residuals(case, data, fit):
    _each_row(case, fit.fitted, _fitted, "fitted")
    _each_row(case, fit.residuals, lambda each: each.sample.y / each.sample.root - _fitted(each), "residuals")
    if "variances" not in case.name:
        own = case.options.get("robust")
        _each_row(case, fit.weights, lambda each: each.weights if own else each.sample.root**2, "weights")


def _studentized(sample):
    rest = np.where(np.diag(sample.maker) > 1e-9, np.diag(sample.maker), np.nan)
    if sample.df < 2:
        return np.full(sample.n, np.nan)
    with np.errstate(all="ignore"):
        inner = sample.residuals / np.sqrt(rest * sample.rss / sample.df)
        return inner * np.sqrt((sample.df - 1) / (sample.df - inner**2))


def influence(case, data, fit):
    result = fit.influence()
    _each_row(case, result.leverage, lambda each: 1 - np.diag(each.sample.maker), "leverage")
    _each_row(case, result.studentized, lambda each: _studentized(each.sample), "studentized")


def diagnostics(case, data, fit):
    def measures(answer):
        if not (own := answer.sample).df:
            return np.nan
        t, squares = _studentized(own), own.residuals**2
        x = np.column_stack([np.ones(own.n), own.x / own.root[:, None]])
        pagan = own.n * (1 - np.square(plain.leftover(x, squares)).mean() / squares.var())
        return np.square(np.diff(own.residuals)).sum() / own.rss, pagan, np.fmax.reduce(abs(t))

    result = fit.diagnostics()
    found = [flat(result.durbin_watson), flat(result.breusch_pagan), abs(flat(result.max_studentized))]
    close(case, found, each_outcome(case, measures, (3,)), "diagnostics")


def remove(case, data, fit):
    contrast, age = case.contrast("age"), case.study["age"]
    centre = age[case.used].mean() if case.study.design != "origin" else 0

    def without(answer):
        own = answer.sample
        c = own.reduced(contrast)
        return np.nan if c is None else own.y / own.root - (c @ answer.coef) * (age[own.rows] - centre)

    _each_row(case, fit.remove("age").y, without, "removed")


def manova(case, data, fit):
    h, contrast = case.joint
    found, expected = fit.manova(h, over="v").value.sel(statistic="pillai").values, np.full(SHAPE[0], np.nan)
    for u, own in enumerate(np.arange(SIZE).reshape(SHAPE)):
        samples = [case.sample(j, ~np.isnan(case.study["y"][:, own]).any(axis=1)) for j in own]
        first, y = samples[0], np.column_stack([each.y for each in samples])
        if (
            all(j in case.answers for j in own)
            and first.df >= own.size
            and first.reduced(contrast) is not None
        ):
            full, reduced = (
                plain.leftover(each.x, y) for each in (first, first.without(contrast.nonzero()[1]))
            )
            expected[u] = own.size - np.trace(np.linalg.solve(reduced.T @ reduced, full.T @ full))
    assert_allclose(found, expected, case.rtol)


def _shuffled(case, contrast, errors, order, sign, answer):
    """Freedman and Lane's refit: the nuisance model's residuals, with their gaps, meet other rows of the design."""
    own, solve, place = answer.sample, case.estimator.solve, np.cumsum(case.used) - 1
    nuisance = own.without(contrast.nonzero()[1])
    rest = nuisance.y - nuisance.z @ solve(nuisance).coef if "robust" in case.options else nuisance.residuals
    x, named, rows = case.sample_of_design.x, len(case.names), place[own.rows]
    # Absorbed levels stay with the data; the columns that move are those without the levels' means.
    x = plain.leftover(x[:, named:], x[:, :named])[order[rows]] * sign[rows, None]
    moved = replace(own, x=np.hstack([x, own.x[:, named:]]), y=rest)
    return (plain.sandwich(moved, errors) if errors else solve(moved)).wald(contrast)[2:]


def _null(case, contrast, result, shuffles):
    """(n_shuffles, n_outcomes) on the result's scale, and the height at which p is 0.3."""
    tested, errors, q = np.isfinite(flat(result.p)), result.attrs.get("null_errors"), len(contrast)
    refits = [
        each_outcome(case, partial(_shuffled, case, contrast, errors, order, sign), (2,))
        for order, sign in zip(*shuffles.draw(range(result.sizes["shuffle"])), strict=True)
    ]
    stat, df = np.where(tested, np.stack(refits, 1), np.nan)
    if result.attrs["null_scale"] == "z":
        return as_z(stat, df, q), stats.norm.isf(0.3 if q > 1 else 0.15)
    return stat, stats.f.isf(0.3, q, df[0][tested][0]) ** (1 if q > 1 else 0.5)


def _spatial(statistic, values, height):
    if statistic == "tfce":
        return enhanced(values)
    return by_cluster(values, height, len if statistic == "cluster_size" else lambda v: np.sum(v - height))


def permute(case, data, fit, statistics=("stat", "cluster_size", "cluster_mass", "tfce"), joint=False):
    h, contrast = case.joint if joint else ("age", case.contrast("age"))
    made, original = [], Shuffles.of
    with mock.patch.object(Shuffles, "of", lambda *a, **k: made.append(original(*a, **k)) or made[-1]):
        results = {
            name: fit.permute(h, 5, name, cluster_threshold=0.3 if "cluster" in name else None)
            for name in statistics
        }
    null, height = _null(case, contrast, results["stat"], made[0])
    sizes = null if joint else abs(null)
    maps = np.nan_to_num(null.clip(0) if joint else null).reshape(-1, *SHAPE)
    for name, result in results.items():
        with np.errstate(invalid="ignore"):
            reached = (sizes >= sizes[0] - 1e-6).sum(axis=0) / np.isfinite(sizes).sum(axis=0)
        assert_allclose(flat(result.p_perm), reached, err_msg="p_perm")
        values = (
            sizes if name == "stat" else np.array([_spatial(name, each, height).ravel() for each in maps])
        )
        largest = np.nanmax(values, axis=1)
        assert_allclose(result.null_max, largest, max(case.rtol * 10, 1e-5), 1e-6, err_msg=name)
        reached = (largest[:, None] >= values[0] - 1e-6 * abs(values[0])).mean(axis=0)
        assert_allclose(
            flat(result.p_adj), np.where(np.isnan(null[0]), np.nan, reached), err_msg=f"p_adj, {name}"
        )


def rft(case, data, fit):
    """Its formulas are tested against SPM's; here, that nothing untidy reaches them."""
    result, tidy = fit.rft("age"), case.tidy.rft("age")
    order = [list(tidy.p.dims).index(dim) for dim in result.p.dims]
    assert_allclose(result.attrs["fwhm"], np.array(tidy.attrs["fwhm"])[order], 1e-4)
    assert_allclose(result.attrs["resels"], tidy.attrs["resels"], 1e-4)
    p, adjusted = flat(result.p), flat(result.p_adj)
    assert_allclose(adjusted, flat(tidy.p_adj), 1e-3)
    assert_allclose(adjusted, np.clip(adjusted, p, p * np.isfinite(p).sum()))


def update(case, data, fit):
    first = case.used.size * 2 // 3
    grown = case.fit(data.isel(obs=slice(first))).update(data.isel(obs=slice(first, None)))
    estimates(case, data, grown)
    t_and_f(case, data, grown)
