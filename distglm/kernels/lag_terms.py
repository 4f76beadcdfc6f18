"""An autoregression's inverse correlation as a weighted sum of a few sparse matrices, the first being I.

Once an outcome's products with these are known, its likelihood no longer depends on the number of rows.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse

from distglm.kernels.autoregression import Timeline, process
from distglm.kernels.triangular import pack

_MOST_DISTINCT_GAPS = 32


@dataclass(frozen=True)
class Markov:
    """AR(1), with two terms for each length of gap, the commonest first. They don't cancel as rho nears 1.

    For `weights`, the lengths and their counts may have leading axes that broadcast against theta's.
    """

    gaps: np.ndarray
    counts: np.ndarray

    def matrices(self, timeline: Timeline) -> list[sparse.csr_array]:
        identity, out = sparse.eye_array(timeline.order.size, format="csr"), []
        for gap in self.gaps:
            later = np.flatnonzero(timeline.gaps == gap)
            a, b = identity[later], identity[later - 1]
            # Without 2 I, the commonest gap's second term has entries only at the ends of unbroken stretches.
            out += [(a - b).T @ (a - b), a.T @ a + b.T @ b - 2 * (gap == self.gaps[0]) * identity]
        return out

    def weights(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rho = np.tanh(theta)
        rho = rho if self.gaps.max() == 1 else rho**self.gaps
        rest, out = (1 - rho) * (1 + rho), np.empty((*theta.shape[:-1], 1 + 2 * self.gaps.shape[-1]))
        out[..., 0] = (1 - rho[..., 0]) / (1 + rho[..., 0])
        out[..., 1::2], out[..., 2::2] = rho / rest, -rho / (1 + rho)
        return out, (np.log(rest) * self.counts).sum(axis=-1)


@dataclass(frozen=True)
class _Unbroken:
    """AR(p) on runs without gaps and of at least 2 p rows, with a term for each pair of lags."""

    order: int
    lengths: np.ndarray

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        return list(combinations_with_replacement(range(self.order + 1), 2))

    def matrices(self, timeline: Timeline) -> list[sparse.csr_array]:
        identity, out = sparse.eye_array(timeline.order.size, format="csr"), []
        left = np.repeat(np.cumsum(self.lengths), self.lengths) - np.arange(timeline.order.size)
        for i, j in self._pairs[1:]:
            rows = np.flatnonzero(left > i + j)
            half = identity[rows + i].T @ identity[rows + j]
            out.append(half if i == j else half + half.T)
        return out

    def weights(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        phi, _, variance = process(theta)
        taps = np.concatenate([np.ones_like(phi[..., :1]), -phi], axis=-1)
        i, j = np.transpose(self._pairs)
        counts = np.append(np.full(self.order, self.lengths.size), (self.lengths - self.order).sum())
        return np.ascontiguousarray(taps[..., i] * taps[..., j] / variance[..., -1:]), np.log(
            variance
        ) @ counts


@dataclass(frozen=True)
class LagTerms:
    """`pieces` has each term's nonzero rows: their numbers, the rows and the design there. `grams` has its Z'QZ."""

    form: Markov | _Unbroken
    pieces: list[tuple[np.ndarray | slice, sparse.csr_array, np.ndarray]]
    grams: np.ndarray

    @classmethod
    def of(cls, timeline: Timeline, z: np.ndarray, order: int) -> "LagTerms | None":
        """For a design in the timeline's order; None where few terms won't do."""
        gaps, counts = np.unique(timeline.gaps[timeline.gaps > 0], return_counts=True)
        lengths = np.unique(timeline.run, return_counts=True)[1]
        form: Markov | _Unbroken
        if order == 1 and gaps.size <= _MOST_DISTINCT_GAPS:
            form = Markov(gaps[np.argsort(-counts)], -np.sort(-counts))
        elif gaps.max() == 1 and lengths.min() >= 2 * order:
            form = _Unbroken(order, lengths)
        else:
            return None
        pieces, grams = [], [z @ z.T]
        for matrix in map(sparse.csr_array, form.matrices(timeline)):
            used = np.flatnonzero(abs(matrix).sum(axis=1))
            rows = used if 2 * used.size < z.shape[1] else slice(None)
            pieces.append((rows, matrix[rows], np.ascontiguousarray(z[:, rows])))
            grams.append(z @ (matrix @ z.T))
        return cls(form, pieces, pack(np.array(grams)))

    def borders(self, residuals: np.ndarray) -> np.ndarray:
        """(n_outcomes, n_terms, rank + 1): Z'Qe and e'Qe, for least squares' residuals e."""
        out = np.zeros((residuals.shape[1], len(self.grams), len(self.pieces[0][2]) + 1))
        out[:, 0, -1] = np.einsum("ij,ij->j", residuals, residuals)
        for k, (rows, matrix, z) in enumerate(self.pieces, 1):
            product = matrix @ residuals
            out[:, k, :-1], out[:, k, -1] = product.T @ z.T, np.einsum("ij,ij->j", residuals[rows], product)
        return out
