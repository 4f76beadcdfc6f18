"""The reference distribution of a contrast under sandwich errors."""

import numpy as np

from distglm.kernels import triangular
from distglm.kernels.basis import Rows
from distglm.kernels.clustering import cluster_rows, effective_df
from distglm.kernels.contrasts import Contrast, ExactNull
from distglm.kernels.orthogonal import members_by_pattern
from distglm.kernels.sandwich import Sandwich
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status

_VANISHED = 1e-11  # of the classical variance


def sandwich_null(solution: Solution, contrast: Contrast, sandwich: Sandwich, rows: Rows | None) -> ExactNull:
    """n - rank df for HC, clusters - 1 for CR1, Satterthwaite's for CR2 (which needs `rows`). NaN: no test."""
    df, factor, k = solution["df"], np.ones(len(solution)), len(contrast)
    if sandwich.kind == "CR1":
        df = np.where(solution["n_clusters"] > k, solution["n_clusters"] - 1.0, np.nan)
    elif rows is not None:
        eta = _effective_df(solution, contrast, sandwich, rows)
        df = np.where(eta > k - 1, eta - k + 1, np.nan)
        factor = df / eta
    # Residuals that are all zero where the contrast looks would make any effect infinitely significant.
    own, classical = (
        triangular.variances(roots.table, contrast.weights)[roots.pattern]
        for roots in (solution.roots["cov"], solution.gram_roots)
    )
    return ExactNull(np.where((own < _VANISHED * classical).any(axis=1), np.nan, df), factor)


def _effective_df(solution: Solution, contrast: Contrast, sandwich: Sandwich, rows: Rows) -> np.ndarray:
    roots, gaps, out = solution.gram_roots, solution.roots["gaps"], np.full(len(solution), np.nan)
    tested = np.flatnonzero(contrast.status(solution) == Status.OK)
    for number, members in members_by_pattern(roots.pattern[tested]):
        words = gaps.table[gaps.pattern[tested[members[0]]]]
        missing = np.unpackbits(words.view(np.uint8), count=rows.scale.size, bitorder="little")
        observed, root = (rows.scale > 0) & (missing == 0), triangular.unpack(roots.table[number])
        used, starts = cluster_rows(observed, *sandwich.grouping)
        q = sandwich.design(rows, observed).T[used] @ root.T
        out[tested[members]] = effective_df(q, starts, contrast.weights @ root.T)
    return out
