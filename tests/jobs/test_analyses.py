"""A job reaches every analysis, and gives what the library gives."""

import inspect

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import distglm as dg
from distglm import jobs
from distglm.geometry import Volume, with_geometry
from distglm.jobs.analyses import CORRECTABLE, analyses, parameters_of
from tests.jobs.study import AGE, Study, assert_equal

FORMULA = "y ~ age + sex + site"
NEW = {"age": [30, 50], "sex": "F", "site": "A"}
# For each analysis: its options in a job, and the same request in Python.
OF_A_PLAIN_FIT = {
    "test": ('hypothesis = "age"\nalternative = "less"', lambda fit, _: fit.test("age", "less")),
    "anova": ("type = 3", lambda fit, _: fit.anova(3)),
    "effect_size": ("hypothesis = [0, 0, 0, 0, 1]", lambda fit, _: fit.effect_size([0, 0, 0, 0, 1])),
    "means": ('factors = "site"\nat = {age = 40}', lambda fit, _: fit.means("site", at={"age": 40})),
    "pairwise": ('factor = "site"\nby = ["sex"]', lambda fit, _: fit.pairwise("site", by=["sex"])),
    "goodness": ("", lambda fit, _: fit.goodness()),
    "compare": ('other = "y ~ age"', lambda fit, data: fit.compare(dg.fit("y ~ age", data))),
    "vif": ("", lambda fit, _: fit.vif()),
    "predict": ('new_data = {age = [30, 50], sex = "F", site = "A"}', lambda fit, _: fit.predict(NEW)),
    "manova": (
        'over = "v"\ntransform = "differences"',
        lambda fit, _: fit.manova(None, "v", transform="differences"),
    ),
    "diagnostics": ("", lambda fit, _: fit.diagnostics()),
    "influence": ("", lambda fit, _: fit.influence()),
    "remove": ('terms = ["site"]', lambda fit, _: fit.remove("site")),
    "permute": (
        'hypothesis = "age"\nn = 50\nstatistic = "tfce"\nadjacency = {v = "v.npy"}',
        lambda fit, _: fit.permute("age", 50, "tfce", adjacency={"v": np.ones((4, 4))}),
    ),
    "smoothness": ("", lambda fit, _: fit.smoothness()),
    "rft": ('hypothesis = "age"', lambda fit, _: fit.rft("age")),
    "rank_test": ('formula = "y ~ site"', lambda _, data: dg.rank_test("y ~ site", data)),
    "rm_anova": (
        'formula = "y ~ sex"\nwithin = "v"',
        lambda _, data: dg.rm_anova("y ~ sex", data, within="v"),
    ),
    "conjunction": (
        'results = ["test", 1]',
        lambda fit, _: dg.conjunction(fit.test("age", "less"), fit.test("age", "less")),
    ),
    **{
        name: ("", lambda fit, _, name=name: getattr(fit, name).to_dataset(name=name))
        for name in ("coef", "se", "sigma", "r2", "n", "df", "status", "residuals", "fitted", "weights")
    },
}


def test_every_method_and_function_of_the_library_is_reached():
    methods = {name for name in vars(dg.Fit) if not name.startswith("_")}
    plumbing = {"require", "gather", "inputs", "per_observation", "features", "formula", "rank", "n_dropped"}
    in_other_ways = {"moderate", "update", "summary"}  # [model], scheduled runs, the log
    assert methods - plumbing - in_other_ways <= set(analyses())
    assert set(analyses()) == {*OF_A_PLAIN_FIT, "mean_weight", "variance_components"}

    functions = {name for name in dg.__all__ if inspect.isfunction(getattr(dg, name))}
    by_other_keys = {"fit", "correct", "clusters", "export", "report", "regions", "first_level", "read_table"}
    no_analyses = {"ingest", "join", "merge", "load", "open", "save", "plan", "run", "simulate_cohort"}
    assert functions - by_other_keys - no_analyses == {"rank_test", "rm_anova", "conjunction"}


def test_options_are_the_functions_own():
    for name, function in analyses().items():
        own = set(inspect.signature(function).parameters) - {
            "self",
            "fit",
            "data",
            "checkpoint",
            "storage_options",
        }
        assert own <= {each.name for each in parameters_of(name).values()}


