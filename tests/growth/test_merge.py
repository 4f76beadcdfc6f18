"""Merged fits equal the fit of all the rows."""

import itertools

import numpy as np
import pandas as pd
import pytest

import distglm as dg
from distglm.cli import main
from tests.growth.checks import assert_close, assert_equal_fits, cut, subjects


@pytest.fixture
def ds():
    """Three sites, one after another, whose people differ in age and in their groups."""
    ds = subjects(120, missing=0.1).sortby("site")
    ds["age"] = ds.age + np.repeat([0, 9, -7], 40)
    groups = np.array([["b", "c"], ["a", "b"], ["c", "d"]], object)[np.arange(120) // 40, np.arange(120) % 2]
    ds.age[5] = np.nan
    return ds.assign(group=("subject", groups))


def site_fits(formula, ds, **options):
    return [dg.fit(formula, piece, **options) for piece in cut(ds, 40, 80)]


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ age * sex + group",
        "y ~ center(age) * group + scale(w)",
        "y ~ scale(age, ddof=0) * center(w) + C(group, contr.sum)",
        "y ~ center(age) + I(center(age)**2)",
        "y ~ 0 + group + poly(age, 3)",
        "y ~ bs(age, knots=[45, 55]) + sex",
        "y ~ 0 + scale(age, center=False)",
    ],
)
def test_any_order_of_sites(formula, ds):
    fits, fresh = site_fits(formula, ds, weights="w"), dg.fit(formula, ds, weights="w")
    for order in list(itertools.permutations(fits))[::2]:
        assert_equal_fits(dg.merge(order), fresh)
    assert_equal_fits(dg.merge([fits[2], dg.merge(fits[:2])]), fresh)


@pytest.mark.parametrize(
    ("own", "joint", "whole"),
    [
        ("y ~ age + sex", None, "y ~ age + sex + site"),
        ("y ~ center(age)", "y ~ center(age) * site", "y ~ center(age) * site"),
        (
            "y ~ sex",
            "y ~ C(site, contr.sum) * C(sex, contr.sum)",
            "y ~ C(site, contr.sum) * C(sex, contr.sum)",
        ),
    ],
)
def test_a_term_for_the_site(own, joint, whole, ds, tmp_path):
    for number, fit in enumerate(site_fits(own, ds.drop_vars("site"))):
        dg.save(fit, tmp_path / f"{number}.zarr")
    fits = [dg.load(tmp_path / f"{number}.zarr") for number in (2, 0, 1)]
    merged, fresh = dg.merge(fits, joint, site=["C", "A", "B"]), dg.fit(whole, ds)
    assert_equal_fits(merged, fresh)
    assert_close(merged.anova(3), fresh.anova(3))
    assert_close(merged.means("site"), fresh.means("site"))
    with pytest.raises(dg.DistGLMError, match="needs the data"):
        merged.permute("site")
    dg.save(merged, tmp_path / "merged.zarr")
    assert_close(dg.load(tmp_path / "merged.zarr", data=ds).residuals, fresh.residuals)


def test_a_site_with_one_sex_and_then_an_update(ds):
    ds.sex[40:80] = "F"
    a, b, c = cut(ds.assign(tesla=("subject", np.repeat([1.5, 3, 3], 40))), 40, 80)
    with pytest.raises(dg.DistGLMError, match=r"dg\.merge"):
        dg.fit("y ~ age + sex", b)
    fits = [dg.fit("y ~ age + sex", a), dg.fit("y ~ age", b)]
    fit = dg.merge(fits, sex=[None, "F"], tesla=[1.5, 3]).update(c)
    fresh = dg.fit("y ~ age + sex + tesla", ds.assign(tesla=("subject", np.repeat([1.5, 3, 3], 40))))
    assert_equal_fits(fit, fresh)
    assert_close(fit.means("sex"), fresh.means("sex"))
    assert_close(fit.residuals, fresh.residuals)


def test_declared_orders_are_kept_unless_they_conflict(ds):
    def fits(*orders):
        return [
            dg.fit("y ~ sex", piece.assign(sex=("subject", pd.Categorical(piece.sex.values, order))))
            for piece, order in zip(cut(ds, 60), orders, strict=True)
        ]

    assert dg.merge(fits(["M", "F"], ["M", "F"])).coef.term.values[1] == "sex[T.F]"
    assert_equal_fits(dg.merge(fits(["M", "F"], ["F", "M"])), dg.fit("y ~ sex", ds))


