"""A design split into what a hypothesis tests and the nuisance, and its shuffled versions.

Shuffling the design's rows one way equals shuffling the data's the other way, and the design is smaller.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from distglm.kernels import least_squares
from distglm.kernels.absorption import Absorption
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
    levels
        Each used row's level of an absorbed factor, or empty. The levels stay with the data, as nuisance.
    n_still
        No shuffle changes the first so many columns, to which the null residuals therefore stay orthogonal.
    anchored
        The part of the tested columns that Smith's method leaves in place.
    """

    rows: Rows
    noise: float
    contrast: Contrast
    used: np.ndarray
    columns: np.ndarray
    lift: np.ndarray
    levels: np.ndarray
    n_still: int = 0
    anchored: np.ndarray | float = 0.0

    @classmethod
    def of(cls, rows: Rows, noise: float, contrast: Contrast, absorption: Absorption | None) -> "Partition":
        used, size = np.flatnonzero(rows.scale), len(contrast)
        z = rows.z[:, used]
        root = np.linalg.inv(np.linalg.cholesky(z @ z.T))
        rotation, triangle = np.linalg.qr(root @ contrast.weights.T, mode="complete")
        signs = np.sign(np.diag(triangle))
        tested = (rotation[:, :size] * signs).T @ root
        lift = np.linalg.solve(triangle[:size] * signs[:, None], tested)
        levels = used[:0] if absorption is None else np.unique(absorption.codes[used], return_inverse=True)[1]
        return cls(
            rows, noise, contrast, used, np.vstack([rotation[:, size:].T @ root, tested]) @ z, lift, levels
        )

    @property
    def n_tested(self) -> int:
        return len(self.contrast)

    @property
    def nuisance(self) -> np.ndarray:
        return self.columns[: -self.n_tested]

    @property
    def tested(self) -> np.ndarray:
        return self.columns[-self.n_tested :]

    @cached_property
    def scale(self) -> np.ndarray:
        return self.rows.scale[self.used]

    @cached_property
    def df(self) -> float:
        """Of an outcome without gaps."""
        return float(self.used.size - len(self.columns) - (self.levels.max(initial=-1) + 1))

    def negated(self) -> "Partition":
        return replace(self, columns=np.vstack([self.nuisance, -self.tested]), anchored=-self.anchored)

    def involves_mean(self) -> bool:
        return bool(np.linalg.norm(self.tested @ self.scale) > _NEGLIGIBLE * np.linalg.norm(self.scale))

    def rank_within(self, groups: np.ndarray, nuisance_only: bool = False) -> int:
        """The rank that is left when each group's mean is taken out."""
        columns = self.nuisance if nuisance_only else self.columns
        centre_within(centred := columns.copy(), groups, self.scale)
        return int((np.linalg.svd(centred, compute_uv=False) > _NEGLIGIBLE).sum())

    def leaks(self, orbits: np.ndarray) -> bool:
        """Whether the means that permuting keeps tie the tested columns to the nuisance in every shuffle.

        Shuffles would then differ systematically from the observed arrangement, where the two are orthogonal.
        """
        centre_within(centred := self.tested.copy(), orbits, np.ones(orbits.size))
        return bool(np.linalg.norm(centred @ self.nuisance.T) > _NEGLIGIBLE)

    def anchored_within(self, orbits: np.ndarray) -> "Partition":
        """For Smith's method to move only what neither the nuisance nor the orbits' means explain."""
        centre_within(centred := self.columns.copy(), orbits, np.ones(orbits.size))
        _, sizes, directions = np.linalg.svd(centred[: -self.n_tested], full_matrices=False)
        tested, known = centred[-self.n_tested :], directions[sizes > _NEGLIGIBLE]
        return replace(self, anchored=self.tested - tested + tested @ known.T @ known)

    def with_still_columns(self, orbits: np.ndarray) -> "Partition":
        """Rotated so that the nuisance begins with what is constant within the orbits of the permutations."""
        if self.levels.size:
            return self
        centre_within(centred := self.nuisance.copy(), orbits, np.ones(orbits.size))
        rotation, sizes, _ = np.linalg.svd(centred, full_matrices=False)
        columns = np.vstack([rotation.T[::-1] @ self.nuisance, self.tested])
        return replace(self, columns=columns, n_still=int((sizes < 1e-13).sum()))

    def null_residuals(self, y: np.ndarray, robust: Robust | None) -> tuple[np.ndarray, np.ndarray]:
        """(n_outcomes, n_used): weighted residuals of the nuisance model, NaN in gaps; and who has gaps."""
        estimator: Any = least_squares
        if self.levels.size:
            codes = np.zeros(len(y), np.int64)
            codes[self.used] = self.levels
            estimator = Absorption(codes)
            y = estimator.centred(y, self.rows.scale)
        solution = estimator.fit_panel(self.rows, y, self.noise)
        # By einsum, since the sums of BLAS depend on the size of the panel.
        effects = np.einsum("jr,qr->jq", solution["coef"], self.contrast.weights)
        effects += np.outer(solution["shift"], self.contrast.on_shift) - self.contrast.target
        coef = solution["coef"] - np.einsum("jq,qr->jr", effects, self.lift)
        z = np.ascontiguousarray(self.rows.z[:, self.used])
        residuals = _residuals(y, self.used, self.scale, solution["shift"], z, coef)
        # Gaps spoil the orthogonality of the two parts, and least squares spreads an outlier over all rows.
        gappy = solution["n"] < self.used.size
        if (again := np.flatnonzero(gappy | (robust is not None))).size:
            residuals[again] = self._without_nuisance(residuals[again].T, robust)
        return residuals, gappy

    def _without_nuisance(self, weighted: np.ndarray, robust: Robust | None) -> np.ndarray:
        if self.levels.size:
            absorption, y = Absorption(self.levels), weighted / self.scale[:, None]
            if not len(self.nuisance):
                return absorption.centred(y, self.scale).T * self.scale
            rows = Rows(self.nuisance, self.scale, False)
            return absorption.residuals(rows, y, absorption.fit_panel(rows, y, self.noise)).T * self.scale
        if not len(self.nuisance):
            return weighted.T
        rows = Rows(self.nuisance, np.ones(self.used.size), False)
        if robust is None:
            reduced = least_squares.fit_panel(rows, weighted, self.noise)
        else:
            reduced = fit_panel(rows, weighted, self.noise, robust)[0]
        return _residuals(
            weighted, np.arange(self.used.size), rows.scale, reduced["shift"], rows.z, reduced["coef"]
        )

    def shuffled(self, orders: np.ndarray, signs: np.ndarray, smith: bool, complete: bool) -> np.ndarray:
        """(n_shuffles, n_columns, n_used), orthonormal. For `complete` outcomes, only the columns that change."""
        if smith:
            moved = _gathered(self.tested - self.anchored, orders, signs)
            moved += self.anchored
        else:
            moved = _gathered(self.columns[self.n_still if complete else 0 :], orders, signs)
        if self.levels.size:
            centre_within(moved.reshape(-1, self.used.size), self.levels, self.scale)
        if smith or self.levels.size:
            _orthonormalise(moved, self.nuisance if smith else self.columns[:0])
        if complete or not smith:
            return moved
        designs = np.empty((len(moved), *self.columns.shape))
        designs[:, : -self.n_tested], designs[:, -self.n_tested :] = self.nuisance, moved
        return designs


@jit
def centre_within(columns: np.ndarray, groups: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Take each group's mean out of weighted columns, in place. Returns the groups' total weights."""
    mass, means = np.zeros(groups.max() + 1), np.empty(groups.max() + 1)
    for i in range(groups.size):
        mass[groups[i]] += scale[i] ** 2
    for column in columns:
        means[:] = 0.0
        for i in range(groups.size):
            means[groups[i]] += scale[i] * column[i]
        for i in range(groups.size):
            column[i] -= scale[i] * means[groups[i]] / mass[groups[i]] if scale[i] else 0.0
    return mass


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
