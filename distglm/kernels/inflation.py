"""Generalised variance inflation (Fox and Monette 1992), from the roots of a full-rank design with an intercept."""

from collections.abc import Sequence

import numpy as np

from distglm.kernels.solution import Roots
from distglm.kernels.triangular import unpack

_BATCH_ENTRIES = 2**21


def inflation(roots: Roots, transform: np.ndarray, terms: Sequence[Sequence[int]]) -> np.ndarray:
    """(n_outcomes, n_terms): how many times larger the determinant of a term's covariance is than it would be alone.

    That is its determinant times that of the term's centred cross-products. NaN where directions are lost.
    """
    coordinates, blocks = np.linalg.inv(transform), []
    for columns in terms:
        q, triangle = np.linalg.qr(coordinates[1:, columns])
        blocks.append((q, (triangle @ transform[columns])[:, 1:].T))
    out, rank = np.full((len(roots.table), len(terms)), np.nan), len(transform)
    sound = np.count_nonzero(roots.table[:, np.cumsum(np.arange(1, rank + 1)) - 1], axis=1) == rank
    sound[roots.null_pattern] = False
    numbers, step = np.flatnonzero(sound), max(_BATCH_ENTRIES // rank**2, 1)
    for start in range(0, numbers.size, step):
        batch = numbers[start : start + step]
        slopes = unpack(roots.table[batch])[:, :, 1:]
        covariance = slopes.mT @ slopes
        products = np.linalg.inv(covariance)
        for k, (q, weights) in enumerate(blocks):
            logs = (
                np.linalg.slogdet(weights.T @ covariance @ weights)[1]
                + np.linalg.slogdet(q.T @ products @ q)[1]
            )
            out[batch, k] = np.exp(logs)
    return out[roots.pattern]
