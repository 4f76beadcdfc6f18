"""What a pass over the outcome will cost, from its plan alone. Sizes are of decoded data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from distglm import settings
from distglm.engine import permutation
from distglm.engine.design_rows import DesignRows, HeldDesign
from distglm.engine.passes import moment_bytes, row_groups
from distglm.engine.plan import Plan, Strip
from distglm.engine.rechunk import Rechunking, Staged
from distglm.storage.chunks import FETCH_BYTES

_VALUES_PER_OUTCOME = 10  # in a Solution, besides the coefficients


@dataclass(frozen=True)
class Pass:
    """One reading of the outcome.

    Attributes
    ----------
    tasks
        Those that read. About as many small ones merge their results.
    task_bytes, shared_bytes
        The peak memory of each running task, and what a worker holds once.
    repeats
        When it happens more than once, in words.
    """

    name: str
    schedule: str
    tasks: int
    bytes_read: int
    task_bytes: int
    shared_bytes: int = 0
    bytes_written: int = 0
    repeats: str = ""


def summary_bytes(design: DesignRows, n_outcomes: int, own_roots: bool) -> int:
    rank = design.basis.rank
    return n_outcomes * (8 * (rank + _VALUES_PER_OUTCOME) + own_roots * 4 * rank * (rank + 1))


def panels_after(plan: Plan) -> tuple[list[Pass], Plan]:
    """The rechunking that it takes to get panels, if any, and their plan."""
    if plan.panels:
        return [], plan
    rechunking = Rechunking.of(plan)
    written = plan.slabs[-1].stop * plan.n_outcomes * plan.source.itemsize
    tasks = len(plan.strips) * len(rechunking.bands)
    step = Pass("rechunk", "rows", tasks, plan.bytes_read, _reading(plan), bytes_written=written)
    return [step], rechunking.result(plan, Path())


def on_panels(name: str, plan: Plan, design: DesignRows, effort: float, own_roots: bool) -> Pass:
    groups = plan.panel_groups(effort)
    # Summaries are built from as large temporaries, joined, and then sent.
    memory = _reading(plan) + 6 * summary_bytes(design, _most_outcomes(groups), own_roots)
    return Pass(
        name, "panels", len(groups), plan.bytes_read, memory, _design_bytes(design) + 2 * plan.read_whole
    )


def on_rows(name: str, plan: Plan, design: DesignRows) -> Pass:
    tasks = sum(len(row_groups(plan, design, strip)) for strip in plan.strips)
    sums = max(moment_bytes(design, strip) for strip in plan.strips)
    predictors = 0 if isinstance(design, HeldDesign) else 8 * len(design.table.columns)
    read = plan.bytes_read + len(plan.strips) * plan.slabs[-1].stop * predictors
    memory = _reading(plan) + _height(plan) * predictors + 3 * sums
    return Pass(name, "rows", tasks, read, memory, _design_bytes(design))


def shuffling(plan: Plan, design: DesignRows, n_shuffles: int, mapwise: bool, threads: int) -> list[Pass]:
    """With `threads` in the whole cluster."""
    groups, n_obs = permutation.task_groups(plan, mapwise), plan.slabs[0].stop
    width, most = permutation.panel_width(plan), _most_outcomes(groups)
    widest = permutation.widest_panel(permutation.narrowed(width, n_obs) if mapwise else width)
    panel = most // math.ceil(most / widest) * n_obs * permutation.BYTES_PER_VALUE
    panel = 2 * panel // 3 if mapwise else panel  # maps need no float32 screen
    memory, rounds = max(_reading(plan), _reading(plan) // 2 + panel), 1
    if mapwise:
        longest = permutation.round_of_maps(plan.n_outcomes, 4, threads)
        rounds = math.ceil(n_shuffles / longest)
        memory += min(4 * plan.n_outcomes * n_shuffles // threads, settings.block_bytes())
    cost = len(groups), plan.bytes_read, memory, 3 * _design_bytes(design) + 2 * plan.read_whole
    repeats = f"{rounds} times" if rounds > 1 else "again for each share of the shuffles"
    return [
        Pass("observe", "panels", *cost),
        Pass(f"{n_shuffles} shuffles", "panels", *cost, repeats=repeats),
    ]


def _most_outcomes(groups: Sequence[Sequence[Strip]]) -> int:
    return max(sum(strip.index.size for strip in group) for group in groups)


def _height(plan: Plan) -> int:
    return max(slab.stop - slab.start for slab in plan.slabs)


def _reading(plan: Plan) -> int:
    """A block, and either its chunks on their way in or the copy that the mask picks."""
    rows = _height(plan) * plan.source.itemsize
    block = rows * max(strip.width for strip in plan.strips)
    picked = rows * max(strip.index.size * (strip.inside is not None) for strip in plan.strips)
    if (chunks := plan.source.chunk_shape) is None or isinstance(plan.source.data, Staged):
        return block + picked
    chunk = math.prod(chunks) * plan.source.itemsize
    return block + max(picked, min(max(chunk, FETCH_BYTES), block) + chunk * (chunk < block))


def _design_bytes(design: DesignRows) -> int:
    """As it arrives, and as kernels lay it out."""
    return 3 * design.rows.z.nbytes if isinstance(design, HeldDesign) else 0
