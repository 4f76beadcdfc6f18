"""The analyses that follow from a fit's summaries, each against the plain answers of its case."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import distglm as dg
from distglm.kernels.status import TESTABLE
from tests.combinations import plain
from tests.combinations.studies import SIZE, flat


def close(case, found, expected, what, scale=None):
    """On the outcomes, which are the last axis, but for those with no single right answer."""
    firm = [j for j in range(SIZE) if not (j in case.answers and case.answers[j].fragile)]
    found, expected = (np.asarray(each, float)[..., firm] for each in (found, expected))
    if scale is None:
        scale = np.median(abs(expected[np.isfinite(expected)])) if np.isfinite(expected).any() else 1
    assert_allclose(found, expected, case.rtol, case.rtol * scale, err_msg=what)


def each_outcome(case, function, shape=()):
    """`function(answer)` along a last axis; NaN where there is no answer."""
    out = np.full((*shape, SIZE), np.nan)
    for j, answer in case.answers.items():
        out[..., j] = function(answer)
    return out


def wald(case, contrast):
    return each_outcome(case, lambda answer: answer.wald(contrast), (4,))


def estimates(case, data, fit):
    status, n, df, sigma = (flat(each) for each in (fit.status, fit.n, fit.df, fit.sigma))
    coef, se = (flat(each.sel(term=case.names)) for each in (fit.coef, fit.se))
    for j in set(range(SIZE)) - set(case.answers):
        assert status[j] in case.failures[j], (j, status[j])
    for j, answer in case.answers.items():
        assert n[j] == answer.sample.n, j
        assert case.estimator.moderated or df[j] == answer.sample.df, j
        if answer.fragile:
            continue
        assert status[j] in TESTABLE, (j, status[j])
        if answer.sigma is not None:
            assert_allclose(sigma[j], answer.sigma, case.rtol, err_msg=f"sigma {j}")
        if "absorb" not in case.options:  # whose least norm leaves out the levels
            expected = answer.sample.axes @ answer.coef
            assert_allclose(
                coef[:, j], expected, case.rtol, case.rtol * abs(expected).max(), err_msg=f"coef {j}"
            )
    assert fit.n_dropped == (~case.used).sum()
    se = np.where(se == 0, np.nan, se)  # that of a constant outcome
    close(case, se, [wald(case, row)[1] for row in np.eye(len(case.names))], "se")


def _check_test(case, result, contrast):
    effect, se, stat, df = wald(case, contrast)
    found, q = {name: flat(each) for name, each in result.data_vars.items()}, len(contrast)
    assert_array_equal(np.isfinite(found["p"]), found["status"] == 0)
    if "effect" in found:
        close(case, found["effect"], effect, "effect", np.nanmax(se, initial=0))
        close(case, found["se"], se, "se")
    if case.name == "Welch" and q > 1:  # Welch and James's correction
        stat = stat / (1 + 2 * (q - 1) / (3 * found["df"]))
    close(case, found["stat"], stat if "effect" in found or q > 1 else stat**2, "stat", 1)
    if np.isfinite(df).any() or case.name == "fixed variances":
        close(case, np.where(np.isnan(stat), np.nan, found["df"]), df, "df")
        square = stat**2 if q == 1 else stat
        p = np.where(np.isinf(df), stats.chi2.sf(q * square, q), stats.f.sf(square, q, df))
        if "CR2" in case.name:  # whose p may be raised, to guard against dependence
            found["p"] = np.minimum(found["p"], p)
        close(case, found["p"], p, "p", 1e-3)


def t_and_f(case, data, fit):
    for h, contrast in (("age", case.contrast("age")), case.joint):
        result = fit.test(h)
        _check_test(case, result, contrast)
        # Estimated df and calibrated p have tests of their own, on tidy data.
        tidy = case.tidy.test(h)
        close(case, flat(result.p), flat(tidy.p), "p, beside tidy data", 1)
    if "site" in case.terms:
        _check_test(case, fit.test("site[T.B] - site[T.C]"), np.array([[1, -1]]) @ case.contrast("site"))


def _nested(case, terms, given=()):
    """The sum of squares, its df, F and p of some terms, in a model without those `given`."""

    def test(answer):
        gone, tested = (
            case.contrast(*each).nonzero()[1] if each else [] for each in (given, [*given, *terms])
        )
        large, small = answer.sample.without(gone), answer.sample.without(tested)
        if not (q := small.df - large.df):
            return np.nan
        stat = (small.rss - large.rss) / q / answer.sigma**2
        return small.rss - large.rss, q, stat, stats.f.sf(stat, q, answer.reference(None)[0])

    return each_outcome(case, test, (4,))


def _check_nested(case, result, expected):
    for name, values in zip(("ss", "df_num", "stat", "p"), expected, strict=True):
        close(case, flat(result[name]), values, name)


def anova(case, data, fit):
    table = fit.anova(2)
    if not case.estimator.least_squares:
        for term in {"age", "site", "sex"} & set(case.terms):
            _check_test(case, table.sel(term=term), case.contrast(term))
        return
    sequential, marginal = fit.anova(1), fit.anova(3)
    for k, term in enumerate(case.terms):
        _check_nested(case, table.sel(term=term), _nested(case, [term]))
        _check_nested(case, marginal.sel(term=term), _nested(case, [term]))
        _check_nested(case, sequential.sel(term=term), _nested(case, [term], case.terms[k + 1 :]))


def _row(case, site, **values):
    values |= {"Intercept": 1, "site[T.B]": site == "B", "site[T.C]": site == "C"}
    return np.array([values[name] for name in case.names], float)


def means(case, data, fit):
    at = {"own_x": 1.5} if "own_x" in case.terms else {}
    result = fit.means("site", at=at or None)
    held = {name: case.study[name][case.used].mean() for name in ("age", "dose", "twin")}
    for site in "ABC":
        effect, se, *_ = wald(case, _row(case, site, **held, **at, **{"sex[T.M]": 0.5}))
        one = result.sel(site=site).squeeze()
        close(case, flat(one.estimate), effect, "mean")
        close(case, flat(one.se), se, "se of a mean")


def pairwise(case, data, fit):
    result = fit.pairwise("site", at={"own_x": 1.5} if "own_x" in case.terms else None).squeeze()
    for pair, weights in {"B - A": [1, 0], "C - A": [0, 1], "C - B": [-1, 1]}.items():
        one = result.sel(pair=pair)
        _check_test(case, one.assign(p=one.p_unadjusted), np.array([weights]) @ case.contrast("site"))
        assert not (one.p < one.p_unadjusted * (1 - 1e-7)).any()


def effect_size(case, data, fit):
    result, contrast = fit.effect_size("age"), case.contrast("age")

    def sizes(answer):
        if not answer.sample.df:
            return np.nan
        own = plain.least_squares(answer.sample)
        effect, _, t, df = own.wald(contrast)
        return t / np.sqrt(t**2 + df), effect / own.sigma

    r, d = each_outcome(case, sizes, (2,))
    close(case, flat(result.r_partial), r, "r_partial")
    assert ("cohens_d" in result) == ("weights" not in case.options)
    if "cohens_d" in result:
        close(case, flat(result.cohens_d), d, "cohens_d")


def goodness(case, data, fit):
    def measures(answer):
        own = answer.sample
        loglik = stats.norm.logpdf(own.residuals / own.root, 0, np.sqrt(own.rss / own.n) / own.root).sum()
        q = own.n - own.df - own.centred
        aic = 2 * (own.n - own.df + 1) - 2 * loglik
        return 1 - own.rss / own.tss, loglik, aic, (own.tss - own.rss) / q / (own.rss / own.df)

    result, expected = fit.goodness(), each_outcome(case, measures, (4,))
    if not case.estimator.least_squares:
        rows = case.contrast(*(term for term in case.terms if term != "twin"))
        if "twin" in case.terms:
            rows[0] -= 2 * case.contrast("twin")[0]
        expected[3] = wald(case, rows)[2]
    for name, values in zip(("r2", "loglik", "aic", "stat"), expected, strict=True):
        close(case, np.where(np.isnan(expected[0]), np.nan, flat(result[name])), values, name)


def compare(case, data, fit):
    term = "sex" if "sex" in case.terms else "dose"
    result = fit.compare(case.fit(data, without=[term]))
    if case.estimator.least_squares:
        _check_nested(case, result, _nested(case, [term]))
    else:
        _check_test(case, result, case.contrast(term))


def vif(case, data, fit):
    [k] = case.contrast("age").nonzero()[1]

    def inflation(answer):
        x, root = answer.sample.x, answer.sample.root[:, None]
        if plain.rank_of(x) < x.shape[1]:
            return np.nan
        return np.divide(
            *(np.square(plain.leftover(each, x[:, k])).sum() for each in (root, np.delete(x, k, 1)))
        )

    expected, found = each_outcome(case, inflation), flat(fit.vif().vif.sel(term="age"))
    close(case, np.where(np.isin(np.arange(SIZE), list(case.answers)), found, np.nan), expected, "vif")


def predict(case, data, fit):
    new = {"age": 35.0, "dose": 0.25, "twin": 2.5, "sex": "F", "site": ["A", "C"]}
    result = fit.predict(new | ({"own_x": 1.0} if "own_x" in case.terms else {}))
    for k, site in enumerate("AC"):
        effect, se, *_ = wald(case, _row(case, site, age=35, dose=0.25, twin=2.5, **{"sex[T.M]": 0}))
        found = flat(result.estimate)[k]
        close(case, flat(result.se)[k], se, "se of a prediction")
        close(
            case, np.where(np.isnan(se) & np.isnan(flat(result.se)[k]), np.nan, found), effect, "prediction"
        )


def moderate(case, data, fit):
    moderated = fit.moderate()
    t_and_f(replace(case, moderate=True), data, moderated)


def corrections(case, data, fit):
    result = fit.test("age")
    p = flat(result.p)
    close(case, np.isfinite(p), np.isfinite(wald(case, case.contrast("age"))[2]), "the family")
    methods = {"bonferroni": lambda own: np.minimum(own * own.size, 1), "fdr": stats.false_discovery_control}
    for name, adjust in methods.items():
        expected = p.copy()
        expected[np.isfinite(p)] = adjust(p[np.isfinite(p)])
        assert_allclose(flat(dg.correct(result, name).p_adj), expected, 1e-12)
