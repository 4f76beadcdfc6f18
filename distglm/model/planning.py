"""`dg.plan`: what an analysis will cost, before the outcome is read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import dask.config
import dask.system
from dask.utils import format_bytes, parse_bytes

from distglm import settings
from distglm.engine import forecast, least_squares, outcome_maps, robust, sandwich
from distglm.engine.design_rows import HeldDesign
from distglm.engine.forecast import Pass
from distglm.engine.passes import Problem
from distglm.engine.plan import Plan
from distglm.errors import DistGLMError, unknown
from distglm.model.fitting import Model
from distglm.model.resampling.spatial import STATISTICS
from distglm.model.variables import Data

REREADING = ("manova", "diagnostics", "influence", "remove", "smoothness", "rft", "rank_test", "rm_anova")
_GOOD_CHUNK, _TINY_CHUNK = 8 * 2**20, 2**16
_MANY_CHUNKS = 10_000
_RESULT_BYTES = 160  # of a test at one outcome, while it is gathered


@dataclass(frozen=True)
class Workers:
    """How many workers there are, and each one's threads and memory limit (None: no limit).

    With a `count` of 0, the client's own threads do the work.
    """

    count: int
    threads: int
    memory: int | None

    @classmethod
    def of(cls, count: int | None, threads: int | None, memory: int | str | None) -> "Workers":
        """What is not given is that of the active cluster, or of this process."""
        client = settings.active_client()
        found = list(client.scheduler_info(n_workers=-1)["workers"].values()) if client else []
        own_threads = 1 if count else dask.config.get("num_workers", None) or dask.system.CPU_COUNT
        first: dict[str, Any] = found[0] if found else {"nthreads": own_threads, "memory_limit": None}
        for name, value in {"workers": count, "threads": threads}.items():
            if value is not None and value < 1:
                raise DistGLMError(f"{name} must be at least 1; got {value}.")
        try:
            limit = first["memory_limit"] if memory is None else parse_bytes(memory)
        except ValueError as error:
            raise DistGLMError(f"memory must be a size such as '4 GB'; got {memory!r}.") from error
        return cls(count or len(found), threads or first["nthreads"], limit or None)

    @property
    def all_threads(self) -> int:
        return max(self.count, 1) * self.threads

    @contextmanager
    def assumed(self) -> Iterator[None]:
        """Plan with the block size that these workers would get."""
        default = settings.block_for(self.memory, self.threads)
        with dask.config.set({"distglm.block-size": dask.config.get("distglm.block-size", default)}):
            yield


@dataclass(frozen=True, repr=False)
class Forecast:
    """The passes of an analysis and their cost. Printing it gives a table.

    Attributes
    ----------
    worker_memory, client_memory
        The peak resident bytes of a worker, and of the process that gets the results. On threads they are one.
    summary_bytes
        Of the fit's per-outcome summaries, if no outcome has gaps of its own.
    """

    description: tuple[str, ...]
    passes: tuple[Pass, ...]
    workers: Workers
    worker_memory: int
    client_memory: int
    summary_bytes: int
    advice: tuple[str, ...]

    @property
    def tasks(self) -> int:
        """That read data, with each pass counted once."""
        return sum(each.tasks for each in self.passes)

    @property
    def bytes_read(self) -> int:
        """Decoded, with each pass counted once."""
        return sum(each.bytes_read for each in self.passes)

    @property
    def scratch_bytes(self) -> int:
        spilled = self.summary_bytes * (self.summary_bytes > settings.summary_bytes())
        return spilled + max(each.bytes_written for each in self.passes)

    def __repr__(self) -> str:
        rows = [("Pass", "Schedule", "Tasks", "Reads", "Memory per task", "")]
        for each in self.passes:
            sizes = format_bytes(each.bytes_read), format_bytes(each.task_bytes)
            rows.append((each.name, each.schedule, f"{each.tasks:,}", *sizes, each.repeats))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        threads = f"{self.workers.threads} thread{'s' * (self.workers.threads > 1)}"
        totals = [
            f"Tasks that read: {self.tasks:,}",
            f"Bytes to read: {format_bytes(self.bytes_read)}, decoded",
            f"Peak memory per worker: {format_bytes(self.worker_memory)}, with {threads}",
            f"Peak memory of the client: {format_bytes(self.client_memory)}",
            f"Summaries: {format_bytes(self.summary_bytes)}",
            f"Scratch space: {format_bytes(self.scratch_bytes) if self.scratch_bytes else 'none'}",
        ]
        blocks = self.description, table, totals, [f"Advice: {text}" for text in self.advice]
        return "\n\n".join("\n".join(block) for block in blocks if block)


def plan(
    formula: str,
    data: Data,
    *,
    shuffles: int | None = None,
    statistic: str = "stat",
    workers: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    **options: Any,
) -> Forecast:
    """Say how a fit would run and what it would cost. Only the predictors and the mask are read.

    Parameters
    ----------
    formula, data, options
        As for `fit`.
    shuffles, statistic
        Add a permutation test.
    workers, threads, memory
        The cluster to plan for: its workers, and each one's threads and memory limit. By default, the active one.

    Examples
    --------
    >>> from distglm import simulate_cohort
    >>> [each.name for each in plan("gm ~ age", simulate_cohort(20), shuffles=100).passes]
    ['least squares', 'observe', '100 shuffles']
    """
    cluster = Workers.of(workers, threads, memory)
    if statistic not in STATISTICS:
        raise unknown("statistic", statistic, STATISTICS)
    if shuffles is not None and shuffles < 1:
        raise DistGLMError(f"shuffles must be at least 1; got {shuffles}.")
    analyses = [("permute", {"n": shuffles, "statistic": statistic})] if shuffles else []
    with cluster.assumed():
        return foresee(Model(formula, data, **options), analyses, cluster)


def foresee(model: Model, analyses: Sequence[tuple[str, Mapping[str, Any]]], workers: Workers) -> Forecast:
    """For a fit and then some analyses, each a name and its options. Call it within `workers.assumed()`."""
    problem, whole = model.problem, model.problem.plan()
    own_roots = bool(model.robust or model.vcov or model.errors or model.design.formula.has_layers)
    passes = _fitting(model, own_roots)
    for name, options in analyses:
        passes += _analysing(problem, name, options, workers)
    summaries = forecast.summary_bytes(problem.design, whole.n_outcomes, own_roots)
    held = summaries * (summaries <= settings.summary_bytes())
    working = max(each.shared_bytes + min(workers.threads, each.tasks) * each.task_bytes for each in passes)
    memory = settings.IDLE_WORKER_BYTES + working
    client = settings.IDLE_WORKER_BYTES + held + _RESULT_BYTES * model.data.grid.size
    if not workers.count:
        memory = client = max(memory + held, client)
    source, chunks = problem.source, problem.source.chunk_shape
    stored = f"in chunks of {_sizes(model, chunks)}" if chunks else "in memory"
    description = (
        f"Formula: {model.design.formula.text}",
        f"Size: {source.shape[0]:,} rows, {model.design.n_columns:,} columns, {whole.n_outcomes:,} outcomes",
        f"Outcome: {source.dtype.base}, {_sizes(model, source.shape)}, {stored}",
        f"Block size: {format_bytes(settings.block_bytes())}",
    )
    advice = [*_on_chunks(model, whole, passes), *_on_workers(passes, memory, workers)]
    return Forecast(description, tuple(passes), workers, memory, client, summaries, tuple(advice))


def _fitting(model: Model, own_roots: bool) -> list[Pass]:
    problem, design = model.problem, model.problem.design
    if model.errors:
        name, effort = "fit with an error model", model.errors.effort
    elif model.robust:
        name, effort = "robust fit", robust.EFFORT
    elif model.vcov:
        name, effort = "fit with sandwich errors", sandwich.EFFORT
    else:
        name, effort = "least squares", least_squares.effort_of(problem)
    if not isinstance(design, HeldDesign):
        first = forecast.on_rows("least squares", problem.plan(), design)
        repeats = "2 to 4 times in each iteration" if model.robust else ""
        return [first, replace(first, name=name, repeats=repeats)] if own_roots else [first]
    cut = problem.plan(effort)
    if not own_roots and least_squares.sums_rows(problem, cut):
        return [forecast.on_rows(name, cut, design)]
    passes, panels = forecast.panels_after(cut)
    last = forecast.on_panels(name, panels, design, effort, own_roots)
    if model.errors and model.errors.pooled:
        passes.append(replace(last, name="pool the covariance", repeats="in each iteration"))
    return [*passes, last]


def _analysing(problem: Problem, name: str, options: Mapping[str, Any], workers: Workers) -> list[Pass]:
    if name != "permute" and name not in REREADING:
        return []
    if not isinstance(problem.design, HeldDesign):
        return [forecast.on_rows(name, problem.plan(), problem.design)]
    passes, panels = forecast.panels_after(problem.plan())
    if name != "permute":
        return [*passes, forecast.on_panels(name, panels, problem.design, outcome_maps.EFFORT, False)]
    mapwise, threads = options["statistic"] != "stat", workers.all_threads
    return [*passes, *forecast.shuffling(panels, problem.design, options["n"], mapwise, threads)]


def _sizes(model: Model, shape: Sequence[int]) -> str:
    names = model.data.dim, *model.data.grid.dims
    return "(" + ", ".join(f"{name}: {size:,}" for name, size in zip(names, shape, strict=True)) + ")"


def _on_chunks(model: Model, whole: Plan, passes: Sequence[Pass]) -> Iterator[str]:
    source, chunks = model.problem.source, model.problem.source.chunk_shape
    if chunks is None:
        return
    size, total = (math.prod(shape) * source.itemsize for shape in (chunks, source.shape))
    remedy = f"Store it again in chunks of {_sizes(model, _good_chunks(whole, model.problem))}."
    if not source.streams:
        yield "The outcome is a Dask computation, whose own tasks run again in each pass. Save it with dg.save first."
    elif size > settings.block_bytes():
        yield f"A chunk holds {format_bytes(size)}, more than a block, and a task must read it whole. {remedy}"
    elif size < _TINY_CHUNK and total / size > _MANY_CHUNKS:
        yield f"The chunks hold only {format_bytes(size)}, so opening them costs more than reading them. {remedy}"
    elif rechunks := sum(each.bytes_written for each in passes):
        yield f"The chunks split the rows, so {format_bytes(rechunks)} pass through scratch space. {remedy}"
    elif not whole.panels and isinstance(model.problem.design, HeldDesign):
        yield (
            "The chunks split the rows. That suits least squares, but outcomes with many different gaps, and "
            f"any iterative analysis, would first pass through scratch space. {remedy}"
        )


def _good_chunks(whole: Plan, problem: Problem) -> list[int]:
    """All the rows that a task can take, and outcomes from the last axis on until the chunk is large enough."""
    n_obs, *grid = whole.source.shape
    chunks = [min(n_obs, problem.design.max_rows or n_obs)]
    for size in reversed(grid):
        chunks.insert(1, min(size, max(_GOOD_CHUNK // (math.prod(chunks) * whole.source.itemsize), 1)))
    return chunks


def _on_workers(passes: Sequence[Pass], memory: int, workers: Workers) -> Iterator[str]:
    if workers.memory and memory > settings.USABLE_SHARE * workers.memory:
        yield (
            f"Workers with {format_bytes(workers.memory)} are too small. Give each "
            f"{format_bytes(round(memory / settings.USABLE_SHARE))}, or fewer threads."
        )
    tasks, threads = max(each.tasks for each in passes), workers.all_threads
    if workers.count > 1 and tasks < threads and not any(each.repeats for each in passes):
        yield f"There is work for only {tasks:,} of the {threads:,} threads."
