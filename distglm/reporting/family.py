"""One family of tests as flat arrays: what is significant, what is strongest, and where it lies."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, unknown
from distglm.geometry import TEST_DIMS, Masked, Surface, geometry_of, places

_LEADING = ("effect", "se", "ci_low", "ci_high", "value", "ss", "stat", "df_num", "df")
_UNLISTED = ("mlog10p", "z", "z_score", "status")


def level_of(result: xr.Dataset, alpha: float | None) -> float:
    """The two-stage FDR correction holds only at the level that it was made for."""
    made_for = result.attrs.get("correction_alpha") if "p_adj" in result else None
    if alpha is not None and not 0 < alpha < 1:
        raise DistGLMError(f"alpha must lie between 0 and 1; got {alpha}.")
    if made_for is not None and alpha not in (None, made_for):
        raise DistGLMError(
            f"This result was corrected for alpha = {made_for}, so it can't be read at {alpha}."
        )
    return made_for or alpha or 0.05


def deciding_p(result: xr.Dataset) -> str:
    return next(name for name in ("p_adj", "p_perm", "p") if name in result)


def stat_label(result: xr.Dataset) -> str:
    if "stat" in result and "symbol" in result["stat"].attrs:
        return str(result["stat"].attrs["symbol"])
    is_t = result.attrs.get("test") == "t" or {"se", "df"} <= set(result)
    return "F" if "df_num" in result else "t" if is_t else "statistic"


def adjusted_over_pairs(result: xr.Dataset) -> bool:
    """Whether `p` itself allows for several comparisons, and so is not uniform under the null."""
    return result.attrs.get("adjust", "none") != "none"


def columns_of(result: xr.Dataset, dims: tuple[Hashable, ...]) -> list[str]:
    """The variables worth a column in a table of the cells of `dims`: estimates first, p-values last."""
    names = [str(name) for name, each in result.items() if set(each.dims) <= set(dims)]
    p_values = sorted((n for n in names if n == "p" or n.startswith("p_")), key=lambda n: (n == "p_adj", n))
    others = sorted(set(names) - {*_LEADING, *_UNLISTED, *p_values})
    return [*(name for name in _LEADING if name in names), *others, *p_values]


class Family:
    """A result with one p-value for each outcome. Positions are those in the flattened outcomes."""

    def __init__(self, result: xr.Dataset, alpha: float | None = None) -> None:
        self.result = result
        self.alpha = level_of(result, alpha)
        self.sizes = dict(result["p"].sizes)
        self.dims, self.shape = tuple(self.sizes), tuple(self.sizes.values())
        self.size = math.prod(self.shape)
        self.geometry = geometry_of(result)
        self._values: dict[str, np.ndarray] = {}

    @classmethod
    def of(cls, result: "xr.Dataset | Family", alpha: float | None = None) -> "Family":
        if isinstance(result, Family):
            return result
        if not isinstance(result, xr.Dataset) or "p" not in result:
            raise DistGLMError(
                "This plot needs a Dataset with a variable 'p', such as fit.test(...) returns."
            )
        apart = [dim for dim in TEST_DIMS if dim in result["p"].dims]
        for dim in apart:
            if result.sizes[dim] > 1:
                first = str(result[dim].values[0])
                raise DistGLMError(f"The result has several tests. Choose one: result.sel({dim}={first!r}).")
        return cls(result.squeeze(apart), alpha)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._values:
            available = [key for key, each in self.result.items() if set(each.dims) <= set(self.dims)]
            if name not in available:
                raise unknown("variable", name, available)
            self._values[name] = np.ravel(self.result[name].variable.compute().set_dims(self.sizes).values)
        return self._values[name]

    @cached_property
    def tested(self) -> np.ndarray:
        """A small-volume correction leaves the outcomes outside its region without `p_adj`."""
        return np.isfinite(self["p"]) & np.isfinite(self[deciding_p(self.result)])

    @cached_property
    def significant(self) -> np.ndarray:
        return self[deciding_p(self.result)] <= self.alpha

    @property
    def criterion(self) -> str:
        if "p_adj" in self.result:
            of_clusters = str(self.result.attrs.get("statistic")).startswith("cluster")
            kind = "cluster-corrected" if of_clusters else "corrected"
        else:
            kind = "pair-adjusted" if adjusted_over_pairs(self.result) else "uncorrected"
        return f"{kind} p ≤ {self.alpha:g}"

    @cached_property
    def strength(self) -> np.ndarray:
        """Minus log10 p, which stays finite where p underflows."""
        if "mlog10p" in self.result:
            return np.where(np.isinf(self["mlog10p"]), 324, self["mlog10p"])
        return -np.log10(np.maximum(self["p"].astype(float), np.finfo(float).smallest_subnormal))

    def label(self, name: str) -> str:
        return {"stat": stat_label(self.result), "mlog10p": "\u2212log₁₀ p"}.get(name, name)

    def strongest(self, count: int) -> np.ndarray:
        """By the p-value that decides significance, and among its ties by the uncorrected one."""
        tested = np.flatnonzero(self.tested)
        p = self[deciding_p(self.result)][tested]
        if tested.size > count:
            near = p <= np.partition(p, count - 1)[count - 1]
            tested, p = tested[near], p[near]
        return tested[np.lexsort((-self.strength[tested], p))[:count]]

    @cached_property
    def peak(self) -> int:
        if not self.tested.any():
            raise DistGLMError("No outcome of this result could be tested, so there is nothing to plot.")
        return int(self.strongest(1)[0])

    def where(self, index: np.ndarray) -> pd.DataFrame:
        """Where some outcomes lie: their labels, or their millimetres in a brain."""
        columns: dict[Any, Any] = {}
        geometry = self.geometry
        for dim, at in zip(self.dims, np.unravel_index(index, self.shape) if self.dims else (), strict=True):
            if isinstance(geometry, Masked) and dim == geometry.dim:
                some = replace(geometry, index=geometry.index[at])
                columns |= {dim: some.index} if isinstance(geometry, Surface) else {}
                columns |= {name: each for name, each in places(some).items() if name not in ("i", "j", "k")}
            else:
                columns[dim] = self.result[dim].values[at]
        return pd.DataFrame(columns, index=range(len(index)))

    def table(self, index: np.ndarray) -> pd.DataFrame:
        values = pd.DataFrame({name: self[name][index] for name in columns_of(self.result, self.dims)})
        return pd.concat([self.where(index), values.rename(columns={"stat": self.label("stat")})], axis=1)
