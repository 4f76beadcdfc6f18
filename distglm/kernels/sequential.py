"""Sums of squares of nested hypotheses, each on an outcome's own rows.

Hypotheses are rows of weights in a fixed order. A row's sum of squares is what imposing it adds to the
residual sum of squares, once the rows before it hold. Where missing rows leave some directions
undetermined, only the estimable combinations remain, and degrees of freedom are lost.
"""

from dataclasses import dataclass

import numpy as np

from distglm.kernels.contrasts import Contrast
from distglm.kernels.jit import jit, leaf
from distglm.kernels.solution import Solution
from distglm.kernels.triangular import add_scaled, dot, row

GIVEN = -1  # the group of rows that are imposed but not tested
_DEPENDENT = 1e-8


@dataclass(frozen=True)
class Steps:
    """Independent rows, each with the number of the test that it belongs to, or `GIVEN`.

    If `marginal`, the given rows come first and are not imposed. They only serve to make the others
    estimable, with the smallest weights that do so, which yields the Type III hypothesis.
    """

    contrast: Contrast
    group: np.ndarray
    n_groups: int
    marginal: bool = False

    def sums_of_squares(self, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
        """Least squares' sums of squares and their degrees of freedom, both (n_outcomes, n_groups)."""
        return self.decompose(solution)[1:]

    def decompose(self, solution: Solution) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's signed root of its sum of squares, (n_outcomes, n_rows), then `sums_of_squares`."""
        roots, parts = solution.gram_roots, self.contrast.effects(solution)
        by_pattern = np.argsort(roots.null_pattern, kind="stable")
        return parts, *_sums_of_squares(
            roots.table,
            roots.pattern,
            np.argsort(roots.pattern, kind="stable"),
            roots.null[by_pattern] @ self.contrast.weights.T,
            np.searchsorted(roots.null_pattern[by_pattern], np.arange(len(roots.table) + 1)),
            self.contrast.weights,
            parts,
            self.group,
            self.n_groups,
            self.marginal,
            self.contrast.tolerance,
        )


def estimable_combinations(weights: np.ndarray, null: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make each row of weights orthogonal to `null` by adding earlier rows.

    Returns the combinations, and the positions of the rows for which there is one.
    """
    overlap = without_rounding(weights, null.T)
    if not overlap.any():
        return np.eye(len(weights)), np.arange(len(weights))
    # Balanced magnitudes make the decisions independent of the predictors' units.
    present, units = overlap != 0, np.ones(len(weights))
    for _ in range(20):
        for axis in (0, 1):
            logs = np.log(np.abs(overlap), out=np.zeros_like(overlap), where=present)
            typical = np.exp(logs.sum(axis, keepdims=True) / np.maximum(present.sum(axis, keepdims=True), 1))
            overlap /= typical
        units *= typical[:, 0]
    mix, kept = _eliminate(np.ascontiguousarray(overlap), np.linalg.norm(overlap, axis=1), _DEPENDENT)
    mix[np.abs(mix) < 1e-11] = 0.0
    return (mix * units[:, None] / units)[kept], np.flatnonzero(kept)


def without_rounding(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A matrix product, with exact zeros where its terms cancel."""
    product = left @ right
    return np.where(np.abs(product) > 1e-10 * (np.abs(left) @ np.abs(right)), product, 0.0)


@jit
def _eliminate(overlap: np.ndarray, sizes: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Lower-triangular combinations of the rows, and which of them have no overlap left. Alters `overlap`."""
    n_rows = len(overlap)
    mix, kept = np.eye(n_rows), np.ones(n_rows, np.bool_)
    for i in range(n_rows):
        for _ in range(2):  # the second sweep removes the rounding errors of the first
            for k in range(i):
                if not kept[k]:
                    factor = -dot(overlap[k], overlap[i]) / dot(overlap[k], overlap[k])
                    add_scaled(factor, overlap[k], overlap[i])
                    add_scaled(factor, mix[k], mix[i])
        size = 0.0
        for k in range(i + 1):
            size += (mix[i, k] * sizes[k]) ** 2
        kept[i] = dot(overlap[i], overlap[i]) <= tolerance**2 * size
    return mix, kept


@leaf
def _orthonormalise(rows: np.ndarray, kept: np.ndarray, factor: np.ndarray) -> None:
    """Modified Gram-Schmidt on the rows that are kept: they were `factor` times what they become."""
    for i in range(len(rows)):
        if kept[i]:
            for k in range(i):
                factor[i, k] = dot(rows[k], rows[i]) if kept[k] else 0.0
                if kept[k]:
                    add_scaled(-factor[i, k], rows[k], rows[i])
            factor[i, i] = np.sqrt(dot(rows[i], rows[i]))
            inverse = 1 / factor[i, i]
            for k in range(rows.shape[1]):
                rows[i, k] *= inverse


@leaf
def _whiten(root: np.ndarray, weights: np.ndarray, kept: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(weights)):
        if kept[i]:
            for k in range(weights.shape[1]):
                out[i, k] = dot(row(root, k), weights[i])


@leaf
def _combine(mix: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    out[:] = 0.0
    for i in range(len(mix)):
        for k in range(i + 1):
            add_scaled(mix[i, k], rows[k], out[i])


@leaf
def _add_squares(
    factor: np.ndarray,
    kept: np.ndarray,
    group: np.ndarray,
    effects: np.ndarray,
    ss: np.ndarray,
    df: np.ndarray,
) -> None:
    """Forward substitution turns the effects, in place, into independent parts."""
    for i in range(effects.size):
        effects[i] = (effects[i] - dot(effects[:i], factor[i])) / factor[i, i] if kept[i] else 0.0
        if kept[i] and group[i] != GIVEN:
            ss[group[i]] += effects[i] ** 2
            df[group[i]] += 1


@jit
def _sums_of_squares(
    table: np.ndarray,
    pattern: np.ndarray,
    order: np.ndarray,
    overlaps: np.ndarray,
    first_lost: np.ndarray,
    weights: np.ndarray,
    effects: np.ndarray,
    group: np.ndarray,
    n_groups: int,
    marginal: bool,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    n_rows = len(weights)
    ss, df = np.zeros((pattern.size, n_groups)), np.zeros((pattern.size, n_groups))
    sizes, usual = np.empty(n_rows), np.empty(n_rows, np.bool_)
    for i in range(n_rows):
        sizes[i], usual[i] = np.sqrt(dot(weights[i], weights[i])), not marginal or group[i] != GIVEN
    factor, mix = np.zeros((n_rows, n_rows)), np.zeros((n_rows, n_rows))
    whitened, combined = np.empty_like(weights), np.empty_like(weights)
    kept, current, lost = usual, -1, False
    for j in order:
        if pattern[j] != current:
            current = pattern[j]
            kept, lost = usual, first_lost[current + 1] > first_lost[current]
            if lost:
                overlap = overlaps[first_lost[current] : first_lost[current + 1]].T.copy()
                mix, kept = _eliminate(overlap, sizes, tolerance)
                if marginal:
                    _orthonormalise(mix, kept, factor)
                    for i in range(n_rows):
                        kept[i] &= usual[i]
                _combine(mix, weights, combined)
            _whiten(table[current], combined if lost else weights, kept, whitened)
            _orthonormalise(whitened, kept, factor)
        if lost:
            for i in range(n_rows - 1, -1, -1):
                effects[j, i] = dot(mix[i, : i + 1], effects[j])
        _add_squares(factor, kept, group, effects[j], ss[j], df[j])
    return ss, df
