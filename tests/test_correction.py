import mpmath
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from statsmodels.stats.multitest import multipletests

import distglm as dg
from distglm.kernels import distributions
from tests.support import small_blocks

THEIRS = {
    "bonferroni": "bonferroni",
    "holm": "holm",
    "hochberg": "simes-hochberg",
    "fdr": "fdr_bh",
    "fdr_by": "fdr_by",
    "fdr_bky": "fdr_tsbky",
}


def family(*p):
    return xr.Dataset({"p": ("test", list(p))})


@pytest.mark.parametrize("method", THEIRS)
@pytest.mark.parametrize(
    ("chunks", "budget"), [(None, "128 MiB"), (None, "8 KiB"), (17, "8 KiB"), (17, "128 MiB")]
)
def test_against_statsmodels_with_ties_and_gaps(method, chunks, budget):
    rng = np.random.default_rng(0)
    p = (rng.random((40, 30)) ** rng.choice([1, 12], (40, 30))).round(5)
    p[rng.random(p.shape) < 0.1], p[:3], p[17:34, :17] = np.nan, 1, np.nan
    result = xr.Dataset({"p": (("u", "v"), p)})
    with small_blocks(budget):
        ours = dg.correct(result.chunk(chunks) if chunks else result, method).p_adj.values
    assert_allclose(ours[~np.isnan(p)], multipletests(p[~np.isnan(p)], method=THEIRS[method])[1], rtol=1e-12)
    assert np.isnan(ours[np.isnan(p)]).all()


def test_a_chunked_family_on_a_cluster(client):
    result = family(*np.random.default_rng(0).random(2000) ** 3)
    with small_blocks("16 KiB"):
        assert_allclose(
            dg.correct(result.chunk(600), "fdr").p_adj, multipletests(result.p, method="fdr_bh")[1]
        )


def test_small_families():
    assert_allclose(dg.correct(family(0.01, np.nan, 0.04), "fdr").p_adj, [0.02, np.nan, 0.04])
    assert (dg.correct(family(0.01, 0.5, 0.6, 0.7), "fdr").p_adj <= 0.05).values.tolist() == [
        True,
        False,
        False,
        False,
    ]
    for method in THEIRS:
        assert dg.correct(family(np.nan, np.nan), method).p_adj.isnull().all()
    assert dg.correct(xr.Dataset({"p": 0.03}), "holm").p_adj == 0.03


def test_terms_are_families_apart_unless_asked():
    result = xr.Dataset({"p": (("u", "term"), [[0.01, 0.02], [0.03, np.nan]])})
    assert_allclose(dg.correct(result, "bonferroni").p_adj, [[0.02, 0.02], [0.06, np.nan]])
    assert_allclose(dg.correct(result, "bonferroni", over=["u", "term"]).p_adj, result.p * 3)
    assert_allclose(dg.correct(result, "bonferroni", over="term").p_adj, [[0.02, 0.04], [0.03, np.nan]])


@pytest.mark.parametrize(
    ("result", "method", "cause"),
    [
        (family(0.1), "bonferoni", "Did you mean 'bonferroni'"),
        (family(1.5), "fdr", "between 0 and 1"),
        (family(0.1).assign(p_adj=1), "fdr", "already has"),
        (xr.Dataset(), "fdr", "variable 'p'"),
    ],
)
def test_refusals(result, method, cause):
    with pytest.raises(dg.DistGLMError, match=cause):
        dg.correct(result, method)


@pytest.mark.parametrize(
    ("stat", "df_num", "df"),
    [(1e6, 1, 20), (1600, 1, 1e5), (1e40, 3, 50), (30, 200, 4000), (1e-3, 8, 9), (2.5, 2, 1)],
)
def test_tails_against_arbitrary_precision(stat, df_num, df):
    with mpmath.workdps(60):
        x = mpmath.mpf(df) / (df + mpmath.mpf(stat) * df_num)
        expected = float(mpmath.log(mpmath.betainc(df / 2, df_num / 2, 0, x, regularized=True)))
    assert_allclose(distributions.log_f_tail(stat, df_num, df), expected, rtol=1e-10)
    if df_num == 1:
        assert_allclose(distributions.log_t_tails(-(stat**0.5), df), expected, rtol=1e-10)


def test_z_in_the_far_tails():
    stat = np.array([1000, 40, -40, 1000])
    result = distributions.signed_results(
        stat, distributions.log_t_tails(stat, np.array([20, 20, 20, 1000])), "two-sided"
    )
    assert round(result["z"][0], 2) == 14.63
    assert result["z"][1] == -result["z"][2]
    assert result["p"][3] == 0
    assert 1000 < result["mlog10p"][3] < np.inf
