"""A design split into what a hypothesis tests and the nuisance, and its shuffled versions.

Shuffling the design's rows one way equals shuffling the data's the other way, and the design is smaller.
"""

from dataclasses import dataclass, replace

import numpy as np

from distglm.kernels import least_squares
from distglm.kernels.basis import Rows
from distglm.kernels.contrasts import Contrast
from distglm.kernels.jit import jit
from distglm.kernels.robust import Robust, fit_panel
from distglm.kernels.triangular import add_scaled, dot

_NEGLIGIBLE = 1e-7  # of a unit vector
_TILE = 16


@dataclass(frozen=True)
class Partition:
    """An orthonormal basis of the weighted design over the rows `used`, (rank, n_used), the tested columns last.

    Attributes
    ----------
    lift
        (n_tested, rank): from a contrast's effects to the coefficients that the null hypothesis takes away.
    n_still
        No shuffle changes the first so many columns, to which the null residuals therefore stay orthogonal.
    """

    rows: Rows
    noise: float
    contrast: Contrast
    used: np.ndarray
    columns: np.ndarray
    lift: np.ndarray
    n_still: int = 0

    @classmethod
    def of(cls, rows: Rows, noise: float, contrast: Contrast) -> "Partition":
        used, size = np.flatnonzero(rows.scale), len(contrast)
        z = rows.z[:, used]
        root = np.linalg.inv(np.linalg.cholesky(z @ z.T))
        rotation, triangle = np.linalg.qr(root @ contrast.weights.T, mode="complete")
        signs = np.sign(np.diag(triangle))
        tested = (rotation[:, :size] * signs).T @ root
        lift = np.linalg.solve(triangle[:size] * signs[:, None], tested)
        return cls(rows, noise, contrast, used, np.vstack([rotation[:, size:].T @ root, tested]) @ z, lift)

    @property
    def n_tested(self) -> int:
        return len(self.contrast)

    @property
    def nuisance(self) -> np.ndarray:
        return self.columns[: -self.n_tested]

    @property
    def tested(self) -> np.ndarray:
        return self.columns[-self.n_tested :]

    def negated(self) -> "Partition":
        return replace(self, columns=np.vstack([self.nuisance, -self.tested]))

    def involves_mean(self) -> bool:
        constant = self.rows.scale[self.used]
        return bool(np.linalg.norm(self.tested @ constant) > _NEGLIGIBLE * np.linalg.norm(constant))

    def rank_within(self, groups: np.ndarray, nuisance_only: bool = False) -> int:
        """The rank that is left when each group's mean is taken out."""
        columns = self.nuisance if nuisance_only else self.columns
        centred = _centred(columns / self.rows.scale[self.used], groups) * self.rows.scale[self.used]
        return int((np.linalg.svd(centred, compute_uv=False) > _NEGLIGIBLE).sum())

    def with_still_columns(self, orbits: np.ndarray) -> "Partition":
        """Rotated so that the nuisance begins with what is constant within the orbits of the permutations."""
        rotation, sizes, _ = np.linalg.svd(_centred(self.nuisance, orbits), full_matrices=False)
        columns = np.vstack([rotation.T[::-1] @ self.nuisance, self.tested])
        return replace(self, columns=columns, n_still=int((sizes < 1e-13).sum()))

    def null_residuals(self, y: np.ndarray, robust: Robust | None) -> tuple[np.ndarray, np.ndarray]:
        """(n_outcomes, n_used): weighted residuals of the nuisance model, NaN in gaps; and who has gaps."""
        solution = least_squares.fit_panel(self.rows, y, self.noise)
        # By einsum, since the sums of BLAS depend on the size of the panel.
        effects = np.einsum("jr,qr->jq", solution["coef"], self.contrast.weights)
        effects += np.outer(solution["shift"], self.contrast.on_shift) - self.contrast.target
        coef = solution["coef"] - np.einsum("jq,qr->jr", effects, self.lift)
        z, scale = np.ascontiguousarray(self.rows.z[:, self.used]), self.rows.scale[self.used]
        residuals, gappy = (
            _residuals(y, self.used, scale, solution["shift"], z, coef),
            solution["n"] < scale.size,
        )
        # Gaps spoil the orthogonality of the two parts, and least squares spreads an outlier over all rows.
        again = np.flatnonzero(gappy | (robust is not None))
        if again.size and len(self.nuisance):
            rows, first = Rows(self.nuisance, np.ones(scale.size), False), residuals[again].T
            reduced = (
                least_squares.fit_panel(rows, first, self.noise)
                if robust is None
                else fit_panel(rows, first, self.noise, robust)[0]
            )
            everything = np.arange(scale.size)
            residuals[again] = _residuals(
                first, everything, rows.scale, reduced["shift"], rows.z, reduced["coef"]
            )
        return residuals, gappy

    def shuffled(self, orders: np.ndarray, signs: np.ndarray, smith: bool, complete: bool) -> np.ndarray:
        """(n_shuffles, n_columns, n_used), orthonormal. For `complete` outcomes, only the columns that change."""
        if not smith:
            return _gathered(self.columns[self.n_still if complete else 0 :], orders, signs)
        tested = _gathered(self.tested, orders, signs)
        _orthonormalise(tested, self.nuisance)
        if complete:
            return tested
        designs = np.empty((len(tested), *self.columns.shape))
        designs[:, : -self.n_tested], designs[:, -self.n_tested :] = self.nuisance, tested
        return designs


def _centred(columns: np.ndarray, groups: np.ndarray) -> np.ndarray:
    counts = np.bincount(groups)
    means = np.array([np.bincount(groups, column) / counts for column in columns]).reshape(-1, counts.size)
    return columns - means[:, groups]


@jit
def _residuals(
    y: np.ndarray, used: np.ndarray, scale: np.ndarray, shift: np.ndarray, z: np.ndarray, coef: np.ndarray
) -> np.ndarray:
    out = np.empty((y.shape[1], used.size))
    for first in range(0, len(out), _TILE):
        last = min(first + _TILE, len(out))
        for i in range(used.size):
            for j in range(first, last):
                out[j, i] = (y[used[i], j] - shift[j]) * scale[i]
        for j in range(first, last):
            for k in range(len(z)):
                add_scaled(-coef[j, k], z[k], out[j])
    return out


@jit
def _gathered(columns: np.ndarray, orders: np.ndarray, signs: np.ndarray) -> np.ndarray:
    out = np.empty((len(orders), len(columns), orders.shape[1]))
    for k in range(len(orders)):
        for c in range(len(columns)):
            for i in range(orders.shape[1]):
                out[k, c, i] = columns[c, orders[k, i]] * signs[k, i]
    return out


@jit
def _orthonormalise(tested: np.ndarray, nuisance: np.ndarray) -> None:
    """A column that a shuffle has turned into nuisance becomes zero."""
    for columns in tested:
        for c in range(len(columns)):
            column, length = columns[c], 1.0
            for _ in range(2):
                for other in nuisance:
                    add_scaled(-dot(other, column), other, column)
                for other in columns[:c]:
                    add_scaled(-dot(other, column), other, column)
                length = np.sqrt(dot(column, column))
                if length > 0.5:
                    break
            column *= 1 / length if length > _NEGLIGIBLE else 0.0
