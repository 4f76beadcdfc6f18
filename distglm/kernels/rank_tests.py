"""Rank tests of (n_obs, n_outcomes) data, in which NaN is missing."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from distglm.kernels import distributions, rank_nulls
from distglm.kernels.cautious_nulls import guarded
from distglm.kernels.chi_square import log_chi_square_tail
from distglm.kernels.jit import jit
from distglm.kernels.status import Status

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Options:
    """`used` marks the rows to rank (None: all). Values within `tolerance` of their size are tied."""

    used: np.ndarray | None
    alternative: str
    exact: bool
    continuity: bool
    tolerance: float

    def columns(self, y: np.ndarray) -> np.ndarray:
        """A contiguous (n_outcomes, n_used) copy."""
        y = y if self.used is None else y[self.used]
        return np.array(y.T, np.result_type(y.dtype, np.float32), order="C")


@dataclass(frozen=True)
class Ranked:
    """Midranks (n_outcomes, n_obs), 0 where missing. Over the runs of t tied values, `ties` is the sum of
    t^3 - t and `log_swaps` that of log(t!)."""

    ranks: np.ndarray
    n: np.ndarray
    ties: np.ndarray
    log_swaps: np.ndarray
    runs: np.ndarray
    infinite: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, tolerance: float = 0.0) -> "Ranked":
        """It overwrites the NaN in `values`, because NumPy's vectorised sort gives up on them."""
        infinite = np.isinf(values).any(axis=1)
        np.copyto(values, np.inf, where=np.isnan(values))
        return cls(*_midranks(values, np.argsort(values, axis=1), tolerance), infinite)  # type: ignore[call-arg]

    @property
    def squares(self) -> np.ndarray:
        """The ranks' sum of squares about their mean."""
        return (self.n**3 - self.n - self.ties) / 12

    def status(self, n_parameters: np.ndarray | int, estimable: np.ndarray | bool = True) -> np.ndarray:
        return np.select(
            [self.infinite, self.n == 0, self.n <= n_parameters, self.runs == 1, np.logical_not(estimable)],
            [Status.INFINITE, Status.NO_DATA, Status.NO_RESIDUAL_DF, Status.CONSTANT, Status.NOT_ESTIMABLE],
        ).astype(np.int8)


@jit
def _midranks(values: np.ndarray, order: np.ndarray, tolerance: float) -> tuple:
    n_outcomes, n_obs = values.shape
    ranks, tallies = np.zeros(values.shape), np.zeros((4, n_outcomes))
    for j in range(n_outcomes):
        own, place, out = values[j], order[j], ranks[j]
        start = runs = 0
        while start < n_obs:
            value = own[np.uint64(place[start])]
            if value == np.inf:
                break
            stop, limit = start + 1, value + tolerance * abs(value)
            while stop < n_obs and own[np.uint64(place[stop])] <= limit:
                stop += 1
            out[np.uint64(place[start])] = midrank = (start + stop + 1) / 2
            if stop > start + 1:
                for i in range(start + 1, stop):
                    out[np.uint64(place[i])] = midrank
                tied = float(stop - start)
                tallies[1, j] += tied**3 - tied
                tallies[2, j] += math.lgamma(tied + 1)
            start, runs = stop, runs + 1
        tallies[0, j], tallies[3, j] = start, runs
    return ranks, tallies[0], tallies[1], tallies[2], tallies[3]


