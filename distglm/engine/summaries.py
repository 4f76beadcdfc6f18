"""A fit's per-outcome summaries: in memory within a budget, and in scratch files beyond it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import dask.system
import numpy as np

from distglm import settings
from distglm.engine.graph import Graph, one_blas_thread
from distglm.engine.plan import even_edges, runs_up_to, slices
from distglm.engine.scratch import Scratch, new_file, require_visible
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.storage.publication import Staging
from distglm.storage.reading import OpenStore
from distglm.storage.writing import write_arrays

Arrays = dict[str, np.ndarray]

_PIECE_OUTCOMES = 2**14
_PIECE_BYTES, _PART_BYTES = 2**22, 2**26


@dataclass(frozen=True)
class StoredPart:
    """A Solution in a Zarr group, with the range of its outcomes' indices."""

    store: OpenStore | Staging
    group: str
    first: int
    last: int

    def load(self) -> Solution:
        store = self.store
        if isinstance(store, Path):
            require_visible(store)
        if not isinstance(store, OpenStore):
            store = OpenStore.at(store)
        return Solution.from_arrays(store.read_arrays(self.group))


@dataclass(frozen=True)
class ScratchPart:
    """A Solution in one or more scratch files, with the range of its outcomes' indices."""

    paths: tuple[Path, ...]
    first: int
    last: int
    nbytes: int

    def load(self) -> Solution:
        for path in self.paths:
            require_visible(path)
        return Solution.concatenate([Solution.from_arrays(dict(np.load(path))) for path in self.paths])


Part = Solution | StoredPart | ScratchPart
Sized = TypeVar("Sized", Solution, ScratchPart)


def loaded(part: Part) -> Solution:
    return part if isinstance(part, Solution) else part.load()


def store_part(part: Part, store: Staging, group: str) -> StoredPart:
    solution = loaded(part)
    write_arrays(solution.to_arrays(), store, group)
    return StoredPart(store, group, int(solution["index"].min()), int(solution["index"].max()))


@dataclass(frozen=True)
class Keeper:
    """Decides, inside a task, whether its outcomes fit in their share of the budget."""

    folder: Path
    bytes_per_outcome: float

    @classmethod
    def of(cls, scratch: Scratch, n_outcomes: int) -> "Keeper":
        return cls(scratch.path, settings.summary_bytes() / n_outcomes)

    def keep(self, solutions: Sequence[Solution]) -> Part:
        solution = Solution.concatenate(solutions)
        if solution.nbytes <= self.bytes_per_outcome * len(solution):
            return solution
        index = solution["index"]
        with new_file(path := self.folder / f"summaries-{index[0]}.npz") as file:
            np.savez(file, allow_pickle=False, **solution.to_arrays())
        return ScratchPart((path,), int(index.min()), int(index.max()), solution.nbytes)


