"""Z'Z, Z'Y and Y'Y for a block of rows, and their merging."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from distglm.kernels.basis import Rows
from distglm.kernels.gaps import bit_words, distinct, pattern_grams
from distglm.kernels.jit import jit
from distglm.kernels.triangular import add_scaled

_TILE_ROWS = 128
_TILE_SIZE = 2**15  # values widened to float64 at a time: they stay in the cache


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
    """

    gram: np.ndarray
    count: np.ndarray
    pattern: np.ndarray
    shift: np.ndarray
    cross: np.ndarray
    squares: np.ndarray
    constant: float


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
    shift = _first_values(y, rows.scale) if rows.centred else np.zeros(y.shape[1])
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


@jit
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


@jit
def _first_values(y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Each outcome's first finite value: a shift that leaves a constant outcome exactly zero."""
    first = np.full(y.shape[1], np.nan)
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
    return first


@jit
def _widen(
    y: np.ndarray,
    shift: np.ndarray,
    scale: float,
    bit: np.uint64,
    out: np.ndarray,
    squares: np.ndarray,
    gaps: np.ndarray,
) -> None:
    for j in range(out.size):
        missing = y[j] != y[j]
        value = 0.0 if missing else (y[j] - shift[j]) * scale
        out[j] = value
        squares[j] += value * value
        gaps[j] |= bit if missing else np.uint64(0)


@jit
def _products(
    z: np.ndarray, scale: np.ndarray, y: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Z'Y (rank, n_outcomes), Y'Y and the gaps as bits (n_words, n_outcomes), in one sweep of the data."""
    (n_obs, n_outcomes), rank = y.shape, len(z)
    cross, squares = np.zeros((rank, n_outcomes)), np.zeros(n_outcomes)
    gaps = np.zeros(((n_obs + 63) // 64, n_outcomes), np.uint64)
    width = min(n_outcomes, _TILE_SIZE // _TILE_ROWS)
    height = min(n_obs, _TILE_ROWS)
    tiles, products, designs = np.empty(height * width), np.empty(rank * width), np.empty(rank * height)
    for top in range(0, n_obs, height):
        n_rows = min(height, n_obs - top)
        design = designs[: rank * n_rows].reshape(rank, n_rows)
        for k in range(rank):
            column = z[k, top:]
            for i in range(n_rows):
                design[k, i] = column[i]
        for left in range(0, n_outcomes, width):
            right = min(left + width, n_outcomes)
            tile = tiles[: n_rows * (right - left)].reshape(n_rows, right - left)
            for i in range(top, top + n_rows):
                if scale[i] > 0:
                    _widen(
                        y[i, left:right],
                        shift[left:right],
                        scale[i],
                        np.uint64(1) << np.uint64(i % 64),
                        tile[i - top],
                        squares[left:right],
                        gaps[i // 64, left:right],
                    )
                else:
                    tile[i - top] = 0.0
            product = products[: rank * (right - left)].reshape(rank, right - left)
            np.dot(design, tile, product)
            for k in range(rank):
                add_scaled(1.0, product[k], cross[k, left:right])
    return cross, squares, gaps
