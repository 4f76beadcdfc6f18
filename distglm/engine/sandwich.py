"""Sandwich errors on either schedule."""

from typing import Any

import numpy as np

from distglm.engine.design_rows import HeldDesign
from distglm.engine.graph import Graph
from distglm.engine.least_squares import fit_rows, panel_kernel
from distglm.engine.passes import Problem, fit_panels, reduce_rows
from distglm.engine.scratch import Scratch
from distglm.engine.summaries import Keeper, Part, Summaries, select
from distglm.kernels.basis import Rows
from distglm.kernels.sandwich import Meat, Sandwich
from distglm.kernels.solution import Solution

EFFORT = 8


def fit_sandwich(problem: Problem, sandwich: Sandwich) -> Summaries:
    design = problem.design
    if isinstance(design, HeldDesign):
        with problem.panels(EFFORT) as plan:
            arguments = (design.basis.noise, problem.own, sandwich)
            return fit_panels("sandwich fit", plan, design, EFFORT, _panel_kernel, *arguments)[0]
    plan, scratch, graph = problem.plan(), Scratch(), Graph("sandwich errors")
    keeper, start, parts = Keeper.of(scratch, plan.n_outcomes), fit_rows(problem, plan, np.inf), []
    for strip in plan.strips:
        solution = select(start.covering(strip.index), strip.index)
        meat = reduce_rows(graph, "scores", plan, design, strip, sandwich.meat, Meat.merge, solution)
        parts.append(graph.add("covariance", _conclude, sandwich, solution, meat, keeper))
    return Summaries.of(graph.run(parts), scratch)


def _panel_kernel(
    rows: Rows, y: np.ndarray, noise: float, own: Any, sandwich: Sandwich
) -> tuple[Solution, None]:
    return sandwich.of_panel(rows, y, panel_kernel(rows, y, noise, own)[0]), None


def _conclude(sandwich: Sandwich, solution: Solution, meat: Meat, keeper: Keeper) -> Part:
    return keeper.keep([sandwich.conclude(solution, meat)])
