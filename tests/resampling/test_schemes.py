"""Which shuffles are made, and which requests are refused."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import distglm as dg
from distglm.kernels.shuffles import Shuffles, count_arrangements, find_swaps
from tests.resampling import plain
from tests.support import cohort, small_blocks

FAMILY = np.array([0, 1, 2, 0, 1, 2, 2, 3, 3, 3])
TWIN = np.array([0, 0, 0, 0, 0, 1, 0, 0, 0, 1])


def arrangements(levels, moves, inner, kinds, exhaustive, n=3000):
    swaps = find_swaps(levels, moves, inner, kinds)
    total = count_arrangements(swaps, 0)
    orders = Shuffles.of(kinds.size, swaps, None, 0, exhaustive).draw(range(total if exhaustive else n))[0]
    assert_array_equal(orders[0], np.arange(kinds.size))
    return total, orders


@pytest.mark.parametrize(
    ("levels", "moves", "inner", "expected"),
    [
        ([FAMILY], [False], True, 2 * 2 * 6 * 6),
        ([FAMILY], [True], False, 2 * 2),
        ([FAMILY], [True], True, 144 * 4),
        ([FAMILY, TWIN], [True, False], True, 2**4 * 4),
    ],
)
def test_blocks_stay_together_and_arrangements_are_equally_likely(levels, moves, inner, expected):
    total, every = arrangements(levels, moves, inner, np.arange(10), True)
    assert total == expected == len(np.unique(every, axis=0))
    for order in every:
        assert_array_equal(FAMILY[order][:, None] == FAMILY[order], FAMILY[:, None] == FAMILY)
        assert moves[0] or (FAMILY[order] == FAMILY).all()
        assert len(levels) == 1 or (TWIN[order] == TWIN).all()
    seen = Counter(map(bytes, arrangements(levels, moves, inner, np.arange(10), False, 20 * total)[1]))
    assert set(seen) == set(map(bytes, every))
    assert stats.chisquare(list(seen.values())).pvalue > 0.001


@pytest.mark.parametrize("seed", range(5))
def test_only_distinct_arrangements_are_enumerated(seed):
    kinds = np.random.default_rng(seed).integers(2, size=10)
    group = arrangements([FAMILY], [True], True, np.arange(10), True)[1]
    total, orders = arrangements([FAMILY], [True], True, kinds, True)
    assert len(set(map(bytes, kinds[orders]))) == total
    assert set(map(bytes, kinds[orders])) == set(map(bytes, kinds[group]))


def test_five_positive_values():
    fit = dg.fit("y ~ 1", pd.DataFrame({"y": [0.3, 1.2, 0.8, 2.5, 1.1]}))
    result = fit.permute("Intercept", alternative="greater")
    assert result.p_perm == result.p_adj == 1 / 32
    assert (result.attrs["shuffle"], result.attrs["exhaustive"], result.sizes["shuffle"]) == (
        "flip",
        True,
        32,
    )
    assert fit.permute("Intercept").p_perm == 2 / 32
    assert fit.permute("Intercept", alternative="less").p_perm == 1


def test_an_intercept_is_tested_by_flipping():
    ds = cohort(50, (3,))
    fit = dg.fit("y ~ center(age)", ds.assign(y=ds.y - 0.8))
    result = fit.permute("Intercept", 4000)
    assert result.attrs["shuffle"] == "flip"
    assert_allclose(result.p_perm, result.p, atol=0.03)
    assert fit.permute("center(age)", 20).attrs["shuffle"] == "permute"


def visits(n=8):
    rng = np.random.default_rng(0)
    subject, visit = np.repeat(np.arange(n), 2), np.tile([0, 1], n)
    y = 5 * rng.standard_normal((n, 3))[subject] + rng.standard_normal((2 * n, 3)) + 0.7 * visit[:, None]
    columns = {"subject": subject, "visit": visit, "group": subject % 2, "site": subject // 4}
    variables = {name: ("obs", values) for name, values in columns.items()}
    return xr.Dataset({"y": (("obs", "u"), y), **variables}, attrs={"subject_id": "subject"})


def test_a_modelled_subject_is_a_block():
    ds = visits()
    fit = dg.fit("y ~ visit + C(subject)", ds)
    result = fit.permute("visit")
    differences = ds.y.values[1::2] - ds.y.values[::2]
    means = np.abs(np.array(list(itertools.product([1, -1], repeat=8))) @ differences)
    assert_allclose(result.p_perm, (means >= means[0] - 1e-9).mean(axis=0))
    assert (result.attrs["blocks"], result.sizes["shuffle"]) == (["subject"], 256)
    with pytest.raises(dg.DistGLMError, match="'subject' repeats"):
        fit.permute("visit", blocks="site")


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({}, {"method": "smith"}),
        ({}, {"blocks": "subject", "exchange": "both", "statistic": "tfce"}),
        ({"weights": "w"}, {"shuffle": "flip"}),
        ({"weights": "w"}, {"method": "smith", "shuffle": "permute"}),
        ({}, {"variance_groups": "sex"}),
        ({"cluster": "subject"}, {}),
    ],
)
def test_an_absorbed_factor_is_as_its_indicators(model, options, missing):
    ds = (
        cohort(48, missing=missing)
        .assign(subject=("obs", np.arange(48) // 4))
        .assign_attrs(subject_id="subject")
    )
    for formula in ("y ~ age + sex", "y ~ age"):
        absorbed = dg.fit(formula, ds, absorb="subject", **model).permute("age", 60, **options)
        expanded = dg.fit(f"{formula} + C(subject)", ds, **model).permute("age", 60, **options)
        assert_allclose(absorbed.p_perm, expanded.p_perm)
        assert_allclose(absorbed.null_max, expanded.null_max, rtol=1e-6)


@pytest.mark.parametrize(
    "model", [{"vcov": "HC0"}, {"vcov": "HC1"}, {"vcov": "HC2"}, {"vcov": "CR1", "cluster": "family"}]
)
def test_sandwich_fits_take_the_wild_bootstrap(model, drawn):
    ds = cohort().assign(family=("obs", np.arange(60) // 3))
    fit = dg.fit("y ~ age + site", ds, weights="w", **model)
    for h in ("age", "site"):
        result = fit.permute(h, 30)
        assert_allclose(result.stat_perm, result.stat)
    orders, signs = drawn(result)
    assert (orders == np.arange(60)).all() and (signs[:, ::3] == signs[:, 2::3]).all() == ("cluster" in model)
    with pytest.raises(dg.DistGLMError, match="can't be exchanged"):
        fit.permute("age", method="freedman-lane")


def test_an_effect_between_blocks_moves_or_flips_them_whole():
    ds = visits()
    fit = dg.fit("y ~ group", ds, errors="independent")
    means = ds.y.values.reshape(8, 2, 3).mean(axis=1)
    expected = stats.permutation_test(
        (means[::2], means[1::2]), lambda a, b, axis: a.mean(axis) - b.mean(axis)
    )
    assert_allclose(fit.permute("group", blocks="subject", exchange="whole").p_perm, expected.pvalue)
    flipped = fit.permute("group", blocks="subject")
    assert (flipped.attrs["flipped"], flipped.sizes["shuffle"]) == ("subject", 256)
    nested = fit.permute("group", blocks=["site", "subject"], exchange=["within", "whole"])
    assert nested.sizes["shuffle"] == 36
    assert "within each site, then by whole subject" in nested.attrs["methods"]


def test_means_that_leak_into_the_nuisance_are_not_permuted(drawn):
    ds = cohort(30, (4,))
    assert dg.fit("y ~ age + sex", ds, weights="w").permute("age", 20).attrs["shuffle"] == "flip"
    for formula in ("y ~ age", "y ~ age + sex + site"):
        attrs = dg.fit(formula, ds).permute("age", 20, blocks="site").attrs
        assert (attrs["method"], attrs["shuffle"]) == ("freedman-lane", "permute")
    with pytest.warns(dg.DistGLMWarning, match="too small"):
        dg.fit("y ~ age + sex", ds).permute(
            "age", 20, blocks="site", method="freedman-lane", shuffle="permute"
        )
    result = dg.fit("y ~ age + sex", ds).permute("age", 40, blocks="site", alternative="less")
    assert (result.attrs["method"], result.attrs["shuffle"]) == ("smith", "permute")
    age, male = ds.age.values, ds.sex.values == "M"
    free = plain.residual(np.column_stack([male, pd.get_dummies(ds.site.values)]).astype(float), age)
    designs = [np.column_stack([np.ones(30), age - free + free[order], male]) for order in drawn(result)[0]]
    assert_allclose(result.null_max, [max(-plain.ols(x, y, [1])[0] for y in ds.y.values.T) for x in designs])


def test_too_few_arrangements_are_pointed_out():
    with pytest.warns(dg.DistGLMWarning, match="only 8 distinct"):
        dg.fit("y ~ 1", pd.DataFrame({"y": [1.0, 2, 4]})).permute("Intercept")


@pytest.mark.parametrize(
    ("h", "options", "message"),
    [
        ("age", {"method": "smit"}, "Did you mean 'smith'"),
        ("age", {"statistic": "tcfe"}, "Did you mean 'tfce'"),
        ("age", {"blocks": "sit"}, "Did you mean 'site'"),
        ("age", {"blocks": "y"}, "one value for each observation"),
        ("age", {"blocks": "gappy"}, "missing in 1 "),
        ("age", {"blocks": "site", "exchange": ["whole", "within"]}, "one exchange"),
        ("age", {"exchange": "whole"}, "needs blocks"),
        ("age", {"variance_groups": "w"}, "too few rows"),
        ("age", {"method": "wild", "shuffle": "permute"}, "only flips"),
        ("site", {"method": "wild", "blocks": "sex"}, "2 clusters"),
        ("site", {"blocks": "site", "shuffle": "permute"}, "shuffle='flip'"),
        ("site", {"alternative": "less"}, "no direction"),
        ("age", {"n": 0}, "whole number"),
        ("age", {"n": 99.5}, "whole number"),
        ("age", {"seed": None}, "whole number"),
        ("age", {"n": 100, "pareto": True}, "at least 500"),
        ("age", {"statistic": "tfce", "step_down": True}, "step_down applies"),
        ("age", {"statistic": "cluster_size", "cluster_threshold": 3.1}, "is a p-value"),
        ("age", {"cluster_threshold": 0.01}, "not to 'stat'"),
    ],
)
def test_refusals(h, options, message):
    ds = cohort()
    fit = dg.fit("y ~ age + site", ds.assign(gappy=ds.w.where(ds.w < ds.w.max())))
    with pytest.raises(dg.DistGLMError, match=message):
        fit.permute(h, **options)


def test_fits_that_cannot_be_shuffled_are_refused():
    ds = cohort()
    with pytest.raises(dg.DistGLMError, match="moderated"):
        dg.fit("y ~ age", ds).moderate().permute("age")
    with pytest.raises(dg.DistGLMError, match="one scale"):
        dg.fit("y ~ age", ds, robust="huber").permute("age", variance_groups="sex")
    with pytest.raises(dg.DistGLMError, match="No outcome"):
        dg.fit("y ~ age", ds.assign(y=0 * ds.y)).permute("age")
    with small_blocks(), pytest.raises(dg.DistGLMError, match="block-size"):
        dg.fit("y ~ age", ds).permute("age")
    fit = dg.fit("y ~ age", ds)
    ds.y[0] += 9
    with pytest.raises(dg.DistGLMError, match="have changed"):
        fit.permute("age", 20)
