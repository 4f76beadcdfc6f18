import re
from functools import reduce

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from statsmodels.multivariate.manova import MANOVA

import distglm as dg
from distglm.cli import main
from distglm.kernels.status import Status
from tests.analyses.test_diagnostics import among_many
from tests.support import analyses, assert_same, cohort, small_blocks

R_NAMES = {"pillai": "Pillai", "wilks": "Wilks", "hotelling": "Hotelling-Lawley", "roy": "Roy"}
COLUMNS = {"statistic": "value", "F": "stat", "df1": "df_num", "df2": "df", "p": "p"}


def assert_as_in_r(result, expected, rtol):
    for name, r_name in R_NAMES.items():
        for key, value in expected[r_name].items():
            assert_allclose(result[COLUMNS[key.partition(".")[0]]].sel(statistic=name), value, rtol)


@pytest.mark.parametrize("case", ["iris", "mtcars"])
def test_reference(reference, case, tmp_path):
    for number, (data, analysis) in enumerate(analyses(reference, case, "manova")):
        left, right = re.fullmatch(r"cbind\((.*)\) ~ (.*)", analysis["formula"]).groups()
        kind, store = analysis["options"]["type"], among_many(data, left.split(", "), tmp_path / str(number))
        for source, at in ((data, {}), (store, {"voxel": 17})):
            fit = dg.fit(f"{left.replace(',', ' +')} ~ {right}", source)
            table = fit.manova(type=kind).isel(at)
            for term, expected in analysis["values"]["terms"].items():
                if term != "(Intercept)":
                    assert_as_in_r(table.sel(term=term), expected, analysis["rtol"])
                    assert_as_in_r(fit.manova(term, type=kind).isel(at), expected, analysis["rtol"])
                if kind == 3:
                    assert_as_in_r(
                        fit.manova(f"term({term.strip('()')})").isel(at), expected, analysis["rtol"]
                    )


@pytest.mark.parametrize("case", ["obrien_kaiser", "orthodont", "sleepstudy"])
def test_reference_repeated_measures(reference, case, tmp_path):
    for number, (data, analysis) in enumerate(analyses(reference, case, "rm_anova")):
        options, outcome = analysis["options"], analysis["formula"].split()[0]
        within, between = options["within"], re.findall(r"[A-Za-z]+", options["between"])
        wide = data.pivot(index=[options["subject"], *between], columns=within, values=outcome).sort_index(
            axis=1
        )
        wide.columns = names = [f"y{k}" for k in range(wide.shape[1])]
        wide = wide.reset_index().drop(columns=options["subject"])
        for source, at in ((wide, {}), (among_many(wide, names, tmp_path / str(number)), {"voxel": 17})):
            fit = dg.fit(f"{' + '.join(names)} ~ {options['between']}", source, dim="obs" if at else None)
            for effect, expected in analysis["values"]["multivariate"].items():
                parts = effect.split(":")
                eyes = {name: np.eye(data[name].nunique()) for name in within}
                blocks = [
                    np.diff(eye) if name in parts else eye.sum(1, keepdims=True) for name, eye in eyes.items()
                ]
                term = ":".join(name for name in parts if name in between) or "Intercept"
                result = fit.manova(f"term({term})", transform=reduce(np.kron, blocks))
                assert_as_in_r(result.isel(at), expected, analysis["rtol"])


