"""The rearrangements of rows that a null hypothesis allows. Shuffle k depends on the seed and on k alone."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distglm.kernels.jit import jit, leaf

_STEP = np.uint64(0x9E3779B97F4A7C15)
_COUNTABLE = 40.0  # the log of a number of arrangements that still fits an integer, even times a row count


class Swap(NamedTuple):
    """Units that may trade places. `rows` is (n_units, unit size); units of one kind look alike to the design."""

    rows: np.ndarray
    kinds: np.ndarray


def find_swaps(
    levels: Sequence[np.ndarray], moves: Sequence[bool], inner: bool, kinds: np.ndarray
) -> list[Swap]:
    """The swaps that nested blocks allow, innermost first.

    Parameters
    ----------
    levels
        Each row's block number, from the outermost level in.
    moves
        For each level, whether its blocks trade places with siblings of the same structure.
    inner
        Whether the rows of an innermost block do.
    kinds
        A number for each row, equal where the design's rows are.
    """
    swaps: list[Swap] = []
    numbers: dict[Hashable, int] = {}

    def number(key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    def visit(rows: np.ndarray, depth: int) -> tuple[np.ndarray, int, int]:
        """A block's rows in an order that lines up with any of its structure; that structure; and its kind."""
        if depth == len(levels):
            if inner:
                swaps.append(Swap(rows[:, None], kinds[rows]))
            return rows, number(rows.size), number((np.sort(kinds[rows]) if inner else kinds[rows]).tobytes())
        rows = rows[np.argsort(levels[depth][rows], kind="stable")]
        codes, starts = np.unique(levels[depth][rows], return_index=True)
        alike: dict[tuple[int, int], list[tuple[np.ndarray, int]]] = {}
        for code, part in zip(codes.tolist(), np.split(rows, starts[1:]), strict=True):
            own_rows, structure, kind = visit(part, depth + 1)
            alike.setdefault((structure, -1 if moves[depth] else code), []).append((own_rows, kind))
        found = {key: Swap(*map(np.array, zip(*alike[key], strict=True))) for key in sorted(alike)}
        swaps.extend(found.values())
        return (
            np.concatenate([swap.rows.ravel() for swap in found.values()]),
            number(tuple((key, len(swap.rows)) for key, swap in found.items())),
            number(tuple(np.sort(swap.kinds).tobytes() for swap in found.values())),
        )

    visit(np.arange(kinds.size), 0)
    return [swap for swap in swaps if len(swap.rows) > 1]


def orbits(swaps: Sequence[Swap], n_rows: int) -> np.ndarray:
    """A number for each row, shared with the rows whose place it can take."""
    labels = np.arange(n_rows)
    for swap in swaps:
        labels[swap.rows] = labels[swap.rows[0]]
    return np.unique(labels, return_inverse=True)[1]


def count_arrangements(swaps: Sequence[Swap], n_flipped: int) -> float:
    """How many differ, as an integer; or infinity, if far too many to enumerate."""
    total = 2**n_flipped if n_flipped * math.log(2) < _COUNTABLE else math.inf
    for swap in swaps:
        if total > math.exp(_COUNTABLE):
            return math.inf
        total *= _orderings(swap.kinds)
    return total


def _orderings(kinds: np.ndarray) -> float:
    sizes = np.unique(kinds, return_counts=True)[1].tolist()
    if math.lgamma(kinds.size + 1) - sum(math.lgamma(size + 1) for size in sizes) > _COUNTABLE:
        return math.inf
    return math.prod(map(math.comb, np.cumsum(sizes).tolist(), sizes))


