import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import distglm as dg
from distglm.cli import main
from distglm.kernels.status import Status
from tests.support import analyses, assert_same, small_blocks


def wide(n=14, shape=(5,), seed=0):
    rng = np.random.default_rng(seed)
    y = rng.standard_normal((n, 3, *shape, 4)).cumsum(axis=-1) + rng.standard_normal((n, 1, *shape, 1))
    group = np.array(["a", "b", "b"], object)[np.arange(n) % 3]
    return xr.Dataset(
        {
            "y": (("id", "phase", "v", "hour"), y),
            "group": ("id", group),
            "age": ("id", rng.uniform(20, 80, n)),
        },
        {"id": np.arange(n), "phase": ["pre", "post", "later"], "hour": np.arange(4)},
    )


def long(ds, *factors):
    rows = ds.stack(row=("id", *factors)).reset_index("row")
    return rows.isel(row=np.random.default_rng(1).permutation(rows.sizes["row"]))


@pytest.mark.parametrize("case", ["obrien_kaiser", "orthodont", "sleepstudy"])
def test_matches_car(reference, case):
    for data, analysis in analyses(reference, case, "rm_anova"):
        options, values = analysis["options"], analysis["values"]
        formula = f"{analysis['formula'].split()[0]} ~ {options['between']}"
        result = dg.rm_anova(
            formula, data, within=options["within"], subject=options["subject"], type=options["type"]
        )
        del values["univariate"]["(Intercept)"]
        assert list(result.term.values) == list(values["univariate"])
        names = {
            "univariate": {
                "F": "stat_univariate",
                "df1": "df_num_univariate",
                "df2": "df_univariate",
                "p": "p_unadjusted",
            },
            "mauchly": {"W": "mauchly_w", "p": "mauchly_p"},
            "corrections": {"gg_eps": "epsilon_gg", "gg_p": "p_gg", "hf_eps": "epsilon_hf", "hf_p": "p_hf"},
        }
        for table, ours in names.items():
            for term, row in values[table].items():
                for name, value in row.items():
                    assert_allclose(result[ours.get(name, name)].sel(term=term), value, analysis["rtol"])


@pytest.mark.parametrize("case", ["obrien_kaiser", "sleepstudy"])
def test_the_multivariate_test_matches_car(reference, case):
    for data, analysis in analyses(reference, case, "rm_anova"):
        options = analysis["options"]
        formula = f"{analysis['formula'].split()[0]} ~ {options['between']}"
        result = dg.rm_anova(
            formula, data, within=options["within"], subject=options["subject"], sphericity="wilks"
        )
        for term in result.term.values:
            row = {
                name.split(".")[0]: x for name, x in analysis["values"]["multivariate"][term]["Wilks"].items()
            }
            ours = [result[name].sel(term=term) for name in ("stat", "df_num", "df", "p")]
            assert_allclose(ours, [row[name] for name in ("F", "df1", "df2", "p")], analysis["rtol"])


def test_matches_the_erp_answers(reference):
    folder = reference / "images" / "erp_attention"
    expected, design = np.load(folder / "expected.npz"), pd.read_csv(folder / "design.tsv", sep="\t")
    factors = ["visibility", "emotion", "direction"]
    design["cell"] = design[factors].agg("-".join, axis=1)
    (erp,) = xr.load_dataset(folder / "erp.nc").data_vars.values()
    ds = xr.Dataset(
        {"y": erp, **{name: ("obs", design[name].to_numpy(object)) for name in ["id", "cell", *factors]}}
    )
    result = dg.rm_anova("y ~ 1", ds, within=factors, subject="id")
    effects = json.loads((folder / "expected.json").read_text())["analyses"][0]["values"]["effects"]
    assert list(result.term.values) == effects
    assert_allclose(result.stat.values[:, expected["anova_where"]].T, expected["anova_F"], 1e-6)
    cells = dg.rm_anova("y ~ 1", ds, within="cell", subject="id", sphericity="gg").isel(
        term=0, time=expected["sphericity_where"]
    )
    ours = {
        "F": "stat",
        "eps_gg": "epsilon_gg",
        "eps_hf": "epsilon_hf",
        "p_gg": "p",
        "mauchly_w": "mauchly_w",
    }
    for theirs, name in ours.items():
        assert_allclose(cells[name], expected[f"sphericity_{theirs}"], 1e-6)


@pytest.mark.parametrize("in_rows", [("phase",), ("hour",), ("hour", "phase")])
def test_rows_and_dimensions_agree(in_rows):
    ds, formula = wide(), "y ~ group + center(age)"
    ds.y[2, 1, 3, 0] = np.nan
    expected = dg.rm_anova(formula, ds, within=["phase", "hour"])
    assert_same(dg.rm_anova(formula, long(ds, *in_rows), within=["phase", "hour"], subject="id"), expected)


def test_chunks_units_and_scheduler_do_not_matter(tmp_path, client):
    ds = wide(shape=(40,))
    expected = dg.rm_anova("y ~ group", ds, within=["hour", "phase"])
    dg.save(ds.assign(y=ds.y * 1e-9 + 1e-5).chunk(id=1, phase=2, hour=3), tmp_path / "data.zarr")
    with small_blocks():
        result = dg.rm_anova("y ~ group", tmp_path / "data.zarr", within=["hour", "phase"])
    assert_same(result.drop_vars(["ss", "ss_error"]), expected.drop_vars(["ss", "ss_error"]), 1e-7)


