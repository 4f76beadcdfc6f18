"""`Fit.predict`: the model's values for new observations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import dask.array
import numpy as np
import pandas as pd
import xarray as xr

from distglm import settings
from distglm.engine.design_rows import Columns, Table
from distglm.engine.graph import Graph
from distglm.engine.plan import even_edges, slices
from distglm.engine.source import Source
from distglm.engine.summaries import select
from distglm.errors import DistGLMError, listing
from distglm.kernels.basis import Basis
from distglm.kernels.contrasts import Contrast
from distglm.kernels.distributions import t_quantile
from distglm.kernels.solution import Solution
from distglm.kernels.status import testable
from distglm.model.analyses.reference_grid import matching_level
from distglm.model.analyses.results import WALD, attributes, check_level
from distglm.model.design import Design
from distglm.model.row_filter import RowFilter
from distglm.model.survey import is_text
from distglm.model.variables import Data, Variables, numbers_or_text

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def predict(fit: "Fit", new_data: Data, level: float = 0.95, *, dim: str | None = None) -> xr.Dataset:
    """Predict every outcome for new observations. The fitted data are not read.

    Parameters
    ----------
    new_data
        The predictors, as for `dg.fit`, or a dict of values. The fit's own centres, knots and levels apply.
    level
        Of the intervals.
    dim
        The new observations' dimension, where the predictors don't reveal it.

    Returns
    -------
    `estimate` and its `se`; `ci_low` and `ci_high` for the mean; `pi_low` and `pi_high` for a new value.
    They are lazy when large, and NaN where a predictor is missing or the row is not estimable.
    A weighted fit has prediction intervals only if `new_data` has the weights. Robust and clustered fits,
    and those with an error model, have no intervals, and sandwich fits none for a new value.
    """
    fit.require(
        "Prediction",
        "weights",
        "moderated",
        *WALD,
        *(() if fit.specification.design.formula.varying else ["varying"]),
    )
    check_level(level)
    specification = fit.specification
    grid, design = specification.grid, specification.design
    variables = Variables(_as_dataset(new_data) if isinstance(new_data, dict) else new_data)
    weights = design.weights if design.weights is not None and design.weights in variables else None
    dim, table = _read(variables, [*design.formula.variables, *filter(None, [weights])], dim)
    if dim in (*grid.dims, *grid.labels.coords):
        raise DistGLMError(f"The new observations lie along {dim!r}, which the outcomes have too. Rename it.")
    _check_types(design, table, weights)
    names, columns = _names(fit, bool(weights)), _with_fitted_labels(design, table.read())
    predictor = _Predictor(replace(design, weights=None), specification.basis, weights, level)
    if 8 * table.n_obs * (len(names) * grid.size + design.n_columns) <= settings.block_bytes():
        arrays: dict[str, Any] = fit.gather(
            "predicting", _values, predictor.rows(columns, table.n_obs), names
        )
        arrays = {name: each.T.reshape(table.n_obs, *grid.shape) for name, each in arrays.items()}
    else:
        arrays = _lazy(fit, predictor, columns, table.n_obs, names)
    intervals = f", with {level:.4g} confidence{' and prediction' * ('pi_low' in names)} intervals"
    methods = (
        f"The fitted model predicted each outcome for new observations{intervals * ('ci_low' in names)}."
    )
    attrs = attributes(fit, "prediction", f"{table.n_obs} new observations", methods) | {"level": level}
    labels = {
        name: each.variable
        for name, each in variables.dataset.coords.items()
        if each.dims == (dim,) and name not in (*names, *grid.labels.coords)
    }
    result = grid.dataset({}, attrs=attrs).assign(
        {name: ((dim, *grid.dims), each) for name, each in arrays.items()}
    )
    return result.assign_coords(labels)


def _names(fit: "Fit", has_weights: bool) -> tuple[str, ...]:
    """The variables that this kind of fit can give."""
    if fit.features & {"robust", "clustered", "covariance"}:
        return "estimate", "se"
    of_mean = "estimate", "se", "ci_low", "ci_high"
    if fit.features & WALD or (fit.specification.design.any_weights and not has_weights):
        return of_mean
    return (*of_mean, "pi_low", "pi_high")


def _as_dataset(values: dict) -> xr.Dataset:
    try:
        columns = np.broadcast_arrays(*(np.atleast_1d(each) for each in values.values()))
        return xr.Dataset({name: ("index", each.copy()) for name, each in zip(values, columns, strict=True)})
    except ValueError:
        raise DistGLMError(f"The new values of {listing(values)} must be lists of one length.") from None


def _read(variables: Variables, names: Sequence[str], dim: str | None) -> tuple[str, Table]:
    columns = {name: numbers_or_text(name, variables[name]) for name in names}
    sizes: dict[Any, int] = (
        dict(variables.dataset.sizes)
        if variables.frame is None
        else {variables.row_dim: len(variables.frame)}
    )
    found = {each.dims for each in columns.values()} | ({(dim,)} if dim else set()) or {tuple(sizes)}
    if len(found) > 1 or len(dims := found.pop()) != 1 or dims[0] not in sizes:
        raise DistGLMError(
            f"The new observations' predictors must lie along one dimension, of {listing(sizes) or 'the data'}. "
            "If there are no predictors, name it with dim=."
        )
    if not sizes[dims[0]]:
        raise DistGLMError("There are no new observations to predict.")
    return str(dims[0]), Table({name: Source.of(each.data) for name, each in columns.items()}, sizes[dims[0]])


def _check_types(design: Design, table: Table, weights: str | None) -> None:
    numbers = [weights]
    for name, each in design.formula.predictors.items():
        plain = each.expression.kind == "variable" and name not in design.levels
        numbers += each.expression.variables if plain else each.expression.used_as_numbers
    if text := [name for name in numbers if name is not None and is_text(table, name)]:
        raise DistGLMError(
            f"{text[0]!r} must hold numbers, as it did in the fit, but the new data hold labels."
        )


def _with_fitted_labels(design: Design, columns: Columns) -> Columns:
    """A level such as 4 may have been read as a number in one table and as text in the other."""
    out = dict(columns)
    for name, levels in design.levels.items():
        if (expression := design.formula.predictors[name].expression).kind == "variable":
            codes, found = pd.factorize(columns[expression.name])
            labels = [matching_level(value, levels) for value in found.tolist()]
            if labels != found.tolist():
                out[expression.name] = np.array([*labels, None], object)[codes]
    return out


@dataclass(frozen=True)
class _NewRows:
    """`known` marks the complete, estimable rows. `spread` is a new value's variance over the outcome's."""

    contrast: Contrast
    known: np.ndarray
    spread: np.ndarray
    level: float


@dataclass(frozen=True)
class _Predictor:
    design: Design
    basis: Basis
    weights: str | None
    level: float

    def rows(self, columns: Columns, n_rows: int) -> _NewRows:
        x, used = self.design.build({name: columns[name] for name in self.design.formula.variables}, n_rows)
        spread = np.ones(n_rows)
        if self.weights is not None:
            weights = np.asarray(columns[self.weights], float)
            RowFilter(self.weights).dropped({self.weights: weights})  # refuses negative ones
            spread = 1 / np.where(weights > 0, weights, np.nan)
        return _NewRows(
            Contrast.of(self.basis, x.T), (used > 0) & self.basis.estimable(x.T), spread, self.level
        )


def _values(solution: Solution, rows: _NewRows, names: Sequence[str]) -> dict[str, np.ndarray]:
    known = rows.known & ~rows.contrast.lost(solution.roots["cov"])
    out = {"estimate": np.where(known, rows.contrast.effects(solution), np.nan)}
    if set(names) != {"estimate"}:
        known &= testable(solution["status"])[:, None]
        out["se"] = np.where(known, rows.contrast.standard_errors(solution), np.nan)
        quantile = t_quantile(1 - rows.level, solution["df"])[:, None]
        for kind in {name[:2] for name in names if name.endswith(("_low", "_high"))}:
            se = (
                out["se"]
                if kind == "ci"
                else np.sqrt(out["se"] ** 2 + np.outer(solution["variance"], rows.spread))
            )
            out[f"{kind}_low"] = out["estimate"] - quantile * se
            out[f"{kind}_high"] = out["estimate"] + quantile * se
    return {name: out[name] for name in names}


def _lazy(
    fit: "Fit", predictor: _Predictor, columns: Columns, n_rows: int, names: Sequence[str]
) -> dict[str, dask.array.Array]:
    """Blocks of some rows by some whole slices along the outcomes' first dimension."""
    shape = fit.specification.grid.shape
    cells, inner = max(settings.block_bytes() // 64, 1), math.prod(shape[1:])
    bands = slices(even_edges(shape[0] if shape else 1, max(cells // min(n_rows, 256) // inner, 1)))
    widest = max(band.stop - band.start for band in bands) * inner
    slabs = slices(even_edges(n_rows, max(cells // max(widest, predictor.design.n_columns), 1)))
    graph = Graph("predicting")
    pieces = [(graph.share("new-rows", each), size) for each, size in _checked(predictor, columns, slabs)]
    shared, blocks = graph.share("model", predictor), {}
    for j, band in enumerate(bands):
        span = range(band.start * inner, band.stop * inner)
        parts = tuple(fit.summaries.covering(np.array(span)))
        solution = graph.add("select-summaries", select, parts, np.array(span)) if parts else None
        for i, piece in enumerate(pieces):
            position = (i, j, *(0,) * len(shape[1:])) if shape else (i,)
            blocks[position] = (_block, shared, *piece, solution, span, (-1, *shape[1:]) if shape else ())
    chunks = [[each.stop - each.start for each in along] for along in ([slabs, bands] if shape else [slabs])]
    chunks += [[size] for size in shape[1:]]
    return {
        name: graph.array(
            name, {at: (*call, name) for at, call in blocks.items()}, chunks, fit.summaries.scratch
        )
        for name in names
    }


def _checked(
    predictor: _Predictor, columns: Columns, slabs: Sequence[slice]
) -> Iterator[tuple[Columns, int]]:
    """Each slab's columns and length. Building its rows now makes any refusal come before the work."""
    for slab in slabs:
        some = {name: values[slab] for name, values in columns.items()}
        predictor.rows(some, slab.stop - slab.start)
        yield some, slab.stop - slab.start


def _block(
    predictor: _Predictor,
    columns: Columns,
    n_rows: int,
    solution: Solution | None,
    span: range,
    shape: tuple[int, ...],
    name: str,
) -> np.ndarray:
    out = np.full((n_rows, len(span)), np.nan)
    if solution is not None and len(solution):
        values = _values(solution, predictor.rows(columns, n_rows), [name])[name]
        out[:, solution["index"] - span.start] = values.T
    return out.reshape(n_rows, *shape)
