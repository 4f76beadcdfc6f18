"""Variables that group the rows: subject ids, clusters and absorbed factors."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from distglm.engine.design_rows import HeldDesign, Table
from distglm.errors import DistGLMError, listing
from distglm.kernels.absorption import Absorption
from distglm.kernels.basis import Rows
from distglm.kernels.sandwich import Sandwich
from distglm.model.data import ModelData
from distglm.model.design import Design
from distglm.model.formula import Formula
from distglm.model.row_filter import RowFilter
from distglm.model.survey import looks_numeric
from distglm.model.variables import Variables

_MOST_EXPANDED_LEVELS = 500
_SAMPLED_ROWS = 200_000


def codes(table: Table, name: str) -> np.ndarray:
    """Each row's group, numbered from 0. Rows without one are dropped anyway."""
    return np.maximum(pd.factorize(table.column(name))[0], 0)


def ordered_codes(data: ModelData, name: str, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes of the rows `used`, and the levels that occur in them, in their declared or sorted order."""
    own, found = pd.factorize(data.table.column(name)[used], sort=True)
    declared = {level: k for k, level in enumerate(data.declared.get(name, ()))}
    order = np.argsort([declared.get(level, len(declared)) for level in found], kind="stable")
    return np.argsort(order)[own], found[order]


def worth_absorbing(formula: Formula, variables: Variables) -> str | None:
    """The factor with the most levels, if it has many, is in no interaction, and is not the only term."""
    counts = {}
    for name, predictor in formula.predictors.items():
        variable = predictor.expression.name
        alone = [term for term in formula.terms if name in term] == [(name,)]
        if predictor.expression.kind != "variable" or not alone:
            continue
        column = variables[variable]
        if column.size > _MOST_EXPANDED_LEVELS and (predictor.coding or column.dtype.kind in "OUST"):
            values = pd.Series(np.asarray(column[:_SAMPLED_ROWS].values)).dropna().unique()
            # Measurements typed as text must reach the check that refuses them.
            if predictor.coding or "levels" in column.attrs or not looks_numeric(values):
                counts[variable] = len(values)
    most = max(counts, key=counts.__getitem__, default=None)
    return most if most and counts[most] > _MOST_EXPANDED_LEVELS and len(formula.predictors) > 1 else None


def _used_rows(data: ModelData, design: Design) -> np.ndarray | slice:
    keep = RowFilter(design.weights).select(data.table.read())[1]
    return slice(None) if keep is None else keep


def lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each group of `inner` is inside one of `outer`. Both are codes."""
    home = np.empty(inner.max(initial=0) + 1, outer.dtype)
    home[inner] = outer
    return bool((home[inner] == outer).all())


def has_own_effects(design: Design, variable: str) -> bool:
    """Whether the variable is absorbed, or makes a factor."""
    factors = (design.formula.predictors[name].expression.variables for name in design.levels)
    return variable == design.formula.absorbed or any(variable in each for each in factors)


def refuse_repeated_ids(data: ModelData, design: Design, groupings: list[np.ndarray]) -> None:
    """Repeated measures taken as independent give p-values that are far too small.

    The model allows for dependence within the groups of each of `groupings`.
    """
    name = data.variables.subject_id(data.dim)
    if name is None or has_own_effects(design, name):
        return
    # An update's rows are the last.
    ids = pd.Series(np.asarray(data.variables[name].values)[-data.table.n_obs :])
    if ids.is_unique:
        return
    used = _used_rows(data, design)
    ids = ids[used]
    subjects, known = pd.factorize(ids.dropna())[0], ids.notna().to_numpy()
    if any(lies_within(subjects, groups[used][known]) for groups in groupings):
        return
    if len(repeated := ids[ids.duplicated()].dropna().unique()):
        raise DistGLMError(
            f"The id {name!r} repeats ({listing(repeated, 3)}), but the model ignores repeated measures. "
            f"Add (1 | {name}) or C({name}) to the formula, set cluster={name!r}, keep one row for each, "
            "or pass errors='independent' (--errors independent)."
        )


def check_clusters(data: ModelData, design: Design, cluster: str, vcov: str | None) -> None:
    used, absorbed = _used_rows(data, design), design.formula.absorbed
    clusters = codes(data.table, cluster)[used]
    if clusters.min() == clusters.max():
        raise DistGLMError(f"Clustered errors need at least two clusters, but {cluster!r} has one.")
    if vcov == "CR2" and absorbed and not lies_within(codes(data.table, absorbed)[used], clusters):
        raise DistGLMError(
            f"CR2 needs each level of the absorbed {absorbed!r} to lie in one cluster of {cluster!r}. "
            "Use vcov='CR1', or absorb=False with the factor in the formula."
        )


def cluster_extras(sandwich: Sandwich, design: HeldDesign) -> dict[str, xr.DataArray]:
    """What a CR2 fit keeps of its rows, for the degrees of freedom of later tests."""
    groups = [sandwich.clusters, *([sandwich.absorption.codes] if sandwich.absorption else [])]
    return {
        "cluster_design": xr.DataArray(np.vstack([design.rows.z, design.rows.scale]), dims=("column", "row")),
        "cluster_groups": xr.DataArray(np.array(groups), dims=("grouping", "row")),
    }


def cluster_setting(extras: Mapping[str, xr.DataArray]) -> tuple[Sandwich, Rows]:
    """The reverse of `cluster_extras`."""
    design, (clusters, *absorbed) = extras["cluster_design"].values, extras["cluster_groups"].values
    return Sandwich("CR2", clusters, *map(Absorption, absorbed)), Rows(design[:-1], design[-1], centred=False)
