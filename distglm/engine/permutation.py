"""Run shuffles over panels of outcomes. No task holds more than a panel, or a batch of whole maps."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import dask.config
import numpy as np
from dask.task_spec import TaskRef
from tqdm import tqdm

from distglm import settings
from distglm.engine.graph import Graph, worker_threads
from distglm.engine.plan import MAX_TASKS, Plan, Reader, Strip, even_edges, slices, split
from distglm.kernels.map_statistics import MapStatistic
from distglm.kernels.null_counts import NullCounts, over_outcomes, over_shuffles
from distglm.kernels.shuffled_panel import Panel, ShuffleTest
from distglm.kernels.shuffles import digests

_GROUPS, _MAP_GROUPS, _MAP_BATCHES = 2048, 128, 256
BYTES_PER_VALUE = 24  # of a panel in a task: as read, as residuals, and their copies
_SHORTEST_TASK, _LONGEST_TASK = 0.02, 5.0  # seconds
_FIRST_ROUND, _ROUND_SECONDS = 128, 60.0  # shuffles before the first checkpoint; time between later ones


def panel_width(plan: Plan) -> int:
    """A block's worth; or two for long columns, where shuffling the design would outweigh a narrow panel."""
    fitting = settings.block_bytes() // (BYTES_PER_VALUE * plan.slabs[0].stop)
    return max(fitting, min(2 * fitting, 512), 1)


def widest_panel(width: int) -> int:
    """Somewhat more than was asked for, rather than cutting a strip that nearly fits."""
    return width + width // 2


def task_groups(plan: Plan, mapwise: bool) -> list[Sequence[Strip]]:
    """The strips of each task. Gathering maps takes a task for each pair of a group and a batch of shuffles."""
    wanted = plan.n_outcomes / panel_width(plan)
    return split(
        plan.strips, min(wanted, _MAP_GROUPS if mapwise else _GROUPS) if plan.source.streams else wanted
    )


