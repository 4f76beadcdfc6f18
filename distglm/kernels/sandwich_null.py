"""The reference distribution of a contrast under sandwich errors."""

import numpy as np

from distglm.kernels import distributions, triangular
from distglm.kernels.basis import Rows
from distglm.kernels.cautious_nulls import GuardedNull, WidenedNull
from distglm.kernels.clustering import cluster_rows, effective_df
from distglm.kernels.contrasts import Contrast, ExactNull, Null
from distglm.kernels.sandwich import Sandwich
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status

_VANISHED = 1e-11  # of the classical variance
_SLIGHT = 0.02  # of CR2's variance
_TOLERATED_LEVEL = 0.0575  # of a t test at .05


def sandwich_null(solution: Solution, contrast: Contrast, sandwich: Sandwich, rows: Rows | None) -> Null:
    """n - rank df for HC, clusters - 1 for CR1, Satterthwaite's for CR2 (which needs `rows`). NaN: no test.

    CR2's theory takes the errors as independent. With unequal clusters, its test needs a guard for when they aren't.
    """
    df, factor, k, guard = solution["df"], np.ones(len(solution)), len(contrast), None
    if sandwich.kind == "CR1":
        df = np.where(solution["n_clusters"] > k, solution["n_clusters"] - 1.0, np.nan)
    elif rows is not None:
        eta, left, inflation = _effective_df(solution, contrast, sandwich, rows).T
        df = np.where(eta > k - 1, eta - k + 1, np.nan)
        factor, inflation = df / eta, np.maximum(inflation - _SLIGHT, 1)
        # Losing all the df that the theory says was needlessly conservative in simulations.
        guard = _if_it_matters(WidenedNull(df * np.minimum(left, 1) ** 0.6, inflation), df)
    # Residuals that are all zero where the contrast looks would make any effect infinitely significant.
    own, classical = (
        triangular.variances(roots.table, contrast.weights)[roots.pattern]
        for roots in (solution.roots["cov"], solution.gram_roots)
    )
    df = np.where((own < _VANISHED * classical).any(axis=1), np.nan, df)
    return ExactNull(df, factor) if guard is None else GuardedNull(df, guard, factor)


def _if_it_matters(guard: WidenedNull, df: np.ndarray) -> WidenedNull:
    """Most designs keep the textbook's p exactly, which their users can check against other programs."""
    matters = guard.log_p(distributions.t_quantile(0.05, df)) > np.log(_TOLERATED_LEVEL)
    return WidenedNull(np.where(matters, guard.df, df), np.where(matters, guard.inflation, 1))


def _effective_df(solution: Solution, contrast: Contrast, sandwich: Sandwich, rows: Rows) -> np.ndarray:
    roots, gaps, out = solution.gram_roots, solution.roots["gaps"], np.full((len(solution), 3), np.nan)
    tested = np.flatnonzero(contrast.status(solution) == Status.OK)
    patterns, examples, which = np.unique(roots.pattern[tested], return_index=True, return_inverse=True)
    found, usable = np.empty((patterns.size, 3)), rows.scale > 0
    for k, (number, words) in enumerate(
        zip(patterns, gaps.table[gaps.pattern[tested[examples]]], strict=True)
    ):
        observed = usable > np.unpackbits(words.view(np.uint8), count=usable.size, bitorder="little")
        used, starts = cluster_rows(observed, *sandwich.grouping)
        z = rows.by_row if sandwich.absorption is None else sandwich.design(rows, observed).T
        root = triangular.unpack(roots.table[number]).T
        found[k] = effective_df(z.take(used, axis=0) @ root, starts, contrast.weights @ root)
    out[tested] = found[which]
    return out
