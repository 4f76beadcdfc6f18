"""Family-wise error rates of permutation tests over simulated null studies.

python -m benchmarks.error_rates [CASE ...]. Each rate must lie in the 99.9% binomial interval around 5%.
"""

import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import xarray as xr
from scipy import ndimage, stats

import distglm as dg
from benchmarks.harness import judge

ALPHA, N_SHUFFLES, N_ROWS, SHAPE = 0.05, 100, 48, (8, 8)


@dataclass(frozen=True)
class Case:
    """In every case y depends on z, and x correlates 0.7 with z but has no effect. Errors are smooth and t(5)."""

    options: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    h: str = "x"
    missing: float = 0.0
    families: bool = False  # of two and of four, whose members share much of x and of their errors
    unequal: bool = False  # x is a group of a third of the rows, with three times the errors
    sites: bool = False  # three, with large effects that the model lacks, on z too
    shape: tuple[int, int] = SHAPE

    def study(self, rng: np.random.Generator) -> xr.Dataset:
        family = np.repeat(np.arange(18), [2] * 12 + [4] * 6)

        def draw(*shape: int) -> np.ndarray:
            values = rng.standard_t(5, (N_ROWS, *shape))
            return values + 2 * self.families * rng.standard_t(5, (18, *shape))[family]

        x, spread = draw(), np.ones(N_ROWS)
        if self.unequal:
            x = 1.0 * (np.arange(N_ROWS) % 3 == 0)
            spread += 2 * x
        z = (x - x.mean()) / x.std() + stats.zscore(draw())
        errors = ndimage.gaussian_filter(draw(*self.shape), (0, 1, 1), mode="wrap")
        site = np.arange(N_ROWS) % 3
        if self.sites:
            z, errors = z + 2 * site, errors + rng.standard_normal((3, *self.shape))[site]
        y = errors * spread[:, None, None] + z[:, None, None]
        # The chance of a gap differs between outcomes, and rises with z.
        chance = self.missing * 2 * rng.random(self.shape) * (0.5 + stats.norm.cdf(z))[:, None, None]
        y[rng.random(y.shape) < chance] = np.nan
        columns = {"x": x, "z": z, "w": spread**-2, "family": family, "site": site}
        return xr.Dataset(
            {"y": (("obs", "u", "v"), y), **{name: ("obs", each) for name, each in columns.items()}}
        )

    def rejections(self, n_studies: int, seed: int) -> int:
        rng, count = np.random.default_rng(seed), 0
        for k in range(n_studies):
            fit = dg.fit("y ~ x + z", self.study(rng), **self.model)
            count += bool(fit.permute(self.h, N_SHUFFLES, seed=k, **self.options).p_adj.min() <= ALPHA)
        return count


FAMILIES = {"blocks": "family", "exchange": "both"}
SIZE, MASS = ({"statistic": name, "cluster_threshold": 0.05} for name in ("cluster_size", "cluster_mass"))
METHODS = {
    "freedman-lane": {},
    "smith": {"method": "smith"},
    "flips": {"shuffle": "flip"},
    "f": {},
    "cluster-size": SIZE,
    "cluster-mass": MASS,
    "tfce": {"statistic": "tfce"},
}
CASES = {
    f"{name}{suffix}": Case({**options, **blocks}, h="x, z = 1" if name == "f" else "x", **data)
    for name, options in METHODS.items()
    for suffix, blocks, data in (
        ("", {}, {}),
        ("+missing", {}, {"missing": 0.15}),
        ("+families", FAMILIES, {"families": True}),
    )
} | {
    "within": Case({"blocks": "family"}, families=True),
    "sites": Case({"blocks": "site"}, sites=True),
    "sites+missing": Case({"blocks": "site"}, sites=True, missing=0.15),
    "whole": Case({"blocks": "family", "exchange": "whole"}, families=True),
    "families+missing": Case(FAMILIES, families=True, missing=0.15),
    "intercept": Case(h="Intercept"),
    "step-down": Case({"step_down": True}),
    "weights": Case(model={"weights": "w"}, unequal=True),
    "welch": Case({"variance_groups": "x"}, unequal=True),
    "welch+missing": Case({"variance_groups": "x"}, unequal=True, missing=0.15),
    "welch+flips": Case({"variance_groups": "x", "shuffle": "flip"}, unequal=True),
    "wild": Case({"method": "wild"}, unequal=True),
    "wild+missing": Case({"method": "wild"}, unequal=True, missing=0.15),
    "wild+families": Case({"method": "wild", "blocks": "family"}, families=True),
    "robust": Case(model={"robust": dg.Robust(calibrate=False)}, shape=(2, 3)),
    "robust+missing": Case(model={"robust": dg.Robust(calibrate=False)}, shape=(2, 3), missing=0.15),
}


def error_rates(names: list[str] | None = None, n_studies: int = 1000) -> Iterator[bool]:
    low, high = np.array(stats.binom.interval(0.999, n_studies, ALPHA)) / n_studies
    for name in names or CASES:
        least = 0 if CASES[name].sites else low  # a model that lacks large effects is tested conservatively
        rate = CASES[name].rejections(n_studies, zlib.crc32(name.encode())) / n_studies
        yield judge(
            name, f"family-wise error {rate:.1%} (target {least:.1%} to {high:.1%})", least <= rate <= high
        )


if __name__ == "__main__":
    sys.exit(not all(list(error_rates(sys.argv[1:]))))
