"""Find a model's variables in the user's data, and strip their labels for the engine."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.engine.design_rows import Table, fits_in_memory
from distglm.engine.row_ranges import source_rows, table_rows
from distglm.engine.source import LayeredSource, Source
from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown
from distglm.model.error_models import ErrorModel
from distglm.model.expressions import Expression, checked, syntax_tree
from distglm.model.formula import Formula
from distglm.model.grid import Grid
from distglm.model.variables import Variables, numbers_or_text


@dataclass(frozen=True)
class ModelData:
    """The variables of one model.

    Attributes
    ----------
    dims
        The outcome's dimensions as the user has them; `dim` is the observations'.
    declared
        The levels of the variables that are known to be factors.
    absent_chunks
        For the variables in another program's store that lack some.
    names
        Of all the variables that are read.
    """

    variables: Variables
    dim: str
    dims: tuple[str, ...]
    outcome: Source
    table: Table
    declared: Mapping[str, list]
    grid: Grid
    absent_chunks: dict[str, int]
    names: tuple[str, ...]

    def rows(self, rows: slice) -> "ModelData":
        """With only these rows of the outcome and the table. `variables` stays whole."""
        return replace(self, outcome=source_rows(self.outcome, rows), table=table_rows(self.table, rows))

    def warn_of_absent_chunks(self) -> None:
        for name, count in self.absent_chunks.items():
            message = f"{count} chunks of {name!r} are absent from the store and read as its fill value."
            warnings.warn(message, DistGLMWarning, stacklevel=4)

    def like_outcome(self, values: Any, name: str) -> xr.DataArray:
        """Label an array that has the observations first."""
        coords = {**self.grid.coords_on(self.grid.dims), **self.observation_coords()}
        return (
            xr.DataArray(values, dims=(self.dim, *self.grid.dims), name=name)
            .assign_coords(coords)
            .transpose(*self.dims)
        )

    def observation_coords(self) -> dict[Any, xr.Variable]:
        """With the subject ids and visits, even where those are data variables."""
        dataset = self.variables.dataset
        names = [*dataset.coords, *self.variables.row_keys(self.dim)]
        return {
            name: dataset.variables[name]
            for name in names
            if name in dataset.variables and dataset[name].dims == (self.dim,)
        }


def with_varying(formula: Formula, variables: Variables, weights: str | None) -> tuple[Formula, str | None]:
    """Mark the predictors and weights that differ by outcome. Returns the weights too if they don't."""

    def varies(expression: Expression) -> bool:
        return any(variables[name].ndim > 1 for name in expression.variables)

    if variables.frame is not None:
        return formula, weights
    varying = tuple(name for name, each in formula.predictors.items() if varies(each.expression))
    for name in varying:
        predictor = formula.predictors[name]
        if predictor.coding or predictor.expression.learned:
            raise DistGLMError(
                f"{name} differs by outcome, so it can't be a factor, centred or a spline in the formula."
            )
    for term in formula.terms:
        if len(both := [name for name in term if name in varying]) > 1:
            raise DistGLMError(f"{listing(both)} differ by outcome; write their product as I(a * b).")
    if weights is not None and varies(_arithmetic(weights, variables)):
        return replace(formula, varying=varying, varying_weights=weights), None
    return replace(formula, varying=varying), weights


def bind(
    formula: Formula,
    variables: Variables,
    dim: str | None,
    weights: str | None,
    cluster: str | None = None,
    errors: ErrorModel | None = None,
    hold: bool = True,
) -> ModelData:
    """A short table is read now, if `hold`."""
    names = [
        *formula.variables,
        *filter(None, (formula.absorbed, cluster)),
        *(errors.variables if errors else ()),
    ]
    columns = {name: numbers_or_text(name, variables[name]) for name in names}
    layers = [formula.predictors[name].expression for name in formula.varying]
    layers += [_arithmetic(name, variables) for name in (errors.layers if errors else ())]
    used = [*formula.outcomes.values(), *layers]
    if text := weights or formula.varying_weights:
        used.append(_arithmetic(text, variables))
        if weights:
            columns[weights] = _numbers(used[-1], variables, "weights")
        else:
            layers.append(used[-1])
    outcome = _outcome(formula, variables)
    dim = _observation_dim(outcome, columns, variables, dim)
    for name, size in outcome.sizes.items():
        if size == 0:
            raise DistGLMError(
                f"There are no {'rows' if name == dim else 'outcomes'}: the dimension {name!r} is empty."
            )
    source = Source.of(outcome.data, outcome.dims.index(dim))
    if layers:
        source = LayeredSource.stack([source, *(_layer(each, variables, outcome, dim) for each in layers)])
    table = Table({name: Source.of(column.data) for name, column in columns.items()}, outcome.sizes[dim])
    stored, names = variables.dataset.variables, names + [name for each in used for name in each.variables]
    absent = {
        name: count
        for name in names
        if name in stored and (count := stored[name].encoding.get("absent_chunks"))
    }
    extra = {"outcome": list(formula.outcomes)} if len(formula.outcomes) > 1 else {}
    return ModelData(
        variables,
        dim,
        tuple(map(str, outcome.dims)),
        source,
        table.loaded() if hold and fits_in_memory(table.n_obs, len(columns)) else table,
        {name: list(column.attrs["levels"]) for name, column in columns.items() if "levels" in column.attrs},
        Grid.of(variables.dataset, outcome, dim, extra),
        absent,
        tuple(dict.fromkeys(names)),
    )


