"""Sums over all outcomes, for parameters that they share."""

from collections.abc import Callable
from typing import Any

from distglm.engine.design_rows import HeldDesign
from distglm.engine.graph import Graph
from distglm.engine.passes import add_up
from distglm.engine.plan import Plan, Reader


def sum_over_panels(
    phase: str, plan: Plan, design: HeldDesign, effort: float, kernel: Callable[..., Any], *args: Any
) -> Any:
    """Read each panel once, and add up `kernel(rows, y, *args)` in a fixed tree."""
    graph = Graph(phase)
    shared = graph.share("design", design), graph.share("arguments", args)
    parts = [
        graph.work(
            "pool", _sum, [plan.reader(graph, strip, plan.slabs[0]) for strip in group], kernel, *shared
        )
        for group in plan.panel_groups(effort)
    ]
    return graph.run([graph.reduce("sum-over-outcomes", add_up, parts)])[0]


def _sum(readers: list[Reader], kernel: Callable[..., Any], design: HeldDesign, args: tuple) -> Any:
    return add_up([kernel(design.rows, reader.read(design.slabs[0]), *args) for reader in readers])
