"""Covariances that allow for unequal variances (HC0 to HC3) and for dependence within clusters (CR1, CR2).

Each pattern of gaps works in its own orthonormal basis q, where the covariance is just the sum of the
scores' outer products.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distglm.kernels import observations, triangular
from distglm.kernels.absorption import Absorption
from distglm.kernels.basis import Rows
from distglm.kernels.clustering import FULL_LEVERAGE, adjust_clusters
from distglm.kernels.gaps import bit_words
from distglm.kernels.jit import jit, leaf
from distglm.kernels.orthogonal import members_by_pattern
from distglm.kernels.products import add_gram, aligned_zeros, padded
from distglm.kernels.solution import Roots, Solution
from distglm.kernels.status import testable
from distglm.kernels.triangular import add_scaled, multiply_lower, row

UNCLUSTERED = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}  # the power of 1 - h that divides a squared residual
CLUSTERED = ("CR1", "CR2")
_ROUNDING = 1e-15  # of its trace: a meat is singular when there are fewer clusters than columns


@dataclass(frozen=True)
class Meat:
    """Sums over rows for each outcome, and what each pattern's rows can't measure the variance of."""

    sums: np.ndarray
    n_clusters: np.ndarray
    unmeasured: np.ndarray
    unmeasured_pattern: np.ndarray

    @staticmethod
    def merge(parts: list["Meat"]) -> "Meat":
        return Meat(
            np.sum([part.sums for part in parts], axis=0),
            parts[0].n_clusters,
            np.vstack([part.unmeasured for part in parts]),
            np.concatenate([part.unmeasured_pattern for part in parts]),
        )


@dataclass(frozen=True)
class Sandwich:
    """`clusters` numbers each row's cluster; a block of rows must then hold them all."""

    kind: str
    clusters: np.ndarray | None = None
    absorption: Absorption | None = None

    def own_basis(
        self, rows: Rows, observed: np.ndarray, root: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The observed rows, grouped by cluster; where each cluster starts; and q (n_observed, rank)."""
        z = rows.by_row if self.absorption is None else self.absorption.observed_design(rows, observed)
        if self.clusters is None:
            used = np.flatnonzero(observed)
            starts = np.arange(used.size + 1)
        else:
            used = self._by_cluster[observed[self._by_cluster]]
            starts = np.append(np.flatnonzero(np.diff(self.clusters[used], prepend=-1)), used.size)
        return used, starts, z.take(used, axis=0) @ triangular.unpack(root).T

    @cached_property
    def _by_cluster(self) -> np.ndarray:
        return np.argsort(np.asarray(self.clusters), kind="stable")

    def meat(self, rows: Rows, y: np.ndarray, solution: Solution) -> Meat:
        roots, rank = solution.gram_roots, len(rows.z)
        residuals = (self.absorption or observations).residuals(rows, y, solution)
        residuals = np.multiply(residuals.T, rows.scale, order="C")
        sums, n_clusters = np.zeros((len(solution), roots.table.shape[1])), np.zeros(len(solution), np.int64)
        unmeasured, owners, fitted = [np.empty((0, rank))], [], np.flatnonzero(testable(solution["status"]))
        for number, members in members_by_pattern(roots.pattern[fitted]):
            which = fitted[members]
            observed = ~np.isnan(residuals[which[0]])
            used, starts, q = self.own_basis(rows, observed, roots.table[number])
            adjusted, alone = self._adjusted(rows, q, used, starts)
            _add_scores(adjusted, used, starts, residuals, which, sums)
            n_clusters[which] = starts.size - 1
            if len(alone):
                unmeasured.append(alone @ triangular.unpack(roots.table[number]))
                owners += [number] * len(alone)
        return Meat(sums, n_clusters, np.vstack(unmeasured), np.array(owners, np.int32))

    def _adjusted(
        self, rows: Rows, q: np.ndarray, used: np.ndarray, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """q with the small-sample adjustment, and the directions that one row or cluster decides alone."""
        if self.clusters is not None:
            return adjust_clusters(q, starts, self.kind == "CR2")
        leverage = own = np.einsum("ik,ik->i", q, q)
        if self.absorption is not None:
            codes, weights = self.absorption.codes[used], rows.scale[used] ** 2
            leverage = own + weights / np.bincount(codes, weights)[codes]
        full = leverage > FULL_LEVERAGE
        stretch = np.where(full, np.inf, 1 - leverage) ** (-UNCLUSTERED[self.kind] / 2)
        return q * stretch[:, None], q[full & (own > 1e-9)]

    def conclude(self, solution: Solution, meat: Meat) -> Solution:
        n, df, n_clusters, roots = solution["n"], solution["df"], meat.n_clusters, solution.gram_roots
        with np.errstate(all="ignore"):
            factor = {"HC1": n / df, "CR1": n_clusters / (n_clusters - 1) * (n - 1) / df}.get(self.kind, 1.0)
            relative = meat.sums * (factor / solution["variance"])[:, None]
        solution = solution.with_covariance(
            _covariance_roots(relative, roots.table, roots.pattern, roots.null.shape[1])
        )
        directions = meat.unmeasured / np.linalg.norm(meat.unmeasured, axis=1, keepdims=True)
        unmeasured = Roots(
            np.zeros((len(roots.table), 1)), roots.pattern, directions, meat.unmeasured_pattern
        )
        solution = replace(solution, roots={**solution.roots, "unmeasured": unmeasured})
        return solution if self.clusters is None else solution.with_values(n_clusters=n_clusters)

    def of_panel(self, rows: Rows, y: np.ndarray, start: Solution) -> Solution:
        solution = self.conclude(start, self.meat(rows, y, start))
        if self.kind != "CR2":
            return solution
        # Satterthwaite's df depend on the contrast, so each pattern's gaps are kept for the tests.
        roots = start.gram_roots
        patterns, examples = np.unique(roots.pattern, return_index=True)
        gaps = np.zeros((len(roots.table), -(-len(y) // 64)), np.uint64)
        gaps[patterns] = bit_words(np.isnan(y.T[examples]) & (rows.scale > 0))
        record = Roots(gaps, roots.pattern, roots.null[:0], roots.null_pattern[:0])
        return replace(solution, roots={**solution.roots, "gaps": record})


@jit
def _add_scores(
    q: np.ndarray,
    used: np.ndarray,
    starts: np.ndarray,
    residuals: np.ndarray,
    which: np.ndarray,
    out: np.ndarray,
) -> None:
    n_clusters, rank = starts.size - 1, q.shape[1]
    scores, weights = aligned_zeros(rank, padded(n_clusters)), aligned_zeros(1, padded(n_clusters))
    if n_clusters == used.size:
        for i in range(used.size):
            for k in range(rank):
                scores[k, i] = q[i, k]
    for j in which:
        _add_outcome(q, used, starts, residuals[j], scores, weights, out[j])


@leaf
def _add_outcome(
    q: np.ndarray,
    used: np.ndarray,
    starts: np.ndarray,
    residuals: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    if starts.size - 1 == used.size:  # single rows: `scores` holds q, and only the weights change
        for i in range(used.size):
            weights[0, i] = residuals[used[i]] ** 2
        add_gram(scores, weights, out)
        return
    for g in range(starts.size - 1):
        for k in range(len(scores)):
            scores[k, g] = 0.0
        for i in range(starts[g], starts[g + 1]):
            residual = residuals[used[i]]
            for k in range(len(scores)):
                scores[k, g] += q[i, k] * residual
    add_gram(scores, None, out)


@jit
def _covariance_roots(meats: np.ndarray, table: np.ndarray, pattern: np.ndarray, rank: int) -> np.ndarray:
    """U K, with U lower triangular and U'U the meat: a Cholesky factorisation from the last row up."""
    out = np.empty_like(meats)
    for j in range(len(meats)):
        floor = 0.0
        for i in range(rank):
            floor += _ROUNDING * row(meats[j], i)[i]
        for i in range(rank - 1, -1, -1):
            own = row(meats[j], i)
            pivot = np.sqrt(own[i]) if own[i] > floor else 0.0
            for k in range(i):
                own[k] = own[k] / pivot if pivot else 0.0
            own[i] = pivot
            for k in range(i):
                add_scaled(-own[k], own[: k + 1], row(meats[j], k))
        multiply_lower(meats[j], table[pattern[j]], out[j], rank)
    return out
