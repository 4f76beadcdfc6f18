"""Mixed models and group variances on simulated data: python -m benchmarks.mixed [speed|memory|null ...]."""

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


def null_p(kind: str, units: int, n_outcomes: int, seed: int = 0) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each test of a true null, the model's p and least squares'. Each group has at least `units` units."""
    if kind == "welch":
        rng, group = np.random.default_rng(seed), np.repeat([0, 1, 2], [units, 2 * units, 3 * units])
        y = rng.standard_normal((group.size, n_outcomes)) * np.array([3, 1, 1.5])[group, None]
        columns = {"group": ("obs", np.array(["a", "b", "c"])[group]), "age": ("obs", rng.random(group.size))}
        dataset, fixed = xr.Dataset({"y": (("obs", "voxel"), y), **columns}), "y ~ group + age"
        fit, tests = dg.fit(fixed, dataset, errors=dg.Welch("group")), ["group[T.b]", "group"]
    else:
        effects = "slope" if kind == "growth" else kind
        dataset = visits(effects, units * (4 if kind == "nested" else 2), 3, n_outcomes, seed)
        dataset = dataset.isel(obs=np.arange(dataset.sizes["obs"]) % 14 != 5)  # some miss a visit
        fixed, tests = "y ~ time + group", ["group", "time"]
        if kind == "growth":
            fixed, tests = "y ~ time * group", ["group = 0", "time:group"]
        fit = dg.fit(f"{fixed} + {EFFECTS[effects]}", dataset)
    plain = dg.fit(fixed, dataset)
    return {test: (fit.test(test).p.values, plain.test(test).p.values) for test in tests}


def null(
    kinds: tuple[str, ...] = ("welch", *EFFECTS, "growth"), sizes: tuple[int, ...] = (30, 10, 5)
) -> Iterator[bool]:
    """Rejections over the nominal rate, at .05 and .001, in 200,000 outcomes."""
    for kind in kinds:
        for units in sizes:
            parts = [null_p(kind, units, 50_000, seed) for seed in range(4)]
            for test in parts[0]:
                own, plain = np.hstack([part[test] for part in parts])
                ratios = [np.mean(p < alpha) / alpha for p in (own, plain) for alpha in (0.05, 0.001)]
                what = "{} a group, {}: {:.2f} {:.2f}; OLS {:.2f} {:.2f}; {} failed".format(
                    units, test, *ratios, np.isnan(own).sum()
                )
                if units >= 30:
                    yield judge(f"null, {kind}", what, all(0.7 <= ratio <= 1.3 for ratio in ratios[:2]))
                else:
                    print(f"{f'null, {kind}':<18} {what}", flush=True)


if __name__ == "__main__":
    main(speed, memory, null)