@jit
def _by_group(ranks: np.ndarray, members: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's size and rank sum. `members` lists the rows group by group, each up to its end."""
    sizes, sums = np.empty((len(ranks), ends.size)), np.empty((len(ranks), ends.size))
    for j in range(len(ranks)):
        for group in range(ends.size):
            size, total = 0, 0.0
            for i in range(ends[group - 1] if group else 0, ends[group]):
                rank = ranks[j, np.uint64(members[np.uint64(i)])]
                size, total = size + (rank > 0), total + rank
            sizes[j, group], sums[j, group] = size, total
    return sizes, sums


def signed_rank(y: np.ndarray, options: Options) -> Arrays:
    """Zeros are dropped. The statistic is the sum of the positive values' ranks."""
    values = options.columns(y)
    positive, zero = values > 0, values == 0
    n_zeros = np.count_nonzero(zero, axis=1)
    np.copyto(values, np.nan, where=zero)
    ranked = Ranked.of(np.abs(values, out=values), options.tolerance)
    n, stat = ranked.n, np.einsum("ji,ji->j", ranked.ranks, positive)
    mean = n * (n + 1) / 4
    # The values themselves decide what is constant and what is missing, not the sizes of those besides zero.
    runs = ranked.runs + (n_zeros > 0) + ((stat > 0) & (stat < 2 * mean))
    status = Ranked(ranked.ranks, n + n_zeros, ranked.ties, ranked.log_swaps, runs, ranked.infinite).status(1)
    tails = _normal_tails(stat - mean, mean * (2 * n + 1) / 6 - ranked.ties / 48, options)
    exact = (ranked.ties == 0) & (n_zeros == 0) & (n <= rank_nulls.MAX_WILCOXON)
    exact &= (status == Status.OK) & options.exact
    tails[:, exact] = rank_nulls.log_tails(rank_nulls.signed_rank_counts, stat[exact], n[exact])
    return _directed(stat / mean - 1, stat, tails, exact, n, status, options)


def mann_whitney(y: np.ndarray, options: Options, members: np.ndarray, ends: np.ndarray) -> Arrays:
    """The statistic is the first group's U. Directions are those of the second group against the first."""
    ranked = Ranked.of(options.columns(y), options.tolerance)
    sizes, sums = _by_group(ranked.ranks, members, ends)
    u, pairs, n = sums - sizes * (sizes + 1) / 2, sizes.prod(axis=1), ranked.n
    status = ranked.status(np.count_nonzero(sizes, axis=1), pairs > 0)
    tails = _normal_tails(u[:, 1] - pairs / 2, pairs * ranked.squares / (n * (n - 1)), options)
    exact = (ranked.ties == 0) & (sizes.max(axis=1) <= rank_nulls.MAX_WILCOXON)
    exact &= (status == Status.OK) & options.exact
    tails[:, exact] = rank_nulls.log_tails(rank_nulls.rank_sum_counts, u[exact, 1], *np.sort(sizes[exact]).T)
    return _directed((u[:, 1] - u[:, 0]) / pairs, u[:, 0], tails, exact, n, status, options)


def kruskal_wallis(y: np.ndarray, options: Options, members: np.ndarray, ends: np.ndarray) -> Arrays:
    """Groups in which an outcome has no value do not count towards its degrees of freedom."""
    ranked = Ranked.of(options.columns(y), options.tolerance)
    sizes, sums = _by_group(ranked.ranks, members, ends)
    n, n_groups = ranked.n, np.count_nonzero(sizes, axis=1)
    status = ranked.status(n_groups, n_groups > 1)
    between = (np.square(sums - sizes * (n[:, None] + 1) / 2) / np.maximum(sizes, 1)).sum(axis=1)
    effect = np.where(status == Status.OK, between / ranked.squares, np.nan)
    stat, df = effect * (n - 1), np.maximum(n_groups - 1.0, 0)
    results = distributions.upper_tail_results(log_chi_square_tail(stat, df))
    return {"effect": effect, "stat": stat, "df": df, **results, "n": n.astype(np.int64), "status": status}


def _correlation_log_p(r: np.ndarray, n: np.ndarray) -> np.ndarray:
    return distributions.log_t_tails(r * np.sqrt((n - 2) / (1 - r**2)), n - 2)


def spearman(y: np.ndarray, options: Options, x: Ranked) -> Arrays:
    """`x` is the predictor over all the rows used. It is ranked again among the rows of an outcome with gaps."""
    ranked = Ranked.of(options.columns(y), options.tolerance)
    n, middle = ranked.n, (ranked.n + 1) / 2
    products = ranked.ranks @ (x.ranks[0] - (x.n[0] + 1) / 2)
    squares, ties, log_swaps = (np.repeat(each, n.size) for each in (x.squares, x.ties, x.log_swaps))
    if (gappy := np.flatnonzero(n < x.n[0])).size:
        own = Ranked.of(np.where(ranked.ranks[gappy] > 0, x.ranks, np.nan))
        products[gappy] = np.einsum("ji,ji->j", ranked.ranks[gappy], own.ranks - middle[gappy, None])
        squares[gappy], ties[gappy], log_swaps[gappy] = own.squares, own.ties, own.log_swaps
    status = ranked.status(2, squares > 0)
    rho = np.clip(products / np.sqrt(squares * ranked.squares), -1, 1)
    beyond = _correlation_log_p(rho, n)
    if (
        options.exact
    ):  # t's tails are too short, so guard them by a correlation with rho's variance and kurtosis
        kurtosis = 3 * (((25.0 * n - 38) * n - 35) * n + 72) / (25.0 * n * (n + 1) * (n - 1))
        size = (3 + kurtosis) / (3 - kurtosis)
        guard = _correlation_log_p(rho * np.sqrt((n - 1) / (size - 1)), size)
        beyond = np.where(np.abs(rho) < 1, guarded(beyond, guard), beyond)
    beyond -= np.log(2)
    # t is infinite at rho = 1, but no tail is smaller than the chance of the observed ranking itself.
    least = np.maximum(log_swaps, ranked.log_swaps) - special.gammaln(n + 1)
    beyond = np.maximum(beyond, np.minimum(least, -np.log(2)))
    within = np.log1p(-np.exp(beyond))
    tails = np.where(rho > 0, [within, beyond], [beyond, within])
    exact = (ranked.ties + ties == 0) & (n <= rank_nulls.MAX_SPEARMAN) & (status == Status.OK) & options.exact
    distances = 2 * (squares - products)[exact]
    tails[::-1, exact] = rank_nulls.log_tails(rank_nulls.spearman_counts, distances, n[exact])
    return _directed(rho, rho, tails, exact, n, status, options)


def _normal_tails(excess: np.ndarray, variance: np.ndarray, options: Options) -> np.ndarray:
    """The logs of the lower and the upper tail."""
    half = 0.5 if options.continuity else 0.0
    return special.log_ndtr(np.stack([half + excess, half - excess]) / np.sqrt(variance))


def _directed(
    effect: np.ndarray,
    stat: np.ndarray,
    tails: np.ndarray,
    exact: np.ndarray,
    n: np.ndarray,
    status: np.ndarray,
    options: Options,
) -> Arrays:
    """A discrete statistic's two tails overlap, so neither follows from the other."""
    smaller = np.minimum(tails.min(axis=0), -np.log(2))
    log_p = {"less": tails[0], "greater": tails[1], "two-sided": smaller + np.log(2)}[options.alternative]
    z = np.copysign(special.ndtri_exp(smaller), effect)
    values = {"effect": effect, "stat": stat, **distributions.p_values(log_p), "z": z}
    return {
        **{name: np.where(status == Status.OK, each, np.nan) for name, each in values.items()},
        "n": n.astype(np.int64),
        "exact": exact.astype(np.int8),
        "status": status,
    }
