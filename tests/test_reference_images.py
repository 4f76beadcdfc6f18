"""Real images and climate grids, through Zarr on a two-worker cluster."""

import json

import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg

CORRECTIONS = {"fdr_bh": "fdr", "fdr_by": "fdr_by", "holm": "holm", "bonferroni": "bonferroni"}
STORED = {"rtol": 1e-5, "atol": 1e-5}  # the answers are stored in single precision


class Case:
    def __init__(self, reference, name):
        self.folder = reference / "images" / name
        self.arrays = np.load(self.folder / "expected.npz")
        self.values = {
            a["name"]: a.get("values")
            for a in json.loads((self.folder / "expected.json").read_text())["analyses"]
        }

    def images(self, pattern, **covariates):
        volumes = np.stack(
            [nibabel.load(path).get_fdata().squeeze() for path in sorted(self.folder.glob(pattern))]
        )
        variables = {name: ("scan", np.asarray(values)) for name, values in covariates.items()}
        return xr.Dataset(
            {
                "y": (("scan", "i", "j", "k"), volumes),
                "mask": (("i", "j", "k"), self.arrays["mask"]),
                **variables,
            }
        )

    def inside(self, array):
        return array.values[..., self.arrays["mask"]]

    def check_counts(self, name, fit, h):
        for alternative, key in (
            ("two-sided", "n_significant_two_sided"),
            ("greater", "n_significant_one_sided"),
        ):
            for theirs, count in self.values[name].get(key, {}).items():
                assert (
                    dg.correct(fit.test(h, alternative), CORRECTIONS[theirs]).p_adj <= 0.05
                ).sum() == count

    def check_map(self, name, fit, h):
        result = fit.test(h)
        for ours, theirs in (("stat", "t"), ("z", "z"), ("effect", "beta")):
            assert_allclose(self.inside(result[ours]), self.arrays[f"{name}_{theirs}"], **STORED)
        self.check_counts(name, fit, h)


def stored(dataset, tmp_path, **chunks):
    dg.save(dataset.chunk(chunks), tmp_path / "data.zarr")
    return dg.open(tmp_path / "data.zarr")


def test_pain21(reference, client, tmp_path):
    case = Case(reference, "pain21")
    studies = pd.read_csv(case.folder / "studies.tsv", sep="\t")
    ds = stored(
        case.images("contrast_*", n=studies["n"], spm=studies["software"] == "SPM"), tmp_path, scan=7, i=16
    )
    case.check_map("mean", dg.fit("y ~ 1", ds, dim="scan", mask="mask"), "Intercept")
    case.check_map("size", dg.fit("y ~ n + spm", ds, mask="mask"), "n")


def test_wager2008(reference, client, tmp_path):
    case = Case(reference, "wager2008_emotion")
    table = pd.read_csv(case.folder / "Wager_2008_emotionreg_behavioral_data.txt", sep="\t")
    ds = stored(
        case.images("con_*.hdr", success=table["Y_Reappraisal_Success"], pfc=table["X_RVLPFC"]),
        tmp_path,
        scan=1,
    )
    case.check_map("mean", dg.fit("y ~ 1", ds, dim="scan", mask="mask"), "Intercept")
    case.check_map("success", dg.fit("y ~ success", ds, mask="mask"), "success")
    both = dg.fit("y ~ success + pfc", ds, mask="mask").test("success, pfc")
    assert_allclose(case.inside(both.stat)[case.arrays["both_where"]], case.arrays["both_F"], **STORED)
    partial, where = dg.fit("y ~ success", ds).test("success"), tuple(case.arrays["partial_ijk"].T)
    assert_allclose(partial.stat.values[where], case.arrays["partial_t"], **STORED)
    assert_allclose(partial.df.values[where], case.arrays["partial_df"])


def test_ostia(reference, client, tmp_path):
    case = Case(reference, "ostia_sst")
    sst = xr.load_dataset(case.folder / "ostia_monthly.nc")["surface_temperature"].reset_coords(drop=True)
    covariates = {
        "x": ("time", case.arrays["trend_x"]),
        "soi": ("time", case.arrays["enso_soi"]),
        "month": sst.time.dt.month,
    }
    ds = stored(xr.Dataset({"y": sst, **covariates}), tmp_path, time=20, longitude=100)
    trend, enso = dg.fit("y ~ x", ds), dg.fit("y ~ soi + x + C(month)", ds)
    assert_allclose(trend.test("x").stat, case.arrays["trend_t"], **STORED)
    assert_allclose(enso.test("soi").stat, case.arrays["enso_t"], **STORED)
    assert_allclose(enso.test("month").stat, case.arrays["enso_F_month"], **STORED)
    assert trend.coef.longitude.equals(sst.longitude)
    case.check_counts("trend", trend, "x")
    case.check_counts("enso", enso, "soi")


@pytest.mark.parametrize("psi", ["bisquare", "huber"])
def test_pacific_robust_trend(reference, psi):
    case = Case(reference, "pacific_sst")
    sst = xr.load_dataset(case.folder / "sst_ndjfm_anom.nc")["sst"]
    fit = dg.fit(
        "sst ~ year",
        sst.to_dataset().assign(year=("time", case.arrays["trend_x"])),
        robust=dg.Robust(psi, leverage=False),
    )
    where = case.arrays[f"trend_{psi}_where"]
    for ours, theirs in ((fit.coef, "beta"), (fit.se, "se")):
        assert_allclose(
            ours.values.reshape(2, -1)[:, where].T, case.arrays[f"trend_{psi}_{theirs}"], rtol=1e-5
        )