@pytest.mark.filterwarnings("ignore::distglm.DistGLMWarning")
def test_each_analysis_gives_the_librarys_result(study):
    np.save(study.folder / "v.npy", np.ones((4, 4)))
    tests = [
        f'[[tests]]\nanalysis = "{n}"\nname = "{n}"\n{options}\n'
        for n, (options, _) in OF_A_PLAIN_FIT.items()
    ]
    study.run("".join(tests), output='maps = "maps"')
    fit = dg.fit(FORMULA, study.store)
    for (name, (_, expected)), found in zip(OF_A_PLAIN_FIT.items(), study.results, strict=True):
        assert_equal(found, expected(fit, study.store))
        assert (name in CORRECTABLE) == ("p" in found and "p_adj" not in found)
    assert_equal(dg.load(study.out, group="fit").coef, fit.coef)
    assert len(list((study.folder / "maps").glob("*.json"))) == 1 + len(OF_A_PLAIN_FIT) - 5


def test_a_report_shows_results_of_every_kind(study):
    names = ["coef", "anova", "vif", "smoothness", "residuals", "rank_test"]
    study.run(
        "".join(f'[[tests]]\nanalysis = "{name}"\n{OF_A_PLAIN_FIT[name][0]}\n' for name in names),
        output='report = {path = "report.html", title = "<All>"}',
    )
    page = (study.folder / "report.html").read_text()
    assert all(text in page for text in ("&lt;All&gt;", "Kruskal-Wallis", "Type II"))


@pytest.mark.parametrize(
    ("model", "options", "attribute"),
    [
        ('robust = {psi = "huber", tuning = 2}', {"robust": dg.Robust("huber", tuning=2)}, "mean_weight"),
        ('errors = "Welch(sex)"', {"errors": dg.Welch("sex")}, "variance_components"),
        (
            'errors = {model = "Covariance", matrix = "v.npy"}',
            {"errors": dg.Covariance(np.arange(1.0, 61))},
            "se",
        ),
        ('weights = "w"\nvcov = "HC3"\nabsorb = false', {"weights": "w", "vcov": "HC3"}, "se"),
    ],
)
def test_estimators(study, model, options, attribute):
    np.save(study.folder / "v.npy", np.arange(1.0, 61))
    study.run(f'{AGE}[[tests]]\nanalysis = "{attribute}"', formula="y ~ age + sex", model=model)
    fit = dg.fit("y ~ age + sex", study.store, **options)
    test, values = study.results
    assert_equal(test, dg.correct(fit.test("age"), "fdr"))
    expected = getattr(fit, attribute)
    assert_equal(
        values, expected if isinstance(expected, xr.Dataset) else expected.to_dataset(name=attribute)
    )


def test_moderation_and_a_correction_with_options(study):
    study.run(
        '[[tests]]\nhypothesis = "age"\ncorrect = {method = "holm", over = "u"}', model="moderate = true"
    )
    expected = dg.correct(dg.fit(FORMULA, study.store).moderate().test("age"), "holm", over="u")
    assert_equal(study.results[0], expected)


def test_a_job_without_tests_saves_the_fit(study):
    study.run("")
    assert_equal(dg.load(study.out).coef, dg.fit(FORMULA, study.store).coef)
    assert study.run("").action == "unchanged"


def test_a_table_and_a_job_as_windows_saves_them(study):
    frame = pd.DataFrame({"y": [1.5, 2.0, -999, 4.5, 7.0, 6.0], "site": [1, 1, 1, 2, 2, 2]})
    frame.to_csv(study.folder / "scores.csv", index=False, sep=";", decimal=",")
    options = {
        "source": "scores.csv",
        "data": 'factors = ["site"]\nmissing = ["-999"]',
        "formula": "y ~ site",
    }
    job = study.job('[[tests]]\nanalysis = "rank-test"', **options)
    job.write_bytes(b"\xef\xbb\xbf" + job.read_bytes().replace(b"\n", b"\r\n"))
    assert jobs.load(job).model() is None
    dg.run(job)
    assert float(study.results[0].p) == pytest.approx(0.2)  # 2 of the 10 ways to choose 2 of 5 ranks
    assert dg.run(job).action == "unchanged"
    frame.assign(y=frame.y[::-1].values).to_csv(study.folder / "scores.csv", index=False)
    assert dg.run(job).action == "fitted"