def _arithmetic(text: str, variables: Variables) -> Expression:
    expression = (
        Expression("variable", text) if text in variables else checked(syntax_tree(text.replace("^", "**")))
    )
    if not expression.variables or expression.learned:
        raise DistGLMError(f"{text!r} must be a variable, or arithmetic on variables such as 1 / variance.")
    return expression


def _layer(expression: Expression, variables: Variables, outcome: xr.Variable, dim: str) -> Source:
    values = _numbers(expression, variables, "variable")
    if dim not in values.dims or not set(values.dims) <= set(outcome.dims):
        raise DistGLMError(
            f"{listing(expression.variables)} must have one value for each observation, or the outcome's "
            f"dimensions {outcome.dims}, but has {values.dims}."
        )
    if set(values.dims) != set(outcome.dims):
        values = values.set_dims(outcome.sizes)
    order = (dim, *(other for other in outcome.dims if other != dim))
    return Source.of(values.data).transposed([values.dims.index(name) for name in order])


def _numbers(expression: Expression, variables: Variables, role: str) -> xr.Variable:
    """An expression without learning transforms, evaluated lazily."""
    inputs = {name: numbers_or_text(name, variables[name]) for name in expression.variables}
    for name, each in inputs.items():
        if each.dtype.kind in "OU":
            found = pd.Series(each[(slice(10_000), *(slice(1),) * (each.ndim - 1))].values.ravel()).dropna()
            text_only = found[pd.to_numeric(found, errors="coerce").isna()]
            examples = listing((text_only if len(text_only) else found).unique(), 3)
            raise DistGLMError(
                f"The {role} {name!r} must hold numbers, but it holds text such as {examples}."
            )
    if expression.kind == "variable":
        return inputs[expression.name]
    transform = partial(_transformed, expression, tuple(inputs))
    return xr.apply_ufunc(transform, *inputs.values(), dask="parallelized", output_dtypes=[float])


def _outcome(formula: Formula, variables: Variables) -> xr.Variable:
    if both := set(formula.outcomes) & set(formula.predictors):
        raise DistGLMError(f"{listing(both)} is both the outcome and a predictor.")
    outcomes = [_numbers(expression, variables, "outcome") for expression in formula.outcomes.values()]
    if len(outcomes) == 1:
        return outcomes[0]
    if any(set(each.dims) != set(outcomes[0].dims) or "outcome" in each.dims for each in outcomes):
        raise DistGLMError(
            f"The outcomes {listing(formula.outcomes)} must have the same dimensions, none named 'outcome'."
        )
    return xr.Variable.concat([each.to_base_variable() for each in outcomes], "outcome").transpose(
        ..., "outcome"
    )


def _transformed(expression: Expression, names: tuple[str, ...], *inputs: np.ndarray) -> np.ndarray:
    """An undefined value, such as the log of a negative one, must give a status and not pass for missing."""
    values = np.asarray(expression.evaluate(dict(zip(names, inputs, strict=True)), {}), dtype=float)
    missing = sum(np.isnan(each) for each in inputs) > 0
    return np.where(missing, np.nan, np.where(np.isnan(values), np.inf, values))


def _observation_dim(
    outcome: xr.Variable, columns: Mapping[str, xr.Variable], variables: Variables, dim: str | None
) -> str:
    for name, column in columns.items():
        if column.ndim != 1:
            raise DistGLMError(
                f"{name!r} must have one value for each observation, but it has the dimensions {column.dims}."
            )
    candidates = {column.dims[0] for column in columns.values()} | ({dim} if dim else set())
    if dim is not None and dim not in outcome.dims:
        raise unknown("dimension", dim, outcome.dims)
    if len(candidates) > 1:
        found = ", ".join(f"{name!r} on {column.dims[0]!r}" for name, column in columns.items())
        raise DistGLMError(
            f"The predictors must all lie along {repr(dim) if dim else 'one dimension'}; found {found}."
        )
    if not candidates and (outcome.ndim == 1 or variables.frame is not None):
        candidates = {outcome.dims[0]}
    if not candidates and (subject_id := variables.subject_id()):
        candidates = set(variables[subject_id].dims)
    if not candidates and "observation" in outcome.dims:  # as ingest names it, also where there are no ids
        candidates = {"observation"}
    if not candidates:
        raise DistGLMError(f"Say which of {listing(outcome.dims)} holds the observations, with dim= (--dim).")
    if (found_dim := candidates.pop()) not in outcome.dims:
        raise DistGLMError(
            f"The predictors lie along {found_dim!r}, but the outcome has the dimensions {outcome.dims}."
        )
    return str(found_dim)