def test_a_missing_cell_drops_its_subject_for_that_outcome():
    ds, options = wide(), {"within": ["phase", "hour"]}
    whole = dg.rm_anova("y ~ group", ds, **options)
    without = dg.rm_anova("y ~ group", ds.drop_sel(id=2), **options)
    rows = long(ds, "phase")
    rows = rows.isel(row=~((rows.id == 2) & (rows.phase == "pre")).values)
    assert_same(dg.rm_anova("y ~ group", rows, subject="id", **options), without)
    ds.y[2, 1, 3, 0] = np.nan
    result = dg.rm_anova("y ~ group", ds, **options)
    assert_same(result.isel(v=3), without.isel(v=3))
    assert_same(result.isel(v=0), whole.isel(v=0))


@pytest.mark.parametrize("type", [1, 2, 3])
def test_two_cells_give_the_tests_of_their_difference(type):
    ds = wide().isel(hour=[0, 1], phase=0, drop=True)
    result = dg.rm_anova("y ~ group * center(age)", ds, within="hour", type=type)
    change = ds.assign(y=ds.y.diff("hour").squeeze("hour", drop=True))
    table = dg.fit("y ~ group * center(age)", change).anova(type)
    assert_allclose(result.p.sel(term=[f"{term}:hour" for term in table.term.values]), table.p, 1e-9)
    if type < 3:
        assert_allclose(result.ss.sel(term="hour"), 14 * change.y.mean("id") ** 2 / 2, 1e-9)


def test_outcomes_without_a_result_get_a_status():
    ds = wide(shape=(6,))
    ds.y[:, :, 0], ds.y[:, :, 1], ds.y[0, 0, 2, 0] = np.nan, 0.1, np.inf
    ds.y[::3, :, 3] = np.nan
    result = dg.rm_anova("y ~ group", ds, within=["phase", "hour"], mask=ds.v != 4)
    codes = ["NO_DATA", "CONSTANT", "INFINITE", "NOT_ESTIMABLE", "MASKED", "OK"]
    assert list(result.status.sel(term="group:hour").values) == [Status[code] for code in codes]
    assert (result.p.notnull() == (result.status == 0)).all()


def test_the_corrected_p_holds_its_level_without_sphericity():
    rng = np.random.default_rng(3)
    y = rng.standard_normal((60, 40_000, 5)).cumsum(axis=-1)
    ds = xr.Dataset({"y": (("id", "v", "visit"), y), "group": ("id", np.repeat(["a", "b"], 30))})
    result = dg.rm_anova("y ~ group", ds, within="visit").sel(term=["visit", "group:visit"])
    assert (result.p_unadjusted < 0.001).mean() > 0.004
    assert 0.9 < (result.p < 0.05).mean() / 0.05 < 1.1
    assert 0.7 < (result.p < 0.001).mean() / 0.001 < 1.3
    assert_same(dg.rm_anova("y ~ group", ds, within="visit", sphericity="wilks").p[1:], result.p)


@pytest.mark.parametrize("cells", [6, 30])
def test_few_subjects_are_tested_on_principal_components(cells):
    y = np.random.default_rng(0).standard_normal((8, 20_000, cells)).cumsum(axis=-1)
    p = dg.rm_anova("y ~ 1", xr.Dataset({"y": (("id", "v", "visit"), y)}), within="visit", dim="id").p[0]
    assert stats.kstest(p, "uniform").pvalue > 0.01
    scores = np.linalg.svd(y[:, 0] - y[:, 0].mean(axis=1, keepdims=True))[0][:, :4]
    hotelling = 8 * scores.mean(axis=0) @ np.linalg.solve(np.cov(scores.T), scores.mean(axis=0))
    assert_allclose(p[0], stats.f.sf(hotelling / 7, 4, 4))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ 1", {"within": "phase"}, "Several rows have the id"),
        ("y ~ 1", {"within": "phse"}, "Did you mean 'phase'"),
        ("y ~ phase", {}, "out of the formula"),
        ("y ~ age", {}, r"center\(age\)"),
        ("y ~ noise", {}, "varies within the subject"),
        ("y ~ 0 + group", {}, "needs an intercept"),
        ("y ~ 1", {"within": ["phase", "hour", "group"]}, "belongs in the formula"),
        ("y ~ 1", {"subject": None, "dim": "row"}, "identifies the subjects"),
        ("y ~ 1", {"sphericity": "none"}, "Unknown correction"),
    ],
)
def test_refusals(formula, options, message):
    ds = long(wide(), "phase", "hour")
    ds["noise"] = ds.y.isel(v=0)
    with pytest.raises(dg.DistGLMError, match=message):
        dg.rm_anova(formula, ds, **{"within": ["phase", "hour"], "subject": "id", **options})


def test_the_commands_correct_export_and_report(tmp_path, capsys):
    data, out = str(tmp_path / "data.zarr"), str(tmp_path / "out.zarr")
    dg.save(wide(), data)
    assert (
        main(["rm-anova", data, "y ~ group", "--within", "phase,hour", "--correct", "fdr", "--out", out]) == 0
    )
    assert "group:phase:hour" in capsys.readouterr().out
    expected = dg.correct(dg.rm_anova("y ~ group", wide(), within=["phase", "hour"]), "fdr")
    assert_allclose(dg.load(out).p_adj, expected.p_adj)
    assert dg.export(out, tmp_path / "maps")
    assert main(["report", out, "--out", str(tmp_path / "report.html")]) == 0
    assert "do not assume sphericity" in (tmp_path / "report.html").read_text()
