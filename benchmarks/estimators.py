"""Further estimators on 500 x 100,000 simulated values with 10 columns, beside a statsmodels loop."""

from collections.abc import Callable, Iterator

import numpy as np
import statsmodels.api as sm
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import distglm as dg
from benchmarks.fitting import problem
from benchmarks.harness import compare, main, timed

N_OBS, N_OUTCOMES, N_LOOPED = 500, 100_000, 100


def estimators(gaps: float = 0.0) -> Iterator[bool]:
    rng = np.random.default_rng(1)
    y = rng.standard_normal((N_OBS, N_OUTCOMES), dtype=np.float32)
    other = rng.random(y.shape, dtype=np.float32) + np.float32(0.5)
    if gaps:
        y[rng.random(y.shape, dtype=np.float32) < gaps] = np.nan
    formula, dataset, x = problem(y, 10)
    group = np.arange(N_OBS) // 4
    dataset = dataset.assign(other=(dataset.y.dims, other), group=("obs", group))
    wide_formula, wide, wide_x = problem(y, 200)

    def ols(j: int, design: np.ndarray) -> sm.OLS:
        return sm.OLS(y[:, j].astype(float), design, missing="drop" if gaps else "none")

    def clustered(j: int) -> object:
        return ols(j, x).fit(cov_type="cluster", cov_kwds={"groups": group[~np.isnan(y[:, j])]})

    cases: dict[str, tuple[Callable, Callable]] = {
        "HC3": (lambda: dg.fit(formula, dataset, vcov="HC3"), lambda j: ols(j, x).fit(cov_type="HC3")),
        "CR1": (lambda: dg.fit(formula, dataset, cluster="group", vcov="CR1"), clustered),
        "CR2": (lambda: dg.fit(formula, dataset, cluster="group"), clustered),  # statsmodels has only CR1
        "own weights": (
            lambda: dg.fit(formula, dataset, weights="other"),
            lambda j: sm.WLS(
                y[:, j].astype(float), x, other[:, j].astype(float), missing="drop" if gaps else "none"
            ).fit(),
        ),
        "own covariate": (
            lambda: dg.fit(f"{formula} + other", dataset),
            lambda j: ols(j, np.column_stack([x, other[:, j]])).fit(),
        ),
        "absorbed": (
            lambda: dg.fit(formula, dataset, absorb="group"),
            lambda j: ols(j, np.column_stack([x, np.eye(group.max() + 1)[group, 1:]])).fit(),
        ),
        "200 columns": (
            lambda: dg.fit(wide_formula, wide.isel(voxel=slice(10_000 if gaps else None))),
            lambda j: ols(j, wide_x).fit(),
        ),
    }
    for name, (ours, theirs) in cases.items():
        own = timed(lambda run=ours: run().test("x0").stat.values, repeats=1)
        with threadpool_limits(1):
            loop = timed(lambda run=theirs: [run(j).tvalues[1] for j in range(N_LOOPED)], 1, N_LOOPED)
        assert_allclose(own.result[:N_LOOPED], loop.result, atol=0.1 if name == "CR2" else 1e-8)
        label = f"{name}, {gaps:.0%} NaN" if gaps else name
        yield compare(label, "statsmodels", own.cpu / own.result.size, loop.cpu, 30, "CPU per outcome")


def with_gaps() -> Iterator[bool]:
    return estimators(0.05)


if __name__ == "__main__":
    main(estimators, with_gaps)
