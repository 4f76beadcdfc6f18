"""The little of a fit's data that figures need: a few outcomes, read and checked without the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
import xarray as xr

from distglm.engine.summaries import Summaries, select
from distglm.errors import DistGLMError
from distglm.kernels import contrasts
from distglm.kernels.solution import Solution
from distglm.kernels.status import testable
from distglm.model.data import ModelData
from distglm.model.fitted import Fit
from distglm.model.variables import Variables

_MOST_ROWS = 100_000
_MOST_DESIGN_VALUES = 2**24
_SAMPLE_VALUES, _SAMPLE_OUTCOMES = 2**23, 20_000
_RUNS = 16  # of neighbouring outcomes, so that a sample touches few of a large store's chunks
_CURVE_POINTS, _CURVE_ROWS = 200, 500


@dataclass(frozen=True)
class Excerpt:
    """Some outcomes (`solution["index"]`) in the first rows of the data: all rows, unless they are very many.

    `residuals`, `fitted` and `weights` are (n_rows, n_outcomes), NaN where an observation was not used.
    """

    fit: Fit
    solution: Solution
    columns: dict[str, np.ndarray]
    labels: np.ndarray
    residuals: np.ndarray
    fitted: np.ndarray
    weights: np.ndarray

    @classmethod
    def read(cls, fit: Fit, outcomes: Sequence[int] | np.ndarray) -> "Excerpt":
        specification = fit.specification
        grid, index = specification.grid, np.unique(np.asarray(outcomes, np.int64))
        if not np.isin(index, outcomes_of(fit)[0]).all():
            raise DistGLMError("That outcome is masked, so it has no fit.")
        part, data = part_of(fit, index)
        n_rows = min(
            specification.rows.total, _MOST_ROWS, _MOST_DESIGN_VALUES // specification.design.n_columns
        )

        def chosen(array: xr.DataArray) -> Any:
            values = array.transpose(specification.dim, *grid.dims).data[:n_rows]
            if not grid.dims:
                return values[:, None]
            return values.vindex[:, *np.unravel_index(index, grid.shape)].T

        arrays = dask.compute(*map(chosen, (part.residuals, part.fitted, part.weights)))
        labels = observation_labels(data.variables.dataset, specification.dim, n_rows)
        return cls(fit, select(part.summaries.parts, index), dict(data.table.head(n_rows)), labels, *arrays)

    @property
    def rows_note(self) -> str:
        """A sentence for a caption, if rows were left out."""
        n_rows, total = self.labels.size, self.fit.specification.rows.total
        return f" From the first {n_rows:,} of {total:,} rows." if n_rows < total else ""

    def column(self, outcome: int) -> int:
        return int(np.searchsorted(self.solution["index"], outcome))

    def design(self) -> tuple[np.ndarray, np.ndarray]:
        """X in the rows that are used, and its columns' names, without the columns that differ by outcome."""
        design = self.fit.specification.design
        x, scale = design.build(self.columns, self.labels.size)
        shared = design.layers == 0
        return x[shared].T[scale > 0], np.array(design.names)[shared]

    def scaled_residuals(self, outcomes: np.ndarray) -> np.ndarray:
        """Residuals over `sigma`, times the root of any given weight, but never of a robust one."""
        specification, which = self.fit.specification, np.searchsorted(self.solution["index"], outcomes)
        given: Any = self.weights[:, which]
        if specification.robust is not None:
            name = specification.design.weights
            given = self.columns[name][:, None] if name else 1
        with np.errstate(all="ignore"):
            return self.residuals[:, which] * np.sqrt(given) / self.solution["sigma"][which]

    def outlyingness(self, outcomes: np.ndarray) -> np.ndarray:
        """Each row's root mean square scaled residual over these outcomes."""
        squares = np.square(self.scaled_residuals(outcomes))
        with np.errstate(invalid="ignore"):
            return np.sqrt(np.nansum(squares, axis=1) / np.isfinite(squares).sum(axis=1))

    def curve(self, outcome: int, variable: str, knots: np.ndarray) -> np.ndarray | None:
        """The prediction at each knot of one variable, averaged over the others; None if it is not estimable."""
        design, basis = self.fit.specification.design, self.fit.specification.basis
        column = self.column(outcome)
        rows = evenly(np.flatnonzero(np.isfinite(self.residuals[:, column])), _CURVE_ROWS)
        others = {name: values[rows] for name, values in self.columns.items()}
        kind = self.columns[variable].dtype
        means = np.array(
            [
                design.matrix({**others, variable: np.full(rows.size, knot, kind)}, rows.size).mean(axis=1)
                for knot in knots
            ]
        )
        changes = means - means[0]
        if not basis.estimable(changes[changes.any(axis=1)]).all():
            return None
        return changes @ contrasts.coefficients(self.solution.take(np.array([column])), basis)[0]


def require_fit(fit: Any) -> Fit:
    if not isinstance(fit, Fit):
        raise DistGLMError(f"This plot needs a Fit, not a {type(fit).__name__}.")
    return fit


def part_of(fit: Fit, index: np.ndarray) -> tuple[Fit, ModelData]:
    """The fit of some outcomes, and its data. A loaded fit then checks those outcomes alone for changes."""
    summaries, origin = Summaries.of([select(fit.summaries.covering(index), index)]), replace(fit.origin)
    data, problem = origin.data(fit.specification, summaries)
    origin.bound = data, replace(problem, mask=fit.specification.grid.mask_at(index))
    return Fit(fit.specification, summaries, fit.extras, origin), data


def evenly(values: np.ndarray, most: int = _CURVE_POINTS) -> np.ndarray:
    """At most so many, with the first and the last."""
    return (
        values if len(values) <= most else values[np.linspace(0, len(values) - 1, most).round().astype(int)]
    )


def observation_labels(dataset: xr.Dataset, dim: str, n_rows: int) -> np.ndarray:
    """The subject's id and visit; or else the index; or else row numbers from 1."""
    for names in (Variables(dataset).row_keys(dim), [dim]):
        if names and all(name in dataset.variables for name in names):
            columns = [dataset[name][:n_rows].values for name in names]
            return (
                columns[0]
                if len(columns) == 1
                else np.array([" ".join(map(str, row)) for row in zip(*columns, strict=True)])
            )
    return np.array([f"row {k + 1}" for k in range(n_rows)], object)


def outcomes_of(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the outcomes that were fitted, and of those among them that can be tested."""
    index, status = map(np.concatenate, zip(*fit.summaries.map("listing outcomes", _statuses), strict=True))
    return np.sort(index), np.sort(index[testable(status)])


def _statuses(solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    return solution["index"], solution["status"]


def sample_outcomes(fit: Fit) -> np.ndarray:
    """All testable outcomes, or evenly spaced runs of them where they are too many to read quickly."""
    testable = outcomes_of(fit)[1]
    most = min(_SAMPLE_OUTCOMES, _SAMPLE_VALUES // min(fit.specification.rows.total, _MOST_ROWS))
    if testable.size <= most:
        return testable
    runs = np.array_split(testable, _RUNS)
    return np.concatenate([run[(run.size - most // _RUNS) // 2 :][: most // _RUNS] for run in runs])
