"""Degrees of freedom from the sampling error of a per-outcome REML covariance (see `reml.Estimates`)."""

import numpy as np

from distglm.kernels import triangular
from distglm.kernels.cautious_nulls import GuardedNull, WidenedNull
from distglm.kernels.contrasts import Contrast, ExactNull
from distglm.kernels.jit import jit
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.kernels.triangular import add_scaled, dot, row

_SLIGHT = 0.002  # of a contrast's variance


def satterthwaite(solution: Solution, contrast: Contrast) -> GuardedNull:
    """Satterthwaite's df, with p guarded against what they leave out (see `reml_caution`)."""
    tested, axes = _axes(solution, contrast)
    df, inflation = np.full(len(solution), np.nan), np.ones(len(solution))
    df[tested] = _fai_cornelius(_along(np.ascontiguousarray(solution["covariance_errors"]), tested, axes))
    caution = np.ascontiguousarray(solution["caution"], float)
    caution = _along(caution, tested, axes)
    inflation[tested] += np.maximum(np.einsum("jaa->j", caution[:, -1]) / len(contrast) - _SLIGHT, 0)
    fewer, singular = df.copy(), solution["boundary"][tested] > 0
    fewer[tested[singular]] = np.maximum(_fai_cornelius(caution[singular, :-1]), 1)
    return GuardedNull(df, WidenedNull(np.minimum(df, fewer), inflation))


def _fai_cornelius(errors: np.ndarray) -> np.ndarray:
    """The df of F, from those of the t tests along the principal axes of the contrast's covariance."""
    each, k = 2 / np.einsum("jpaa,jpaa->ja", errors, errors), errors.shape[-1]
    mean = (each / (each - 2)).sum(axis=1)
    df = np.where((each > 2).all(axis=1), 2 * mean / (mean - k), 2.0)
    return np.where(np.ptp(each, axis=1) < 1e-6 * each[:, 0], each.mean(axis=1), df)


def welch_james(solution: Solution, contrast: Contrast) -> ExactNull:
    """Satterthwaite's df for t. For F, Johansen's extension of Welch's analysis of variance."""
    tested, axes = _axes(solution, contrast.orthonormal())
    errors = _along(np.ascontiguousarray(solution["covariance_errors"]), tested, axes)
    errors, unmeasured = errors[:, :-1], np.einsum("jaa->j", errors[:, -1])
    spread, k = np.full(len(solution), np.nan), len(contrast)
    spread[tested] = (np.square(np.einsum("jpaa->jp", errors)) + np.square(errors).sum(axis=(2, 3))).sum(
        axis=1
    ) / 4
    # A contrast that rests on groups without any variance would be infinitely significant.
    spread[tested[unmeasured > 1e-3]] = np.nan
    df = k * (k + 2) / (3 * spread)
    return ExactNull(df, k / (k + 2 * spread - 6 * spread / (k + 2)))


def _axes(solution: Solution, contrast: Contrast) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes with a test, and the whitened principal axes of the contrast's covariance."""
    roots, tested = solution.roots["cov"], np.flatnonzero(contrast.status(solution) == Status.OK)
    axes = triangular.unpack(roots.table[roots.pattern[tested]]) @ contrast.weights.T
    if len(contrast) > 1:
        axes = np.linalg.svd(axes, full_matrices=False)[0]
    else:
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    return tested, np.ascontiguousarray(axes.swapaxes(1, 2))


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
