"""A fit's per-outcome summaries: in memory within a budget, and in Zarr beyond it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.system
import numpy as np

from distglm import settings
from distglm.engine.graph import Graph, one_blas_thread
from distglm.engine.plan import even_edges, slices
from distglm.engine.scratch import Scratch, prepared, require_visible
from distglm.kernels.solution import Solution
from distglm.storage.reading import OpenStore
from distglm.storage.writing import write_arrays

_PIECE_OUTCOMES = 2**14
_PART_BYTES = 2**26


@dataclass(frozen=True)
class StoredPart:
    """A Solution in a Zarr group, with the range of its outcomes' indices."""

    store: OpenStore | Path
    group: str
    first: int
    last: int

    def load(self) -> Solution:
        store = self.store
        if isinstance(store, Path):
            require_visible(store)
            store = OpenStore.at(store)
        return Solution.from_arrays(store.read_arrays(self.group))


Part = Solution | StoredPart


def loaded(part: Part) -> Solution:
    return part if isinstance(part, Solution) else part.load()


def store_part(part: Part, store: Path, group: str) -> StoredPart:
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
        return store_part(solution, prepared(self.folder) / f"summaries-{solution['index'][0]}.zarr", "part")


@dataclass(frozen=True)
class Summaries:
    """Parts that together hold each fitted outcome once. `scratch` lives as long as they do."""

    parts: Sequence[Part]
    scratch: Scratch | None = None

    @classmethod
    def of(cls, parts: Sequence[Part], scratch: Scratch | None = None) -> "Summaries":
        held = [part for part in parts if isinstance(part, Solution)]
        stored = [part for part in parts if isinstance(part, StoredPart)]
        for part in stored:
            if isinstance(part.store, Path):
                require_visible(part.store)
        # Small summaries are quicker to handle as one. Joining large ones would only double their memory.
        if len(held) > 1 and sum(part.nbytes for part in held) <= _PART_BYTES:
            held = [Solution.concatenate(held)]
        return cls([*(part.in_order() for part in held), *stored], scratch)

    def map(self, phase: str, function: Callable[..., Any], *args: Any) -> list[Any]:
        """`function(solution, *args)` for pieces of the summaries, each computed where the piece lives."""
        held = [
            (part, piece)
            for part in self.parts
            if isinstance(part, Solution)
            for piece in slices(even_edges(len(part), _PIECE_OUTCOMES))
        ]
        with one_blas_thread():
            if len(held) == 1:
                results = [function(held[0][0], *args)]
            else:
                with ThreadPoolExecutor(dask.system.CPU_COUNT) as pool:
                    results = list(pool.map(lambda item: function(_piece(*item), *args), held))
        if stored := [part for part in self.parts if isinstance(part, StoredPart)]:
            graph = Graph(phase)
            shared = graph.share("arguments", args)
            results += graph.run(
                [graph.work(phase.replace(" ", "-"), _apply, function, part, shared) for part in stored]
            )
        return results

    def gather(
        self, phase: str, size: int, function: Callable[..., dict[str, np.ndarray]], *args: Any
    ) -> dict[str, np.ndarray]:
        """The arrays that `function` names, over all `size` outcomes. Masked ones get NaN, or 0 in integers."""
        out: dict[str, np.ndarray] = {}
        for index, arrays in self.map(phase, _with_index, function, *args):
            for name, values in arrays.items():
                if name not in out:
                    out[name] = np.full(
                        (size, *values.shape[1:]), np.nan if values.dtype.kind == "f" else 0, values.dtype
                    )
                out[name][index] = values
        return out

    def shared_root(self) -> np.ndarray:
        """The packed root of (Z'Z)^-1 for an outcome without gaps."""
        return loaded(self.parts[0]).gram_roots.table[0]

    def covering(self, index: np.ndarray) -> list[Part]:
        """Little more than it takes to `select` these outcomes."""
        out: list[Part] = []
        low, high = index.min(initial=np.iinfo(int).max), index.max(initial=-1)
        for part in self.parts:
            if isinstance(part, StoredPart):
                out += [part] if part.first <= high and part.last >= low else []
            elif part["index"][0] <= high and part["index"][-1] >= low:
                position = np.minimum(np.searchsorted(part["index"], index), len(part) - 1)
                out.append(part.take(position[part["index"][position] == index]))
        return out

    def pieces(self) -> Iterator[Part]:
        """Parts small enough to store and to load in a task."""
        for part in self.parts:
            if isinstance(part, StoredPart):
                yield part
            else:
                step = max(len(part) * _PART_BYTES // part.nbytes, 1)
                yield from (_piece(part, piece) for piece in slices(even_edges(len(part), step)))


def select(parts: Sequence[Part], index: np.ndarray) -> Solution:
    """The outcomes `index`, which is ascending."""
    solutions = [loaded(part) for part in parts]
    return Solution.concatenate(
        [each.take(np.flatnonzero(np.isin(each["index"], index))) for each in solutions]
    ).in_order()


def _piece(solution: Solution, which: slice) -> Solution:
    return solution if which.stop - which.start == len(solution) else solution.take(which)


def _apply(function: Callable[..., Any], part: StoredPart, args: tuple) -> Any:
    return function(part.load(), *args)


def _with_index(solution: Solution, function: Callable[..., Any], *args: Any) -> tuple[np.ndarray, Any]:
    return solution["index"], function(solution, *args)
