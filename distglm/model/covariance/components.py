"""Sparse covariance components on the rows in use, ready-made or given."""

from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from distglm import settings
from distglm.errors import DistGLMError
from distglm.kernels.autoregression import Timeline

NOT_SAVED = "<not saved>"  # stands for a user's matrix in a loaded fit, whose tests need only the summaries
_SYMMETRY_TOLERANCE = 1e-6


def identity(size: int) -> sparse.csr_array:
    return sparse.eye_array(size, format="csr")


def _check_entries(entries: int) -> None:
    if entries > (limit := settings.block_bytes() // 8):
        raise DistGLMError(
            f"The correlated rows make over {limit:,} pairs, more than distglm.block-size allows. For large groups "
            "use a random effect such as (1 | site), and for long series use AR."
        )


def _members(groups: np.ndarray, chosen: np.ndarray | float = 1.0) -> sparse.csr_array:
    out = sparse.csr_array((np.ones(groups.size) * chosen, (np.arange(groups.size), groups)))
    out.eliminate_zeros()
    return out


def together(groups: np.ndarray) -> sparse.csr_array:
    """1 for each pair of rows in the same group."""
    _check_entries(int(np.square(np.bincount(groups)).sum()))
    return sparse.csr_array(_members(groups) @ _members(groups).T)


def unstructured(subjects: np.ndarray, visits: np.ndarray, labels: list[str]) -> dict[str, sparse.csr_array]:
    """A variance for each visit, and a covariance for each pair of visits that some subject has."""
    at, out = [_members(subjects, visits == k) for k in range(len(labels))], {}
    for a, b in combinations_with_replacement(range(len(labels)), 2):
        half = sparse.csr_array(at[a] @ at[b].T)
        if a == b:
            out[f"variance[{labels[a]}]"] = half
        elif half.nnz:
            out[f"covariance[{labels[a]}, {labels[b]}]"] = half + half.T
    return out


def decaying(timeline: Timeline, rho: float, negligible: float) -> sparse.csr_array:
    """rho to the power of the lag within runs, as far as that is not negligible."""
    place, size = np.argsort(np.argsort(timeline.order)), timeline.order.size
    reach = np.log(negligible) / np.log(abs(rho)) if rho else 0
    rows, parts, entries = np.arange(size), [], 0
    for offset in range(size):
        rows = rows[rows + offset < size]
        lags = timeline.time[rows + offset] - timeline.time[rows]
        near = (timeline.run[rows + offset] == timeline.run[rows]) & (lags <= reach)
        if not near.any():
            break
        rows = rows[near]
        _check_entries(entries := entries + 2 * rows.size)
        parts.append((float(rho) ** lags[near] / (1 if offset else 2), place[rows], place[rows + offset]))
    values, first, second = map(np.concatenate, zip(*parts, strict=True))
    half = sparse.csr_array((values, (first, second)), (size, size))
    return half + half.T


def given(matrix: Any, name: str) -> Any:
    """A user's symmetric matrix, made sparse; a vector stands for a diagonal."""
    if isinstance(matrix, str) and matrix == NOT_SAVED:
        return matrix
    try:
        if not sparse.issparse(matrix):
            matrix = np.asarray(matrix, float)
            matrix = sparse.diags_array(matrix) if matrix.ndim == 1 else matrix
        out = sparse.csr_array(matrix, dtype=float, copy=True)
    except (TypeError, ValueError):
        raise DistGLMError(f"{name} must be a dense or sparse matrix of numbers, or its diagonal.") from None
    if out.ndim != 2 or out.shape[0] != out.shape[1] or not np.isfinite(out.data).all() or not out.data.any():
        raise DistGLMError(f"{name} must be square, finite and not all zero; its shape is {out.shape}.")
    if abs(out - out.T).max() > _SYMMETRY_TOLERANCE * abs(out).max():
        raise DistGLMError(f"{name} is not symmetric.")
    return (out + out.T) / 2


def on_rows(matrix: Any, name: str, n_obs: int, used: np.ndarray) -> sparse.csr_array:
    if isinstance(matrix, str):
        raise DistGLMError(f"{name} was not saved with the fit. Give it again to fit with it.")
    if matrix.shape[0] != n_obs:
        raise DistGLMError(f"{name} has {matrix.shape[0]} rows, but the data have {n_obs} observations.")
    return matrix[used][:, used]


def linked(matrices: list[sparse.csr_array]) -> np.ndarray:
    """Groups of rows that the matrices connect."""
    return connected_components(sum(map(abs, matrices)) > 0, directed=False)[1]