@pytest.fixture
def brains(tmp_path):
    study = Study(tmp_path)
    volume = Volume(shape=(5, 4, 3), index=np.arange(60), affine=np.diag([2.0, 2, 2, 1]))
    y = np.random.default_rng(1).standard_normal((60, 60)) + 0.05 * study.data.age.values[:, None]
    study.data = with_geometry(study.data.drop_dims(["u", "v"]).assign(y=(("obs", volume.dim), y)), volume)
    dg.save(study.data, study.store, overwrite=True)
    atlas = (np.arange(60) // 30 + 1).astype(np.int16).reshape(5, 4, 3)
    nib.Nifti1Image(atlas, volume.affine).to_filename(tmp_path / "atlas.nii")
    return study


@pytest.mark.filterwarnings("ignore::distglm.DistGLMWarning")
def test_clusters_maps_and_a_search_region(brains):
    tests = f'{AGE}[[tests]]\nanalysis = "rft"\nhypothesis = "age"\nname = "near"\nsphere = [0, 0, 0, 2]'
    output = (
        'clusters = {path = "c.csv", atlas = "atlas.nii", peaks = 1}\nmaps = {path = "maps", prefix = "a"}'
    )
    brains.run(tests, output=output)
    test, near = brains.results
    assert near.attrs["n_searched"] == 4
    table = pd.read_csv(brains.folder / "c.csv").query("hypothesis == 'age'")
    expected = dg.clusters(test, brains.folder / "atlas.nii", peaks=1)
    assert len(table) and np.allclose(table["stat"], expected["stat"]) and set(expected) < set(table)
    image = nib.load(brains.folder / "maps" / "a_contrast-age_stat-t_statmap.nii.gz")
    np.testing.assert_allclose(image.get_fdata().ravel(), test["stat"], rtol=1e-6)


def test_regions_are_averaged_once_and_again_when_the_atlas_changes(brains, caplog):
    caplog.set_level("INFO", "distglm")
    atlas, options = brains.folder / "atlas.nii", {"data": 'regions = {atlas = "atlas.nii"}'}
    brains.run(**options)
    expected = dg.fit(FORMULA, dg.regions(brains.store, atlas=atlas))
    assert_equal(brains.results[0], dg.correct(expected.test("age"), "fdr"))
    assert brains.run(**options).action == "unchanged"
    assert brains.run('[[tests]]\nanalysis = "manova"\nover = "region"', **options).action == "reused"
    assert caplog.text.count("Making the data") == 1
    nib.Nifti1Image(np.ones((5, 4, 3), np.int16), np.diag([2.0, 2, 2, 1])).to_filename(atlas)
    assert brains.run(**options).action == "fitted"
    assert brains.results[0].sizes["region"] == 1
    with pytest.raises(dg.DistGLMError, match=r"model\.formula: Unknown column 'agee'"):
        brains.run(formula="y ~ agee", **options)


def test_first_level_of_one_subject_and_of_a_cohort(study):
    pytest.importorskip("nilearn")
    rng, folder = np.random.default_rng(0), study.folder
    events = pd.DataFrame({"onset": np.arange(4, 70, 12), "duration": 5, "trial_type": ["face", "house"] * 3})
    events.to_csv(folder / "events.tsv", sep="\t", index=False)
    for k in range(4):
        scans = (100 + rng.standard_normal((3, 3, 2, 40))).astype(np.float32)
        nib.Nifti1Image(scans, np.eye(4)).to_filename(folder / f"s{k}.nii")
    runs = pd.DataFrame({"participant_id": list("abcd"), "bold": [f"s{k}.nii" for k in range(4)]})
    runs.assign(events="events.tsv").to_csv(folder / "runs.csv", index=False)
    shared = '[data.first_level]\ntr = 2\nhigh_pass = false\nerrors = "independent"\n'
    options = {"tr": 2, "high_pass": None, "errors": "independent"}

    one = {"source": "s0.nii", "data": f'{shared}events = "events.tsv"', "formula": None}
    study.run('[[tests]]\nhypothesis = "face - house"', **one)
    expected = dg.first_level(folder / "s0.nii", folder / "events.tsv", **options).test("face - house")
    assert_equal(study.results[0], expected)
    assert study.results[0].attrs["first_level"] == expected.attrs["first_level"]
    with pytest.raises(dg.DistGLMError, match=r"tests\[1\]\.hypothesis: Unknown .*'hous'"):
        study.run('[[tests]]\nhypothesis = "face - hous"', **one)

    many = {
        "source": "runs.csv",
        "data": f'{shared}contrasts = "face"\nout = "e.zarr"',
        "formula": "effect ~ 1",
    }
    mean = '[[tests]]\nhypothesis = "Intercept"'
    study.run(mean, **many)
    effects = dg.first_level(folder / "runs.csv", contrasts="face", out=folder / "own.zarr", **options)
    assert_equal(dg.open(folder / "e.zarr"), effects)
    assert_equal(study.results[0], dg.fit("effect ~ 1", effects).test("Intercept"))
    assert study.run(mean, **many).action == "unchanged"
    events.assign(duration=4).to_csv(folder / "events.tsv", sep="\t", index=False)
    assert dg.run(study.file, check=True).action == "fitted"
