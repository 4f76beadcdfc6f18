"""Combine the summaries of several fits, a range of outcomes at a time and wherever the summaries live."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distglm import settings
from distglm.engine.graph import Graph
from distglm.engine.plan import even_edges, slices
from distglm.engine.scratch import Scratch
from distglm.engine.summaries import Keeper, Part, Summaries, loaded, select
from distglm.kernels.combining import Joint, combine
from distglm.kernels.solution import Solution

_FEWEST_OUTCOMES = 64  # in a task


def combine_summaries(
    summaries: Sequence[Summaries], joint: Joint, index: np.ndarray, n_bytes: int
) -> Summaries:
    """For the outcomes `index`, which ascends and which all of them have. `n_bytes` is their total size."""
    scratch = Scratch()
    keeper = Keeper.of(scratch, index.size)
    if all(isinstance(part, Solution) for each in summaries for part in each.parts):
        parts = summaries[0].map("combining fits", _combine_held, summaries[1:], index, joint, keeper)
        return Summaries.of([part for part in parts if part is not None], scratch)
    graph, tasks = Graph("combining fits"), []
    shared, loads = graph.share("joint-basis", joint), dict[int, Any]()

    def argument(part: Part) -> Any:
        """A stored part is loaded once, however many tasks need some of it."""
        if not isinstance(part, Solution) and id(part) not in loads:
            loads[id(part)] = graph.add("load-summaries", loaded, part)
        return part if isinstance(part, Solution) else loads[id(part)]

    step = max(index.size * settings.block_bytes() // (8 * n_bytes), _FEWEST_OUTCOMES)
    for piece in slices(even_edges(index.size, step)):
        covers = [[argument(part) for part in each.covering(index[piece])] for each in summaries]
        tasks.append(graph.work("combine", _combine, index[piece], shared, keeper, *covers))
    return Summaries.of(graph.run(tasks), scratch)


def _combine(index: np.ndarray, joint: Joint, keeper: Keeper, *covers: Sequence[Part]) -> Part:
    return keeper.keep([combine([select(parts, index) for parts in covers], joint)])


def _combine_held(
    first: Solution, others: Sequence[Summaries], index: np.ndarray, joint: Joint, keeper: Keeper
) -> Part | None:
    own = np.sort(first["index"][np.isin(first["index"], index)])
    return (
        _combine(own, joint, keeper, [first], *(each.covering(own) for each in others)) if own.size else None
    )
