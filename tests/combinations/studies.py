"""Small simulated studies, as awkward as asked."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

SHAPE = (6, 3)
SIZE = 18
PARTS = {"site": ["site[T.B]", "site[T.C]"], "sex": ["sex[T.M]"]}
TERMS = {
    "full": ["1", "age", "sex", "site"],
    "deficient": ["1", "dose", "age", "twin", "sex", "site"],  # twin is a line in dose
    "origin": ["0", "age", "dose"],
}


@dataclass(frozen=True)
class Study:
    """`y` on `obs`, `u` and `v`. Rows come in families of 1 to 6, in no order.

    `gaps` names what is missing: of the "outcome", at random and in awkward ways, or of a "predictor".
    """

    seed: int = 0
    n_families: int = 14
    design: str = "full"
    gaps: tuple[str, ...] = ()
    weighted: bool = False
    masked: bool = False
    dtype: str = "float64"
    offset: float = 0.0
    dims: tuple[str, ...] = ("obs", "u", "v")

    @cached_property
    def data(self):
        rng = np.random.default_rng(self.seed)
        sizes = np.append([1, 1, 6], rng.integers(2, 6, self.n_families - 3))
        order = rng.permutation(n := sizes.sum())
        family = np.repeat(np.arange(sizes.size), sizes)[order]
        visit = np.concatenate([np.sort(rng.permutation(size + 1)[:size]) for size in sizes])[order]
        sex, site = rng.permutation(n) % 2, rng.permutation(n) % 3
        rows = {"age": rng.uniform(20, 80, n), "dose": rng.random(n), "w": rng.uniform(0.4, 3, n)}
        rows |= {"twin": 3 - 2 * rows["dose"], "family": 7 * family, "visit": visit}
        rows |= {"sex": np.array(["F", "M"], object)[sex], "site": np.array(["A", "B", "C"], object)[site]}
        y = rng.standard_normal((n, SIZE)) * rng.uniform(0.5, 2, SIZE) * (1 + 0.5 * sex[:, None])
        y += rng.standard_normal((sizes.size, SIZE))[family] + rng.standard_normal((n, 1))
        y += (0.02 * rows["age"] + 0.5 * sex - 0.3 * site)[:, None]
        y[rng.integers(n)] += 6
        y = (20 * y + self.offset).astype(self.dtype)
        layers = {name: rng.uniform(0.4, 3, y.shape) for name in ("own_w", "own_x", "known")}
        layers["known"] *= 200
        y[:, 17] = 5
        if "outcome" in self.gaps and y.dtype.kind == "f":
            _spoil(y, layers, rows, rng)
        if "predictor" in self.gaps:
            rows["age"][rng.integers(n, size=2)] = np.nan
            rows["w"][rng.integers(n, size=2)] = 0, np.nan
            rows["site"][rng.integers(n)] = None
        inside = np.isin(np.arange(SIZE), [1, 6, 7, 8], invert=True)  # u = 2 is a whole chunk
        variables = {name: ("obs", values) for name, values in rows.items()}
        for name, values in {"y": y, **layers}.items():
            variables[name] = (("obs", "u", "v"), values.reshape(n, *SHAPE))
        variables["inside"] = (("u", "v"), inside.reshape(SHAPE))
        return xr.Dataset(variables, {"u": 10 * np.arange(6), "v": np.arange(3)}).transpose(*self.dims)

    def __getitem__(self, name):
        return flat(self.data[name])

    @cached_property
    def columns(self):
        """Of every design that is used here."""
        site = np.where(pd.isna(self["site"]), np.nan, 1.0)
        out = {name: self[name] for name in ("age", "dose", "twin")}
        out |= {"Intercept": np.ones(site.size), "sex[T.M]": 1.0 * (self["sex"] == "M")}
        return out | {f"site[T.{level}]": site * (self["site"] == level) for level in "BC"}


def _spoil(y, layers, rows, rng):
    n = len(y)
    y[:, 2:6][rng.random((n, 4)) < 0.12] = np.nan
    y[np.isnan(y[:, 2]), 7] = np.nan
    y[rows["site"] == "C", 9] = np.nan
    y[rows["site"] == "A", 10] = np.nan  # the reference level
    y[np.flatnonzero(rows["site"] == "B")[1:], 11] = np.nan  # a row of full leverage
    y[rows["sex"] == "M", 12] = np.nan
    y[:, 13] = np.nan
    y[rng.permutation(n)[1:], 14] = np.nan
    y[rng.permutation(n)[2:], 15] = np.nan
    y[rng.integers(n), 16] = np.inf
    y[rng.integers(n), 17] = np.nan
    for values in layers.values():
        values[rng.integers(n, size=3), [0, 3, 9]] = np.nan
    layers["own_w"][rng.integers(n), 4] = layers["known"][rng.integers(n), 4] = 0


def flat(array):
    """With the outcomes along one last axis."""
    if "u" not in array.dims:
        return array.values
    values = array.transpose(..., "u", "v").values
    return values.reshape(*values.shape[:-2], -1)
