"""The speed of repeated-measures ANOVA, the group model and first-level fMRI: python -m benchmarks.levels."""

import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import xarray as xr

import distglm as dg
from benchmarks.harness import compare, judge, main, seconds, timed


def _effects(n, size, spread, tau2, seed):
    rng = np.random.default_rng(seed)
    variance = np.exp(spread * rng.standard_normal((n, size)))
    effect = rng.standard_normal((n, size)) * np.sqrt(variance + tau2)
    dims, group = ("obs", "v"), np.array(["a", "b"], object)[np.arange(n) % 2]
    return xr.Dataset({"y": (dims, effect), "var": (dims, variance), "group": ("obs", group)})


def _visits(n, size):
    y = np.random.default_rng(0).standard_normal((n, size, 5))
    group = np.array(["a", "b"], object)[np.arange(n) % 2]
    return xr.Dataset({"y": (("obs", "v", "visit"), y.cumsum(axis=-1)), "group": ("obs", group)})


def repeated_speed():
    from statsmodels.stats.anova import AnovaRM

    ds = _visits(60, 100_000)
    ours = timed(lambda: dg.rm_anova("y ~ 1", ds, within="visit", dim="obs"), 2, 100_000)
    frame = ds.y[:, 0].to_dataframe().reset_index()
    theirs = timed(lambda: AnovaRM(frame, "y", "obs", ["visit"]).fit())
    yield compare("repeated", "AnovaRM", ours.wall, theirs.wall, 100, "wall per outcome")


def group_speed():
    ds = _effects(100, 100_000, 0.7, 1, 0)
    ours = timed(lambda: dg.fit("y ~ group", ds, errors=dg.Variances("var")).test("group"), 2)
    yield judge("group", f"100 subjects x 100,000 outcomes: {seconds(ours.wall)}", ours.wall < 5)


def first_level_speed():
    """Four subjects of 200 scans by 32,000 voxels, from gzipped files to effects and variances."""
    from nilearn.glm.first_level import FirstLevelModel

    rng = np.random.default_rng(0)
    events = pd.DataFrame({"onset": np.arange(10, 380, 12.0), "duration": 4.0})
    events["trial_type"] = np.resize(list("abcd"), len(events))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        events.to_csv(folder / "events.tsv", sep="\t", index=False)
        paths = [str(folder / f"{k}.nii.gz") for k in range(4)]
        for path in paths:
            nib.save(
                nib.Nifti1Image(rng.normal(1000, 20, (40, 40, 20, 200)).astype(np.int16), np.eye(4)), path
            )
        table = pd.DataFrame({"id": list("pqrs"), "bold": paths, "events": str(folder / "events.tsv")})
        mask = nib.Nifti1Image(np.ones((40, 40, 20), np.uint8), np.eye(4))

        def nilearn(path=paths[0]):
            model = FirstLevelModel(t_r=2, hrf_model="spm", high_pass=1 / 128, mask_img=mask)
            return model.fit(path, events).compute_contrast("a - b", output_type="all")

        out = {"out": folder / "effects.zarr", "overwrite": True}
        ours = timed(lambda: dg.first_level(table, tr=2, contrasts="a - b", **out), 1, 4)
        yield compare("first level", "nilearn", ours.wall, timed(nilearn, 2).wall, 1, "wall per subject")


if __name__ == "__main__":
    main(repeated_speed, group_speed, first_level_speed)