def test_each_voxel_matches_statsmodels_on_its_complete_rows():
    ds, m = cohort(70, (3, 5), missing=0.04), np.array([[1.0, 2], [-1, 0], [0.5, 1]])
    ds["age"][2] = np.nan
    fit = dg.fit("y ~ site + age", ds, weights="w")
    plain, transformed = fit.manova("site", "u"), fit.manova("age = 0.01", "u", transform=m)
    for j in range(5):
        d = ds.isel(v=j).dropna("obs")
        x, root = np.column_stack([np.ones(d.age.size), d.site == "B", d.site == "C", d.age]), d.w.values**0.5
        tests = [("site", np.eye(4)[1:3]), ("age", np.eye(4)[3:], m, np.full((1, 2), 0.01))]
        peer = MANOVA(d.y.values * root[:, None], x * root[:, None]).mv_test(tests)
        for name, result in (("site", plain), ("age", transformed)):
            own = result.isel(v=j).sel(statistic=["wilks", "pillai", "hotelling", "roy"])
            expected = peer.results[name]["stat"].to_numpy(float)
            assert_allclose(own.value, expected[:, 0])
            # For Hotelling-Lawley, statsmodels has McKeon's approximation and R has Pillai and Samson's.
            assert_allclose(own.p[[0, 1, 3]], expected[[0, 1, 3], 4])
            assert own.n == d.age.size


def test_one_response_gives_the_f_test():
    ds = cohort(50, (4, 3))
    result = dg.fit("y ~ site * sex", ds).manova(over="v", transform="mean")
    expected = dg.fit("y ~ site * sex", ds.assign(y=ds.y.mean("v"))).anova()
    for name in ("stat", "df_num", "df", "p"):
        assert_same(result[name], expected[name].broadcast_like(result[name]))


@pytest.mark.parametrize("kind", [1, 2])
def test_types_compare_nested_models_where_gaps_empty_a_cell(kind):
    ds = cohort(80, (2, 3), missing=0.03)
    ds["y"][:, 0, 1] = ds.y[:, 0, 1].where((ds.site != "C") | (ds.sex != "M"))
    table = dg.fit("y ~ site * sex", ds).manova(over="v", type=kind).sel(statistic="hotelling")
    for j in range(2):
        d = ds.isel(u=j).dropna("obs")

        def left_by(*factors, d=d):
            x = np.column_stack([np.ones(d.age.size), *(pd.get_dummies(f.values) for f in factors)])
            residuals = d.y.values - x @ np.linalg.lstsq(x, d.y.values, rcond=1e-10)[0]
            return residuals.T @ residuals

        error, additive = left_by(d.site + d.sex), left_by(d.site, d.sex)
        site = left_by() - left_by(d.site) if kind == 1 else left_by(d.sex) - additive
        expected = [
            np.trace(np.linalg.solve(error, h)) for h in (site, left_by(d.site) - additive, additive - error)
        ]
        assert_allclose(table.value[:, j], expected)
        assert table.df_num[2, j] == 3 * (1 + j)


def awkward():
    ds = cohort(60, (8, 3), missing=0.02)
    y = ds.y.values
    y[:, 0, 1], y[:, 1, 2], y[:, 2, 2], y[5, 3] = np.nan, 7, y[:, 2, 0] - 2 * y[:, 2, 1], np.inf
    y[5:, 4], y[ds.site == "B", 5, 0] = np.nan, np.nan
    return ds


@pytest.mark.parametrize("size", ["128 MiB", "16 KiB"])
def test_hopeless_voxels_get_a_status(size):
    ds = awkward()
    with small_blocks(size):
        fit = dg.fit("y ~ site + age", ds, mask=(ds.u != 60) | (ds.v != 0))
        site, age = fit.manova("site", "v"), fit.manova("age", "v", transform="differences")
    first = [Status.NO_DATA, Status.EXACT_FIT if size == "16 KiB" else Status.CONSTANT, Status.EXACT_FIT]
    rest = [Status.INFINITE, Status.NO_RESIDUAL_DF, Status.NOT_ESTIMABLE, Status.MASKED, Status.OK]
    assert site.status.values.tolist() == first + rest
    assert site[["value", "stat", "p"]].isel(u=slice(7)).to_array().isnull().all()
    assert age.status.values[[1, 2, 3, 5]].tolist() == [Status.OK, Status.OK, Status.INFINITE, Status.OK]


def test_responses_that_never_differ_have_nothing_to_test():
    same = cohort(40, (1,)).drop_vars("u").isel(u=[0, 0, 0])
    assert dg.fit("y ~ sex", same).manova("sex", transform=[0.1, 0.2, -0.3]).status == Status.EXACT_FIT


