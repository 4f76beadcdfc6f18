"""Mixed models and group variances on simulated data: python -m benchmarks.mixed [speed] [memory]."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr
from numpy.testing import assert_allclose

import distglm as dg
from benchmarks.harness import compare, judge, main, seconds, timed

EFFECTS = {"intercept": "(1 | subject)", "slope": "(1 + time | subject)", "nested": "(1 | family/subject)"}
COVARIATES = [f"x{k}" for k in range(7)]
FIXED = " + ".join(["y ~ time + group", *COVARIATES])
N_LOOPED = 40
_LME4 = """
suppressMessages(library(lme4)); arguments <- commandArgs(TRUE); d <- read.csv(arguments[1])
y <- d[grep("^y", names(d))]; d$y <- y[[1]]; model <- lmer(as.formula(arguments[2]), d); t <- c()
invisible(refit(model, y[[2]])); used <- system.time(fits <- lapply(y, function(each) refit(model, each)))
cat(sum(used[1:2]), sapply(y[1:3], function(each) {d$y <- each; coef(summary(lmer(formula(model), d)))["time", 3]}))
"""


def visits(kind: str, n_subjects: int, n_visits: int, n_outcomes: int, seed: int = 0) -> xr.Dataset:
    """Outcomes with no fixed effect, in two groups of families of two, seen at irregular times."""
    rng, subject = np.random.default_rng(seed), np.repeat(np.arange(n_subjects), n_visits)
    time = np.tile(np.arange(n_visits), n_subjects) + rng.uniform(-0.2, 0.2, subject.size)

    def noise(n: int) -> np.ndarray:
        return rng.standard_normal((n, n_outcomes), dtype=np.float32)

    y = noise(subject.size) + noise(n_subjects)[subject]
    if kind == "slope":
        y += noise(n_subjects)[subject] * time[:, None].astype(np.float32)
    if kind == "nested":
        y += noise(n_subjects // 2 + 1)[subject // 2]
    columns = {"subject": subject, "family": subject // 2, "time": time, "group": subject // 2 % 2}
    columns |= {name: rng.standard_normal(subject.size) for name in COVARIATES}
    return xr.Dataset({"y": (("obs", "voxel"), y), **{name: ("obs", each) for name, each in columns.items()}})


def _lme4(formula: str, dataset: xr.Dataset) -> tuple[float, list[float]] | None:
    """CPU seconds for a refit, and the first outcomes' t; None if lme4 is not installed."""
    if (
        not shutil.which("Rscript")
        or subprocess.run(["Rscript", "-e", "library(lme4)"], capture_output=True).returncode
    ):
        return None
    frame = dataset.drop_vars("y").to_dataframe()
    frame[[f"y{j}" for j in range(N_LOOPED)]] = dataset.y.values[:, :N_LOOPED].astype(float)
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(table := Path(folder, "data.csv"))
        Path(folder, "peer.R").write_text(_LME4)
        command = ["Rscript", f"{folder}/peer.R", str(table), formula]
        output = subprocess.check_output(command, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"})
    cpu, *t = map(float, output.split())
    return cpu / N_LOOPED, t


def speed() -> Iterator[bool]:
    """500 subjects with 3 visits and 10 columns, to t."""
    for kind, effects in EFFECTS.items():
        n_outcomes, target = (20_000, 200) if kind == "intercept" else (1000, 20)
        formula, dataset = f"{FIXED} + {effects}", visits(kind, 500, 3, n_outcomes)
        own = timed(lambda f=formula, d=dataset: dg.fit(f, d).test("time").stat.values, 2, n_outcomes)
        if peer := _lme4(formula, dataset):
            assert_allclose(own.result[:3], peer[1], atol=1e-3)
            yield compare(f"mixed, {kind}", "lme4::refit", own.cpu, peer[0], target, "CPU per outcome")
        else:
            print(f"mixed, {kind}: {seconds(own.cpu)} per outcome; lme4 is not installed")
        gappy = dataset.isel(voxel=slice(n_outcomes // 4))
        gappy["y"] = gappy.y.where(np.random.default_rng(1).random(gappy.y.shape) > 0.05)
        own = timed(lambda f=formula, d=gappy: dg.fit(f, d).test("time"), 1, n_outcomes // 4, warm=False)
        print(f"{'  with 5% NaN':<18} CPU per outcome: {seconds(own.cpu)}")


_MEASURED = """
import re, sys, time, distglm as dg
start = time.perf_counter(); result = dg.fit(sys.argv[1], sys.argv[2]).test("time"); assert not result.status.any()
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def memory(n_outcomes: int = 8000) -> Iterator[bool]:
    """40,000 subjects with two visits, from a store larger than the limit, in a fresh process (Linux)."""
    part = visits("nested", 40_000, 2, 100)
    part["y"] = part.y.chunk()
    for kind, width in (("intercept", n_outcomes), ("nested", 100)):
        with tempfile.TemporaryDirectory() as folder:
            dg.save(
                xr.concat([part] * (width // 100), "voxel", data_vars="minimal"), store := f"{folder}/y.zarr"
            )
            output = subprocess.check_output(
                [sys.executable, "-c", _MEASURED, f"{FIXED} + {EFFECTS[kind]}", store]
            )
        wall, kibibytes = map(float, output.split())
        what = f"80,000 x {width:,}: {seconds(wall)}, peak {kibibytes * 1024 / 1e9:.2f} GB (target 2 GB)"
        yield judge(f"mixed, {kind}", what, kibibytes * 1024 < 2e9)


if __name__ == "__main__":
    main(speed, memory)
