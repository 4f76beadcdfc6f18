"""Z'Z, Z'Y and Y'Y for a block of rows, and their merging."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distglm.kernels.basis import Rows
from distglm.kernels.gaps import bit_words, distinct, pattern_grams
from distglm.kernels.jit import leaf
from distglm.kernels.products import BLOCK, add_product, aligned_zeros, padded
from distglm.kernels.triangular import dot
from distglm.kernels.vectors import LANES, load, splat, store, where_nan

_TILE_ROWS = 32
_BAND = 64 * BLOCK  # outcomes whose sums stay in the cache over all the rows


@dataclass(frozen=True)
class Moments:
    """Sums over the observed rows of each outcome, after `shift` was taken from it.

    Attributes
    ----------
    gram, count
        (n_patterns, packed) and (n_patterns,): Z'Z and the number of rows.
    pattern, shift, squares
        (n_outcomes,)
    cross
        (n_outcomes, rank)
    constant
        The value of Z's first column in a row of weight 1, or 0 if that column is not constant.
        It is an array where each outcome has a design of its own.
    """

    gram: np.ndarray
    count: np.ndarray
    pattern: np.ndarray
    shift: np.ndarray
    cross: np.ndarray
    squares: np.ndarray
    constant: Any


def numeric(y: np.ndarray) -> np.ndarray:
    """`y` in a type and layout that the compiled kernels take."""
    if y.dtype not in (np.float32, np.float64, np.int16):
        y = y.astype(np.float32 if y.dtype.itemsize <= 2 else np.float64)
    return y if y.flags.c_contiguous or y.flags.f_contiguous else np.ascontiguousarray(y)


def _any_size(n_bytes: int) -> None:
    pass


def accumulate(rows: Rows, y: np.ndarray, admit: Callable[[int], None] = _any_size) -> Moments:
    """The moments of (n_obs, n_outcomes) data, in which NaN is missing.

    `admit` hears the size of the patterns' matrices before they are made, and may raise.
    """
    y = numeric(y).view()
    y.flags.writeable = False  # one compiled version serves writable and read-only data
    shift = np.zeros(y.shape[1])
    if rows.centred:
        _find_first_values(y, rows.scale, shift)
    cross, squares, bits = _products(rows.z, rows.scale, y, shift)
    gaps, pattern = distinct(bits.T)
    count = rows.count - np.bitwise_count(gaps).sum(axis=1, dtype=np.int64)
    gram = rows.gram[None]
    admit((len(gaps) - 1) * gram.nbytes)
    if len(gaps) > 1:
        gram = pattern_grams(rows.by_row, rows.gram, gaps, bit_words(rows.scale > 0), 2 * count > rows.count)
    return Moments(gram, count, pattern, shift, np.ascontiguousarray(cross.T), squares, constant_of(rows))


def constant_of(rows: Rows) -> float:
    heaviest = np.argmax(rows.scale)
    return float(rows.z[0, heaviest] / rows.scale[heaviest]) if rows.centred and rows.count else 0.0


def merge(parts: list[Moments], admit: Callable[[int], None] = _any_size) -> Moments:
    """The moments of the same outcomes over all the parts' rows."""
    if len(parts) == 1:
        return parts[0]
    combinations, pattern = distinct(np.stack([part.pattern for part in parts], axis=1))
    admit((len(combinations) - 1) * parts[0].gram[0].nbytes)
    constant = max(part.constant for part in parts)
    shift = parts[-1].shift
    for part in parts[-2::-1]:
        shift = np.where(part.count[part.pattern] > 0, part.shift, shift)
    cross, squares = np.zeros_like(parts[0].cross), np.zeros_like(shift)
    for part in parts:
        moved = (part.shift - shift) / constant if constant else np.zeros_like(shift)
        _add_shifted(part.gram, part.pattern, part.cross, part.squares, moved, cross, squares)
    gram = np.zeros((len(combinations), parts[0].gram.shape[1]))
    count = np.zeros(len(combinations), np.int64)
    for part, which in zip(parts, combinations.T, strict=True):
        gram += part.gram[which]
        count += part.count[which]
    return Moments(gram, count, pattern, shift, cross, squares, constant)


