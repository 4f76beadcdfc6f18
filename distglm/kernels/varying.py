"""Weights and covariates that differ by outcome, so that each outcome has a design of its own.

The data arrive in layers, (n_obs, n_outcomes, n_layers): the outcome, its covariates, and perhaps its weights.
"""

from dataclasses import dataclass, replace

import numpy as np

from distglm.errors import DistGLMError
from distglm.kernels import least_squares, orthogonal
from distglm.kernels.basis import Basis, Centring, Rows, merge_factors, triangular_factor
from distglm.kernels.jit import jit, leaf
from distglm.kernels.moments import Moments, constant_of
from distglm.kernels.products import add_gram, aligned_zeros, padded
from distglm.kernels.solution import Solution
from distglm.kernels.triangular import pack, row

# Of a shared column's mean square. One that is zero on an outcome's rows holds rounding errors, not to be magnified.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Layers:
    """`of_column` gives the layer that multiplies each column of the basis, or 0 for none."""

    of_column: np.ndarray
    weighted: bool

    def fit_panel(self, rows: Rows, y: np.ndarray, noise: float) -> Solution:
        if self.weighted and ((y[..., -1] < 0).any(axis=1) & (rows.scale > 0)).any():
            raise DistGLMError(
                f"Weights must not be negative, but one is {np.nanmin(y[rows.scale > 0, :, -1])}."
            )
        data, rank, size = np.ascontiguousarray(y.transpose(1, 2, 0)), len(rows.z), y.shape[1]
        setting = (rows.z, rows.scale, rows.centred, self.of_column, self.weighted)
        floors = (
            _LEAST_SHARE * (self.of_column == 0) * np.square(rows.z).sum(axis=1) / np.square(rows.scale).sum()
        )
        gram, count, shift, units = _moments(*setting, floors, data)
        own = rank * (rank + 1) // 2
        # Each outcome's columns have at most unit length, so the identity stands in for the shared Gram matrix.
        moments = Moments(
            np.vstack([pack(np.eye(rank)), gram[:, :own]]),
            np.r_[rows.count, count],
            np.arange(1, size + 1, dtype=np.int32),
            shift,
            gram[:, own:-1].copy(),
            gram[:, -1].copy(),
            constant_of(rows) * units[:, 0],
        )
        equations = least_squares.solve_equations(moments)
        which, factored = equations.doubtful, None
        if which.size:
            factored, columns = (
                orthogonal.empty(which.size, np.arange(which.size), rank),
                np.zeros((rank + 2, len(y))),
            )
            for k, j in enumerate(which):
                _own_columns(*setting, data[j], columns)
                orthogonal.fill(
                    factored, k, np.array([k]), columns[:rank].T * units[j], columns[rank : rank + 1]
                )
        return rescaled(least_squares.conclude(moments, equations, factored, noise), units)

    def fitted(self, rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
        z, out = (rows.z / rows.scale).T, solution["shift"]
        for layer in np.unique(self.of_column):
            part = z[:, self.of_column == layer] @ solution["coef"].T[self.of_column == layer]
            out = out + (part * y[..., layer] if layer else part)
        return np.where(np.isnan(self.weights(rows, y, solution)), np.nan, out)

    def residuals(self, rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
        return y[..., 0] - self.fitted(rows, y, solution)

    def weights(self, rows: Rows, y: np.ndarray, solution: Solution) -> np.ndarray:
        weights = rows.scale[:, None] ** 2 * (y[..., -1] if self.weighted else 1)
        return np.where(np.isnan(y).any(axis=-1) | (weights == 0), np.nan, weights)


def basis_beside_layers(x: np.ndarray, scale: np.ndarray, constant: np.ndarray, layers: np.ndarray) -> Basis:
    """A basis that leaves as they are the columns that a layer will multiply."""
    shared = x * (layers == 0)[:, None]
    centring = Centring.of(shared, scale, constant)
    stand_ins = np.diag(layers[centring.order] > 0).astype(float)
    return Basis.of(centring, merge_factors([triangular_factor(centring.apply(shared, scale)), stand_ins]))


def rescaled(solution: Solution, units: np.ndarray) -> Solution:
    roots = solution.roots["cov"]
    by_pattern = np.vstack([np.ones(units.shape[1]), units])
    null = roots.null * by_pattern[roots.null_pattern]
    table = roots.table * by_pattern[:, np.tril_indices(units.shape[1])[1]]
    roots = replace(roots, table=table, null=null / np.linalg.norm(null, axis=1, keepdims=True))
    return replace(solution.with_values(coef=solution["coef"] * units), roots={"cov": roots})


@leaf
def _own_columns(
    z: np.ndarray,
    scale: np.ndarray,
    centred: bool,
    layer_of: np.ndarray,
    weighted: bool,
    data: np.ndarray,
    out: np.ndarray,
) -> tuple[int, float]:
    """Fill `out` with one outcome's weighted design, values and root weights. Returns its rows and its shift."""
    rank, n = z.shape
    root, count, shift = out[rank + 1], 0, 0.0
    for i in range(n):
        root[i] = (np.sqrt(np.float64(data[-1, i])) if weighted else 1.0) if scale[i] > 0 else 0.0
    for layer in range(len(data)):
        for i in range(n):
            root[i] = root[i] if data[layer, i] == data[layer, i] else 0.0
    for i in range(n):
        count += root[i] > 0
    for i in range(n if centred else 0):
        if root[i] > 0:
            shift = data[0, i]
            break
    for k in range(rank):
        layer = layer_of[k]
        for i in range(n):
            out[k, i] = z[k, i] * root[i] * (data[layer, i] if layer else 1.0) if root[i] > 0 else 0.0
    for i in range(n):
        out[rank, i] = (data[0, i] - shift) * root[i] * scale[i] if root[i] > 0 else 0.0
    return count, shift


@jit
def _moments(
    z: np.ndarray,
    scale: np.ndarray,
    centred: bool,
    layer_of: np.ndarray,
    weighted: bool,
    floors: np.ndarray,
    data: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each outcome's packed Gram matrix of [design, values], its rows, its shift, and its columns' units."""
    rank, size = len(z), len(data)
    gram, columns = (
        np.zeros((size, (rank + 1) * (rank + 2) // 2)),
        aligned_zeros(rank + 2, padded(scale.size)),
    )
    count, shift, units = np.empty(size, np.int64), np.empty(size), np.ones((size, rank))
    for j in range(size):
        count[j], shift[j] = _own_columns(z, scale, centred, layer_of, weighted, data[j], columns)
        add_gram(columns[: rank + 1], None, gram[j])
        mass = 0.0
        for i in range(scale.size):
            mass += (columns[rank + 1, i] * scale[i]) ** 2
        _to_unit_columns(gram[j], floors, mass, units[j])
    return gram, count, shift, units


@leaf
def _to_unit_columns(gram: np.ndarray, floors: np.ndarray, mass: float, units: np.ndarray) -> None:
    for a in range(units.size + 1):
        sums = row(gram, a)
        if not sums[a] < np.inf:
            gram[-1] = np.inf  # an infinite covariate or weight gets the status of an infinite outcome
        elif a < units.size and sums[a] > 0:
            units[a] = 1 / np.sqrt(max(sums[a], floors[a] * mass))
        for b in range(a + 1):
            sums[b] *= (units[a] if a < units.size else 1.0) * (units[b] if b < units.size else 1.0)
