"""Covariances that allow for unequal variances (HC0 to HC3) and for dependence within clusters (CR1, CR2).

Each pattern of gaps works in its own orthonormal basis q, where the covariance is just the sum of the
scores' outer products.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distglm.kernels.absorption import Absorption
from distglm.kernels.basis import Rows
from distglm.kernels.cluster_roots import adjust_clusters
from distglm.kernels.clustering import cluster_rows
from distglm.kernels.gaps import bit_words
from distglm.kernels.jit import jit, leaf
from distglm.kernels.orthogonal import members_by_pattern
from distglm.kernels.own_basis import (
    FULL_LEVERAGE,
    RESIDUAL,
    SPARE,
    VALUE,
    find_residuals,
    observed_rows,
    own_basis,
    workspace,
)
from distglm.kernels.products import add_gram, aligned_zeros, padded
from distglm.kernels.solution import Roots, Solution
from distglm.kernels.transposition import as_rows
from distglm.kernels.triangular import add_column_products, add_scaled, multiply_lower, row

UNCLUSTERED, CLUSTERED = ("HC0", "HC1", "HC2", "HC3"), ("CR1", "CR2")
_POWERS = {
    "HC0": 0,
    "HC1": 0,
    "HC2": 1,
    "HC3": 2,
    "CR1": 0,
    "CR2": 1,
}  # of 1 - h, dividing a squared residual
_TILE_VALUES, _LEAST_TILE = 2**17, 64  # a tile's outcomes share the set-up of their patterns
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

    @cached_property
    def grouping(self) -> tuple[np.ndarray, np.ndarray]:
        """The order that groups the rows by cluster, and the clusters; both empty without any."""
        clusters = np.empty(0, np.int64) if self.clusters is None else np.array(self.clusters, np.int64)
        return np.argsort(clusters, kind="stable"), clusters

    def design(self, rows: Rows, observed: np.ndarray) -> np.ndarray:
        """Z' for an outcome with these rows."""
        own = self.absorption
        return rows.z if own is None else np.ascontiguousarray(own.observed_design(rows, observed).T)

    def meat(self, rows: Rows, y: np.ndarray, solution: Solution) -> Meat:
        roots, coef, shift = solution.gram_roots, solution["coef"], solution["shift"]
        sums, n_clusters = np.zeros((len(solution), roots.table.shape[1])), np.zeros(len(solution), np.int64)
        which, unmeasured = solution.testable_by_pattern(), [np.empty((0, 1 + len(rows.z)))]
        if self.absorption is None:
            tiles = np.array_split(which, which.size // max(_TILE_VALUES // len(y), _LEAST_TILE) + 1)
        else:
            y, coef = self.absorption.residuals(rows, y, solution), np.zeros_like(coef)
            tiles = [which[members] for _, members in members_by_pattern(roots.pattern[which])]
        for tile in filter(len, tiles):
            data = as_rows(y, tile)
            observed = (rows.scale > 0) & ~np.isnan(data[0])
            absorbed = (
                np.zeros(len(y)) if self.absorption is None else self.absorption.leverage(rows, observed)
            )
            unmeasured.append(
                _add_scores(
                    self.design(rows, observed),
                    rows.scale,
                    absorbed,
                    *self.grouping,
                    _POWERS[self.kind],
                    data,
                    tile,
                    coef,
                    shift,
                    roots.table,
                    roots.pattern,
                    sums,
                    n_clusters,
                )
            )
        found = np.vstack(unmeasured)
        return Meat(sums, n_clusters, found[:, 1:], found[:, 0].astype(np.int32))

    def conclude(self, solution: Solution, meat: Meat) -> Solution:
        n, df, n_clusters, roots = solution["n"], solution["df"], meat.n_clusters, solution.gram_roots
        with np.errstate(all="ignore"):
            factor = {"HC1": n / df, "CR1": n_clusters / (n_clusters - 1) * (n - 1) / df}.get(self.kind, 1.0)
            relative = meat.sums * (factor / solution["variance"])[:, None]
        table = np.empty_like(relative)
        _covariance_roots(relative, roots.table, roots.pattern, roots.null.shape[1], table)
        solution = solution.with_covariance(table)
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
    z: np.ndarray,
    scale: np.ndarray,
    absorbed: np.ndarray,
    order: np.ndarray,
    clusters: np.ndarray,
    power: int,
    y: np.ndarray,
    which: np.ndarray,
    coef: np.ndarray,
    shift: np.ndarray,
    roots: np.ndarray,
    pattern: np.ndarray,
    sums: np.ndarray,
    n_clusters: np.ndarray,
) -> np.ndarray:
    """Fill `sums` and `n_clusters` for the outcomes `which`, whose data are the rows of `y`.

    Returns a row of (pattern, direction) for each direction that one row or cluster decides alone.
    """
    rank, first = len(z), 0
    work, ones = workspace(scale, np.arange(scale.size, dtype=np.uint64)), np.ones(0)
    everything = aligned_zeros(rank, work.shape[1])
    for k in range(rank):
        add_scaled(1.0, z[k], everything[k])
    unmeasured = [np.empty(1 + rank) for _ in range(0)]
    while first < which.size:
        number = pattern[which[first]]
        if clusters.size:
            used, starts = cluster_rows((scale > 0) & ~np.isnan(y[first]), order, clusters)
        else:
            used, starts = observed_rows(y[first], scale), order
        q = own_basis(z, roots[number], used, False)[0]
        alone = _adjust(q, absorbed, used, starts, power)
        for direction in alone:
            unmeasured.append(np.zeros(1 + rank))
            unmeasured[-1][0] = number
            for k in range(rank):
                add_scaled(direction[k], row(roots[number], k), unmeasured[-1][1:])
        scores = aligned_zeros(rank if clusters.size else 0, padded(starts.size))
        work[SPARE] = 0.0
        while first < which.size and pattern[which[first]] == number:
            j = which[first]
            for i in range(scale.size):
                work[VALUE, i] = (y[first, i] - shift[j]) * scale[i]
            find_residuals(everything, ones, coef[j], work)
            _add_outcome(q, used, starts, work, scores, sums[j])
            n_clusters[j] = starts.size - 1
            first += 1
    out = np.empty((len(unmeasured), 1 + rank))
    for k in range(len(out)):
        for i in range(1 + rank):
            out[k, i] = unmeasured[k][i]
    return out


