"""Against lme4, lmerTest, nlme and SciPy on real data."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg
from tests.support import analyses, in_our_order, r_name
from tests.test_reference_images import STORED, Case, stored


def fits(formula, data, tmp_path, **options):
    """The table's fit, and that of a chunked store in which it is the outcome 5 of 12."""
    name = formula.split()[0]
    y = np.random.default_rng(0).standard_normal((len(data), 12))
    y[::7, ::2] = np.nan
    y[:, 5] = data[name]
    ds = xr.Dataset({name: (("row", "v"), y)})
    for column in data.columns.drop(name):
        values = data[column]
        levels = {"levels": list(values.cat.categories)} if values.dtype == "category" else {}
        ds[column] = ("row", values.to_numpy(object if levels else None), levels)
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.zarr"
    dg.save(ds.chunk(row=40, v=4), path)
    yield dg.fit(formula, data, **options), lambda result: result
    yield dg.fit(formula, path, **options), lambda result: result.isel(v=5)


def check_coefficients(fit, pick, analysis):
    for name in ("coef", "se"):
        assert_allclose(
            pick(getattr(fit, name)), in_our_order(analysis["values"][name], fit), analysis["rtol"]
        )


@pytest.mark.parametrize("case", ["sleepstudy", "orthodont", "chick_weight"])
def test_lmer(reference, case, tmp_path):
    for data, analysis in analyses(reference, case, "lmm_reml"):
        values, rtol = analysis["values"], analysis["rtol"]
        ((group, covariance),) = values["random_cov"].items()
        for fit, pick in fits(analysis["formula"], data, tmp_path):
            check_coefficients(fit, pick, analysis)
            assert_allclose(pick(fit.sigma), values["sigma"], rtol)
            for name, unit in zip(fit.coef.term.values, np.eye(fit.rank), strict=True):
                test = pick(fit.test(unit))
                assert_allclose(test.df, values["df_satterthwaite"][r_name(name)], rtol)
                assert_allclose(test.mlog10p, -np.log10(values["p"][r_name(name)]), rtol)
            components, names = pick(fit.variance_components), list(covariance)
            assert_allclose(components.variance[:-1], [covariance[name][name] for name in names], rtol)
            if len(names) > 1:
                assert_allclose(components.covariance, covariance[names[0]][names[1]], rtol)
            assert list(components.grouping.values) == [group] and not components.boundary
            table = pick(fit.anova(type=3))
            for term, expected in values["anova_type3"].items():
                found = table.sel(term=term)
                assert_allclose([found.stat, found.df], [expected["F"], expected["df2"]], rtol)


def test_gls(reference, tmp_path):
    found = {
        (each["options"]["correlation"], each["options"].get("variance_by")): (data, each)
        for data, each in analyses(reference, "orthodont", "gls_reml")
    }
    data, analysis = found["compound_symmetry", None]
    for fit, pick in fits(f"{analysis['formula']} + (1 | Subject)", data, tmp_path):
        check_coefficients(fit, pick, analysis)
        assert_allclose(pick(fit.variance_components).icc, analysis["values"]["rho"], analysis["rtol"])
    data, analysis = found["none", "Sex"]
    for fit, pick in fits(analysis["formula"], data, tmp_path, errors=dg.Welch("Sex")):
        check_coefficients(fit, pick, analysis)
        for level, sd in analysis["values"]["sd_by_group"].items():
            assert_allclose(
                pick(fit.variance_components).variance.sel(component=level), sd**2, analysis["rtol"]
            )


def test_welch_on_images(reference, tmp_path):
    case = Case(reference, "pain21")
    studies = pd.read_csv(case.folder / "studies.tsv", sep="\t")
    ds = stored(case.images("contrast_*", software=studies["software"]), tmp_path, scan=7, i=16)
    result = dg.fit("y ~ software", ds, mask="mask", errors=dg.Welch("software")).test("software[T.SPM]")
    for ours, theirs in (("stat", "welch_t"), ("df", "welch_df")):
        assert_allclose(case.inside(result[ours])[case.arrays["welch_where"]], case.arrays[theirs], **STORED)


def test_welch_on_a_surface(reference, tmp_path):
    case = Case(reference, "sudmex_caudate")
    images, mesh = (
        str(case.folder / name) for name in ("left_caudate_thickness.func.gii", "left_caudate.surf.gii")
    )
    ds = dg.ingest(
        case.folder / "participants.tsv",
        tmp_path / "data.zarr",
        factors=["group", "sex"],
        images=images,
        mesh=mesh,
    )
    complete = ds.age.notnull() & ds.sex.notnull()
    ds = ds.isel({complete.dims[0]: complete.values})
    result = dg.fit("y ~ group", ds, errors="Welch(group)").test("group[T.2]")
    assert_allclose(result.stat, case.arrays["welch_t"], **STORED)
    assert_allclose(result.df, case.arrays["welch_df"], **STORED)
