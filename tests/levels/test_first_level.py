import gc
import json

import dask
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distglm as dg
from distglm.cli import main
from tests.support import small_blocks

CONDITIONS = "bottle, cat, chair, face, house, scissors, scrambledpix, shoe"
EVENTS = pd.DataFrame({"onset": np.arange(6, 150, 18.0), "duration": 6.0, "trial_type": ["a", "b"] * 4})


def write_image(path, values):
    nib.save(nib.Nifti1Image(values.astype(np.float32), np.eye(4)), path)
    return path


def noise(path, n=80, seed=0, signal=0.0):
    return write_image(path, 500 + 5 * np.random.default_rng(seed).standard_normal((4, 3, 2, n)) + signal)


def design_of(tmp_path, events, n=80, **options):
    bold, out = noise(tmp_path / "bold.nii", n), tmp_path / "scans.zarr"
    dg.first_level(bold, events, errors="independent", out=out, overwrite=True, **options)
    return dg.open(out).drop_dims("voxel").compute()


@pytest.fixture
def haxby(reference, tmp_path):
    folder = reference / "images" / "haxby_slice"
    expected = np.load(folder / "expected.npz")
    affine = nib.load(folder / "run-01_bold.nii.gz").affine
    nib.save(nib.Nifti1Image(expected["mask"].astype(np.uint8), affine), tmp_path / "mask.nii")
    patterns = {"bold": "*_bold.nii.gz", "events": "*_events.tsv", "confounds": "*_motion.txt"}
    runs = pd.DataFrame({name: sorted(map(str, folder.glob(each))) for name, each in patterns.items()})
    return runs, expected, {"tr": 2.5, "mask": tmp_path / "mask.nii"}


def test_design_and_least_squares_match_nilearn(haxby, tmp_path):
    runs, expected, options = haxby
    fit = dg.first_level(
        runs.bold[0], runs.events[0], errors="independent", out=tmp_path / "s.zarr", **options
    )
    design = dg.open(tmp_path / "s.zarr")[list(fit.coef.term.values[1:])].to_dataarray().values.T
    assert_allclose(design, expected["run1_ols_design"][:, :-1], atol=1e-7)
    assert_allclose(fit.test("house - face").stat, expected["run1_ols_t"], 1e-4, 1e-4)
    assert_allclose(fit.test(CONDITIONS).stat, expected["run1_ols_F"], 1e-4)


def test_the_default_is_ar1_by_reml(haxby):
    runs, expected, options = haxby
    fit, where = dg.first_level(runs.bold[0], runs.events[0], **options), expected["run1_reml_where"]
    assert_allclose(fit.variance_components.rho[where], expected["run1_reml_rho"], atol=1e-4)
    assert_allclose(fit.test("house - face").stat[where], expected["run1_reml_t"], atol=1e-3)


def test_runs_fitted_apart_give_nilearns_fixed_effects(haxby, tmp_path):
    runs, expected, options = haxby
    table = runs.drop(columns="confounds").assign(id="s1")
    options |= {"errors": "independent", "scale": False, "by_run": True, "out": tmp_path / "effects.zarr"}
    ds = dg.first_level(table, contrasts="house - face", **options).compute()
    # nilearn weights the runs equally, which is the fixed-effects model of their mean variance.
    ds["pooled"] = ds.variance.mean("observation").broadcast_like(ds.variance)
    fit = dg.fit("effect ~ 1", ds, errors=dg.Variances("pooled", between=False))
    assert_allclose(fit.test("Intercept").stat, expected["all_ols_t"], 1e-5, 1e-6)


def test_several_runs_have_their_own_nuisance(haxby):
    runs, expected, options = haxby
    bold, events, confounds = (list(runs[name][:2]) for name in runs)
    fit = dg.first_level(bold, events, confounds=confounds, errors="independent", **options)
    from nilearn.glm.first_level import make_first_level_design_matrix
    from scipy.linalg import block_diag

    times = np.arange(121) * 2.5
    x = [
        make_first_level_design_matrix(
            times, pd.read_csv(e, sep="\t"), "spm", high_pass=1 / 128, add_regs=np.loadtxt(c)
        ).to_numpy()
        for e, c in zip(events, confounds, strict=True)
    ]
    x = np.hstack([np.vstack([each[:, :8] for each in x]), block_diag(*(each[:, 8:] for each in x))])
    y = [nib.load(path).get_fdata()[expected["mask"]].T for path in bold]
    coef = np.linalg.lstsq(x, np.vstack([100 * each / each.mean(axis=0) for each in y]))[0]
    assert_allclose(fit.test("house - face").effect, coef[4] - coef[3], atol=1e-4)


