"""Runs that fail, race or are killed leave whole results, and are resumed."""

import errno
import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import zarr

import distglm as dg
from distglm.cli import main
from distglm.engine import checkpoint, resumption
from distglm.jobs import records
from distglm.jobs.failures import RetryError
from tests.jobs.study import AGE, SHUFFLES, assert_equal
from tests.support import cohort

FORMULA = "y ~ age + sex + site"


@contextmanager
def when_logged(text, action):
    """Act once, in the run's own thread, as a line is logged."""

    class Trigger(logging.Handler):
        def emit(self, record):
            if text in record.getMessage() and self in log.handlers:
                log.removeHandler(self)
                action()

    log, trigger = logging.getLogger("distglm"), Trigger()
    log.addHandler(trigger)
    try:
        yield
        assert trigger not in log.handlers, f"{text!r} was not logged"
    finally:
        log.removeHandler(trigger)


def interrupt():
    raise KeyboardInterrupt


def interrupted(study, at, *args, **options):
    with when_logged(at, interrupt):
        assert main(["run", str(study.job(*args, **options))]) == 130


def test_finished_work_is_resumed_and_then_removed(study, caplog):
    (study.folder / "work").mkdir()
    (study.folder / "work/notes.txt").write_text("mine")
    interrupted(study, "Running tests[2]", AGE + SHUFFLES, output='checkpoints = "work"')
    assert not study.out.exists()
    caplog.clear()
    dg.run(study.file)
    assert re.findall(r"(Fitting|Resuming after \S+|Running tests\S+)", caplog.text) == [
        "Resuming after the",
        "Resuming after tests[1]",
        "Running tests[2]",
    ]
    assert_equal(study.results[1], dg.fit(FORMULA, study.store).permute("sex", 200, seed=7))
    assert os.listdir(study.folder / "work") == ["notes.txt"] and not study.litter()


def test_work_on_other_data_or_another_model_is_not_resumed(study):
    interrupted(study, "Writing")
    dg.save(study.data.assign(y=-study.data.y), study.store, overwrite=True)
    interrupted(study, "Fitting")
    interrupted(study, "Writing", formula="y ~ age")
    study.run()
    assert_equal(study.results[0], dg.correct(dg.fit(FORMULA, study.store).test("age"), "fdr"))


def test_damaged_checkpoints_are_redone(study):
    interrupted(study, "Writing")
    chunks = list(study.folder.glob(".results.zarr.checkpoints/*.zarr/**/c/0"))
    (test,) = study.folder.glob(".results.zarr.checkpoints/*.zip")
    test.write_bytes(test.read_bytes().replace(b"fdr", b"FDR"))
    for chunk in filter(Path.is_file, chunks):
        chunk.write_bytes(b"damaged")
    assert chunks and study.run().action == "fitted" and study.results[0].attrs["correction"] == "fdr"
    assert_equal(study.results[0], dg.correct(dg.fit(FORMULA, study.store).test("age"), "fdr"))


def test_shuffles_and_a_fits_tasks_are_resumed(study, monkeypatch):
    dg.save(cohort(shape=(400,)).chunk(u=50), study.store, overwrite=True)
    job = {"tests": SHUFFLES, "rest": '[settings]\nblock-size = "64 KiB"\nscratch = "scratch"'}
    study.run(**job, out="undisturbed.zarr")
    computed, saved = [], []
    filled, save, write = resumption.Slot.filled, checkpoint.Checkpoint.save, records.write

    def saving(self, counts):
        save(self, counts)
        saved.append(counts.maxima.size)
        if len(saved) == 2:
            interrupt()

    monkeypatch.setattr(
        resumption.Slot, "filled", lambda self, work: filled(self, lambda: computed.append(1) or work())
    )
    monkeypatch.setattr(checkpoint.Checkpoint, "save", saving)
    monkeypatch.setattr(records, "write", lambda *_, **__: interrupt())
    assert main(["run", str(study.job(**job))]) == 130
    tasks = len(computed)
    monkeypatch.setattr(records, "write", write)
    assert [main(["run", str(study.file)]) for _ in range(2)] == [130, 0]
    assert len(computed) == tasks > 1
    assert 0 < saved[1] == saved[2] < 200
    assert_equal(study.results[0], dg.load(study.folder / "undisturbed.zarr"))


@pytest.mark.parametrize("moment", ["Fitting", "Writing"])
def test_data_that_change_during_a_run_give_no_results(study, moment):
    def edit():
        zarr.open_array(study.store / "y")[0] = 5.0

    with when_logged(moment, edit), pytest.raises(RetryError, match=r"data\.path: .* changed during the run"):
        study.run()
    assert not study.out.exists()
    study.run()
    assert_equal(study.results[0], dg.correct(dg.fit(FORMULA, study.store).test("age"), "fdr"))


@pytest.mark.parametrize("moment", ["Fitting", "Writing", "Publishing"])
def test_a_full_disk_keeps_the_old_results(study, moment, monkeypatch, capsys):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    study.run(formula="y ~ age")
    (old,) = study.results
    with when_logged(moment, lambda: monkeypatch.setattr(Path, "replace", full)):
        assert main(["run", str(study.job())]) == 75
    assert "No space left" in capsys.readouterr().err
    monkeypatch.undo()
    assert_equal(study.results[0], old)
    assert main(["run", str(study.file)]) == 0 and not study.litter()
    assert_equal(study.results[0], dg.correct(dg.fit(FORMULA, study.store).test("age"), "fdr"))


def test_a_store_that_appears_during_a_run_is_not_replaced(study):
    with (
        when_logged("Writing", lambda: dg.save(study.data, study.out)),
        pytest.raises(dg.DistGLMError, match="exists"),
    ):
        study.run()
    assert_equal(dg.load(study.out).y, study.data.y)


def start(job):
    return subprocess.Popen([sys.executable, "-m", "distglm", "run", job], stdout=-1, stderr=-1, text=True)


def test_a_second_run_waits_and_finds_the_work_done(study):
    job, second = study.job(), []

    def rival():
        second.append(start(job))
        assert any("Waiting for another run" in line for line in second[0].stderr)

    with when_logged("Fitting", rival):
        assert dg.run(job).action == "fitted"
    assert second[0].communicate()[0].startswith("unchanged") and not study.litter()


def test_sigterm_closes_the_cluster_and_keeps_finished_work(study, caplog):
    import psutil

    endless = SHUFFLES.replace("n = 200", "n = 100_000_000")
    with start(study.job(AGE + endless, rest='[cluster]\nkind = "local"\nworkers = 1')) as process:
        assert any("Running tests[2]" in line for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert "Finished work is kept" in process.communicate(timeout=60)[1]
    assert process.returncode == 143 and children
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, 1)[1])
    assert study.litter() == [".results.zarr.checkpoints"]
    study.run(AGE + SHUFFLES)
    assert "Resuming after tests[1]" in caplog.text


def test_no_cluster_has_its_own_exit_code(study):
    job = study.job(rest='[cluster]\nkind = "scheduler"\nscheduler_file = "none.json"\ntimeout = 0.1')
    assert main(["run", str(job)]) == 69


def test_a_few_kills_of_the_campaign():
    command = [sys.executable, "-m", "benchmarks.faults", "--trials", "3"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"all +3 ", done.stdout)
