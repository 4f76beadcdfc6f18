import re
import subprocess
import sys

import dask
import pytest
import xarray as xr

import distglm as dg
from distglm.cli import main
from distglm.engine import graph
from tests.support import assert_same, cohort, frame_of, small_blocks


@pytest.fixture
def store(tmp_path):
    dg.save(cohort(40, (4, 5)).chunk(u=2), tmp_path / "cohort.zarr")
    return str(tmp_path / "cohort.zarr")


@pytest.mark.parametrize("where", [[], ["--workers", "2"]])
def test_fit_writes_tests_and_the_fit(store, tmp_path, capsys, where):
    out = str(tmp_path / "results.zarr")
    assert (
        main(
            [
                "fit",
                store,
                "y ~ age + site",
                "--test",
                "age",
                "--test",
                "site",
                "--correct",
                "fdr",
                "--out",
                out,
                *where,
            ]
        )
        == 0
    )
    fit = dg.fit("y ~ age + site", store)
    assert_same(xr.open_zarr(out, consolidated=False), dg.correct(fit.test("age"), "fdr"))
    assert_same(dg.load(out, group="tests/2"), dg.correct(fit.test("site"), "fdr"))
    assert_same(dg.load(out, group="fit").coef, fit.coef)
    assert "outcomes significant at 0.05, after fdr correction" in capsys.readouterr().out


def test_fit_reads_a_table(tmp_path, capsys):
    data = frame_of(cohort(), u=0)
    data.to_csv(tmp_path / "table.csv", index=False)
    assert main(["fit", str(tmp_path / "table.csv"), "y ~ age + sex", "--test", "sex"]) == 0
    assert dg.fit("y ~ age + sex", data).summary() in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--test", "agee"], "Did you mean 'age'"),
        (["--test", "age", "--correct", "fdrr"], "Did you mean 'fdr'"),
        (["--out", "{store}"], "already exists"),
        (["--out", "{store}", "--overwrite"], "would overwrite"),
    ],
)
def test_refusals_come_before_the_outcome_is_read(store, tmp_path, capsys, options, cause):
    (tmp_path / "cohort.zarr/y/c/0/0/0").unlink()
    assert main(["fit", store, "y ~ age", *(option.format(store=store) for option in options)]) == 2
    assert cause in capsys.readouterr().err


def test_demo_finds_what_it_simulated(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    true, found, false = map(
        int, re.search(r"in (\d+) voxels: (\d+) were found, with (\d+) false", text).groups()
    )
    assert found > 0.9 * true
    assert false < 0.15 * found
    assert re.search(r"scan of (\S+); the lowest mean weight is that of \1\.", text)


def test_help_imports_nothing_heavy():
    code = "import sys, distglm.cli as c; c.build_parser(); print({'numpy', 'dask', 'xarray'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("on_cluster", [False, True])
def test_long_work_shows_progress(client, on_cluster, capsys, monkeypatch):
    monkeypatch.setattr(graph, "_PROGRESS_DELAY", 0)
    with (
        dask.config.set({"distglm.progress": True, "scheduler": client if on_cluster else "threads"}),
        small_blocks("64 KiB"),
    ):
        dg.fit("y ~ age", cohort(40, (1000,)))
    assert "least squares: 100%" in capsys.readouterr().err
