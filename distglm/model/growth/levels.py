"""The levels of a factor in several sets of rows together."""

import graphlib
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from formulaic.transforms.contrasts import SASContrasts, TreatmentContrasts

from distglm.errors import DistGLMError, listing
from distglm.model.formula import Predictor
from distglm.model.survey import level_key, ordered_levels, refuse_accidental_levels


def joint_order(orders: Sequence[Sequence]) -> tuple | None:
    """An order that agrees with all of these and is otherwise sorted, or None if they contradict each other."""
    sorter: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for order in orders:
        for earlier, later in itertools.pairwise([None, *order]):
            sorter.add(later, *([] if earlier is None else [earlier]))
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return None
    out, ready = [], list[tuple]()
    while sorter.is_active():
        for level in sorter.get_ready():
            heapq.heappush(ready, level_key(level))
        out.append(heapq.heappop(ready)[-1])
        sorter.done(out[-1])
    return tuple(out)


def joint_levels(predictor: Predictor, found: Iterable[Iterable], order: Sequence) -> tuple:
    """As a fit of all the rows would have them, if `order` were declared."""
    sets = [levels for each in found if (levels := set(each))]
    kinds = [{isinstance(level, str) for level in each} for each in sets]
    if {True} in kinds and {False} in kinds:
        text, numbers = (sorted(sets[kinds.index({kind})]) for kind in (True, False))
        raise DistGLMError(
            f"The factor {predictor.name} holds text ({listing(text, 3)}) in some rows, and numbers "
            f"({listing(numbers, 3)}) in others. Give it one type."
        )
    levels = set().union(*sets)
    if predictor.coding is None and not levels <= set(order):
        refuse_accidental_levels(predictor.name, levels)
    return ordered_levels(predictor, levels, order)


def with_reference_of(old: tuple, predictor: Predictor, levels: tuple) -> tuple:
    """Keep the reference level, where the coding takes it by its position."""
    if isinstance(predictor.coding, SASContrasts):
        return (*(level for level in levels if level != old[-1]), old[-1])
    if isinstance(predictor.coding, TreatmentContrasts | None):
        return (old[0], *(level for level in levels if level != old[0]))
    return levels