def round_of_maps(n_outcomes: int, itemsize: int, threads: int) -> int:
    """The most shuffles whose maps can be held at once."""
    return min(threads, _MAP_BATCHES) * max(settings.block_bytes() // (n_outcomes * itemsize), 1)


class Shuffler:
    """A test on a plan of panels. Results list the outcomes in the order of the grid."""

    def __init__(self, plan: Plan, test: ShuffleTest, statistic: MapStatistic | None) -> None:
        self.plan, self.test, self.statistic = plan, test, statistic
        self.width, self.groups = panel_width(plan), task_groups(plan, statistic is not None)
        self.order = np.argsort(np.concatenate([strip.index for strip in plan.strips]))
        self.round_seconds = _ROUND_SECONDS

    def observe(self, digest: bool) -> tuple[np.ndarray, np.ndarray]:
        """The unshuffled statistics and, if `digest`, a hash of each outcome's values."""
        graph, started = Graph("observing"), time.monotonic()
        test = graph.share("test", self.test)
        parts = graph.run(
            [
                graph.work("observe", _observe, readers, test, self.width, digest)
                for readers in self._readers(graph)
            ]
        )
        # Every round reads the data again, which must stay a small part of it.
        self.round_seconds = max(_ROUND_SECONDS, 10 * (time.monotonic() - started))
        observed, hashes = map(np.concatenate, zip(*parts, strict=True))
        return observed[self.order], hashes[self.order] if digest else hashes

    def run(
        self, counts: NullCounts, n_shuffles: int, save: Callable[[NullCounts], None] | None
    ) -> NullCounts:
        """Extend the counts to `n_shuffles`, in rounds after each of which they are saved."""
        size, longest = _FIRST_ROUND if save else n_shuffles, n_shuffles
        if self.statistic is not None:
            longest = round_of_maps(self.plan.n_outcomes, self.statistic.dtype.itemsize, worker_threads())
        several = min(size, longest) < n_shuffles - counts.maxima.size
        hidden = not (several and settings.show_progress())
        with (
            tqdm(
                desc="shuffling", total=n_shuffles, initial=counts.maxima.size, delay=1, disable=hidden
            ) as bar,
            dask.config.set({"distglm.progress": False}) if not hidden else nullcontext(),
        ):
            while numbers := range(counts.maxima.size, n_shuffles)[: min(size, longest)]:
                started = time.monotonic()
                new = self._voxelwise(numbers) if self.statistic is None else self._mapwise(numbers)
                counts = over_shuffles([counts, new.take(self.order)])
                if save:
                    growth = self.round_seconds / (time.monotonic() - started + 1e-3)
                    size = math.ceil(len(numbers) * min(growth, 16))
                    save(counts)
                bar.update(len(numbers))
        return counts

    def _readers(self, graph: Graph) -> list[TaskRef]:
        rows = self.plan.slabs[0]
        return [
            graph.add("locate", list, [self.plan.reader(graph, strip, rows) for strip in group])
            for group in self.groups
        ]

    def _ranges(self, numbers: range, seconds_each: float) -> Sequence[range]:
        """Few, since each prepares its panel anew; but enough to keep the threads busy and to show progress."""
        threads, n_groups, seconds = worker_threads(), len(self.groups), seconds_each * len(numbers)
        even = min(threads // math.gcd(threads, n_groups), math.ceil(4 * threads / n_groups))
        wanted = even * math.ceil(seconds / (n_groups * even * _LONGEST_TASK))
        return split(numbers, min(wanted, min(seconds / _SHORTEST_TASK, MAX_TASKS) / n_groups))  # type: ignore[return-value]

    def _voxelwise(self, numbers: range) -> NullCounts:
        graph = Graph("shuffling")
        test = graph.share("test", self.test)
        # Shuffling the design costs each panel as much as a hundred outcomes do.
        n_values = (self.plan.n_outcomes + 100 * len(self.groups)) * self.test.shuffles.n_rows
        ranges = self._ranges(numbers, n_values * self.test.rough_seconds)
        parts = [
            [graph.work("shuffle", _shuffle, readers, test, self.width, each, None) for each in ranges]
            for readers in self._readers(graph)
        ]
        return graph.run([_merged(graph, parts)])[0]

    def _mapwise(self, numbers: range) -> NullCounts:
        """Tasks by panel find the shuffled statistics, which tasks by shuffle then gather into maps."""
        assert self.statistic is not None
        graph, dtype = Graph("shuffling"), self.statistic.dtype
        test, statistic = graph.share("test", self.test), graph.share("neighbours", self.statistic)
        order = graph.share("order", None if (np.diff(self.order) == 1).all() else self.order)
        threads, worth = worker_threads(), len(numbers) * (self.plan.n_outcomes + 1000) / 1e6
        batches = split(numbers, min(threads, _MAP_BATCHES, worth))
        ranges = split(batches, threads / len(self.groups))
        parts = [
            [
                graph.work(
                    "shuffle", _shuffle, readers, test, self.width, range(each[0][0], each[-1][-1] + 1), dtype
                )
                for each in ranges
            ]
            for readers in self._readers(graph)
        ]
        maxima = []
        for k, each in enumerate(ranges):
            for batch in each:
                rows = slice(batch[0] - each[0][0], batch[-1] + 1 - each[0][0])
                pieces = [graph.add("part-of-maps", _rows_of, own[k], rows) for own in parts]
                maxima.append(graph.work("map-maxima", _maxima, pieces, order, statistic))
        counts, *found = graph.run([_merged(graph, parts), *maxima])
        return replace(counts, maxima=np.concatenate(found))


def _merged(graph: Graph, parts: list[list[TaskRef]]) -> TaskRef:
    by_panel = [
        graph.reduce("join-shuffles", over_shuffles, [graph.add("counts", _counts_of, each) for each in own])
        for own in parts
    ]
    return graph.reduce("join-outcomes", over_outcomes, by_panel)


def _read(readers: list[Reader], test: ShuffleTest, width: int) -> Iterator[np.ndarray]:
    """As panels of at most about `width` outcomes, even where a stored chunk is wider."""
    widest, rows = widest_panel(width), slice(0, test.partition.rows.scale.size)
    for run in split(readers, sum(reader.strip.index.size for reader in readers) / widest):
        y = run[0].read(rows) if len(run) == 1 else np.concatenate([each.read(rows) for each in run], axis=1)
        for part in slices(even_edges(y.shape[1], widest)):
            yield y[:, part].astype(y.dtype if y.dtype.kind == "f" and y.itemsize > 2 else float, copy=False)


def narrowed(width: int, n_rows: int) -> int:
    """Only the float32 screen gains from wide panels. Otherwise their fresh pages cost more than they save."""
    return min(width, max(2**20 // n_rows, 1024))


def _observe(
    readers: list[Reader], test: ShuffleTest, width: int, digest: bool
) -> tuple[np.ndarray, np.ndarray]:
    observed, hashes = [], [np.empty(0, np.uint64)]
    for y in _read(readers, test, narrowed(width, test.shuffles.n_rows)):
        observed.append(Panel(test, y).observed())
        hashes += [digests(y[test.partition.used])] if digest else []
    return np.concatenate(observed), np.concatenate(hashes)


def _shuffle(
    readers: list[Reader], test: ShuffleTest, width: int, numbers: range, dtype: np.dtype | None
) -> tuple[NullCounts, list[np.ndarray]]:
    """The counts and, given a type to keep them in, the statistics of each panel."""
    counts, kept = [], []
    for y in _read(readers, test, width if dtype is None else narrowed(width, test.shuffles.n_rows)):
        if dtype is not None:
            kept.append(np.empty((len(numbers), y.shape[1]), dtype))
        counts.append(Panel(test, y).count(numbers, kept[-1] if kept else None))
    return over_outcomes(counts), kept


def _counts_of(result: tuple[NullCounts, list[np.ndarray]]) -> NullCounts:
    return result[0]


def _rows_of(result: tuple[NullCounts, list[np.ndarray]], rows: slice) -> list[np.ndarray]:
    return [statistics[rows] for statistics in result[1]]


def _maxima(pieces: list[list[np.ndarray]], order: np.ndarray | None, statistic: MapStatistic) -> np.ndarray:
    maps = map(np.concatenate, zip(*(piece for own in pieces for piece in own), strict=True))
    return np.array([statistic.maximum(values if order is None else values[order]) for values in maps])