def test_drift_and_response_match_spm(reference, tmp_path):
    found = json.loads((reference / "images" / "spm_functions" / "expected.json").read_text())["analyses"]
    spm = {each["name"]: each["values"] for each in found}
    design = design_of(tmp_path, EVENTS, 121, tr=2.5)
    drift = design[[name for name in design if name.startswith("drift")]].to_dataarray().values.T
    assert_allclose(drift, spm["high_pass"]["X0"], atol=1e-12)
    instant = pd.DataFrame({"onset": [0.0], "duration": 0.0})
    design = design_of(tmp_path, instant, tr=0.5, condition=None, derivatives=2)
    # nilearn samples the same response a little differently, and takes a shorter step for the derivative.
    assert_allclose(design.event[:65] * 0.5, spm["hrf_0.5"]["hrf"], atol=1e-3)
    basis = np.array(spm["hrf_0.5"]["basis"])
    for k, name in ((1, "event_derivative"), (2, "event_dispersion")):
        assert np.corrcoef(design[name][:65], basis[:, k])[0, 1] > 0.9


def test_real_events_files(reference, tmp_path):
    faces, balloon, emotion = sorted((reference / "images" / "bids_tables").glob("*/*_events.tsv"))
    with pytest.raises(dg.DistGLMError, match="stim_type"):
        design_of(tmp_path, faces, 210, tr=2)
    with pytest.warns(dg.DistGLMWarning, match="6 events .* have no stim_type"):
        assert {"FAMOUS", "SCRAMBLED"} <= set(design_of(tmp_path, faces, 210, tr=2, condition="stim_type"))
    for path in (balloon, emotion):
        assert set(pd.read_csv(path, sep="\t").trial_type) <= set(design_of(tmp_path, path, 300, tr=2))


def test_censored_scans_are_gaps(tmp_path):
    moved = np.isin(np.arange(80), [20, 21, 50])
    confounds = pd.DataFrame({"fd": np.r_[np.nan, moved[1:] + 0.1]})
    spiked = noise(tmp_path / "spiked.nii", signal=1e3 * moved)
    fit = dg.first_level(spiked, EVENTS, confounds=confounds, censor="fd > 0.5", regressors=[], tr=2)
    holed = noise(tmp_path / "holed.nii", signal=np.where(moved, np.nan, 0))
    assert fit.n_dropped == 3
    assert_allclose(
        fit.test("a - b").stat, dg.first_level(holed, EVENTS, tr=2).test("a - b").stat, 1e-4, 1e-5
    )


def test_awkward_names_sidecars_and_large_runs(tmp_path):
    bold = noise(tmp_path / "sub-1_bold.nii.gz")
    expected = dg.first_level(bold, EVENTS, tr=2, start=1).test("a - b")
    (tmp_path / "sub-1_bold.json").write_text('{"RepetitionTime": 2, "StartTime": 1}')
    events = EVENTS.replace({"a": "2-back/hard", "b": "class"})
    with small_blocks("8 KiB"):
        fit = dg.first_level(bold, events)
    assert_allclose(fit.test("`2-back_hard` - `class`").stat, expected.stat, 1e-6)
    residuals = fit.residuals
    del fit
    assert residuals.notnull().all()


def test_conditions_may_be_numbers(tmp_path):
    bold = noise(tmp_path / "bold.nii")
    fit = dg.first_level(bold, EVENTS.assign(trial_type=[0, 1] * 4), tr=2)
    expected = dg.first_level(bold, EVENTS, tr=2).test("a - b")
    assert_allclose(fit.test("condition_0 - condition_1").stat, expected.stat, 1e-6)


