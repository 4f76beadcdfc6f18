"""A faulty job is refused with its key, before a worker starts, an outcome is read or a file is written."""

import re

import pytest

import distglm as dg
from distglm.cli import main
from distglm.jobs import running
from tests.jobs.study import AGE, Study


def second(text):
    return {"tests": f"{AGE}[[tests]]\n{text}"}


def shuffling(text):
    return second(f'analysis = "permute"\nhypothesis = "age"\n{text}')


CASES = [
    (
        second('hypothesis = "sex"\ncorect = "fdr"'),
        "tests[2].corect: Unknown key 'corect'. Did you mean 'correct'",
    ),
    (
        second('hypothesis = "sex"\ncorrect = "fdrr"'),
        "tests[2].correct: Unknown correction 'fdrr'. Did you mean",
    ),
    (
        second('hypothesis = "sex"\ncorrect = {method = "fdr", over = "uu"}'),
        "tests[2].correct.over: Unknown dim",
    ),
    (second('hypothesis = "agee"'), "tests[2].hypothesis: Unknown"),
    (second('hypothesis = "age - sexx"'), "tests[2].hypothesis: Unknown"),
    (second("hypothesis = 3"), "tests[2].hypothesis must be text in quotes, or a list"),
    (second("hypothesis = \"__import__('os').getcwd()\""), "tests[2]"),
    (second('name = "x"'), "tests[2].hypothesis is missing"),
    (
        second('hypothesis = "age"\nalternative = "grater"'),
        "tests[2].alternative: Unknown alternative 'grater'",
    ),
    (second('hypothesis = "age"\nlevel = 95'), "tests[2].level: The confidence level"),
    (second('hypothesis = "age"\nlevel = nan'), "tests[2].level must be a number"),
    (second('analysis = "anvoa"'), "tests[2].analysis: Unknown analysis 'anvoa'. Did you mean 'anova'"),
    (second('analysis = "clusters"'), "tests[2].analysis: Ask for clusters under [output]"),
    (second('analysis = "anova"\ntype = 4'), "tests[2].type: "),
    (second('analysis = "vif"\ncorrect = "fdr"'), "tests[2].correct: The analysis 'vif' gives no p-values"),
    (second('analysis = "means"\nfactors = ["sight"]'), "tests[2].factors: Unknown"),
    (second('analysis = "pairwise"\nfactor = "site"\nadjust = "tuckey"'), "tests[2].adjust: Unknown"),
    (second('analysis = "compare"\nother = "y ~ agee"'), "tests[2].other: Unknown column 'agee'"),
    (second('analysis = "manova"\nover = "vv"'), "tests[2].over: Unknown"),
    (second('analysis = "remove"\nterms = "sight"'), "tests[2].terms: Unknown term"),
    (second('analysis = "predict"\nnew_data = "new.csv"'), "tests[2].new_data: There is nothing at"),
    (second('analysis = "predict"\nnew_data = {age = 3}'), "Unknown column 'sex'"),
    (second('analysis = "rft"\nhypothesis = "age"\nmask = "roi"'), "tests[2].mask: Unknown column 'roi'"),
    (second('analysis = "rft"\nhypothesis = "age"\nconnectivity = 7'), "tests[2].connectivity"),
    (second('analysis = "rank_test"'), "A rank test takes one predictor"),
    (second('analysis = "rank_test"\nformula = "y ~ site"\nlevels = ["A", "D"]'), "tests[2].levels: Unknown"),
    (second('analysis = "rm_anova"\nformula = "y ~ sex"\nwithin = "vv"'), "tests[2].within: Unknown"),
    (second('analysis = "conjunction"\nresults = ["age", "agee"]'), "tests[2].results: Unknown earlier test"),
    (second('analysis = "conjunction"\nresults = [1, 1]\nnull = "globl"'), "tests[2].null: Unknown"),
    (second('analysis = "mean_weight"'), "tests[2]: mean_weight needs a robust fit"),
    (shuffling('n = "500"'), "tests[2].n must be a whole number; got '500'"),
    (shuffling("n = true"), "tests[2].n must be a whole number"),
    (shuffling("n = 1"), "tests[2].n: "),
    (shuffling('statistic = "tfec"'), "tests[2].statistic: Unknown statistic 'tfec'. Did you mean 'tfce'"),
    (shuffling('blocks = "famly"'), "tests[2].blocks: Unknown column"),
    (shuffling('statistic = "tfce"\nwrap = "w"'), "tests[2].wrap: Unknown"),
    (shuffling('correct = "fdr"'), "tests[2].correct: The analysis 'permute' corrects its own"),
    (
        shuffling("") | {"model": "moderate = true"},
        "tests[2]: permute is not available for a fit with moderated",
    ),
    (second('analysis = "manova"') | {"model": 'robust = "huber"'}, "tests[2]: MANOVA is not available"),
    ({"model": 'robust = "huber"\nmoderate = true'}, "model.moderate: Moderation is not available"),
    ({"model": 'robust = "hubber"'}, "model.robust: Unknown robust estimator 'hubber'"),
    ({"model": "robust = {tunning = 2}"}, "model.robust.tunning: Unknown key"),
    ({"model": 'errors = {model = "AR", by = "rn"}'}, "model.errors: Unknown column 'rn'"),
    ({"model": 'errors = "AR(1, time=sex)"'}, "model"),
    ({"model": 'weight = "w"'}, "model.weight: Unknown key 'weight'. Did you mean 'weights'"),
    ({"model": 'moderate = "yes"'}, "model.moderate must be true or false"),
    ({"model": 'mask = "brian"'}, "model.mask: Unknown column"),
    ({"formula": "y ~ agee"}, "model.formula: Unknown column 'agee'. Did you mean 'age'"),
    ({"formula": "y ~ open('marker', 'w')"}, "model"),
    ({"formula": None}, "model.formula is missing"),
    (
        {"formula": "y ~ sex", "model": 'weights = "w"', "tests": '[[tests]]\nanalysis = "rank_test"'},
        "no effect",
    ),
    ({"tests": '[tests]\nhypothesis = "age"'}, "in double brackets"),
    ({"tests": '[[test]]\nhypothesis = "age"'}, "test: Unknown key 'test'. Did you mean 'tests'"),
    ({"source": "cohrot.zarr"}, "data.path: There is nothing at"),
    ({"source": "C:\\users"}, "single quotes"),
    ({"data": 'factors = ["site"]'}, "data.factors applies only to a table"),
    (
        {"out": "cohort.zarr", "output": "overwrite = true"},
        "output.path: It would overwrite or alter data.path",
    ),
    ({"out": "cohort.zarr/results"}, "output.path: It would overwrite or alter data.path"),
    ({"out": "link/results"}, "output.path: It would overwrite or alter data.path"),
    ({"out": ".", "output": "overwrite = true"}, "output.path: It would overwrite or alter the job file"),
    ({"out": "job.toml/results.zarr"}, "output.path"),
    ({"output": 'maps = "."'}, "output.maps: It would overwrite"),
    ({"output": 'report = "results.zarr/report.html"'}, "output.report: It lies in output.path"),
    ({"output": 'checkpoints = "results.zarr/work"'}, "output.checkpoints: It lies in output.path"),
    ({"output": 'checkpoints = "cohort.zarr"'}, "output.checkpoints: It would overwrite or alter data.path"),
    ({"output": 'report = "report.pdf"'}, "output.report: It is one file"),
    ({"output": 'report = {path = "r.html", alpha = 5}'}, "output.report.alpha: "),
    ({"output": 'maps = {path = "m", formats = "nifty"}'}, "output.maps.formats: Unknown format 'nifty'"),
    (
        {"output": 'maps = {path = "m", formats = "nifti"}'},
        "output.maps.formats: These results have no geometry",
    ),
    ({"output": 'clusters = {path = "c.csv", peaks = 0}'}, "output.clusters.peaks: "),
    (
        {"rest": '[settings]\nblock_size = "1 MiB"'},
        "settings.block_size: Unknown key 'block_size'. Did you mean",
    ),
    ({"rest": '[settings]\nblock-size = "large"'}, "settings.block-size: "),
    ({"rest": "[cluster]\nworker = 2"}, "cluster.worker: Unknown key 'worker'. Did you mean 'workers'"),
    ({"rest": '[cluster]\nkind = "slrum"'}, "cluster.kind: "),
    ({"rest": '[cluster]\nkind = "local"\nworkers = 0'}, "cluster.workers: "),
]


