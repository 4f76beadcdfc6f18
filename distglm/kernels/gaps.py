"""Patterns of missing rows. Outcomes with the same gaps share one matrix; pattern 0 has none."""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.products import add_product, aligned_zeros, padded
from distglm.kernels.triangular import row
from distglm.kernels.vectors import LANES, load, store

_GATHERED_ROWS = 96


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


@jit
def pattern_grams(
    z: np.ndarray, gram: np.ndarray, gaps: np.ndarray, used: np.ndarray, subtract: np.ndarray
) -> np.ndarray:
    """Z'Z over each pattern's observed rows: the whole less its gaps if `subtract`, else their own sum.

    `z` is (n_obs, rank); `gaps` (n_patterns, n_words) and `used` (n_words,) are bits over the rows.
    """
    rank = z.shape[1]
    out = np.zeros((len(gaps), gram.size))
    gathered, product = aligned_zeros(_GATHERED_ROWS + 64, padded(rank)), aligned_zeros(rank, padded(rank))
    for j in range(len(gaps)):
        _pattern_gram(z, gram, gaps[j], used, subtract[j], gathered, product, out[j])
    return out


@leaf
def _pattern_gram(
    z: np.ndarray,
    gram: np.ndarray,
    gaps: np.ndarray,
    used: np.ndarray,
    subtract: bool,
    gathered: np.ndarray,
    product: np.ndarray,
    out: np.ndarray,
) -> None:
    rank, one, filled = z.shape[1], np.uint64(1), 0
    product[:] = 0.0
    for w in range(used.size):
        word = gaps[w] if subtract else used[w] & ~gaps[w]
        while word:
            lowest = word & ~(word - one)
            word ^= lowest
            i = 64 * w + (np.float64(lowest).view(np.int64) >> 52) - 1023  # the exponent is the position
            for k in range(0, rank - LANES + 1, LANES):
                store(gathered, filled, k, load(z, i, k))
            for k in range(rank - rank % LANES, rank):
                gathered[filled, k] = z[i, k]
            filled += 1
        if filled >= _GATHERED_ROWS or w == used.size - 1:
            add_product(gathered[:, :rank].T, 0, gathered[:filled], product, 0)
            filled = 0
    for a in range(rank):
        sums, whole = row(out, a), row(gram, a)
        for b in range(a + 1):
            sums[b] = whole[b] - product[a, b] if subtract else product[a, b]
