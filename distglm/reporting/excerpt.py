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
from distglm.kernels.status import TESTABLE
from distglm.model.fitted import Fit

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
        solution = select(fit.summaries.covering(index), index)
        # With these summaries alone, a loaded fit checks only the outcomes that are about to be read.
        origin, summaries = replace(fit.origin), Summaries.of([solution])
        data, problem = origin.data(specification, summaries)
        mask = np.zeros(grid.shape, bool)
        mask.flat[index] = True
        origin.bound = data, replace(problem, mask=mask)
        part = Fit(specification, summaries, fit.extras, origin)
        n_rows = min(
            specification.rows.total, _MOST_ROWS, _MOST_DESIGN_VALUES // specification.design.n_columns
        )

        def chosen(array: xr.DataArray) -> Any:
            values = array.transpose(specification.dim, *grid.dims).data[:n_rows]
            if not grid.dims:
                return values[:, None]
            return values.vindex[:, *np.unravel_index(index, grid.shape)].T

        arrays = dask.compute(*map(chosen, (part.residuals, part.fitted, part.weights)))
        labels = observation_labels(xr.Dataset(coords=data.observation_coords()), specification.dim, n_rows)
        return cls(fit, solution, dict(data.table.head(n_rows)), labels, *arrays)

    @property
    def rows_note(self) -> str:
        """A sentence for a caption, if rows were left out."""
        n_rows, total = self.labels.size, self.fit.specification.rows.total
        return f" From the first {n_rows:,} of {total:,} rows." if n_rows < total else ""

    def column(self, outcome: int) -> int:
        return int(np.searchsorted(self.solution["index"], outcome))

    def design(self) -> np.ndarray:
        """X, in the rows that are used."""
        x, scale = self.fit.specification.design.build(self.columns, self.labels.size)
        return x.T[scale > 0]

    def outlyingness(self, outcomes: np.ndarray) -> np.ndarray:
        """Each row's root mean square, over these outcomes, of its weighted residual over `sigma`."""
        which = np.searchsorted(self.solution["index"], outcomes)
        weights = self.fit.specification.design.weights
        given = (
            self.weights[:, which]
            if self.fit.specification.robust is None
            else self.columns[weights][:, None]
            if weights
            else 1
        )
        with np.errstate(all="ignore"):
            squares = np.square(self.residuals[:, which] / self.solution["sigma"][which]) * given
            return np.sqrt(np.nansum(squares, axis=1) / np.isfinite(squares).sum(axis=1))

    def curve(self, outcome: int, variable: str, knots: np.ndarray) -> np.ndarray | None:
        """The prediction at each knot of one variable, averaged over the others; None if it is not estimable."""
        design, basis, column = (
            self.fit.specification.design,
            self.fit.specification.basis,
            self.column(outcome),
        )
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


def evenly(values: np.ndarray, most: int = _CURVE_POINTS) -> np.ndarray:
    """At most so many, with the first and the last."""
    return (
        values if len(values) <= most else values[np.linspace(0, len(values) - 1, most).round().astype(int)]
    )


def observation_labels(labelled: xr.Dataset | xr.DataArray, dim: str, n_rows: int) -> np.ndarray:
    """The index, or else another coordinate that holds text, or else row numbers from 1."""
    along = [each for each in labelled.coords.values() if each.dims == (dim,)]
    named = sorted(
        (each for each in along if each.name == dim or each.dtype.kind in "OUT"),
        key=lambda each: each.name != dim,
    )
    return named[0][:n_rows].values if named else np.array([f"row {k + 1}" for k in range(n_rows)], object)


def outcomes_of(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the outcomes that were fitted, and of those among them that can be tested."""
    index, status = map(np.concatenate, zip(*fit.summaries.map("listing outcomes", _statuses), strict=True))
    return np.sort(index), np.sort(index[np.isin(status, TESTABLE)])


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