@pytest.fixture
def study(tmp_path):
    EVENTS.to_csv(tmp_path / "events.tsv", sep="\t", index=False)
    rows = []
    for k in range(8):
        noise(
            tmp_path / f"{k}.nii",
            seed=k,
            signal=np.where(np.arange(4) == k // 2, np.nan, 0)[:, None, None, None],
        )
        rows.append({"participant_id": f"0{k // 2}", "run": k % 2, "bold": f"{k}.nii", "age": 20 + k // 2})
    pd.DataFrame(rows).assign(events="events.tsv").to_csv(tmp_path / "runs.tsv", sep="\t", index=False)
    return tmp_path / "runs.tsv"


def test_a_cohort_holds_each_subjects_own_fit(study, tmp_path, client):
    ds = dg.first_level(study, tr=2, contrasts={"ab": "a - b", "a": "a"}, out=tmp_path / "effects.zarr")
    assert list(ds.participant_id.values) == ["00", "01", "02", "03"]
    own = dg.first_level([tmp_path / "4.nii", tmp_path / "5.nii"], [EVENTS] * 2, tr=2).test("a - b")
    assert_allclose(ds.ab[2].sel(voxel=own.voxel), own.effect)
    assert_allclose(ds.ab_variance[2].sel(voxel=own.voxel), own.se**2)
    assert (dg.fit("ab ~ age", ds, errors=dg.Variances("ab_variance")).n == 3).all()


def test_the_commands_from_runs_to_maps(study, tmp_path, capsys):
    effects, group, one, page = (str(tmp_path / name) for name in ("e.zarr", "g.zarr", "o.zarr", "r.html"))
    assert main(["first-level", str(study), "--tr", "2", "--contrast", "a - b", "--out", effects]) == 0
    model = ["effect ~ 1", "--errors", "Variances(variance)", "--test", "Intercept"]
    assert main(["fit", effects, *model, "--out", group]) == 0
    assert any(path.name.endswith(".nii.gz") for path in dg.export(group, tmp_path / "maps"))
    subject = [str(tmp_path / "0.nii"), "--events", str(tmp_path / "events.tsv"), "--tr", "2"]
    assert main(["first-level", *subject, "--test", "a - b", "--correct", "fdr", "--out", one]) == 0
    assert "AR(1)" in capsys.readouterr().out
    assert main(["report", one, "--out", page]) == 0


def test_a_cohort_is_checked_before_it_is_read(study, tmp_path):
    for contrast, message in (
        ("a - c", "participant_id 03: Unknown coefficient 'c'"),
        ("a, b", "several rows"),
    ):
        with pytest.raises(dg.DistGLMError, match=message):
            dg.first_level(study, tr=2, contrasts=contrast, out=tmp_path / "effects.zarr")
    assert not list(tmp_path.glob("*effects*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tr": None}, "Give the repetition time"),
        ({"tr": 2000}, "in seconds"),
        ({"events": EVENTS.assign(onset=EVENTS.onset * 1000)}, "onsets are in seconds"),
        ({"events": EVENTS.assign(duration=np.nan)}, "lacks its onset, duration"),
        ({"events": EVENTS.replace({"a": "run"})}, "two columns named 'run'"),
        ({"events": [EVENTS] * 2}, "Each run needs its events"),
        ({"confounds": pd.DataFrame({"x": np.arange(79.0)})}, "79 rows"),
        ({"confounds": pd.DataFrame({"fd": np.arange(80.0)}), "censor": "fdd > 1"}, "Did you mean 'fd'"),
        ({"high_pass": 0.01}, "period in seconds"),
        ({"hrf": "smp"}, "Did you mean 'spm'"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.first_level(noise(tmp_path / "bold.nii"), **{"events": EVENTS, "tr": 2, **options})


def test_centred_data_are_not_scaled(tmp_path):
    with pytest.raises(dg.DistGLMError, match="scale=False"):
        dg.first_level(noise(tmp_path / "bold.nii", signal=-500), EVENTS, tr=2)


def test_it_asks_for_nilearn(monkeypatch):
    monkeypatch.setattr("distglm.fmri.design.find_spec", lambda name: None)
    with pytest.raises(dg.DistGLMError, match=r"distglm\[brain\]"):
        dg.first_level("bold.nii", EVENTS, tr=2)


def test_large_scans_leave_scratch_with_their_last_reader(tmp_path):
    with small_blocks("8 KiB"), dask.config.set({"distglm.scratch": str(tmp_path / "scratch")}):
        residuals = dg.first_level(noise(tmp_path / "bold.nii"), EVENTS, tr=2).residuals
    gc.collect()
    assert residuals.notnull().all()
    del residuals
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())