@pytest.mark.parametrize(
    ("size", "chunks"),
    [("128 MiB", {"v": 1, "u": 7}), ("64 KiB", {"obs": 10}), ("16 KiB", {"obs": 25, "v": 2})],
)
def test_layout_does_not_matter(size, chunks, tmp_path, client):
    ds = cohort(60, (25, 3, 2), missing=0.02).rename(k="z")
    ds["y"][:, 0, 0, 0] = ds.y[:, 0, 0, 0].where(ds.site != "A")
    expected = dg.fit("y ~ site + age", ds, weights="w", mask=ds.u != 10).manova(over="v")
    chunked = ds.transpose("v", "z", "obs", "u").chunk(chunks)
    dg.save(chunked, tmp_path / "data")
    for data in (chunked, tmp_path / "data"):
        with small_blocks(size):
            assert_same(
                dg.fit("y ~ site + age", data, weights="w", mask=ds.u != 10).manova(over="v"), expected
            )


def test_units_origins_and_mixing_do_not_matter():
    ds = cohort(50, (4, 3))
    ds["y"] = (ds.y * 1024).round()
    fit = dg.fit("y ~ site + age", ds)
    moved = ds.assign(
        y=ds.y * xr.DataArray([2.0**-40, 1, 2.0**30], dims="v") + xr.DataArray([0, 1e12, 0], dims="v")
    )
    for h in ("site", None):
        expected = fit.manova(h, "v")
        assert_same(dg.fit("y ~ site + age", moved).manova(h, "v"), expected)
        assert_same(fit.manova(h, "v", transform=[[1, 1, 0], [1, 1.01, 2], [0, 0, 1]]), expected)
    integers = dg.fit("y ~ site + age", ds.assign(y=ds.y.astype("i2")))
    assert_same(integers.manova(over="v"), expected)


def test_a_labelled_transform_is_matched_by_its_labels():
    fit = dg.fit("y ~ sex", cohort(40, (3,)))
    labelled = xr.DataArray([[3.0, 1, -1]], {"u": [20, 0, 10]}, ("contrast", "u"))
    for transform in (labelled, labelled.T.to_pandas()):
        assert_same(fit.manova("sex", transform=transform), fit.manova("sex", transform=[1, -1, 3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say which"),
        ({"over": "obs"}, "Unknown outcome dimension"),
        ({"over": "u"}, "residual degrees of freedom"),
        ({"over": "v", "transform": "diferences"}, "Did you mean"),
        ({"over": "v", "transform": [[1, -1, 0]]}, "needs 3 rows"),
        ({"over": "v", "transform": [[1, 2], [1, 2], [0, 0]]}, "independent"),
        ({"over": "v", "transform": pd.Series([1, 2, 3], list("abc"))}, "labelled"),
        ({"over": "v", "type": 4}, "1, 2 or 3"),
        ({"over": "v", "type": 1, "h": "sex[T.M]"}, "Unknown term"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit("y ~ sex", cohort(12, (20, 3))).manova(**options)


def test_command(tmp_path, capsys):
    ds, data, out = cohort(40, (5, 3)), str(tmp_path / "data"), str(tmp_path / "out")
    dg.save(ds, data)
    options = ["--over", "v", "--transform", "1,-1,0; 0,1,-1", "--correct", "holm", "--out", out]
    assert main(["manova", data, "y ~ site + age", *options]) == 0
    assert "lower bound" in capsys.readouterr().out
    expected = dg.correct(dg.fit("y ~ site + age", ds).manova(over="v", transform="differences"), "holm")
    assert_same(dg.load(out), expected)
    assert expected.attrs["correction_over"] == ["u"]
    assert len(pd.read_csv(dg.export(out, tmp_path / "maps")[0])) == 2 * 4 * 5
    assert main(["manova", out, "--over", "v", "--test", "site"]) == 0
    assert main(["manova", out, "--over", "v", "--transform", "1,2;3"]) == 2
