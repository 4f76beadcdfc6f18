"""`dg.correct` and `dg.conjunction`."""

import numpy as np
import xarray as xr

import distglm as dg
from benchmarks.calibration.rates import CONDITIONS, Case
from benchmarks.calibration.studies import EFFECT, extended, outcomes, plain, simulate, tested

_TESTS, _REAL = 100, 20
_METHODS = ("bonferroni", "holm", "hochberg", "fdr", "fdr_by", "fdr_bky")


def _corrected(method: str, correlated: bool) -> Case:
    """A trial is a family of tests. Its error is any false positive, or for FDR their share of the positives."""

    def correlate(own: dict, noise) -> dict:
        shared = noise(len(own["y"]))[:, np.arange(own["y"].shape[1]) // _TESTS]
        return {"y": (own["y"] + shared) / np.sqrt(2)}

    def trials(rng: np.random.Generator, count: int, _: int, condition: str | None) -> tuple:
        effects = np.tile(1.5 * EFFECT * (np.arange(_TESTS) < _REAL), count)
        data = simulate(extended(plain(20), correlate) if correlated else plain(20), rng, effects, condition)
        p = xr.Dataset({"p": (("family", "test"), tested("y ~ x")(data).values.reshape(count, _TESTS))})
        positive = dg.correct(p, method, over="test").p_adj.values <= 0.05
        false = positive[:, _REAL:].sum(axis=1)
        errors = false / np.maximum(positive.sum(axis=1), 1) if method.startswith("fdr") else false > 0
        return errors[:, None], positive[:, :_REAL]

    name = f"`{method}`" + ", outcomes correlate by 0.5" * correlated
    return Case(name, trials, 3000, CONDITIONS * (not correlated))


def _conjunction(null: str) -> Case:
    def analysis(data: xr.Dataset) -> xr.DataArray:
        if null == "global":
            halves = (dg.fit("y ~ x", data.isel(obs=slice(k, None, 2))).test("x") for k in (0, 1))
            return dg.conjunction(*halves, null=null).p
        fit = dg.fit("y ~ x + z", data.assign(y=data.y + 2 * data.z))  # the worst case: one effect is plain
        return dg.conjunction(fit.test("x", "greater"), fit.test("z", "greater")).p

    return Case(f"`conjunction`, {null} null", outcomes(plain(30), analysis), conditions=CONDITIONS)


CASES = [
    *(_corrected(method, False) for method in _METHODS),
    *(_corrected(method, True) for method in ("hochberg", "fdr", "fdr_bky")),
    *map(_conjunction, ("conjunction", "global")),
]
