"""Least squares on either schedule."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from distglm import settings
from distglm.engine.design_rows import HeldDesign
from distglm.engine.graph import Graph
from distglm.engine.passes import Problem, fit_panels, moment_bytes, reduce_rows
from distglm.engine.plan import Plan, Strip
from distglm.engine.rechunk import in_panels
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
    design, effort = problem.design, effort_of(problem)
    plan = problem.plan(effort)
    if not isinstance(design, HeldDesign):
        return fit_rows(problem, plan, np.inf)
    if sums_rows(problem, plan):
        with suppress(_TooManyPatterns):
            return fit_rows(problem, plan, settings.block_bytes() / 2)
    with in_panels(plan) as panels:
        arguments = design.basis.noise, problem.own
        return fit_panels("least squares", panels, design, effort, panel_kernel, *arguments)[0]


def effort_of(problem: Problem) -> float:
    return 1 if problem.own is None else 4


def sums_rows(problem: Problem, plan: Plan) -> bool:
    """Whether least squares with a held design adds up split rows, instead of rechunking them."""
    if plan.panels or problem.own is not None:
        return False
    return max(moment_bytes(problem.design, strip) for strip in plan.strips) <= 2 * settings.block_bytes()


def panel_kernel(rows: Rows, y: np.ndarray, noise: float, own: Any) -> tuple[Solution, None]:
    return (own or least_squares).fit_panel(rows, y, noise), None


def fit_rows(problem: Problem, plan: Plan, pattern_bytes: float) -> Summaries:
    """One pass of moments; then one by QR, over only the strips in which some outcome needs it."""
    scratch, design = Scratch(), problem.design
    keeper = Keeper.of(scratch, plan.n_outcomes)
    graph, merge, solves = Graph("least squares"), _BoundedMerge(pattern_bytes), []
    for strip in plan.strips:
        sums = reduce_rows(graph, "accumulate", plan, design, strip, merge.accumulate, merge)
        solves.append(graph.add("solve", _solve, sums, strip, design.basis.noise, keeper, None))
    parts = graph.run(solves)
    graph, redone = Graph("residual pass"), {}
    for k, (strip, part) in enumerate(zip(plan.strips, parts, strict=True)):
        if isinstance(part, _Unfinished):
            args = part.which, part.moments.shift[part.which]
            factored = reduce_rows(graph, "factor", plan, design, strip, _factor, orthogonal.merge, *args)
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
