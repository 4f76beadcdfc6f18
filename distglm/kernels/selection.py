"""Exact order statistics of values spread over blocks, in a few passes and bounded memory.

Doubles sort like their bit patterns, so each pass narrows a range of integers by a histogram, until few
enough values lie inside it to be collected.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_BINS = 1024
_COLLECTED = 4096
_SIGN = np.uint64(1 << 63)
_EVERYTHING = (0, 2**64 - 1)


def _keys(values: np.ndarray) -> np.ndarray:
    bits = np.ascontiguousarray(values, dtype=float).view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _value(key: int) -> float:
    bits = np.uint64(key)
    return float((bits ^ _SIGN if bits & _SIGN else ~bits).view(float))


@dataclass(frozen=True)
class Tally:
    """The values below a range, a histogram of those inside it, and those themselves if they are few."""

    below: int
    histogram: np.ndarray
    inside: np.ndarray | None

    @classmethod
    def of(cls, values: np.ndarray, bounds: tuple[int, int]) -> "Tally":
        keys, (low, high) = _keys(values), np.array(bounds, np.uint64)
        inside = keys[(keys >= low) & (keys <= high)]
        histogram = np.bincount(
            ((inside - low) // np.uint64(_width(bounds))).astype(np.intp), minlength=_BINS
        )
        return cls(
            int(np.count_nonzero(keys < low)), histogram, inside if inside.size <= _COLLECTED else None
        )

    @staticmethod
    def merge(parts: list["Tally"]) -> "Tally":
        histogram = np.sum([part.histogram for part in parts], axis=0)
        few = histogram.sum() <= _COLLECTED
        inside = np.concatenate([part.inside for part in parts]) if few else None  # type: ignore[misc]
        return Tally(sum(part.below for part in parts), histogram, inside)


def merge_tallies(parts: list[list[Tally]]) -> list[Tally]:
    """Each part has a Tally for each query."""
    return [Tally.merge(list(same)) for same in zip(*parts, strict=True)]


def _width(bounds: tuple[int, int]) -> int:
    return (bounds[1] - bounds[0]) // _BINS + 1


def around(low: float, high: float) -> tuple[int, int]:
    """Bounds to try first, where a value is expected between `low` and `high`."""
    first, last = _keys(np.array([low, high]))
    return int(first), int(last)


Query = tuple[Any, tuple[int, int]]  # which set of values, and the bounds


def order_statistics(
    wanted: list[tuple[Any, int]],
    tally: Callable[[list[Query]], list[Tally]],
    guesses: dict[Any, tuple[int, int]] | None = None,
) -> np.ndarray:
    """The values of the (set, zero-based rank) pairs wanted. Each call of `tally` is one pass."""
    bounds = {k: (guesses or {}).get(group, _EVERYTHING) for k, (group, _) in enumerate(wanted)}
    out = np.empty(len(wanted))
    while bounds:
        queries = sorted({(wanted[k][0], current) for k, current in bounds.items()})
        answers = dict(zip(queries, tally(queries), strict=True))
        for k, (low, high) in list(bounds.items()):
            answer = answers[wanted[k][0], (low, high)]
            rank, reached = wanted[k][1] - answer.below, np.cumsum(answer.histogram)
            if rank < 0:
                bounds[k] = (0, low - 1)
            elif rank >= reached[-1]:
                bounds[k] = (high + 1, _EVERYTHING[1])
            elif answer.inside is not None or low == high:
                out[k] = _value(low if answer.inside is None else np.partition(answer.inside, rank)[rank])
                del bounds[k]
            else:
                start = low + int(np.searchsorted(reached, rank, side="right")) * _width((low, high))
                bounds[k] = (start, min(start + _width((low, high)) - 1, high))
    return out
