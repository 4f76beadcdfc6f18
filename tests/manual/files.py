"""Small simulated stand-ins for the files that the manual's examples name."""

import re
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import xarray as xr

import distglm as dg
from distglm.cli import main
from distglm.geometry import geometry_of
from tests.manual.examples import blocks


def simulate(folder):
    rng = np.random.default_rng(0)
    cohort = dg.simulate_cohort(48).compute()
    # Only a ball around the effect, so that thousands of shuffles take no time.
    cohort = cohort.isel(voxel=np.linalg.norm(geometry_of(cohort).world() - (38, -22, -8), axis=1) < 20)
    dg.save(cohort, folder / "cohort.zarr")
    for out, term in (("results", "age"), ("age", "age"), ("sex", "sex")):
        fitting = ["fit", str(folder / "cohort.zarr"), "gm ~ age + sex + site", "--correct", "fdr"]
        assert main([*fitting, "--test", term, "--out", str(folder / f"{out}.zarr")]) == 0
    _images(folder, cohort)
    _stores(folder, rng)
    _tables(folder, rng)
    _runs(folder, rng)


def provide(name, source, folder):
    """Copy in the files that a page reads before it has written them. Tables point to their files in `source`."""
    code = "".join(code for _, code in blocks(name))
    for path in source.iterdir():
        pattern = re.sub(r"\d", r"[\\d*]", re.escape(path.name))
        first = re.search(rf"^(.*?)(?<![\w/]){pattern}", code, re.MULTILINE)
        if first and not re.search(r'(--out |dg\.save\(.*, ")$', first[1]):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)


def _images(folder, cohort):
    space = geometry_of(cohort)

    def write(name, values):
        volume = np.nan_to_num(space.scatter(np.asarray(values, np.float32)))
        nib.save(nib.Nifti1Image(volume, space.affine), folder / name)
        return folder / name

    people = cohort[["age", "sex", "site"]].to_dataframe().rename_axis("participant_id")
    people["path"] = [write(f"{who}.nii", scan) for who, scan in zip(people.index, cohort.gm, strict=True)]
    for name, rows in (("participants", slice(40)), ("new", slice(40, 44)), ("everyone", slice(None))):
        people.iloc[rows].to_csv(folder / f"{name}.tsv", sep="\t")
    people.assign(apoe=np.arange(len(people)) % 3)[["apoe"]].to_csv(folder / "genotypes.csv")
    people.iloc[:3, :3].to_csv(folder / "patients.csv")
    front = space.world()[:, 1] > -22
    write("mask.nii.gz", np.ones(front.size))
    write("amygdala.nii.gz", front)
    write("atlas.nii.gz", 1 + front)
    write("T1.nii.gz", cohort.gm.mean("subject"))
    (folder / "atlas.tsv").write_text("index\tname\n1\tback\n2\tfront\n")


def _stores(folder, rng):
    def save(name, dim="row", **variables):
        dims = {1: (dim,), 2: (dim, "voxel"), 3: (dim, "visit", "voxel")}
        data = xr.Dataset({key: (dims[np.ndim(each)], each) for key, each in variables.items()})
        dg.save(data, folder / f"{name}.zarr")

    def noise(*shape):
        return rng.normal(size=(*shape, 20))

    group, age = np.resize(["control", "patient"], 30), rng.uniform(20, 80, 30)
    save("wide", "subject", y=noise(30, 3), group=group, age=age)
    save("perfusion", perfusion=noise(30), gm=noise(30), group=group, age=age)
    save("studies", "observation", y=noise(30), variance=np.exp(noise(30)))
    who, visit = np.divmod(np.arange(90), 3)
    time = visit + rng.uniform(0, 0.5, 90)
    y = noise(30)[who] + noise(30)[who] * time[:, None] + noise(90)
    save("visits", y=y, subject=np.char.add("s", who.astype(str)), visit=visit, time=time, group=group[who])
    run, scan = np.divmod(np.arange(120), 60)
    save("scans", bold=noise(120), run=run, task=scan // 10 % 2, drift=scan / 60)

    months = pd.date_range("2000-01", periods=12, freq="MS")
    sea = xr.Dataset({"sst": (("time", "lat", "lon"), noise(12, 2))}, {"time": months})
    sea.to_netcdf(folder / "sst.nc")
    dg.ingest(folder / "sst.nc", folder / "sst.zarr", variable="sst")
    pd.DataFrame({"time": months, "soi": rng.normal(size=12)}).to_csv(folder / "soi.csv", index=False)


def _tables(folder, rng):
    people = pd.DataFrame({"group": ["a", "b"] * 12, "sex": ["F"] * 12 + ["M"] * 12})
    tests = people.assign(memory=rng.normal(size=24), speed=rng.normal(size=24))
    tests.to_csv(folder / "tests.csv", index=False)
    cells = pd.MultiIndex.from_product([["pre", "post"], [1, 2, 3]], names=["phase", "hour"]).to_frame()
    scores = people.set_axis(["treatment", "gender"], axis=1).reset_index(names="id").merge(cells, "cross")
    scores.assign(score=rng.normal(size=len(scores))).to_csv(folder / "scores.csv", index=False)


def _runs(folder, rng):
    events = pd.DataFrame({"onset": [10, 40, 70, 100], "duration": 15, "trial_type": ["house", "face"] * 2})
    runs = []
    for run in range(1, 7):
        bold, table = folder / f"run-{run}_bold.nii.gz", folder / f"run-{run}_events.tsv"
        nib.save(nib.Nifti1Image(rng.normal(100, 1, (3, 3, 3, 60)).astype(np.float32), np.eye(4)), bold)
        events.to_csv(table, sep="\t", index=False)
        runs.append({"subject": f"s{run}", "bold": bold, "events": table, "age": 20 + run**2})
    pd.DataFrame(runs).assign(group=["a", "b"] * 3).to_csv(folder / "runs.tsv", sep="\t", index=False)
