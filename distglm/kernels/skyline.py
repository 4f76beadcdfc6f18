"""Symmetric matrices kept from each row's first entry to the diagonal: diagonal, banded, in blocks or dense.

Entry (i, j) is ``values[base[i] + j]`` for ``first[i] <= j <= i``, and `first` never decreases. The Cholesky
factor has the same shape.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from distglm.kernels.jit import leaf
from distglm.kernels.triangular import add_scaled, dot

_LEAST_PIVOT_SHARE = 1e-12


@dataclass(frozen=True)
class Skyline:
    first: np.ndarray
    base: np.ndarray

    @classmethod
    def of(cls, pattern: sparse.csr_array) -> "Skyline":
        rows, entries = np.arange(pattern.shape[0]), pattern.tocoo()
        first = rows.copy()
        np.minimum.at(first, entries.row, entries.col)
        first = np.minimum.accumulate(first[::-1])[::-1].copy()
        return cls(first, np.cumsum(rows - first + 1) - 1 - rows)

    @property
    def diagonal(self) -> np.ndarray:
        return self.base + np.arange(self.base.size)

    @property
    def size(self) -> int:
        return int(self.base[-1]) + self.base.size

    def packed(self, matrix: sparse.csr_array, off_diagonal: float = 1.0) -> sparse.csr_array:
        """The lower triangle in this layout, as one sparse row."""
        lower = sparse.tril(matrix, format="coo")
        values = lower.data * np.where(lower.row == lower.col, 1, off_diagonal)
        return sparse.csr_array((values, (0 * lower.row, self.base[lower.row] + lower.col)), (1, self.size))

    def factor(self, values: np.ndarray, seen: np.ndarray) -> "Factor | None":
        """For each of the (n_patterns, n_obs) `seen`, with the other rows those of I. None unless positive definite."""
        lower = np.zeros((len(seen), values.size))
        found = (_cholesky(self.first, self.base, values, *pair) for pair in zip(seen, lower, strict=True))
        return Factor(self, lower) if all(found) else None


@dataclass(frozen=True)
class Factor:
    """The L of V = L L' for some patterns of rows. Columns are (n_obs, n_patterns, n_columns)."""

    shape: Skyline
    values: np.ndarray

    @property
    def log_det(self) -> np.ndarray:
        return 2 * np.log(self.values[:, self.shape.diagonal]).sum(axis=1)

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        """L^-1 columns."""
        out = np.array(columns, order="C")
        _forward(self.shape.first, self.shape.base, self.values, out)
        return out

    def back(self, columns: np.ndarray) -> np.ndarray:
        """L'^-1 columns."""
        out = np.array(columns, order="C")
        _backward(self.shape.first, self.shape.base, self.values, out)
        return out

    def inverse(self) -> np.ndarray:
        """The entries of each V^-1 that lie inside the skyline."""
        out, work = np.zeros_like(self.values), np.empty((2, self.shape.first.size))
        _selected_inverses(self.shape.first, self.shape.base, self.values, work[0], work[1], out)
        return out


@leaf
def _cholesky(
    first: np.ndarray, base: np.ndarray, values: np.ndarray, seen: np.ndarray, out: np.ndarray
) -> bool:
    for i in range(first.size):
        start, own = first[i], base[i]
        if not seen[i]:
            out[own + i] = 1.0
            continue
        for j in range(start, i + 1):
            rest = values[own + j] - dot(out[own + start : own + j], out[base[j] + start :])
            if j < i:
                out[own + j] = rest / out[base[j] + j] if seen[j] else 0.0
            elif rest > _LEAST_PIVOT_SHARE * abs(values[own + i]):
                out[own + i] = np.sqrt(rest)
            else:
                return False
    return True


@leaf
def _scale(factor: float, values: np.ndarray) -> None:
    for k in range(values.size):
        values[k] *= factor


@leaf
def _forward(first: np.ndarray, base: np.ndarray, lower: np.ndarray, x: np.ndarray) -> None:
    for i in range(first.size):
        for j in range(first[i], i):
            for p in range(len(lower)):
                add_scaled(-lower[p, base[i] + j], x[j, p], x[i, p])
        for p in range(len(lower)):
            _scale(1 / lower[p, base[i] + i], x[i, p])


@leaf
def _backward(first: np.ndarray, base: np.ndarray, lower: np.ndarray, x: np.ndarray) -> None:
    for i in range(first.size - 1, -1, -1):
        for p in range(len(lower)):
            _scale(1 / lower[p, base[i] + i], x[i, p])
        for j in range(first[i], i):
            for p in range(len(lower)):
                add_scaled(-lower[p, base[i] + j], x[i, p], x[j, p])


@leaf
def _selected_inverses(
    first: np.ndarray,
    base: np.ndarray,
    factors: np.ndarray,
    column: np.ndarray,
    product: np.ndarray,
    inverses: np.ndarray,
) -> None:
    """Takahashi's recurrence, from the last column to the first."""
    for p in range(len(factors)):
        lower, out, end = factors[p], inverses[p], first.size
        for j in range(first.size - 1, -1, -1):
            while first[end - 1] > j:
                end -= 1
            inverse = 1 / lower[base[j] + j]
            for i in range(j + 1, end):
                column[i] = lower[base[i] + j] * inverse
                line = out[base[i] + j + 1 : base[i] + i]
                product[i] = dot(line, column[j + 1 :]) + out[base[i] + i] * column[i]
                add_scaled(column[i], line, product[j + 1 :])
            for i in range(j + 1, end):
                out[base[i] + j] = -product[i]
            out[base[j] + j] = inverse**2 + dot(column[j + 1 : end], product[j + 1 :])
