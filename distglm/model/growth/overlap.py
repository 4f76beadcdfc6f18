"""Where the new rows of an update begin, so that no row is counted twice."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from distglm.engine.summaries import select
from distglm.errors import DistGLMError, listing
from distglm.model import grouping
from distglm.model.data import ModelData
from distglm.model.growth.roster import Ids, Roster, opening_of, sums_of
from distglm.model.origin import address_of, agreement, whole_store
from distglm.model.specification import Specification
from distglm.storage import identity

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_SAMPLED_OUTCOMES = 32
_ALL_NEW = " If every row is a new observation, pass all_new=True (--all-new)."


def first_new_row(fit: "Fit", data: ModelData, ids: Ids | None, index: np.ndarray) -> int:
    """The fit's number of rows if the data begin with those, else 0. `index` holds the fitted outcomes."""
    specification = fit.specification
    roster, old = specification.roster, specification.rows.total
    assert roster is not None
    ids = ids if "" in roster.sums else None
    if ids is not None:
        if not np.isin(ids.subjects, roster.subjects).any():
            return 0
        # Not the fit's own rows first: any subject that it holds is then refused by name.
        if data.table.n_obs < old or int(ids.keys[:old].sum()) != roster.sums[""]:
            return 0
    store, snapshot = whole_store(data), fit.origin.snapshot
    if snapshot and store is not None and address_of(data) == fit.origin.address:
        if (change := identity.compare(snapshot, store)).kind == "changed":
            raise _changed(change.reason, _ALL_NEW if ids is None else "")
        return old
    if ids is not None:
        head = data.rows(slice(0, old))
        sums = sums_of(head.table, ids[:old])
        if altered := [name for name, value in sums.items() if roster.sums.get(name, value) != value]:
            raise _changed(f"{listing(altered)} has other values")
        if data.outcome.edges is None and not _agreement(fit, head, index).all():
            raise _changed("the outcome has other values")
        return old
    known = [block for block in roster.opening if block]
    if known and not set(known) & set(opening_of(data.table)):
        return 0
    same = _agreement(fit, data.rows(slice(0, old)), index) if data.table.n_obs >= old else np.array([False])
    if same.all():
        return old
    if known or same.any():
        raise _changed("the data begin like the fit's, but give other results", _ALL_NEW)
    return 0


def _agreement(fit: "Fit", head: ModelData, index: np.ndarray) -> np.ndarray:
    """For a few outcomes with residuals, whether these rows give the fit's results. Stored ones are neighbours."""
    middle = index[max(index.size - _SAMPLED_OUTCOMES, 0) // 2 :][:_SAMPLED_OUTCOMES]
    spread = index[:: -(-index.size // _SAMPLED_OUTCOMES)]
    sample = spread if head.outcome.edges is None else middle
    solution = select(fit.summaries.covering(sample), sample)
    if not (varies := solution["rss"] > 0).any():
        varies = solution["tss"] > 0
    solution = solution.take(np.flatnonzero(varies)) if varies.any() else solution
    try:
        return agreement(fit.specification, solution, head)
    except DistGLMError:  # such as a level that the fit never had
        return np.zeros(len(solution), bool)


def _changed(reason: str, advice: str = "") -> DistGLMError:
    return DistGLMError(f"The rows that were fitted have changed since: {reason}. Fit again.{advice}")


def repeated_rows(
    specification: Specification, roster: Roster, subjects: np.ndarray, keys: np.ndarray | None
) -> np.ndarray:
    """Which rows can't join those of a roster. A later visit can, if the model allows for subjects who return."""
    if keys is not None and roster.keys.size and _allows_returns(specification):
        return np.isin(keys, roster.keys)
    return np.isin(subjects, roster.subjects)


def _allows_returns(specification: Specification) -> bool:
    roster = specification.roster
    assert roster is not None
    return roster.independent or any(
        grouping.has_own_effects(specification.design, name) for name in roster.names[:1]
    )


def refuse_held(specification: Specification, ids: Ids, n_names: int, after_old_rows: bool) -> None:
    """Rows that come after the fit's own are further observations, even where no visit tells them apart."""
    roster = specification.roster
    assert roster is not None
    keys = ids.keys if n_names == len(roster.names) > 1 else None
    if after_old_rows and keys is None and _allows_returns(specification):
        return
    if (held := repeated_rows(specification, roster, ids.subjects, keys)).any():
        later = keys is not None and not np.isin(keys, roster.keys).any()
        advice = (
            f"For their later visits the model needs C({roster.names[0]}), or errors='independent'."
            if later
            else "Give only the new rows, or all of the fit's rows followed by the new ones."
        )
        raise DistGLMError(
            f"The fit already holds the subject {listing(pd.unique(ids.labels[held]), 5)}. {advice}"
        )
