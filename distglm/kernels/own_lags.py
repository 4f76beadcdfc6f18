"""The lag terms of AR(1) (see `lag_terms.Markov`) for outcomes that each have gaps of their own.

Series are (n_outcomes, n_obs) in the timeline's order, with NaN in gaps.
"""

import numpy as np

from distglm.kernels.gaps import add_outer_products
from distglm.kernels.jit import jit, leaf
from distglm.kernels.short_vectors import load_first, store_first
from distglm.kernels.triangular import add_scaled
from distglm.kernels.vectors import LANES, splat

MOST_LENGTHS = 128  # of gap; with more, the terms cost more than they save
_ROWS_AT_ONCE = 128


@leaf
def _link(
    series: np.ndarray,
    run: np.ndarray,
    time: np.ndarray,
    lengths: np.ndarray,
    links: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Returns the number of distinct `lengths` of gap, which it fills in and counts.

    `links` gets each observed row's predecessor and the place of that gap's length, or -1 at a run's start.
    """
    n_lengths, last = 0, -1
    for i in range(series.size):
        links[0, i] = links[1, i] = -1
        if series[i] != series[i]:
            continue
        if last >= 0 and run[last] == run[i]:
            place = 0
            while place < n_lengths and lengths[place] != time[i] - time[last]:
                place += 1
            if place == MOST_LENGTHS:
                return place + 1
            if place == n_lengths:
                lengths[place], counts[place], n_lengths = time[i] - time[last], 0, place + 1
            links[0, i], links[1, i] = last, place
            counts[place] += 1
        last = i
    return n_lengths


@jit
def most_lengths(series: np.ndarray, run: np.ndarray, time: np.ndarray) -> int:
    """The most distinct lengths of gap in any one series, counted no further than one over the limit."""
    work, most = np.empty((4, time.size), np.int64), 1
    for j in range(len(series)):
        most = max(most, _link(series[j], run, time, work[0], work[2:], work[1]))
    return most


@jit
def own_terms(
    z: np.ndarray, series: np.ndarray, run: np.ndarray, time: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each outcome's `most` lengths of gap, their counts, and the packed [Z y]' Q [Z y] for each term Q.

    `z` is (n_obs, rank + 1), with a spare column. The last term is left empty.
    """
    count, size = len(series), z.shape[1]
    lengths, counts = np.ones((count, most), np.int64), np.zeros((count, most))
    terms = np.zeros((count, 2 * most + 2, size * (size + 1) // 2))
    work, rows = np.empty((4, time.size), np.int64), np.empty((3, 2 * time.size), np.uint64)
    differences = np.empty((_ROWS_AT_ONCE, size))
    for i in range(min(_ROWS_AT_ONCE, time.size)):
        rows[2, i] = i
    for j in range(count):
        n_lengths, commonest = _link(series[j], run, time, work[0], work[2:], work[1]), 0
        for place in range(n_lengths):
            commonest = place if work[1, place] > work[1, commonest] else commonest
        _add_singles(z, series[j], work[2], rows, terms[j, 0], terms[j, 2])
        for k in range(n_lengths):
            place = commonest if k == 0 else 0 if k == commonest else k
            lengths[j, k], counts[j, k] = work[0, place], work[1, place]
            n_links = _add_differences(z, work[2:], place, rows, differences, terms[j, 2 * k + 1])
            if k:
                _add_rows(z, rows[0, : 2 * n_links], 1.0, terms[j, 2 * k + 2])
                add_scaled(-1.0, terms[j, 2 * k + 2], terms[j, 2])
    return lengths, counts, terms


@leaf
def _add_rows(z: np.ndarray, rows: np.ndarray, factor: float, out: np.ndarray) -> None:
    for start in range(0, rows.size, _ROWS_AT_ONCE):
        add_outer_products(z, rows[start : start + _ROWS_AT_ONCE], factor, out)


@leaf
def _add_singles(
    z: np.ndarray,
    series: np.ndarray,
    before: np.ndarray,
    rows: np.ndarray,
    whole: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Put the series in `z`. Add its rows to `whole`, and take each run's first and last from `ends`."""
    n_seen = n_ends = 0
    for i in range(series.size):
        z[i, -1], rows[0, n_seen] = series[i], i
        n_seen += series[i] == series[i]
    for k in range(n_seen):
        if before[rows[0, k]] < 0:
            rows[1, n_ends], rows[1, n_ends + 1] = rows[0, k], rows[0, k - 1 if k else n_seen - 1]
            n_ends += 2
    _add_rows(z, rows[0, :n_seen], 1.0, whole)
    _add_rows(z, rows[1, :n_ends], -1.0, ends)


@leaf
def _add_differences(
    z: np.ndarray, links: np.ndarray, place: int, rows: np.ndarray, differences: np.ndarray, out: np.ndarray
) -> int:
    """Over the gaps of one length. Returns their number, and leaves their pairs of rows in rows[0]."""
    n_links, zero = 0, splat(0.0)
    for i in range(len(z)):
        rows[0, 2 * n_links], rows[0, 2 * n_links + 1] = links[0, i], i
        n_links += links[1, i] == place
    for start in range(0, n_links, _ROWS_AT_ONCE):
        height = min(_ROWS_AT_ONCE, n_links - start)
        for k in range(height):
            earlier, later = z[rows[0, 2 * (start + k)]], z[rows[0, 2 * (start + k) + 1]]
            for left in range(0, later.size, LANES):
                width = later.size - left
                change = load_first(later, left, width, zero) - load_first(earlier, left, width, zero)
                store_first(differences[k], left, width, change)
        add_outer_products(differences, rows[2, :height], 1.0, out)
    return n_links
