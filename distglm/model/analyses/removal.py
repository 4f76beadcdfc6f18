"""`Fit.remove`: the data without some terms' effects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from distglm.engine.design_rows import Columns, design_rows, in_pieces
from distglm.engine.lazy import per_observation
from distglm.errors import DistGLMError, listing, unknown
from distglm.kernels import removal
from distglm.kernels.basis import Basis, Centring, merge_factors
from distglm.kernels.contrasts import Contrast
from distglm.model.data import ModelData
from distglm.model.design import Design
from distglm.model.hypothesis import find_term

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_PIECE_VALUES = 2**19
_NEGLIGIBLE = 1e-11  # of a column's length


def remove(fit: "Fit", terms: str | Sequence[str]) -> xr.Dataset:
    """The data with the fitted effects of nuisance terms taken from the outcome, computed when asked for.

    The effects are those of the whole model. They are measured from their mean over the rows used, so the
    outcome keeps its level and the coding of factors does not matter. ``"Intercept"`` removes the level too.

    Parameters
    ----------
    terms
        One or more of the formula's terms. They may share no variable with a term that stays.

    Returns
    -------
    The Dataset that was fitted, which `save` writes as a store that `fit` takes. The outcome is NaN in rows
    that were not used, and wholly where ``NAME_status`` is not 0: there its gaps hide an effect to remove.
    """
    fit.require("remove", "weights", "robust", "sandwich", "clustered", "moderated", "covariance")
    specification = fit.specification
    design, basis = specification.design, specification.basis
    chosen = chosen_terms(terms, design)
    names = [design.term_names[term] for term in chosen]
    data, problem = fit.inputs()
    nuisance, slopes, needed = _nuisance(data, design, basis, chosen)

    size = len(slopes)
    plain = Basis(
        Centring(np.zeros(size), np.zeros(size)), np.arange(size), np.eye(size), np.empty((0, size)), 0
    )
    problem = replace(problem, design=design_rows(data.table, nuisance, np.zeros(size), plain))
    values = per_observation("removed", problem, fit.summaries, removal.without, slopes, needed)
    status = specification.grid.array("status", fit.gather("checking", removal.status, needed)["status"])
    status.attrs.pop("geometry", None)
    attrs = {
        "test": "removal",
        "hypothesis": ", ".join(names),
        "formula": fit.formula,
        "methods": f"The model {fit.formula} was fitted to each outcome by {specification.estimator}, and the "
        f"fitted effects of {', '.join(names)} were subtracted from the data.",
    }
    return _in_place_of_outcome(data, design, data.like_outcome(values, "removed"), status).assign_attrs(
        attrs
    )


def chosen_terms(terms: str | Sequence[str], design: Design) -> list[int]:
    names = [terms] if isinstance(terms, str) else terms
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise DistGLMError(f"remove needs the names of one or more terms; got {terms!r}.")
    chosen = set()
    for name in names:
        if (term := find_term(name.strip(), design)) is None:
            raise unknown("term", name, design.term_names)
        chosen.add(term)
    formula = design.formula
    variables = [
        {variable for name in term for variable in formula.predictors[name].expression.variables}
        for term in formula.terms
    ]
    leaving = {variable for term in chosen for variable in variables[term]}
    if tied := [k for k, own in enumerate(variables) if k not in chosen and own & leaving]:
        raise DistGLMError(
            f"{listing(names)} can't be removed while {listing(design.term_names[k] for k in tied)} stays: "
            "they share a variable, so how the effect divides between them depends on its coding or origin. "
            "Remove both, or fit a model with only one of them."
        )
    return sorted(chosen)


@dataclass(frozen=True)
class _Nuisance:
    """Builds the columns to remove: some of the design's less their `means`, then perhaps a constant."""

    design: Design
    columns: np.ndarray
    means: np.ndarray
    level: bool

    def __call__(self, table: Columns, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        x, scale = self.design.build(table, n_rows)
        constant = np.ones((int(self.level), n_rows))
        return np.vstack([x[self.columns] - self.means[:, None], constant]), (scale > 0).astype(float)


@dataclass(frozen=True)
class _Survey:
    """The sums of all the design's columns and the triangular factor of some, after a constant; unweighted."""

    design: Design
    columns: np.ndarray

    def __call__(self, table: Columns, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        return self.merge(list(self._pieces(table, n_rows)))

    def _pieces(self, table: Columns, n_rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        step = max(_PIECE_VALUES // self.design.n_columns, 4 * self.columns.size)
        for piece in in_pieces(table, n_rows, step):
            x, scale = self.design.build(*piece)
            sums = np.append(np.count_nonzero(scale), x.sum(axis=1))
            yield sums, merge_factors([np.vstack([scale > 0, x[self.columns]]).T])

    @staticmethod
    def merge(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        return np.sum([part[0] for part in parts], axis=0), merge_factors([part[1] for part in parts])


def _nuisance(
    data: ModelData, design: Design, basis: Basis, chosen: list[int]
) -> tuple[_Nuisance, Contrast, Contrast]:
    """The columns to remove, their coefficients, and the quantities that must be estimable."""
    level = any(not design.formula.terms[term] for term in chosen)
    removed = np.zeros(design.n_columns, bool)
    for product in (product for term in chosen for product in design.products[term] if product):
        removed[design.spans[product]] = True
    columns, centred = np.flatnonzero(removed), bool(design.constant.any())
    sums, triangle = data.table.scan("averaging the design", _Survey(design, columns), _Survey.merge)
    means, identity = sums[1:] / sums[0], np.eye(design.n_columns)
    needed = _row_space(triangle[:, 1:], centred) @ identity[columns]
    if not basis.estimable(needed).all():
        tied = [design.names[k] for k in np.flatnonzero(basis.null.any(axis=0))]
        raise DistGLMError(
            f"The effect of {listing(design.term_names[term] for term in chosen)} is not estimable, so it "
            f"can't be removed: the design can't separate {listing(tied)}."
        )
    of_level = means[None][: int(level)]
    slopes = Contrast.of(basis, np.vstack([identity[columns], of_level]))
    if not len(slopes):
        raise DistGLMError(
            f"{listing(design.term_names[term] for term in chosen)} has no columns of its own."
        )
    nuisance = _Nuisance(design, columns, means[columns] * centred, level)
    return nuisance, slopes, Contrast.of(basis, np.vstack([needed, of_level]))


def _row_space(triangle: np.ndarray, centred: bool) -> np.ndarray:
    """Rows that span those of some columns. Without its first row, their factor is that of the centred ones."""
    lengths = np.linalg.norm(triangle, axis=0)
    _, sizes, directions = np.linalg.svd(triangle[int(centred) :] / np.where(lengths, lengths, 1), False)
    directions = directions[sizes > _NEGLIGIBLE]
    return np.where(np.abs(directions) < 1e-10, 0.0, directions) * lengths


def _in_place_of_outcome(
    data: ModelData, design: Design, values: xr.DataArray, status: xr.DataArray
) -> xr.Dataset:
    """An outcome such as log(y) takes that name, and y goes, lest it pass for the adjusted data."""
    variables, outcomes = data.variables, design.formula.outcomes
    inputs = {name for each in outcomes.values() for name in each.variables}
    gone = inputs - {*design.formula.variables, design.weights}
    out = variables.dataset.drop_vars(gone, errors="ignore").copy()
    out.encoding = {}  # a fit of the result must not take the original store for its source
    if (frame := variables.frame) is not None:
        for name in (name for name in variables.columns if name not in gone and name not in out.coords):
            column = variables[name]
            categorical = isinstance(frame[name].dtype, pd.CategoricalDtype)
            out[name] = xr.Variable(column.dims, frame[name].array) if categorical else column
    for position, (name, expression) in enumerate(outcomes.items()):
        which = {"outcome": position} if len(outcomes) > 1 else {}
        out[name], out[f"{name}_status"] = values.variable[which], status.variable[which]
        if expression.kind == "variable":
            out[name].attrs = dict(variables[expression.name].attrs)
    return out
