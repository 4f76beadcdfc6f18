"""`Fit.update`: add observations to a least-squares fit."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from distglm.errors import DistGLMError, listing
from distglm.model import grouping
from distglm.model.data import ModelData, bind
from distglm.model.growth import batch, overlap
from distglm.model.growth.grids import aligned, shared_grid
from distglm.model.growth.pieces import Piece
from distglm.model.growth.roster import Ids, Roster, id_names
from distglm.model.growth.shares import Census, Share, combined, total_counts, total_rows
from distglm.model.origin import Origin, address_of, snapshot_of
from distglm.model.specification import FEATURES, Specification
from distglm.model.survey import look_through, rows_fitted
from distglm.model.variables import Data, Variables

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_OBSTACLES = {
    "robust": "every old row's weight would change",
    "sandwich": "they need the new residual of every old row",
    "clustered": "they need the new residual of every old row",
    "covariance": "it is estimated from, and applied to, all the rows at once",
    "absorbed": "the means of its levels are not kept (absorb=False keeps them)",
}


def obstacle(fit: "Fit") -> str | None:
    """Why the fit can't be updated or merged, or None if it can."""
    for feature, reason in _OBSTACLES.items():
        if feature in fit.features:
            return f"A fit with {FEATURES[feature]} can't take more rows: {reason}."
    return None


def update(fit: "Fit", data: Data, *, all_new: bool = False) -> "Fit":
    """The least-squares Fit of the old and the new observations together. Only the new rows are read.

    The mask, the reference levels and the transforms (centres, knots) stay those of this fit, which is left as it is.

    Parameters
    ----------
    data
        The new observations; or the old followed by the new, such as the fit's own store once it has grown.
        Subjects that the fit already holds are refused, as are changes to the old rows.
    all_new
        Take every row as new, though they look like the fit's. Subject ids are still checked.
    """
    if reason := obstacle(fit):
        raise DistGLMError(f"{reason} Fit all the rows again.")
    old, whole = fit.specification, _bind(fit.specification, data)
    assert old.roster is not None
    grid = shared_grid(old.grid, whole.grid, "the fit and the new data")
    names = _id_names(old.roster, whole, all_new)
    ids, census = Ids.read(whole, names) if names else None, Census.of(fit.summaries, old.rows)
    start = 0 if all_new else overlap.first_new_row(fit, whole, ids, census.index)
    if start == whole.table.n_obs:
        held = (
            "" if ids is None else f" It already holds the subject {listing(dict.fromkeys(ids.labels), 5)}."
        )
        raise DistGLMError(f"The data have no rows beyond those of the fit.{held}")
    if ids is not None:
        overlap.refuse_held(old, ids := ids[start:], len(names), after_old_rows=start > 0)
    origin = _origin(fit, whole, start)

    new = whole.rows(slice(start, whole.table.n_obs))
    new = replace(new, table=batch.held_if_small(new.table))
    design, rows = batch.widened(old.design, old.rows, new)
    if not old.roster.independent:
        grouping.refuse_repeated_ids(new, design, [])
    first = Share.of(old, fit.summaries, census, design, {})
    roster = Roster.of(new.table, names, ids, old.roster.independent)
    absent = total_counts([new.absent_chunks, {} if start else old.absent_chunks])
    specification, summaries = replace(old, grid=grid, absent_chunks=absent), fit.summaries
    new.warn_of_absent_chunks()

    mask = grid.mask_at(census.index)
    if (fitted := batch.fit_batch(design, new, mask)) is None:  # every new row is dropped
        rows = rows or look_through(new.table, design.weights, {}, {}).counts(new.table)
        roster = Roster.union([old.roster, roster], old.roster.batches)
        specification = replace(specification, rows=total_rows([old.rows, rows]), roster=roster)
        return type(fit)(specification, summaries, fit.extras, origin)
    rows = rows or rows_fitted(new.table, design.weights, fitted[0])
    without_ones = np.eye(design.n_columns + 1, design.n_columns, -1)
    second = Share(*fitted, without_ones, rows, roster, Census.of(fitted[0], rows))
    if not (all_new or start) and first.repeats(second):
        raise DistGLMError(
            "The fit already holds rows with the very same totals, so these would be counted twice. "
            "If they are new observations, pass all_new=True (--all-new)."
        )
    out = type(fit)(*combined(specification, design, [first, second]), {}, origin)
    return out.moderate() if "moderated" in fit.features else out


def _bind(old: Specification, data: Data) -> ModelData:
    variables = aligned(Variables(data), old.grid)
    dim = old.dim if old.dim in variables.dataset.dims else None
    return bind(old.design.formula, variables, dim, old.design.weights, hold=False)


def _id_names(roster: Roster, data: ModelData, all_new: bool) -> tuple[str, ...]:
    """The fit's own, even where the new data don't say which variables they are."""
    if roster.names and all(data.variables.lies_along(name, data.dim) for name in roster.names):
        return roster.names
    if not (names := id_names(data)) and roster.names and not all_new:
        raise DistGLMError(
            f"The new data lack {listing(roster.names)}, by which the fit knows its subjects. "
            "Add the ids, or pass all_new=True (--all-new) if every row is a new observation."
        )
    return names


def _origin(fit: "Fit", whole: ModelData, start: int) -> Origin:
    given = Piece(whole.variables.source)
    if start:
        return Origin(address_of(whole), [given], snapshot=snapshot_of(whole))
    earlier = fit.origin.pieces(fit.specification.rows.total)
    return Origin(None, [*earlier, given] if earlier else [])
