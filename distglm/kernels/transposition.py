"""Outcomes as rows, for the kernels that take one at a time."""

import numpy as np

_BLOCK_VALUES = 2**14  # NumPy transposes several times faster within the nearest caches


def as_rows(y: np.ndarray, which: np.ndarray) -> np.ndarray:
    """y[:, which].T, contiguous and in float64."""
    if not y.flags.c_contiguous:
        return np.ascontiguousarray(y.T[which], dtype=float)
    out, step = np.empty((which.size, len(y))), max(_BLOCK_VALUES // max(which.size, 1), 64)
    for top in range(0, len(y), step):
        out[:, top : top + step] = y[top : top + step].take(which, axis=1).T
    return out
