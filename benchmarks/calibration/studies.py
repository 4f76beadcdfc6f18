"""Simulated studies with many outcomes, and the ways in which their errors go wrong.

A design takes `noise`, which draws (rows, outcomes) standard errors, and returns its variables. `y` has no effect
of `x`, the tested predictor.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from scipy.signal import lfilter

import distglm as dg
from benchmarks.calibration.rates import Trials, below

Noise = Callable[[int], np.ndarray]
Variables = dict[str, np.ndarray]
Design = Callable[[Noise], Variables]
Analysis = Callable[[xr.Dataset], xr.DataArray]

EFFECT = 2.8  # standard errors, which a z test finds 80% of the time
_BATCH_VALUES = 10**7


def draw(rng: np.random.Generator, shape: tuple[int, ...], condition: str | None) -> np.ndarray:
    """Standard normal errors, unless a tenth of them are six times as large, or they are exponential."""
    if condition == "skew":
        return rng.standard_exponential(shape) - 1
    values = rng.standard_normal(shape)
    return values * np.where(rng.random(shape) < 0.1, 6, 1) if condition == "outliers" else values


def spoil(rng: np.random.Generator, y: np.ndarray, x: np.ndarray, condition: str | None) -> np.ndarray:
    """Triple the errors where x is highest, correlate them in fours of like x, or lose 15% of them."""
    place = np.argsort(np.argsort(x, kind="stable"))
    if condition == "unequal":
        return (y.T * np.where(place >= 0.75 * x.size, 3, 1)).T
    if condition == "dependent":
        return (y + y.std() * rng.standard_normal((x.size // 4 + 1, *y.shape[1:]))[place // 4]) / np.sqrt(2)
    return np.where(rng.random(y.shape) < 0.15, np.nan, y) if condition == "missing" else y


def simulate(
    design: Design, rng: np.random.Generator, effects: np.ndarray, condition: str | None
) -> xr.Dataset:
    """`effects` of x are in standard errors of its simple slope, under the design's own Gaussian errors."""
    variables = design(lambda n: draw(rng, (n, effects.size), condition))
    x, fixed = variables["x"], np.random.default_rng(0)
    centred = x - x.mean() * bool(np.ptp(x))
    slopes = centred @ design(lambda n: fixed.standard_normal((n, 2000)))["y"]
    variables["y"] = spoil(rng, variables["y"], x, condition) + np.outer(
        x, effects * slopes.std() / (centred @ x)
    )
    return xr.Dataset({name: (("obs", "v")[: each.ndim], each) for name, each in variables.items()})