@dataclass(frozen=True)
class Shuffles:
    """Swaps and sign flips, packed for drawing. Shuffle 0 is the identity.

    Attributes
    ----------
    layout
        For each swap: its number of units, their size, and its number of orderings if they are enumerated.
    flipped
        The unit whose sign each row takes; empty if signs stay.
    """

    n_rows: int
    members: np.ndarray
    kinds: np.ndarray
    layout: np.ndarray
    flipped: np.ndarray
    seed: int
    exhaustive: bool

    @classmethod
    def of(
        cls, n_rows: int, swaps: Sequence[Swap], flipped: np.ndarray | None, seed: int, exhaustive: bool
    ) -> "Shuffles":
        if exhaustive:  # in order of kind, so that the first ordering is the identity
            swaps = [Swap(swap.rows[np.argsort(swap.kinds)], np.sort(swap.kinds)) for swap in swaps]
        none = np.empty(0, np.int64)
        layout = [(*swap.rows.shape, _orderings(swap.kinds) if exhaustive else 0) for swap in swaps]
        return cls(
            n_rows,
            np.concatenate([none, *(swap.rows.ravel() for swap in swaps)]),
            np.concatenate([none, *(swap.kinds for swap in swaps if exhaustive)]),
            np.array(layout, np.int64).reshape(-1, 3),
            none if flipped is None else flipped.astype(np.int64),
            seed,
            exhaustive,
        )

    def draw(self, numbers: range) -> tuple[np.ndarray, np.ndarray]:
        """(n_shuffles, n_rows): the design's row that each row of the data meets, and with which sign."""
        arrays = self.members, self.kinds, self.layout, self.flipped
        return _draw(numbers.start, len(numbers), self.n_rows, *arrays, np.uint64(self.seed), self.exhaustive)


@leaf
def mix(state: np.uint64) -> np.uint64:
    """SplitMix64's scrambler: successive multiples of an odd step give independent-looking words."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@jit
def _draw(
    first: int,
    count: int,
    n_rows: int,
    members: np.ndarray,
    kinds: np.ndarray,
    layout: np.ndarray,
    flipped: np.ndarray,
    seed: np.uint64,
    exhaustive: bool,
) -> tuple[np.ndarray, np.ndarray]:
    orders, signs = np.empty((count, n_rows), np.uint32), np.ones((count, n_rows), np.int8)
    source, before = np.empty(n_rows, np.int64), np.empty(n_rows, np.uint32)
    unit_signs = np.empty(flipped.max() + 1 if flipped.size else 0, np.int8)
    for k in range(count):
        order, number = orders[k], first + k
        for i in range(n_rows):
            order[i] = i
        if number == 0:
            continue
        state, start, unit = mix(mix(seed + _STEP) + np.uint64(number) * _STEP), 0, 0
        for n_units, size, n_orderings in layout:
            if exhaustive:
                _ordering(kinds[unit : unit + n_units], n_orderings, number % n_orderings, source)
                number //= n_orderings
            else:
                for i in range(n_units):
                    state += _STEP
                    j = int(np.int64(mix(state) >> np.uint64(11)) * 2.0**-53 * (i + 1))
                    source[i] = source[j]
                    source[j] = i
            for i in range(n_units * size):
                before[i] = order[members[start + i]]
            for i in range(n_units):
                for j in range(size):
                    order[members[start + i * size + j]] = before[source[i] * size + j]
            start, unit = start + n_units * size, unit + n_units
        for i in range(unit_signs.size):
            state += _STEP
            unit_signs[i] = 1 - 2 * (
                (number >> i) & 1 if exhaustive else np.int64(mix(state) >> np.uint64(63))
            )
        for i in range(flipped.size):
            signs[k, i] = unit_signs[flipped[i]]
    return orders, signs


@jit
def _ordering(kinds: np.ndarray, n_orderings: int, rank: int, out: np.ndarray) -> None:
    """The distinct ordering of sorted `kinds` that has this rank in lexical order, as indices."""
    ends = np.append(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1, kinds.size)
    following = np.append(0, ends[:-1])
    for place in range(kinds.size):
        for kind in range(ends.size):
            starting_so = n_orderings * (ends[kind] - following[kind]) // (kinds.size - place)
            if rank < starting_so:
                out[place], n_orderings = following[kind], starting_so
                following[kind] += 1
                break
            rank -= starting_so


@jit
def digests(y: np.ndarray) -> np.ndarray:
    """A hash of each column's values and their order, whatever the precision in which they are stored."""
    out = np.zeros(y.shape[1], np.uint64)
    for i in range(len(y)):
        for j in range(y.shape[1]):
            bits = np.float64(y[i, j]).view(np.uint64) if y[i, j] == y[i, j] else np.uint64(1)
            out[j] = mix(out[j] + _STEP + bits)
    return out
