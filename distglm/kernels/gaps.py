"""Patterns of missing rows. Outcomes with the same gaps share one matrix; pattern 0 has none."""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.products import four_from
from distglm.kernels.short_vectors import load_first, store_first
from distglm.kernels.vectors import LANES, splat

_ROWS_AT_ONCE = 64  # or up to twice as many, which stay in the nearest cache


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of integer `keys`, with all zeros first whether used or not, and each row's number."""
    pattern = np.zeros(len(keys), np.int32)
    table = np.zeros((1, keys.shape[1]), keys.dtype)
    gappy = np.flatnonzero(keys.any(axis=1))
    if gappy.size:
        rows = np.ascontiguousarray(keys[gappy])
        _, first, number = np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], True, True)
        pattern[gappy] = number + 1
        table = np.concatenate([table, rows[first]])
    return table, pattern


def bit_words(flags: np.ndarray) -> np.ndarray:
    """Pack (..., n_obs) flags into 64-bit words, the first flag in the lowest bit."""
    padded = np.zeros((*flags.shape[:-1], -(-flags.shape[-1] // 64) * 64), bool)
    padded[..., : flags.shape[-1]] = flags
    return np.packbits(padded, axis=-1, bitorder="little").view("<u8")


@leaf
def add_outer_products(z: np.ndarray, rows: np.ndarray, factor: float, out: np.ndarray) -> None:
    """Add `factor` times the packed Gram matrix of z[rows] to `out`. `rows` are unsigned."""
    size, zero = z.shape[1], splat(0.0)
    for top in range(0, size, 4):
        i0, i1, i2, i3 = four_from(top, size)
        for left in range(0, i3 + 1, LANES):
            a = b = c = d = zero
            for i in rows:
                values = load_first(z[i], left, size - left, zero)
                a, b = a + splat(z[i, i0]) * values, b + splat(z[i, i1]) * values
                c, d = c + splat(z[i, i2]) * values, d + splat(z[i, i3]) * values
            for step, total in enumerate((a, b, c, d)):
                k = top + step
                start, count = k * (k + 1) // 2 + left, k + 1 - left if k < size else 0
                store_first(out, start, count, load_first(out, start, count, zero) + splat(factor) * total)


@jit
def pattern_grams(
    z: np.ndarray, gram: np.ndarray, gaps: np.ndarray, used: np.ndarray, subtract: np.ndarray
) -> np.ndarray:
    """Z'Z over each pattern's observed rows: the whole less its gaps if `subtract`, else their own sum.

    `z` is (n_obs, rank); `gaps` (n_patterns, n_words) and `used` (n_words,) are bits over the rows.
    """
    out, rows = np.empty((len(gaps), gram.size)), np.empty(_ROWS_AT_ONCE + 64, np.uint64)
    for j in range(len(gaps)):
        _pattern_gram(z, gram, gaps[j], used, subtract[j], rows, out[j])
    return out


@leaf
def _pattern_gram(
    z: np.ndarray,
    gram: np.ndarray,
    gaps: np.ndarray,
    used: np.ndarray,
    subtract: bool,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    one, filled = np.uint64(1), 0
    out[:] = 0.0
    for w in range(used.size):
        word = gaps[w] if subtract else used[w] & ~gaps[w]
        while word:
            lowest = word & ~(word - one)
            word ^= lowest
            rows[filled] = 64 * w + (np.float64(lowest).view(np.int64) >> 52) - 1023  # by the exponent
            filled += 1
        if filled >= _ROWS_AT_ONCE or w == used.size - 1:
            add_outer_products(z, rows[:filled], 1.0, out)
            filled = 0
    for k in range(out.size if subtract else 0):
        out[k] = gram[k] - out[k]
