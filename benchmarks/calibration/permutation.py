"""The family-wise error of `Fit.permute`. A trial is a whole study."""

from dataclasses import dataclass, field

import numpy as np
import xarray as xr
from scipy import ndimage, stats

import distglm as dg
from benchmarks.calibration.rates import CONDITIONS, Case
from benchmarks.calibration.studies import draw, spoil

N_SHUFFLES, N_ROWS = 100, 48


@dataclass(frozen=True)
class Study:
    """y depends on z, which correlates 0.7 with x. An effect of x lies in a quarter of the smooth outcomes."""

    options: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    h: str = "x"
    missing: bool = False
    families: bool = False  # of two and of four, whose members share much of x and of their errors
    unequal: bool = False  # x is a group of a third of the rows, with three times the errors
    sites: bool = False  # three, with large effects that the model lacks, on z too
    shape: tuple[int, int] = (8, 8)

    def data(self, rng: np.random.Generator, real: bool, condition: str | None) -> xr.Dataset:
        family, site = np.repeat(np.arange(18), [2] * 12 + [4] * 6), np.arange(N_ROWS) % 3

        def values(*shape: int, condition: str | None = None) -> np.ndarray:
            own = draw(rng, (N_ROWS, *shape), condition)
            return own + 2 * self.families * draw(rng, (18, *shape), condition)[family]

        x = 1.0 * (site == 0) if self.unequal else values()
        spread, z = 1 + 2 * x * self.unequal, stats.zscore(x) + stats.zscore(values())
        errors = ndimage.gaussian_filter(values(*self.shape, condition=condition), (0, 1, 1), mode="wrap")
        y = errors * spread[:, None, None]
        effect = real * 0.15 * np.sqrt(np.mean(spread**2) * (1 + 4 * self.families)) * stats.zscore(x)
        if self.sites:
            z, y = z + 2 * site, y + rng.standard_normal((3, *self.shape))[site]
        y = spoil(rng, y, x, None if condition == "missing" else condition) + z[:, None, None]
        y[:, : self.shape[0] // 2, : self.shape[1] // 2] += effect[:, None, None]
        if self.missing or condition == "missing":  # their chance differs between outcomes, and rises with z
            y[
                rng.random(y.shape) < 0.3 * rng.random(self.shape) * (0.5 + stats.norm.cdf(z))[:, None, None]
            ] = np.nan
        columns = {"x": x, "z": z, "w": spread**-2, "family": family, "site": site}
        return xr.Dataset(
            {"y": (("obs", "u", "v"), y), **{name: ("obs", each) for name, each in columns.items()}}
        )

    def __call__(self, rng: np.random.Generator, nulls: int, real: int, condition: str | None) -> tuple:
        def positive(k: int) -> bool:
            fit = dg.fit("y ~ x + z", self.data(rng, k >= nulls, condition), **self.model)
            return bool(fit.permute(self.h, N_SHUFFLES, seed=k, **self.options).p_adj.min() <= 0.05)

        found = np.array([positive(k) for k in range(nulls + real * (self.h != "Intercept"))])
        return found[:nulls, None], found[nulls:]


_FAMILIES = {"blocks": "family", "exchange": "both"}
_SIZE, _MASS = ({"statistic": name, "cluster_threshold": 0.05} for name in ("cluster_size", "cluster_mass"))
_STRESSED = {
    "Maximum t": Study(),
    "Cluster mass": Study(_MASS),
    "TFCE": Study({"statistic": "tfce"}),
}
_OTHERS = {
    "Cluster size": Study(_SIZE),
    "Maximum F": Study(h="x, z = 1"),
    "Smith": Study({"method": "smith"}),
    "Sign flips": Study({"shuffle": "flip"}),
    "Intercept": Study(h="Intercept"),
    "Step-down": Study({"step_down": True}),
    "Weights": Study(model={"weights": "w"}, unequal=True),
    "Bisquare, 2 x 3 outcomes": Study(model={"robust": dg.Robust(calibrate=False)}, shape=(2, 3)),
    "Families, within": Study({"blocks": "family"}, families=True),
    "Families, whole": Study({"blocks": "family", "exchange": "whole"}, families=True),
    "Families, both, TFCE, missing": Study({**_FAMILIES, "statistic": "tfce"}, families=True, missing=True),
    "Families, both, sign flips": Study({**_FAMILIES, "shuffle": "flip"}, families=True),
    "Within sites whose effects the model lacks": Study({"blocks": "site"}, sites=True),
    "Variance groups, unequal": Study({"variance_groups": "x"}, unequal=True),
    "Wild bootstrap, unequal": Study({"method": "wild"}, unequal=True),
    "Wild bootstrap, families": Study({"method": "wild", "blocks": "family"}, families=True),
}
CASES = [
    *(Case(name, study, 400, CONDITIONS) for name, study in _STRESSED.items()),
    *(Case(name, study, 400) for name, study in _OTHERS.items()),
]