@pytest.fixture(scope="module")
def unreadable(tmp_path_factory):
    """Reading its outcome is an error that no case expects."""
    study = Study(tmp_path_factory.mktemp("refusals"))
    (study.store / "y/c/0/0/0").write_bytes(b"damaged")
    (study.folder / "link").symlink_to(study.store)
    return study


@pytest.mark.parametrize(("job", "message"), CASES)
def test_refused(unreadable, job, message, monkeypatch):
    monkeypatch.setattr(running, "connect", None)
    before = sorted(unreadable.folder.rglob("*"))
    with pytest.raises(dg.DistGLMError, match=re.escape(message)) as refusal:
        unreadable.run(**job)
    assert "y/c/0" not in str(refusal.value)
    assert set(unreadable.folder.rglob("*")) - set(before) <= {unreadable.file}


def test_checking_a_sound_job_reads_no_outcome(unreadable, capsys, monkeypatch):
    from tests.jobs.test_analyses import OF_A_PLAIN_FIT

    monkeypatch.setattr(running, "connect", None)
    options = {name: text.replace('"v.npy"', "false") for name, (text, _) in OF_A_PLAIN_FIT.items()}
    job = unreadable.job(
        "".join(f'[[tests]]\nanalysis = "{n}"\nname = "{n}"\n{o}\n' for n, o in options.items())
    )
    before = unreadable.files()
    assert main(["run", str(job), "--check"]) == 0
    assert "would compute everything" in capsys.readouterr().out
    assert unreadable.files() == before


def test_files_that_are_no_job(tmp_path, capsys):
    assert main(["run", str(tmp_path / "none.toml")]) == 2
    assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ ERROR Can't read the job file", capsys.readouterr().err)
    for content, message in [
        ("[data]".encode("utf-16"), "UTF-8"),
        (b"[data", "not valid TOML"),
        (b"", r"\[data\]"),
    ]:
        (tmp_path / "job.toml").write_bytes(content)
        with pytest.raises(dg.DistGLMError, match=message):
            dg.run(tmp_path / "job.toml")