@jit
def _adjust(
    q: np.ndarray, absorbed: np.ndarray, used: np.ndarray, starts: np.ndarray, power: int
) -> np.ndarray:
    """Apply the small-sample adjustment to q. Returns the directions that one row or cluster decides alone."""
    rank, n = len(q), used.size
    leverage, alone, n_alone = np.zeros(n), np.empty((rank, rank)), 0
    for k in range(rank):
        for i in range(n):
            leverage[i] += q[k, i] ** 2
    if starts.size:
        largest = 0.0
        for g in range(starts.size - 1):
            total = 0.0
            for i in range(starts[g], starts[g + 1]):
                total += leverage[i]
            largest = max(largest, total)
        if not power and largest < FULL_LEVERAGE:
            return alone[:0]
        adjusted, alone = adjust_clusters(np.ascontiguousarray(q[:, :n].T), starts, power > 0)
        for k in range(rank):
            for i in range(n):
                q[k, i] = adjusted[i, k]
        return alone
    for i in range(n):
        rest = 1 - leverage[i] - absorbed[used[i]]
        if rest < 1 - FULL_LEVERAGE and leverage[i] > 1e-9 and n_alone < rank:
            for k in range(rank):
                alone[n_alone, k] = q[k, i]
            n_alone += 1
        leverage[i] = rest if rest > 1 - FULL_LEVERAGE else np.inf
    for i in range(n):
        leverage[i] = 1 / (leverage[i] if power == 2 else np.sqrt(leverage[i]))
    for k in range(rank if power else 0):
        for i in range(n):
            q[k, i] *= leverage[i]
    return alone[:n_alone]


@leaf
def _add_outcome(
    q: np.ndarray, used: np.ndarray, starts: np.ndarray, work: np.ndarray, scores: np.ndarray, out: np.ndarray
) -> None:
    own = work[SPARE]
    for i in range(used.size):
        own[i] = work[RESIDUAL, used[i]]
    if not starts.size:
        for i in range(used.size):
            own[i] *= own[i]
        add_gram(q, work[SPARE : SPARE + 1], out)
        return
    last = len(q) - 1
    for top in range(0, len(q), 2):  # two sums at a time, since each must wait for its last addition
        other = min(top + 1, last)
        for g in range(starts.size - 1):
            a, b, at = 0.0, 0.0, np.uint64(starts[g])
            while at < np.uint64(starts[g + 1]):
                a, b, at = a + q[top, at] * own[at], b + q[other, at] * own[at], at + np.uint64(1)
            scores[top, g], scores[other, g] = a, b
    add_gram(scores, None, out)


@leaf
def _covariance_roots(
    meats: np.ndarray, table: np.ndarray, pattern: np.ndarray, rank: int, out: np.ndarray
) -> None:
    """U K, with U lower triangular and U'U the meat: a Cholesky factorisation from the last row up."""
    for j in range(len(meats)):
        meat, floor = meats[j], 0.0
        for i in range(rank):
            floor += _ROUNDING * row(meat, i)[i]
        for i in range(rank - 1, -1, -1):
            own = row(meat, i)
            add_column_products(meat, i, i + 1, rank, -1.0, own)
            inverse = 1 / np.sqrt(own[i]) if own[i] > floor else 0.0
            for k in range(i + 1):
                own[k] *= inverse
        multiply_lower(meat, table[pattern[j]], out[j], rank)
