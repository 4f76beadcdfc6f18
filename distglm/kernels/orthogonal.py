"""Least squares by QR of the observed rows, for the few outcomes whose moments are not accurate enough."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from distglm.kernels.basis import Rows
from distglm.kernels.gaps import bit_words, distinct


@dataclass(frozen=True)
class Factored:
    """Z = QR for each pattern (n_patterns, rank, rank); Q'y (n_outcomes, rank) and what Q leaves of y'y."""

    triangle: np.ndarray
    pattern: np.ndarray
    rotated: np.ndarray
    rss: np.ndarray


def factor(
    rows: Rows,
    y: np.ndarray,
    shift: np.ndarray,
    own_design: Callable[[Rows, np.ndarray], np.ndarray] | None = None,
) -> Factored:
    """`own_design` gives Z for a set of observed rows, where that is more than picking them."""
    used = rows.scale > 0
    y = (y.T - shift[:, None]) * np.where(used, rows.scale, np.nan)
    missing = np.isnan(y)
    gaps, pattern = distinct(bit_words(missing & used))
    out = empty(len(gaps), pattern, len(rows.z))
    for number, members in members_by_pattern(pattern):
        observed = ~missing[members[0]]
        z = rows.by_row if own_design is None else own_design(rows, observed)
        fill(out, number, members, z[observed], y[members][:, observed])
    return out


def merge(parts: list[Factored]) -> Factored:
    if len(parts) == 1:
        return parts[0]
    combinations, pattern = distinct(np.stack([part.pattern for part in parts], axis=1))
    out = empty(len(combinations), pattern, parts[0].rotated.shape[1])
    rotated = np.hstack([part.rotated for part in parts])
    for number, members in members_by_pattern(pattern):
        stacked = np.vstack([part.triangle[k] for part, k in zip(parts, combinations[number], strict=True)])
        fill(out, number, members, stacked, rotated[members])
    out.rss[:] += sum(part.rss for part in parts)
    return out


def members_by_pattern(pattern: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each pattern in use, with the outcomes that have it."""
    order = np.argsort(pattern, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(pattern[order])) + 1):
        if members.size:
            yield pattern[members[0]], members


def empty(n_patterns: int, pattern: np.ndarray, rank: int) -> Factored:
    size = pattern.size
    return Factored(np.zeros((n_patterns, rank, rank)), pattern, np.zeros((size, rank)), np.zeros(size))


def fill(out: Factored, number: int, members: np.ndarray, z: np.ndarray, y: np.ndarray) -> None:
    q, triangle = np.linalg.qr(z)
    rotated = y @ q
    out.triangle[number, : len(triangle)] = triangle
    out.rotated[members, : len(triangle)] = rotated
    out.rss[members] = np.square(y - rotated @ q.T).sum(axis=1)
