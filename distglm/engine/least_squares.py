"""Least squares on either schedule."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distglm import settings
from distglm.engine.design_rows import HeldDesign
from distglm.engine.graph import Graph
from distglm.engine.passes import Problem, fit_panels, reduce_rows
from distglm.engine.plan import Plan, Strip
from distglm.engine.scratch import Scratch
from distglm.engine.summaries import Keeper, Part, Summaries
from distglm.kernels import least_squares, moments, orthogonal
from distglm.kernels.basis import Rows
from distglm.kernels.moments import Moments
from distglm.kernels.orthogonal import Factored
from distglm.kernels.solution import Solution


class _TooManyPatterns(Exception):
    """The outcomes of a strip have more distinct gaps than a task can hold matrices for."""


@dataclass(frozen=True)
class _Unfinished:
    """A strip whose outcomes `which` need a second pass."""

    moments: Moments
    which: np.ndarray


def fit_least_squares(problem: Problem) -> Summaries:
    plan, design = problem.plan(), problem.design
    if not isinstance(design, HeldDesign):
        return fit_rows(problem, plan, np.inf)
    if not plan.panels and problem.own is None:
        try:
            return fit_rows(problem, plan, settings.block_bytes() / 2)
        except _TooManyPatterns:
            pass
    effort = 1 if problem.own is None else 4
    with problem.panels(effort) as plan:
        return fit_panels(
            "least squares", plan, design, effort, panel_kernel, design.basis.noise, problem.own
        )[0]


def panel_kernel(rows: Rows, y: np.ndarray, noise: float, own: Any) -> tuple[Solution, None]:
    return (own or least_squares).fit_panel(rows, y, noise), None


def fit_rows(problem: Problem, plan: Plan, pattern_bytes: float) -> Summaries:
    """One pass of moments; then one by QR, over only the strips in which some outcome needs it."""
    scratch, design = Scratch(), problem.design
    keeper = Keeper.of(scratch, plan.n_outcomes)
    graph, merge = Graph("least squares"), _BoundedMerge(pattern_bytes)
    parts = graph.run(
        [
            graph.add(
                "solve",
                _solve,
                reduce_rows(graph, "accumulate", plan, design, strip, merge.accumulate, merge),
                strip,
                design.basis.noise,
                keeper,
                None,
            )
            for strip in plan.strips
        ]
    )
    graph, redone = Graph("residual pass"), {}
    for k, (strip, part) in enumerate(zip(plan.strips, parts, strict=True)):
        if isinstance(part, _Unfinished):
            factored = reduce_rows(
                graph,
                "factor",
                plan,
                design,
                strip,
                _factor,
                orthogonal.merge,
                part.which,
                part.moments.shift[part.which],
            )
            redone[k] = graph.add("solve", _solve, part.moments, strip, design.basis.noise, keeper, factored)
    for k, part in zip(redone, graph.run(list(redone.values())) if redone else [], strict=True):
        parts[k] = part
    return Summaries.of(parts, scratch)


@dataclass(frozen=True)
class _BoundedMerge:
    pattern_bytes: float

    def accumulate(self, rows: Rows, y: np.ndarray) -> Moments:
        return moments.accumulate(rows, y, self._admit)

    def __call__(self, parts: list[Moments]) -> Moments:
        return moments.merge(parts, self._admit)

    def _admit(self, n_bytes: int) -> None:
        if n_bytes > self.pattern_bytes:
            raise _TooManyPatterns


def _factor(rows: Rows, y: np.ndarray, which: np.ndarray, shift: np.ndarray) -> Factored:
    return orthogonal.factor(rows, y[:, which], shift)


def _solve(
    sums: Moments, strip: Strip, noise: float, keeper: Keeper, factored: Factored | None
) -> Part | _Unfinished:
    equations = least_squares.solve_equations(sums)
    if factored is None and equations.doubtful.size:
        return _Unfinished(sums, equations.doubtful)
    return keeper.keep(
        [least_squares.conclude(sums, equations, factored, noise).with_values(index=strip.index)]
    )
