"""The family-wise error of `Fit.rft`. A trial is a whole study."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import xarray as xr

import distglm as dg
from benchmarks.calibration.rates import CONDITIONS, Case
from benchmarks.calibration.studies import spoil
from distglm.geometry import Surface, with_geometry


@cache
def _root(size: int, fwhm: float) -> np.ndarray:
    variances, vectors = np.linalg.eigh(0.25 ** (np.subtract.outer(*[np.arange(size)] * 2) / fwhm) ** 2)
    return ((vectors * np.sqrt(variances.clip(0))) @ vectors.T).astype(np.float32)


def smooth_noise(rng: np.random.Generator, n: int, shape: tuple[int, ...], fwhm: float | tuple) -> np.ndarray:
    """Stationary fields of unit variance, with a Gaussian autocorrelation and no wrapping round."""
    values = rng.standard_normal((n, *shape), np.float32)
    for size, width in zip(shape, np.broadcast_to(fwhm, len(shape)), strict=True):
        values = np.tensordot(values, _root(size, width), (1, 0))
    return values


def as_mesh(data: xr.Dataset) -> xr.Dataset:
    """A plane of outcomes as a flat mesh of unit squares, each cut in two."""
    n, rows, columns = data["y"].shape
    cells = np.arange(rows * columns).reshape(rows, columns)
    a, b, c, d = cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]
    points = np.indices((rows, columns, 1), float).reshape(3, -1).T
    mesh = Surface(
        shape=(cells.size,),
        index=cells.ravel(),
        points=points,
        faces=np.stack([a, b, c, b, d, c], -1).reshape(-1, 3),
    )
    return with_geometry(data.assign(y=(("subject", "vertex"), data["y"].values.reshape(n, -1))), mesh)


@dataclass(frozen=True)
class Study:
    """x correlates with a nuisance variable that has an effect. Its own effect lies in a cube of 6 cells."""

    corrected: str = "p_adj"
    n: int = 40
    shape: tuple[int, ...] = (48, 48)
    fwhm: float = 5.0
    h: str = "x"
    ragged: bool = False  # each subject lacks up to 8 edge slices
    pairs: str | None = None  # the option of `fit` that accounts for pairs of siblings
    mesh: bool = False

    def data(self, rng: np.random.Generator, real: bool, condition: str | None) -> xr.Dataset:
        n, shape = self.n, self.shape
        nuisance, x, w = rng.standard_normal((3, n))
        y, family = smooth_noise(rng, n, shape, self.fwhm), np.arange(n) // 2
        if self.pairs:
            y = (y + smooth_noise(rng, n // 2, shape, self.fwhm)[family]) / np.sqrt(2)
            x = (x + 2 * rng.standard_normal(n // 2)[family]) / 2
        # Errors go wrong in ways that keep them smooth.
        if condition == "outliers":
            y[: n // 10] *= 6
        elif condition == "skew":
            y = np.expm1(0.6 * y) / 0.8
        elif condition == "dependent":
            y = (y + smooth_noise(rng, n, shape, self.fwhm)[np.argsort(np.argsort(x)) // 4]) / np.sqrt(2)
        else:
            y = spoil(rng, y, x, condition)
        y[(slice(None), *[slice(10, 16)] * len(shape))] += real * 0.6 * x.reshape(-1, *[1] * len(shape))
        y += np.multiply.outer(nuisance, 1 + smooth_noise(rng, 1, shape, self.fwhm)[0])
        for image, depth in zip(y, rng.integers(0, 9, n) * self.ragged, strict=True):
            image[:depth] = np.nan
        predictors = {"nuisance": nuisance, "x": x + nuisance, "w": w, "family": family}
        data = xr.Dataset(
            {
                "y": (("subject", *"ijk"[: len(shape)]), y),
                **{k: ("subject", v) for k, v in predictors.items()},
            }
        )
        return as_mesh(data) if self.mesh else data

    def __call__(self, rng: np.random.Generator, nulls: int, real: int, condition: str | None) -> tuple:
        def positive(k: int) -> bool:
            options = {self.pairs: "family"} if self.pairs else {}
            result = dg.fit("y ~ x + w + nuisance", self.data(rng, k >= nulls, condition), **options).rft(
                self.h
            )
            return bool((result[self.corrected] <= 0.05).any())

        found = np.array([positive(k) for k in range(nulls + real)])
        return found[:nulls, None], found[nulls:]


_VOLUME = Study(shape=(20, 20, 20))
_STUDIES = {
    "20 x 20 x 20": _VOLUME,
    "12 subjects": Study(n=12),
    "FWHM 1.7": Study(fwhm=1.7),
    "F": Study(h="x, w"),
    "ragged edges": Study(ragged=True),
    "siblings, `cluster=`": Study(pairs="cluster"),
    "siblings, `absorb=`": Study(pairs="absorb"),
    "a mesh": Study(mesh=True),
}
_KINDS = {"Peaks": "p_adj", "Clusters": "p_cluster"}
CASES = [
    *(Case(kind, Study(corrected), 200, CONDITIONS) for kind, corrected in _KINDS.items()),
    Case("Peak FDR", Study("p_peak_fdr"), 200),
    Case("Cluster FDR", Study("p_cluster_fdr"), 200),
    *(
        Case(f"{kind}, {name}", replace(study, corrected=corrected), 200)
        for name, study in _STUDIES.items()
        for kind, corrected in _KINDS.items()
    ),
]
