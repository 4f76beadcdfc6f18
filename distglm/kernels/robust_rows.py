"""Robust fitting when the rows are split: what each block contributes to a pass, and the step between passes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distglm.kernels import irls, robust, selection, triangular
from distglm.kernels.basis import Rows
from distglm.kernels.median import sample_median
from distglm.kernels.own_basis import (
    SIZE,
    VALUE,
    WEIGHTS,
    find_residuals,
    observed_rows,
    own_basis,
    workspace,
)
from distglm.kernels.robust import Estimates, Robust
from distglm.kernels.selection import Query, Tally
from distglm.kernels.solution import Solution


@dataclass(frozen=True)
class Iterate:
    """The current estimates of the outcomes `which` of a strip, each in its own basis."""

    settings: Robust
    which: np.ndarray
    roots: np.ndarray
    shift: np.ndarray
    coef: np.ndarray
    scale: np.ndarray

    def outcomes(self, rows: Rows, y: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each outcome's number of observed rows, its basis, and its workspace with the residuals."""
        for k, j in enumerate(self.which):
            data = np.ascontiguousarray(y[:, j], dtype=float)
            observed = observed_rows(data, rows.scale)
            q, stretch = own_basis(rows.z, self.roots[k], observed, bool(self.settings.leverage))
            work = workspace(rows.scale, observed)
            work[VALUE, : observed.size] = (data[observed] - self.shift[k]) * rows.scale[observed]
            find_residuals(q, stretch, self.coef[k], work)
            yield observed.size, q, work


def typical_values(rows: Rows, y: np.ndarray, which: np.ndarray) -> np.ndarray:
    """A value near each outcome's median in this block, (1, n_outcomes); NaN if it has none."""
    columns = [column[~np.isnan(column)] for column in y[rows.scale > 0].T[which].astype(float)]
    return np.array([[sample_median(column, np.empty(16)) if column.size else np.nan for column in columns]])


def tally_sizes(rows: Rows, y: np.ndarray, iterate: Iterate, queries: list[Query]) -> list[Tally]:
    sizes = [work[SIZE, :n] for n, _, work in iterate.outcomes(rows, y)]
    return [Tally.of(sizes[k], bounds) for k, bounds in queries]


def weighted_sums(rows: Rows, y: np.ndarray, iterate: Iterate) -> np.ndarray:
    """For each outcome: the packed Gram matrix, the gradient and the sums of `irls.add_sums`, side by side."""
    (size, rank), packed, settings = iterate.coef.shape, iterate.roots.shape[1], iterate.settings
    out = np.zeros((size, packed + rank + irls.N_SUMS))
    for k, (n, q, work) in enumerate(iterate.outcomes(rows, y)):
        gram, push, sums = np.split(out[k], [packed, packed + rank])
        cutoff = settings.cutoff * iterate.scale[k]
        irls.weigh(work[SIZE, :n], cutoff, settings.bisquare, work[WEIGHTS])
        irls.weighted_gram(q, work, WEIGHTS, gram)
        irls.gradient(q, work, push)
        irls.add_sums(work, n, cutoff, settings.bisquare, sums)
    return out


class Reweighting:
    """The state of a strip between passes. The first step, at an infinite scale, is least squares."""

    def __init__(self, start: Solution, settings: Robust, typical: np.ndarray, centred: bool) -> None:
        self.start, self.settings, self.centred = start, settings, centred
        self.active = start.testable_by_pattern()
        self.estimates = Estimates.starting_from(start)
        self.estimates.shift[self.active] = np.nanmedian(typical, axis=0) if centred else 0.0
        self.estimates.scale[self.active] = np.inf
        self.estimates.converged[self.active] = False
        self._roots = self.estimates.table.copy()
        self._coef = np.zeros_like(self.estimates.coef)
        self._moved = np.full(len(start), np.inf)
        self._found, self._previous, self._offset = np.full((3, len(start)), np.inf)
        self._iteration = -1

    def iterate(self) -> Iterate:
        which, estimates = self.active, self.estimates
        return Iterate(
            self.settings,
            which,
            self._roots[which],
            estimates.shift[which],
            self._coef[which],
            estimates.scale[which],
        )

    def wanted_ranks(self) -> list[tuple[int, int]]:
        n, ranks, leverage = self.start["n"], robust.ranks_of(self.start), bool(self.settings.leverage)
        return [
            (k, rank)
            for k, j in enumerate(self.active)
            for rank in irls.middle_ranks(n[j], ranks[j], leverage)
        ]

    def guesses(self) -> dict[int, tuple[int, int]]:
        """The median moves about as much as the fit did."""
        centre, spread = self._found[self.active] * irls.NORMAL_QUARTILE, 1 + 2 * self._moved[self.active]
        return {
            k: selection.around(centre[k] / spread[k], centre[k] * spread[k])
            for k in range(centre.size)
            if np.isfinite(centre[k] * spread[k])
        }

    def set_scales(self, middles: np.ndarray) -> None:
        scale = self.estimates.scale
        for j, found in zip(
            self.active, middles.reshape(-1, 2).mean(axis=1) / irls.NORMAL_QUARTILE, strict=True
        ):
            self._previous[j], self._found[j] = scale[j], found
            vanished = irls.is_zero(
                found, triangular.dot(self._coef[j], self._coef[j]), self._offset[j], self.start["n"][j]
            )
            scale[j] = 0.0 if vanished else irls.next_scale(scale[j], found, self._iteration)
        self.active = self.active[scale[self.active] > 0]

    def step(self, totals: np.ndarray) -> None:
        """Move each active outcome by the merged `weighted_sums`, or retire it if it had converged."""
        estimates, packed, rank = self.estimates, self._roots.shape[1], self._coef.shape[1]
        finished = estimates.converged[self.active] | (self._iteration == self.settings.max_iter)
        root, step = np.zeros(packed), np.empty(rank)
        for j, total, is_finished in zip(self.active, totals, finished, strict=True):
            gram, push, estimates.sums[j] = np.split(total, [packed, packed + rank])
            n = self.start["n"][j]
            irls.weighted_root(gram, root, step)
            if not is_finished:
                triangular.solve_with_root(root, push, step)
                self._coef[j] += step
                self._offset[j] = abs(estimates.shift[j]) * np.sqrt(estimates.sums[j, irls.MASS] / n)
                if self._iteration >= 0:
                    self._moved[j] = irls.change(
                        triangular.dot(step, step), self._previous[j], self._found[j], n
                    )
                estimates.converged[j] = self._moved[j] <= self.settings.tol
                estimates.iterations[j] = self._iteration + 1
            irls.to_shared_basis(self._roots[j], self._coef[j], root, estimates.coef[j], estimates.table[j])
        self.active = self.active[~finished]
        self._iteration += 1

    def solution(self) -> Solution:
        return robust.conclude(self.start, self.estimates, self.settings, self.centred)
