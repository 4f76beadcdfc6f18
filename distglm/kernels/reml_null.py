"""Degrees of freedom from the sampling error of a per-outcome REML covariance (see `reml.Estimates`)."""

import numpy as np

from distglm.kernels import triangular
from distglm.kernels.contrasts import Contrast, ExactNull
from distglm.kernels.jit import jit
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.kernels.triangular import add_scaled, dot, row


def satterthwaite(solution: Solution, contrast: Contrast) -> ExactNull:
    """For F, Fai and Cornelius's: from the t tests along the principal axes of the contrast's covariance."""
    tested, errors = _relative_errors(solution, contrast)
    each, k, df = (
        2 / np.einsum("jpaa,jpaa->ja", errors, errors),
        len(contrast),
        np.full(len(solution), np.nan),
    )
    mean = (each / (each - 2)).sum(axis=1)
    df[tested] = np.where((each > 2).all(axis=1), 2 * mean / (mean - k), 2.0) if k > 1 else each[:, 0]
    equal = np.ptp(each, axis=1) < 1e-6 * each[:, 0]
    df[tested[equal]] = each[equal].mean(axis=1)
    return ExactNull(df)


def welch_james(solution: Solution, contrast: Contrast) -> ExactNull:
    """Satterthwaite's df for t. For F, Johansen's extension of Welch's analysis of variance."""
    tested, errors = _relative_errors(solution, contrast.orthonormal())
    errors, unmeasured = errors[:, :-1], np.einsum("jaa->j", errors[:, -1])
    spread, k = np.full(len(solution), np.nan), len(contrast)
    spread[tested] = (np.square(np.einsum("jpaa->jp", errors)) + np.square(errors).sum(axis=(2, 3))).sum(
        axis=1
    ) / 4
    # A contrast that rests on groups without any variance would be infinitely significant.
    spread[tested[unmeasured > 1e-3]] = np.nan
    df = k * (k + 2) / (3 * spread)
    return ExactNull(df, k / (k + 2 * spread - 6 * spread / (k + 2)))


def _relative_errors(solution: Solution, contrast: Contrast) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes with a test, and the errors of the contrast's covariance along its whitened principal axes."""
    roots, tested = solution.roots["cov"], np.flatnonzero(contrast.status(solution) == Status.OK)
    axes = triangular.unpack(roots.table[roots.pattern[tested]]) @ contrast.weights.T
    if len(contrast) > 1:
        axes = np.linalg.svd(axes, full_matrices=False)[0]
    else:
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    errors = np.ascontiguousarray(solution["covariance_errors"])
    return tested, _along(errors, tested, np.ascontiguousarray(axes.swapaxes(1, 2)))


@jit
def _along(errors: np.ndarray, which: np.ndarray, axes: np.ndarray) -> np.ndarray:
    n, k, rank = axes.shape
    out, image = np.empty((n, errors.shape[1], k, k)), np.empty(rank)
    for j in range(n):
        for p in range(errors.shape[1]):
            for a in range(k):
                for i in range(rank):
                    entries = row(errors[which[j], p], i)
                    image[i] = dot(entries, axes[j, a])
                    add_scaled(axes[j, a, i], entries[:i], image)
                for b in range(k):
                    out[j, p, a, b] = dot(image, axes[j, b])
    return out
