"""`dg.fit`: check the request, then choose and run the estimator."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.engine.design_rows import design_rows
from distglm.engine.least_squares import fit_least_squares
from distglm.engine.passes import Problem
from distglm.engine.robust import calibration_rows, fit_robust
from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown
from distglm.kernels.robust import Robust
from distglm.kernels.solution import Solution
from distglm.model.data import Data, ModelData, Variables, bind
from distglm.model.design import Design, RowFilter
from distglm.model.fitted import Fit
from distglm.model.formula import parse
from distglm.model.origin import Origin
from distglm.model.specification import Specification
from distglm.model.survey import RowCounts, count_rows, learn_design

_SUBJECT_DIMENSIONS = ("subject", "subject_id", "participant", "participant_id")


def fit(
    formula: str,
    data: Data,
    *,
    dim: str | None = None,
    mask: str | xr.DataArray | None = None,
    weights: str | None = None,
    robust: str | Robust | None = None,
    errors: str | None = None,
) -> Fit:
    """Fit one linear model to every outcome.

    It runs on the active Dask client, or else on threads.

    Parameters
    ----------
    formula
        Such as ``"gm ~ age + sex + site"``.
    data
        A Dataset, a DataFrame, or the path or URL of a Zarr store. The outcome has the observation
        dimension and any others. NaN in an outcome drops that observation for that outcome alone.
    dim
        The observation dimension, where the predictors don't reveal it.
    mask
        The outcomes to fit: a variable's name or a boolean DataArray.
    weights
        The name of a variable of inverse variances, one for each observation.
    robust
        ``"bisquare"``, ``"huber"`` or a `Robust`.
    errors
        ``"independent"`` confirms that rows with the same subject id are to be taken as independent.

    Examples
    --------
    >>> data = pd.DataFrame({"x": [0, 1, 2, 3], "y": [1.1, 2.9, 5.1, 6.9]})
    >>> float(fit("y ~ x", data).test("x").effect.round(2))
    1.96
    """
    return Model(formula, data, dim=dim, mask=mask, weights=weights, robust=robust, errors=errors).fit()


class Model:
    """A checked request, before the outcome is read. It takes the arguments of `fit`."""

    def __init__(
        self,
        formula: str,
        data: Data,
        *,
        dim: str | None = None,
        mask: Any = None,
        weights: str | None = None,
        robust: str | Robust | None = None,
        errors: str | None = None,
    ) -> None:
        if not isinstance(weights, str | None):
            raise DistGLMError(f"weights must be the name of a variable, not a {type(weights).__name__}.")
        if errors not in (None, "independent"):
            raise unknown("error model", errors, ["independent"])
        self.robust = robust if isinstance(robust, Robust | None) else Robust(str(robust))
        variables = Variables(data)
        parsed = parse(formula, [name for name in variables.one_dimensional() if name != weights])
        self.data = bind(parsed, variables, dim, weights)
        if isinstance(mask, str):
            variables[mask]  # refuses an unknown name
            mask = variables.dataset.get(mask)
        inside = None if mask is None else self.data.grid.mask(mask)
        # With few outcomes the fit costs no more than a check, and makes the same refusals.
        thorough = self.data.grid.size > 8 or self.data.table.n_obs < 100_000 or robust is not None
        self.design, self._rows = learn_design(parsed, self.data.table, weights, self.data.declared, thorough)
        if errors is None:
            _refuse_repeated_ids(self.data, self.design)
        self.problem = Problem(
            self.data.outcome, inside, design_rows(self.data.table, self.design.build, self.design.constant)
        )
        self.basis = self.problem.design.basis
        if self.basis.rank == 0:
            count_rows(self.data.table, weights)
            raise DistGLMError(f"Every column of the design is zero: {listing(self.design.names)}.")

    def fit(self) -> Fit:
        data, extras = self.data, {}
        for name, count in data.absent_chunks.items():
            warnings.warn(
                f"{count} chunks of {name!r} are absent from the store and read as its fill value.",
                DistGLMWarning,
                stacklevel=3,
            )
        if self.robust is None:
            summaries = fit_least_squares(self.problem)
        else:
            assert self._rows is not None
            summaries, mean_weight = fit_robust(self.problem, self.robust)
            extras["calibration_rows"] = xr.DataArray(
                calibration_rows(self.problem, summaries, self._rows.used), dims=("sampled_row", "basis")
            )
            if mean_weight is not None:
                extras["mean_weight"] = xr.DataArray(
                    mean_weight, data.observation_coords(), data.dim
                ).compute()
        rows, total = self._rows, data.table.n_obs
        if rows is None:
            complete = max(summaries.map("counting rows", _most_rows)) == total
            rows = RowCounts(total, total, {}) if complete else count_rows(data.table, self.design.weights)
        specification = Specification(
            self.design, self.basis, data.grid, data.dim, rows, self.robust, data.absent_chunks
        )
        return Fit(specification, summaries, extras, Origin.of(data, self.problem))


def _most_rows(solution: Solution) -> int:
    return int(solution["n"].max())


def _refuse_repeated_ids(data: ModelData, design: Design) -> None:
    """Repeated measures taken as independent give p-values that are far too small."""
    variables = data.variables
    name = variables.dataset.attrs.get("subject_id", data.dim if data.dim in _SUBJECT_DIMENSIONS else None)
    modelled = {
        variable
        for factor in design.levels
        for variable in design.formula.predictors[factor].expression.variables
    }
    if name not in variables or name in modelled or variables[name].dims != (data.dim,):
        return
    ids = pd.Series(np.asarray(variables[name].values))
    if ids.is_unique:
        return
    if (keep := RowFilter(design.weights).select(data.table.head(data.table.n_obs))[1]) is not None:
        ids = ids[keep]
    if len(repeated := ids[ids.duplicated()].dropna().unique()):
        raise DistGLMError(
            f"The id {name!r} repeats ({listing(repeated, 3)}), but nothing in the model accounts for repeated measures. "
            f"Add C({name}) to the formula, keep one row for each, or pass errors='independent' (--errors independent)."
        )
