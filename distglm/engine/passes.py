"""The two schedules: a kernel on whole panels, or a reduction over split rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from operator import getitem
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from distglm.engine.design_rows import DesignRows, HeldDesign, span
from distglm.engine.graph import Graph
from distglm.engine.plan import Plan, Reader, Strip, make_plan
from distglm.engine.read_ahead import read_in_turn
from distglm.engine.rechunk import in_panels
from distglm.engine.resumption import Slot, slots_of_pass
from distglm.engine.scratch import Scratch
from distglm.engine.source import Source
from distglm.engine.summaries import Keeper, Part, Summaries
from distglm.kernels.absorption import Absorption
from distglm.kernels.solution import Solution
from distglm.kernels.varying import Layers

_TOTAL = "sum over outcomes"

PanelKernel = Callable[..., tuple[Solution, np.ndarray | None]]
"""From (rows, y, *args) to a Solution, and perhaps an array to be summed over all outcomes."""


@dataclass(frozen=True)
class Problem:
    """The outcomes, which of them to fit (a mask on their grid, or None), and the design.

    `own` is set where each outcome has a design of its own; it fits panels and gives their residuals.
    """

    source: Source
    mask: np.ndarray | None
    design: DesignRows
    own: Absorption | Layers | None = None

    @property
    def held(self) -> HeldDesign:
        """The design of a problem whose rows can't be split."""
        assert isinstance(self.design, HeldDesign)
        return self.design

    def plan(self, effort: float = 1.0) -> Plan:
        return make_plan(self.source, self.mask, self.design.max_rows, effort)

    def panels(self, effort: float) -> AbstractContextManager[Plan]:
        """A plan of panels, rechunked through scratch space if need be. The design must be held."""
        return in_panels(self.plan(effort))


def fit_panels(
    phase: str,
    plan: Plan,
    design: HeldDesign,
    effort: float,
    kernel: PanelKernel,
    *args: Any,
    summed: bool = False,
) -> tuple[Summaries, Any]:
    """Read each panel once and fit it. If the kernel gives arrays to be `summed`, also returns their sum."""
    scratch, graph, name = Scratch(), Graph(phase), phase.replace(" ", "-")
    keeper = Keeper.of(scratch, plan.n_outcomes)
    shared = graph.share("design", design), graph.share("arguments", args)
    results, slot = [], slots_of_pass()
    for group in plan.panel_groups(effort):
        readers = [plan.reader(graph, strip, plan.slabs[0]) for strip in group]
        own = slot([strip.index for strip in group])
        results.append(graph.work(name, _fit_group, readers, own, keeper, kernel, *shared))
    if not summed:
        return Summaries.of([part for part, _ in graph.run(results)], scratch), None
    total = graph.add("total", getitem, graph.reduce("sum-over-outcomes", _sum_of_seconds, results), 1)
    total, *parts = graph.run([total, *(graph.add("summaries", getitem, result, 0) for result in results)])
    return Summaries.of(parts, scratch), total


def _fit_group(
    readers: list[Reader],
    slot: Slot | None,
    keeper: Keeper,
    kernel: PanelKernel,
    design: HeldDesign,
    args: tuple,
) -> tuple[Part, Any]:
    def fit() -> dict[str, np.ndarray]:
        solutions, total = [], None
        with closing(read_in_turn(readers, slice(0, design.rows.scale.size))) as panels:
            for reader in readers:
                solution, extra = kernel(design.rows, next(panels), *args)
                solutions.append(solution.with_values(index=reader.strip.index))
                total = extra if total is None else total + extra
        return Solution.concatenate(solutions).to_arrays() | ({} if total is None else {_TOTAL: total})

    arrays = fit() if slot is None else slot.filled(fit)
    total = arrays.pop(_TOTAL, None)
    return keeper.keep([Solution.from_arrays(arrays)]), total


def _sum_of_seconds(pairs: list[tuple]) -> tuple[None, Any]:
    return None, sum(pair[1] for pair in pairs)


def moment_bytes(design: DesignRows, strip: Strip) -> int:
    """The size of a strip's sums, where its outcomes have no gaps."""
    return 8 * strip.index.size * (design.basis.rank + 3)


def row_groups(plan: Plan, design: DesignRows, strip: Strip) -> list[Sequence[slice]]:
    return plan.slab_groups(strip, design.row_bytes, moment_bytes(design, strip))


def reduce_rows(
    graph: Graph,
    name: str,
    plan: Plan,
    design: DesignRows,
    strip: Strip,
    kernel: Callable[..., Any],
    merge: Callable[[list[Any]], Any],
    *args: Any,
) -> TaskRef:
    """Merge `kernel(rows, y, *args)` over all the rows of a strip."""
    shared, unindexed = graph.share("arguments", args), strip.unindexed()
    parts = [
        graph.work(
            name,
            _fold,
            plan.reader(graph, unindexed, span(slabs)),
            design.window(graph, span(slabs)),
            tuple(slabs),
            kernel,
            merge,
            shared,
        )
        for slabs in row_groups(plan, design, strip)
    ]
    return graph.reduce(f"merge-{name}", merge, parts)


def _fold(
    reader: Reader, design: Any, slabs: Sequence[slice], kernel: Callable, merge: Callable, args: tuple
) -> Any:
    total: list[Any] = []
    for slab in slabs:
        y = reader.read(slab)
        total = [merge([*total, *(kernel(rows, y[piece], *args) for piece, rows in design.pieces(slab))])]
    return total[0]


def add_up(parts: list[np.ndarray]) -> np.ndarray:
    return sum(parts[1:], parts[0])
