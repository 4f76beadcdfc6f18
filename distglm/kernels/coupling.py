"""Correlations between the residuals of neighbouring outcomes, summed over bands of rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from distglm.kernels import observations
from distglm.kernels.basis import Rows
from distglm.kernels.jit import leaf
from distglm.kernels.robust import Robust
from distglm.kernels.solution import Solution


def standardised(
    rows: Rows, y: np.ndarray, solution: Solution, robust: Robust | None, own: Any
) -> np.ndarray:
    """Residuals as they enter the estimates: weighted, in units of the scale, and through a robust fit's psi.

    `own` gives the residuals and weights where each outcome has a design of its own.
    """
    values = (own or observations).residuals(rows, y, solution)
    with np.errstate(all="ignore"):
        values /= solution["sigma"]
        if own is not None:
            values *= np.sqrt(own.weights(rows, y, solution))
        elif (rows.scale != 1).any():
            values *= np.where(rows.scale == 0, np.nan, rows.scale)[:, None]
    if robust is None:
        return values
    values = np.clip(values, -robust.cutoff, robust.cutoff)
    return values * (1 - (values / robust.cutoff) ** 2) ** 2 if robust.bisquare else values


@dataclass(frozen=True)
class Sums:
    """Each edge's products and each node's squares.

    `unshared` is (n_edges, 3), or None without gaps: the squares of each end in the rows that the other
    lacks, and the number of rows that only the first end has.
    """

    products: np.ndarray
    squares: np.ndarray
    unshared: np.ndarray | None

    @classmethod
    def of(cls, band: np.ndarray, edges: np.ndarray) -> "Sums":
        """From (n_nodes, n_rows) residuals, which are overwritten, and (2, n_edges) nodes."""
        gaps = np.zeros((len(band), -(-band.shape[1] // 64)), np.uint64)
        squares, products = np.empty(len(band)), np.empty(edges.shape[1])
        _clear_gaps(band, gaps, squares)
        unshared = np.zeros((edges.shape[1] if (gaps != gaps[0]).any() else 0, 3))
        _add_edges(band, gaps, edges, products, unshared)
        return cls(products, squares, unshared if unshared.size else None)

    @staticmethod
    def merge(parts: list["Sums"]) -> "Sums":
        unshared = [part.unshared for part in parts if part.unshared is not None]
        return Sums(
            sum((part.products for part in parts[1:]), parts[0].products),
            sum((part.squares for part in parts[1:]), parts[0].squares),
            sum(unshared[1:], unshared[0]) if unshared else None,
        )


@dataclass(frozen=True)
class Coupling:
    """Each edge's correlations, and the residual df of the rows that its ends share.

    `noise` is that of the errors, over the shared rows. `statistic` is that of the two test statistics, which
    is lower where different rows are missing.
    """

    noise: np.ndarray
    statistic: np.ndarray
    df: np.ndarray

    @classmethod
    def of(cls, sums: Sums, edges: np.ndarray, n: np.ndarray, df: np.ndarray) -> "Coupling":
        squares = sums.squares[edges]
        statistic = sums.products / np.sqrt(squares.prod(axis=0))
        if sums.unshared is None:
            return cls(statistic, statistic, df[edges].min(axis=0))
        # An unshared row also moved the fit to the shared ones, by its leverage, which averages rank / n.
        shared = squares - sums.unshared.T[:2] * (n / df)[edges]
        with np.errstate(all="ignore"):
            noise = np.where((shared > 0).all(axis=0), sums.products / np.sqrt(shared.prod(axis=0)), np.nan)
        return cls(noise, statistic, df[edges[0]] - sums.unshared[:, 2])


@leaf
def _clear_gaps(band: np.ndarray, gaps: np.ndarray, squares: np.ndarray) -> None:
    """Replace NaN by 0, setting its bit in `gaps`."""
    for node in range(band.shape[0]):
        total = _dot(band, node, node)
        if np.isnan(total):
            for row in range(band.shape[1]):
                if np.isnan(band[node, row]):
                    band[node, row] = 0
                    gaps[node, row >> 6] |= np.uint64(1) << np.uint64(row & 63)
            total = _dot(band, node, node)
        squares[node] = total


@leaf
def _dot(band: np.ndarray, a: int, b: int) -> float:
    total = 0.0
    for row in range(band.shape[1]):
        total += np.float64(band[a, row]) * np.float64(band[b, row])
    return total


@leaf
def _add_edges(
    band: np.ndarray, gaps: np.ndarray, edges: np.ndarray, products: np.ndarray, unshared: np.ndarray
) -> None:
    one = np.uint64(1)
    for edge in range(edges.shape[1]):
        products[edge] = _dot(band, edges[0, edge], edges[1, edge])
        for end in range(2 if unshared.size else 0):
            node, other = edges[end, edge], edges[1 - end, edge]
            for word in range(gaps.shape[1]):
                rows = gaps[other, word] & ~gaps[node, word]
                while rows:
                    row = 64 * word + int(np.int64(trailing_zeros(rows)))  # type: ignore[call-arg]
                    unshared[edge, end] += np.float64(band[node, row]) ** 2
                    unshared[edge, 2] += end == 0
                    rows &= rows - one
