"""Robust fits on either schedule, and the calibration of their tests."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from distglm.engine.design_rows import DesignRows, HeldDesign, span
from distglm.engine.graph import Graph
from distglm.engine.least_squares import fit_rows
from distglm.engine.passes import Problem, add_up, fit_panels, reduce_rows
from distglm.engine.plan import MAX_TASKS, Plan, Strip, split
from distglm.engine.scratch import Scratch
from distglm.engine.summaries import Keeper, Summaries, select
from distglm.kernels import calibration, robust, robust_rows, selection
from distglm.kernels.calibration import Calibrator, Class
from distglm.kernels.robust import Robust
from distglm.kernels.robust_null import Curve
from distglm.kernels.robust_rows import Reweighting
from distglm.kernels.selection import Query, Tally
from distglm.kernels.solution import Solution

EFFORT = 32
_OUTCOMES_AT_ONCE = 4096  # whose state the client holds between passes over split rows


def fit_robust(problem: Problem, settings: Robust) -> tuple[Summaries, np.ndarray | None]:
    """The summaries and, on panels, each observation's mean weight."""
    design = problem.design
    if not isinstance(design, HeldDesign):
        return _fit_rows(problem, settings), None
    with problem.panels(EFFORT) as plan:
        summaries, sums = fit_panels(
            "robust fit", plan, design, EFFORT, robust.fit_panel, design.basis.noise, settings, summed=True
        )
    with np.errstate(invalid="ignore"):
        return summaries, sums[0] / sums[1]


def _fit_rows(problem: Problem, settings: Robust) -> Summaries:
    plan, scratch = problem.plan(), Scratch()
    keeper, start = Keeper.of(scratch, plan.n_outcomes), fit_rows(problem, plan, np.inf)
    parts = []
    for strips in split(plan.strips, plan.n_outcomes / _OUTCOMES_AT_ONCE):
        starts = [select(start.covering(strip.index), strip.index) for strip in strips]
        parts.append(keeper.keep(_reweight(replace(plan, strips=strips), problem.design, starts, settings)))
    return Summaries.of(parts, scratch)


def _reweight(plan: Plan, design: DesignRows, starts: list[Solution], settings: Robust) -> list[Solution]:
    """Each iteration is one to three passes for the median, then one for the weighted sums."""

    def over_rows(name: str, kernel: Callable, merge: Callable, work: list[tuple[Strip, tuple]]) -> list[Any]:
        graph = Graph(f"robust fit: {name}")
        return graph.run(
            [reduce_rows(graph, name, plan, design, strip, kernel, merge, *args) for strip, args in work]
        )

    work: list[tuple[Strip, tuple]] = [
        (strip, (start.testable_by_pattern(),)) for strip, start in zip(plan.strips, starts, strict=True)
    ]
    typical = over_rows("centre", robust_rows.typical_values, np.vstack, work)
    states = [
        Reweighting(start, settings, values, design.basis.centring.active)
        for start, values in zip(starts, typical, strict=True)
    ]

    def busy() -> list[tuple[Strip, Reweighting]]:
        return [(strip, state) for strip, state in zip(plan.strips, states, strict=True) if state.active.size]

    def tally(queries: list[Query]) -> list[Tally]:
        by_strip: dict[int, list[Query]] = {}
        for (number, k), bounds in queries:
            by_strip.setdefault(number, []).append((k, bounds))
        work = [(plan.strips[number], (states[number].iterate(), own)) for number, own in by_strip.items()]
        return [
            each
            for part in over_rows("median", robust_rows.tally_sizes, selection.merge_tallies, work)
            for each in part
        ]

    while current := busy():
        work = [(strip, (state.iterate(),)) for strip, state in current]
        for (_, state), totals in zip(
            current, over_rows("reweight", robust_rows.weighted_sums, add_up, work), strict=True
        ):
            state.step(totals)
        wanted = [
            ((number, k), rank) for number, state in enumerate(states) for k, rank in state.wanted_ranks()
        ]
        guesses = {
            (number, k): bounds
            for number, state in enumerate(states)
            for k, bounds in state.guesses().items()
        }
        middles = selection.order_statistics(wanted, tally, guesses)
        for state, own in zip(
            states, np.split(middles, np.cumsum([2 * state.active.size for state in states])), strict=False
        ):
            state.set_scales(own)
    return [state.solution() for state in states]


def calibration_rows(problem: Problem, summaries: Summaries, n_used: int) -> np.ndarray:
    """The design, or rows that stand in for it, for `Calibrator`."""
    root = summaries.shared_root()
    graph = Graph("sampling the design")
    parts = [
        graph.work(
            "sample-design", _sample, problem.design.window(graph, span(slabs)), tuple(slabs), root, n_used
        )
        for slabs in split(problem.design.slabs, MAX_TASKS)
    ]
    return np.vstack(graph.run(parts))


def _sample(design: Any, slabs: tuple[slice, ...], root: np.ndarray, n_used: int) -> np.ndarray:
    return np.vstack(
        [
            calibration.sample_rows(rows, root, slab.start + piece.start, n_used)
            for slab in slabs
            for piece, rows in design.pieces(slab)
        ]
    )


def calibrate(calibrator: Calibrator, summaries: Summaries) -> dict[Class, Curve]:
    """A curve for each class of outcomes that occurs."""
    classes = sorted(set().union(*summaries.map("classifying gaps", _classes, calibrator)))
    graph = Graph("calibrating p-values")
    shared = graph.share("calibrator", calibrator)
    curves = graph.run([graph.work("simulate-null", Calibrator.curve, shared, key) for key in classes])
    return dict(zip(classes, curves, strict=True))


def _classes(solution: Solution, calibrator: Calibrator) -> set[Class]:
    return {(int(a), int(b)) for a, b in np.unique(calibrator.classes(solution), axis=0) if a >= 0}