@dataclass(frozen=True)
class Summaries:
    """Parts that together hold each fitted outcome once. `scratch` lives as long as they do."""

    parts: Sequence[Part]
    scratch: Scratch | None = None

    @classmethod
    def of(cls, parts: Sequence[Part], scratch: Scratch | None = None) -> "Summaries":
        held = [part for part in parts if isinstance(part, Solution)]
        stored = [part for part in parts if not isinstance(part, Solution)]
        for part in stored:
            if isinstance(part, ScratchPart):
                require_visible(part.paths[0])
        # Small summaries are quicker to handle as one. Joining large ones would only double their memory.
        if len(held) > 1 and sum(part.nbytes for part in held) <= _PART_BYTES:
            held = [Solution.concatenate(held)]
        return cls([*(part.in_order() for part in held), *stored], scratch)

    def map(self, phase: str, function: Callable[..., Any], *args: Any) -> list[Any]:
        """`function(solution, *args)` for pieces of the summaries, each computed where the piece lives."""
        held = [
            (run, piece)
            for run in _runs(self._held, _PIECE_BYTES)
            for piece in (slices(even_edges(len(run[0]), _PIECE_OUTCOMES)) if len(run) == 1 else [None])
        ]
        with one_blas_thread():
            if len(held) == 1:
                results = [function(_piece(*held[0]), *args)]
            else:
                with ThreadPoolExecutor(dask.system.CPU_COUNT) as pool:
                    results = list(pool.map(lambda item: function(_piece(*item), *args), held))
        if stored := self._elsewhere(_PIECE_BYTES):
            graph = Graph(phase)
            shared = graph.share("arguments", args)
            results += graph.run(
                [graph.work(phase.replace(" ", "-"), _apply, function, part, shared) for part in stored]
            )
        return results

    def gather(self, phase: str, size: int, function: Callable[..., Arrays], *args: Any) -> Arrays:
        """The arrays that `function` names, `on_grid`."""
        return on_grid(size, self.map(phase, _with_index, function, *args))

    def shared_root(self) -> np.ndarray:
        """The packed root of (Z'Z)^-1 for an outcome without gaps."""
        return loaded(self.parts[0]).gram_roots.table[0]

    def covering(self, index: np.ndarray) -> list[Part]:
        """Little more than it takes to `select` these outcomes."""
        out: list[Part] = []
        firsts, lasts = self._ranges
        low, high = index.min(initial=np.iinfo(int).max), index.max(initial=-1)
        for number in np.flatnonzero((firsts <= high) & (lasts >= low)).tolist():
            if isinstance(part := self.parts[number], Solution):
                position = np.minimum(np.searchsorted(part["index"], index), len(part) - 1)
                part = part.take(position[part["index"][position] == index])
            out.append(part)
        return out

    def pieces(self) -> Iterator[Part]:
        """Parts small enough to store and to load in a task, and no more of them than that takes."""
        for run in _runs(self._held, _PART_BYTES):
            whole = Solution.concatenate(run).in_order()
            step = max(len(whole) * _PART_BYTES // whole.nbytes, 1)
            yield from (_piece([whole], piece) for piece in slices(even_edges(len(whole), step)))
        yield from self._elsewhere(_PART_BYTES)

    @property
    def _held(self) -> list[Solution]:
        return [part for part in self.parts if isinstance(part, Solution)]

    def _elsewhere(self, limit: int) -> list[Part]:
        """The parts that are not in memory, with small files joined."""
        joined = [
            ScratchPart(
                tuple(path for part in run for path in part.paths),
                min(part.first for part in run),
                max(part.last for part in run),
                sum(part.nbytes for part in run),
            )
            for run in _runs([part for part in self.parts if isinstance(part, ScratchPart)], limit)
        ]
        return [*(part for part in self.parts if isinstance(part, StoredPart)), *joined]

    @cached_property
    def _ranges(self) -> np.ndarray:
        return np.transpose(
            [
                part["index"][[0, -1]] if isinstance(part, Solution) else (part.first, part.last)
                for part in self.parts
            ]
        )


def _runs(parts: list[Sized], limit: int) -> list[list[Sized]]:
    return [parts[run] for run in runs_up_to([part.nbytes for part in parts], limit)]


def select(parts: Sequence[Part], index: np.ndarray) -> Solution:
    """The outcomes `index`, which is ascending."""
    solutions = [loaded(part) for part in parts]
    return Solution.concatenate(
        [each.take(np.flatnonzero(np.isin(each["index"], index))) for each in solutions]
    ).in_order()


def on_grid(size: int, pieces: Iterable[tuple[np.ndarray, Arrays]]) -> Arrays:
    """Put arrays over some outcomes in their places among all. Others get NaN, 0 or the status MASKED."""
    out: Arrays = {}
    for index, arrays in pieces:
        for name, values in arrays.items():
            if name not in out:
                masked = Status.MASKED if name == "status" else np.nan if values.dtype.kind == "f" else 0
                out[name] = np.full((size, *values.shape[1:]), masked, values.dtype)
            out[name][index] = values
    return out


def _piece(run: Sequence[Solution], which: slice | None) -> Solution:
    whole = Solution.concatenate(run)
    return whole if which is None or which.stop - which.start == len(whole) else whole.take(which)


def _apply(function: Callable[..., Any], part: Part, args: tuple) -> Any:
    return function(loaded(part), *args)


def _with_index(solution: Solution, function: Callable[..., Any], *args: Any) -> tuple[np.ndarray, Any]:
    return solution["index"], function(solution, *args)