def outcomes(design: Design, analysis: Analysis, batch: int | None = None, power: bool = True) -> Trials:
    """Each outcome is a trial. They are analysed `batch` at a time; by default, as many as fit."""

    def trials(rng: np.random.Generator, nulls: int, real: int, condition: str | None) -> tuple:
        is_real = rng.permutation(nulls + real * power) >= nulls
        size = batch or _BATCH_VALUES // len(design(lambda n: np.ones((n, 1)))["y"])
        parts = np.array_split(EFFECT * is_real, -(-is_real.size // size))
        p = np.concatenate([analysis(simulate(design, rng, part, condition)).values for part in parts])
        return below(p[~is_real]), p[is_real] <= 0.05

    return trials


def tested(formula: str, h: str = "x", **options: Any) -> Analysis:
    return lambda data: dg.fit(formula, data, dim="obs", **options).test(h).p


def _fixed(*shape: int) -> np.ndarray:
    """Predictors that are the same in every batch."""
    return np.random.default_rng(shape).standard_normal(shape)


def plain(n: int, group: int = 0) -> Design:
    """x is Gaussian, or marks a group of that size; z is a Gaussian covariate."""
    x, z = _fixed(2, n)
    return lambda noise: {"y": noise(n), "x": 1.0 * (np.arange(n) < group) if group else x, "z": z}


def extended(design: Design, more: Callable[[Variables, Noise], Variables]) -> Design:
    def both(noise: Noise) -> Variables:
        variables = design(noise)
        return variables | more(variables, noise)

    return both


def weighted(n: int, own: bool = False) -> Design:
    """Known log-normal weights w. If `own`, they and the covariate z differ by outcome."""

    def more(variables: Variables, noise: Noise) -> Variables:
        w = np.exp(noise(n).clip(-3, 3) if own else _fixed(n))
        return {"y": (variables["y"].T / np.sqrt(w.T)).T, "w": w, "z": noise(n) if own else variables["z"]}

    return extended(plain(n), more)


def groups(sizes: tuple[int, ...], deviations: tuple[float, ...] = (1,)) -> Design:
    """A factor g, whose first level x marks."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    scale = np.resize(deviations, len(sizes))[g, None]
    columns = {"x": 1.0 * (g == 0), "g": np.array(list("abcdef"), object)[g], "z": _fixed(g.size)}
    return lambda noise: {"y": noise(g.size) * scale, **columns}


def clustered(sizes: list[int], shared: float = 0.5, within: bool = False) -> Design:
    """Rows of an id correlate by `shared`. x marks every other id, or varies within them."""
    ids = np.repeat(np.arange(len(sizes)), sizes)
    x, z = _fixed(2, ids.size)
    columns = {"id": ids, "x": x if within else 1.0 * (ids % 2), "z": z, "third": 1.0 * (ids % 3 == 0)}
    columns["visit"] = np.arange(ids.size) - np.searchsorted(ids, ids)
    return lambda noise: {
        "y": (1 - shared) ** 0.5 * noise(ids.size) + shared**0.5 * noise(len(sizes))[ids],
        **columns,
    }


def series(n: int, rho: float, kind: str, runs: int = 1) -> Design:
    """AR(1) errors. x is smoothed blocks of ten scans, white noise, a trend, or marks every other run."""
    ids, t = np.divmod(np.arange(n * runs), n)
    x = {
        "blocks": lfilter([0.2, 0.5, 0.3], 1, t // 10 % 2),
        "white": _fixed(t.size),
        "trend": t,
        "runs": ids % 2,
    }
    root = np.linalg.cholesky(rho ** np.abs(np.subtract.outer(t[:n], t[:n])))
    columns = {"x": 1.0 * x[kind], "t": t, "id": ids}
    return lambda noise: {"y": (root @ noise(t.size).reshape(runs, n, -1)).reshape(t.size, -1), **columns}


def visits(subjects: int, effects: str, x: str = "group") -> Design:
    """Two groups of families of two, with three irregular visits, of which some are missed."""
    ids, time = np.divmod(np.flatnonzero(np.arange(3 * subjects) % 14 != 5), 3)
    time, group = time + 0.1 * _fixed(ids.size), 1.0 * (ids // 2 % 2 if effects == "nested" else ids % 2)
    columns = {"id": ids, "family": ids // 2, "time": time, "group": group, "z": _fixed(1, ids.size)[0]}
    columns["x"] = group * time if x == "growth" else columns[x]

    def design(noise: Noise) -> Variables:
        y = noise(ids.size) + noise(subjects)[ids]
        if effects != "intercept":
            y += noise(subjects)[ids] * time[:, None] if effects == "slope" else noise(subjects)[ids // 2]
        return {"y": y, **columns}

    return design


def known_variances(n: int, spread: float, between: float) -> Design:
    """Log-normal known variances of median 1, and a between-subject variance. x is the mean."""

    def design(noise: Noise) -> Variables:
        errors = noise(n)
        known = np.exp(spread * np.random.default_rng(n).standard_normal(errors.shape))
        return {"y": errors * np.sqrt(known + between), "known": known, "x": np.ones(n)}

    return design


def repeated(subjects: int, cells: int, walk: bool, n_groups: int = 2) -> Design:
    """Each subject's errors are a random walk, or spherical. x is a trend in one group."""
    ids, visit = np.divmod(np.arange(subjects * cells), cells)
    root = np.tri(cells) if walk else np.eye(cells)
    columns = {
        "id": ids,
        "visit": visit,
        "g": ids % n_groups,
        "x": (ids % n_groups == 0) * (visit - visit.mean()),
    }
    return lambda noise: {
        "y": (root @ noise(ids.size).reshape(subjects, cells, -1)).reshape(ids.size, -1),
        **columns,
    }


def prior_variances(n: int) -> Design:
    """Each outcome's variance is drawn from an inverse chi-square on 8 df."""
    return extended(
        plain(n, n // 2), lambda own, noise: {"y": own["y"] / np.sqrt(np.square(noise(8)).mean(axis=0))}
    )
