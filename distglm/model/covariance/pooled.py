"""`dg.ReML`: one covariance shape for all outcomes, estimated from them all."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import sparse

from distglm.engine.passes import Problem
from distglm.engine.pooling import sum_over_panels
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError, unknown
from distglm.kernels.generalised import Score, pooled_score
from distglm.kernels.structure import Shape, Structure
from distglm.model.covariance import components, layout
from distglm.model.covariance.shared import SharedShape, variances

if TYPE_CHECKING:
    from distglm.model.data import ModelData
    from distglm.model.fitted import Fit

_STRUCTURES = {
    "compound": "compound symmetry",
    "unstructured": "an unstructured covariance",
    "serial": "serial correlation",
}
_DECAYS = (0.3, 0.6, 0.85)
_NEGLIGIBLE = 1e-8
_MOST_PARAMETERS = 250
_MAX_PASSES = 100
_LEAST_SHARE = 1e-6  # of a step: less, and it is pressed against the singular matrices
_LAST_STEP = 1e-6  # the root mean square of the relative change in the covariance
_UNIDENTIFIED = 1e-10  # of the curvature that a parameter would have alone
_UNBOUNDED = 1e8  # the standard error of a parameter that has no data


@dataclass(frozen=True, eq=False)
class ReML(SharedShape):
    """One covariance shape for all valid outcomes, and a variance for each, by restricted maximum likelihood.

    Parameters
    ----------
    components
        Your own matrices, in a list or by name, whose weighted sum is the covariance: dense, sparse or
        diagonals, with a row for each observation of the data. They are added to those of `by`.
    groups
        A variable whose levels differ in variance. They share the correlations.
    by
        A variable that names the subjects or runs within which errors are correlated.
    time
        A variable with each row's visit, condition or time.
    structure
        ``"compound"``, the default without `time`: equal correlations. ``"unstructured"``, the default with
        it: a variance for each visit and a covariance for each pair. ``"serial"``: white noise plus
        correlations that decay by 0.3, 0.6 and 0.85 a step.
    whiten
        False keeps the coefficients of ordinary least squares, with the standard errors and the Satterthwaite
        degrees of freedom that the covariance implies.
    """

    components: Any = field(default=None, repr=False)
    _: KW_ONLY
    groups: str | None = None
    by: str | None = None
    time: str | None = None
    structure: str | None = None
    whiten: bool = True
    pooled = True

    def __post_init__(self) -> None:
        layout.check_names("ReML", groups=self.groups, by=self.by, time=self.time)
        layout.check_flag("ReML", "whiten", self.whiten)
        structure = self.structure or ("unstructured" if self.time else "compound" if self.by else None)
        if structure not in (None, *_STRUCTURES):
            raise unknown("structure", str(structure), _STRUCTURES)
        if structure == "unstructured" and not (self.by and self.time):
            raise DistGLMError(
                "An unstructured covariance needs both by (the subjects) and time (the visits)."
            )
        if structure == "compound" and (self.time or not self.by):
            raise DistGLMError("Compound symmetry needs by (the subjects), and takes no time.")
        own = {} if self.components is None else self.components
        if isinstance(own, list | tuple):
            own = {f"component[{k}]": matrix for k, matrix in enumerate(own)}
        if not isinstance(own, Mapping):
            raise DistGLMError(
                "ReML's components must be a list or dict of matrices. Name variables by keyword, as in groups=site."
            )
        if not (own or structure or self.groups):
            raise DistGLMError("ReML needs groups, by, a structure, or components of your own.")
        checked = {str(name): components.given(matrix, f"The matrix {name}") for name, matrix in own.items()}
        object.__setattr__(self, "components", checked)
        object.__setattr__(self, "structure", structure)

    @property
    def description(self) -> str:
        return f"{self._estimator} with a pooled ReML covariance"

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for name in (self.groups, self.by, self.time) if name)

    def dependent_within(self, data: "ModelData") -> list[np.ndarray]:
        own = list(self._given(data, np.arange(data.table.n_obs)).values())
        return ([layout.runs(data, self.by)] if self.structure else []) + (
            [components.linked(own)] if own else []
        )

    def _given(self, data: "ModelData", used: np.ndarray) -> dict[str, sparse.csr_array]:
        return {
            name: components.on_rows(matrix, f"The matrix {name}", data.table.n_obs, used)
            for name, matrix in self.components.items()
        }

    def _ready_made(self, data: "ModelData", used: np.ndarray) -> dict[str, sparse.csr_array]:
        white = {"independent": components.identity(used.size)}
        if self.structure is None:
            return {} if self.components else white
        if self.structure == "serial":
            timeline = layout.timeline(data, used, self.by, self.time)[0]
            return white | {
                f"decay[{rho}]": components.decaying(timeline, rho, _NEGLIGIBLE) for rho in _DECAYS
            }
        subjects = layout.runs(data, self.by)[used]
        if self.time is None:
            return white | {f"shared[{self.by}]": components.together(subjects)}
        visits, labels = layout.levels(data, self.time, used)
        _check_size(len(labels) * (len(labels) + 1) // 2)
        if np.unique(subjects * len(labels) + visits).size < used.size:
            raise DistGLMError(f"A value of {self.time!r} repeats within a level of {self.by!r}.")
        return components.unstructured(subjects, visits, labels)

    def estimate(self, data: "ModelData", problem: Problem) -> tuple[Summaries, dict[str, xr.DataArray]]:
        held = problem.held
        used = np.flatnonzero(held.rows.scale)
        ready, own = self._ready_made(data, used), self._given(data, used)
        if clash := sorted(ready.keys() & own.keys()):
            raise DistGLMError(f"A ready-made component is also named {clash[0]!r}; rename yours.")
        groups, labels = layout.levels(data, self.groups, used) if self.groups else (None, [])
        _check_size(len(ready) + len(own) + len(labels))
        structure = Structure.of(used, [*ready.values(), *own.values()], groups)
        with problem.panels(self.effort) as plan:
            score = partial(
                sum_over_panels, "pooling", plan, held, self.effort, pooled_score, held.basis.noise
            )
            found, shape, last, passes = _maximise(structure, score)
            summaries = self._fit(plan, held, shape, _spread(last, shape, _UNBOUNDED))
        weights, logs = np.split(found, [len(structure.components)])
        attrs = {"n_pooled": last.count, "passes": passes}
        extras = {"weight": xr.DataArray(weights, {"component": [*ready, *own]}, "component", attrs=attrs)}
        if labels:
            ratios = np.exp(2 * np.append(0, logs))
            extras["variance_ratio"] = xr.DataArray(ratios, {"variance_group": labels}, "variance_group")
        return summaries, extras

    def parameters(self, fit: "Fit") -> xr.Dataset:
        own = fit.specification.grid.dataset(fit.gather("variances", variances))
        return own.assign(
            {name: fit.extras[name] for name in ("weight", "variance_ratio") if name in fit.extras}
        )

    def methods(self, fit: "Fit") -> str:
        within = f" within each level of {self.by}" if self.by else ""
        parts = [f"{_STRUCTURES[self.structure]}{within}"] if self.structure else []
        parts += [f"{len(self.components)} given components"] if self.components else []
        parts += [f"a variance for each level of {self.groups}"] if self.groups else []
        return (
            f"The errors were modelled with {' and '.join(parts)}. One covariance shape was estimated by restricted "
            f"maximum likelihood from all valid outcomes ({fit.extras['weight'].attrs['n_pooled']}), each with its "
            f"own variance, and used to {'whiten the model' if self.whiten else 'correct the standard errors'}. "
            "Tests used Satterthwaite's degrees of freedom."
        )

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "components": dict.fromkeys(self.components, components.NOT_SAVED)}


def _check_size(n_parameters: int) -> None:
    if n_parameters > _MOST_PARAMETERS:
        raise DistGLMError(
            f"This covariance has {n_parameters} parameters, and the limit is {_MOST_PARAMETERS}. "
            "Use fewer groups or visits, or a serial structure."
        )


def _spread(score: Score, shape: Shape, unidentified: float) -> np.ndarray:
    """Uncorrelated directions in the parameters, each one standard error long."""
    # Where the design absorbs a component whole, its size in the score is rounding error.
    size = np.maximum(score.size, 1e-6 * score.count * shape.slope_sizes())
    units = 1 / np.sqrt(np.where(size > 0, size, 1))
    curvature, axes = np.linalg.eigh(score.curvature * np.outer(units, units))
    lengths = np.sqrt(2 / np.maximum(curvature, _UNIDENTIFIED))
    return (
        np.where(curvature > _UNIDENTIFIED, lengths, unidentified * np.sqrt(score.count))[:, None]
        * axes.T
        * units
    )


def _start(structure: Structure) -> tuple[np.ndarray, Shape]:
    """The components that are diagonal, or failing that all those with a diagonal, at a like size."""
    sizes = np.array([each.diagonal().mean() for each in structure.components])
    weights = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    diagonal = np.array([not sparse.tril(each, -1).count_nonzero() for each in structure.components])
    for chosen in (weights * diagonal, weights, *np.diag(weights), np.ones_like(weights)):
        point = np.append(chosen, np.zeros(structure.groups.max()))
        if shape := structure.at(point):
            return point, shape
    raise DistGLMError("No simple sum of the components is positive definite. Add the identity to them.")


def _maximise(
    structure: Structure, score_at: Callable[[Shape], Score]
) -> tuple[np.ndarray, Shape, Score, int]:
    """Newton's method on the average information, with one pass over the data for each step."""
    point, shape = _start(structure)
    score, n_weights, share = None, len(structure.components), 1.0
    step = np.zeros_like(point)
    for passes in range(1, _MAX_PASSES + 1):
        while (trial := structure.at(point + share * step)) is None:
            share /= 2
        if share < _LEAST_SHARE:
            break
        new = score_at(trial)
        if not new.count:
            raise DistGLMError("No outcome has residuals from which to estimate the covariance.")
        if score is not None and not new.deviance <= score.deviance + 1e-11 * new.count * shape.order.size:
            share /= 2
            continue
        point, shape, score, share = point + share * step, trial, new, 1.0
        spread = _spread(score, shape, 0.0)
        step = -0.5 * spread.T @ (spread @ score.gradient)
        if -step @ score.gradient < _LAST_STEP**2 * score.count * shape.order.size:
            return _normalised(structure, point, shape, score, passes)
        step /= max(np.abs(step[n_weights:]).max(initial=0), 1)
    raise DistGLMError(
        "The pooled covariance did not converge: its estimate tends to a singular matrix, or the data can't "
        "determine so many parameters. Use a simpler structure, or AR for a time series."
    )


def _normalised(
    structure: Structure, point: np.ndarray, shape: Shape, score: Score, passes: int
) -> tuple[np.ndarray, Shape, Score, int]:
    """With a mean variance of 1, so that an outcome's own variance is its errors' mean variance."""
    units = np.where(np.arange(point.size) < len(structure.components), shape.matrix.diagonal().mean(), 1)
    scaled = structure.at(point / units)
    assert scaled is not None
    curvature = score.curvature * np.outer(units, units)
    return (
        point / units,
        scaled,
        Score(score.count, score.deviance, score.gradient * units, curvature, score.size * units**2),
        passes,
    )