def test_large_centres_cost_no_digits(ds):
    ds = ds.assign(age=ds.age + 1e9, y=ds.y + 1e9)
    merged = dg.merge(site_fits("y ~ age + sex", ds), site=["A", "B", "C"])
    assert_equal_fits(merged, dg.fit("y ~ age + sex + site", ds))


def test_only_outcomes_inside_every_mask_are_kept(ds):
    a, b = cut(ds, 60)
    merged = dg.merge([dg.fit("y ~ age", a, mask=ds.u > 0), dg.fit("y ~ age", b, mask=ds.u < 50)])
    assert_equal_fits(merged, dg.fit("y ~ age", ds, mask=(ds.u > 0) & (ds.u < 50)))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ bs(age, df=5)", "same knots"),
        ("y ~ ns(age, knots=[50])", "same knots"),
        ("y ~ 0 + center(age)", "one centre"),
        ("y ~ I(center(age)**2)", "one centre"),
        ("y ~ w + center(age):w", None),
        ("y ~ center(age):sex", "one centre"),
        ("y ~ I(center(age) > 0)", "one centre"),
        ("y ~ center(scale(age))", "fixed numbers"),
    ],
)
def test_transforms_are_refused_where_the_sites_span_different_models(formula, message, ds):
    if message is None:
        return assert_equal_fits(dg.merge(site_fits(formula, ds)), dg.fit(formula, ds))
    with pytest.raises(dg.DistGLMError, match=message):
        dg.merge(site_fits(formula, ds))


def test_refusals(ds, tmp_path):
    a, b = cut(ds, 60)
    first, second, bare = dg.fit("y ~ age", a), dg.fit("y ~ age", b), ds.drop_vars("subject")
    x, y, z = site_fits("y ~ age", bare)
    dg.save(x, tmp_path / "x.zarr")
    for fits, options, message in [
        ([first], {}, "two or more"),
        ([first, first], {}, "same rows"),
        ([x, y, dg.load(tmp_path / "x.zarr")], {}, "Fits 1 and 3 hold the same rows"),
        ([dg.merge([x, y]), dg.merge([z, y])], {}, "same rows"),
        ([first, dg.fit("y ~ age", cut(ds, 57)[1])], {}, "share 3 of their subjects"),
        ([first, dg.fit("y ~ age", b.isel(u=slice(3)))], {}, "dimensions"),
        ([first, dg.fit("y ~ age", b.isel(u=slice(None, None, -1)))], {}, "coordinate 'u'"),
        ([first, dg.fit("y ~ age + sex", b)], {}, "different formulas"),
        ([first, dg.fit("y ~ age", b, weights="w")], {}, "different weights"),
        ([first, dg.fit("y ~ age", b, vcov="HC1")], {}, "Fit 2 can't be merged"),
        ([first, dg.fit("y ~ age", b.assign(age=b.sex))], {}, "factor in every fit"),
        ([first, second], {"site": ["A"]}, "one value for each"),
        ([first, second], {"site": ["A", "A"]}, "only the level"),
        ([first, second], {"age": [1, 2]}, "itself"),
        ([first, second], {"formula": "y ~ age + site"}, "no variable 'site'"),
        ([first, second], {"formula": "y ~ age + I(age**2)"}, "can't be had"),
    ]:
        with pytest.raises(dg.DistGLMError, match=message):
            dg.merge(fits, **options)


def test_the_command(ds, tmp_path):
    paths, out = [str(tmp_path / f"{name}.zarr") for name in "ABC"], str(tmp_path / "out.zarr")
    for fit, path in zip(site_fits("y ~ age", ds), paths, strict=True):
        dg.save(fit, path)
    assert main(["merge", *paths, "--constant", "site=A,B,C", "--test", "site", "--out", out]) == 0
    assert_close(dg.open(out).p, dg.fit("y ~ age + site", ds).test("site").p)
    assert main(["merge", *paths, "--out", paths[1], "--overwrite"]) == 2
    assert main(["merge", *paths, "--constant", "site"]) == 2