@leaf
def _add_shifted(
    gram: np.ndarray,
    pattern: np.ndarray,
    cross: np.ndarray,
    squares: np.ndarray,
    moved: np.ndarray,
    total_cross: np.ndarray,
    total_squares: np.ndarray,
) -> None:
    """Add the moments of y + moved * (Z's first column)."""
    for j in range(len(cross)):
        own = gram[pattern[j]]
        total_squares[j] += squares[j] + moved[j] * (2 * cross[j, 0] + moved[j] * own[0])
        for k in range(cross.shape[1]):
            total_cross[j, k] += cross[j, k] + moved[j] * own[k * (k + 1) // 2]


@leaf
def _find_first_values(y: np.ndarray, scale: np.ndarray, first: np.ndarray) -> None:
    """Each outcome's first finite value: a shift that leaves a constant outcome exactly zero."""
    for j in range(first.size):
        first[j] = np.nan
    for i in range(len(y)):
        if scale[i] > 0:
            lacking = 0
            for j in range(first.size):
                first[j] = first[j] if abs(first[j]) < np.inf else y[i, j]
                lacking += not abs(first[j]) < np.inf
            if not lacking:
                break
    for j in range(first.size):
        first[j] = first[j] if abs(first[j]) < np.inf else 0.0


@leaf
def _widen(
    y: np.ndarray,
    first_row: int,
    first_column: int,
    width: int,
    scale: np.ndarray,
    tile: np.ndarray,
    sums: np.ndarray,
    left: int,
) -> None:
    """Fill the tile with shifted, weighted values, and 0 for gaps. `sums` holds shifts, squares and gap bits."""
    zero = splat(0.0)
    for j in range(0, width, LANES):
        shift, squares, bits, bit = load(sums, 0, left + j), zero, zero, splat(1.0)
        for i in range(len(tile)):
            value = zero
            if scale[i] > 0:
                raw = load(y, first_row + i, first_column + j)
                value = where_nan(raw, zero, (raw - shift) * splat(scale[i]))
                squares, bits = squares + value * value, where_nan(raw, bits + bit, bits)
            store(tile, i, j, value)
            bit = bit + bit
        store(sums, 1, left + j, load(sums, 1, left + j) + squares)
        store(sums, 2, left + j, bits)


def _products(
    z: np.ndarray, scale: np.ndarray, y: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Z'Y (rank, n_outcomes), Y'Y and the gaps as bits (n_words, n_outcomes), in one sweep of the data.

    Each tile is widened to float64 and multiplied while it is in the nearest cache.
    """
    n_obs, n_outcomes = y.shape
    cross, sums = aligned_zeros(len(z), padded(n_outcomes)), aligned_zeros(3, padded(n_outcomes))
    sums[0, :n_outcomes] = shift
    gaps = np.zeros(((n_obs + 63) // 64, n_outcomes), np.uint64)
    _sweep(z, scale, y, aligned_zeros(_TILE_ROWS, BLOCK), np.zeros(_TILE_ROWS), cross, sums, gaps)
    return cross[:, :n_outcomes], sums[1, :n_outcomes].copy(), gaps


@leaf
def _sweep(
    z: np.ndarray,
    scale: np.ndarray,
    y: np.ndarray,
    tile: np.ndarray,
    column: np.ndarray,
    cross: np.ndarray,
    sums: np.ndarray,
    gaps: np.ndarray,
) -> None:
    n_obs, n_outcomes = y.shape
    by_row = y.strides[1] == y.itemsize
    band = _BAND if by_row else BLOCK
    for first in range(0, n_outcomes, band):
        last = min(first + band, n_outcomes)
        for top in range(0, n_obs, _TILE_ROWS):
            part, factors = tile[: min(_TILE_ROWS, n_obs - top)], scale[top:]
            for left in range(first, last, BLOCK):
                width = min(BLOCK, last - left)
                if by_row and width == BLOCK:
                    _widen(y, top, left, width, factors, part, sums, left)
                else:
                    for j in range(width):
                        for i in range(len(part)):
                            part[i, j] = y[np.uint64(top + i), np.uint64(left + j)]
                    _widen(tile, 0, 0, width, factors, part, sums, left)
                if width > 1:
                    add_product(z, top, part, cross, left)
                    continue
                for i in range(len(part)):
                    column[i] = part[i, 0]
                for k in range(len(z)):
                    cross[k, left] += dot(z[k, top : top + len(part)], column)
            bits, words = sums[2, first:last], gaps[top // 64, first:last]
            for j in range(last - first):
                words[j] |= np.uint64(bits[j]) << np.uint64(top % 64)
