"""`Fit.means` and `Fit.pairwise`: estimated marginal means, and their differences."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError, listing, unknown
from distglm.kernels import distributions, pairs
from distglm.kernels.contrasts import Contrast, Null
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.model import inference
from distglm.model.analyses.reference_grid import ReferenceGrid
from distglm.model.analyses.results import WALD, attributes, check_level, status_of
from distglm.model.design import Design

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

Names = str | Sequence[str] | None

_ADJUSTED = {
    "tukey": ("Tukey-Kramer", "adjusted for all pairs by the Tukey-Kramer method"),
    "bonferroni": ("Bonferroni", "adjusted for all pairs by Bonferroni's method"),
    "scheffe": ("Scheffe", "adjusted for all contrasts by Scheffe's method"),
    "none": ("pairwise t", "not adjusted for the number of pairs"),
}


def means(
    fit: "Fit", *factors: str, by: Names = None, at: Mapping[str, Any] | None = None, level: float = 0.95
) -> xr.Dataset:
    """Estimated marginal means, with the other factors averaged equally. No data are read.

    Parameters
    ----------
    factors, by
        Each becomes a dimension of the result, those in `by` first.
    at
        Values of covariates, which are otherwise held at their means over the rows used; or the levels
        of a factor to keep. A covariate with several values becomes a dimension too.
    level
        Of the confidence intervals, each taken alone.

    Returns
    -------
    ``estimate se ci_low ci_high df status``. A mean that needs an empty cell is NaN.
    """
    fit.require("Estimating marginal means", "weights", "moderated", "varying", *WALD)
    check_level(level)
    grid = ReferenceGrid.of(fit.specification.design, [*_listed(by), *_listed(*factors)], at)
    weights = grid.weights.reshape(-1, grid.weights.shape[-1])
    arrays = fit.gather("estimating means", _means, _Estimates(fit, weights, "marginal means"), level)
    what = f"by {', '.join(grid.axes)}" if grid.axes else "overall"
    methods = f"Marginal means were estimated {what}{grid.description}."
    return _labelled(
        fit, arrays, grid.axes, attributes(fit, "marginal means", what, methods) | {"level": level}
    )


def pairwise(
    fit: "Fit",
    factor: str | Sequence[str],
    *,
    by: Names = None,
    at: Mapping[str, Any] | None = None,
    adjust: str = "tukey",
    level: float = 0.95,
) -> xr.Dataset:
    """Compare all pairs of a factor's marginal means, the later level minus the earlier. No data are read.

    Parameters
    ----------
    factor
        A factor, or several for their cells.
    by
        Compare within each level of these factors, each a family of its own.
    at
        As for `means`.
    adjust
        How `p` and the intervals allow for one outcome's pairs: ``"tukey"`` (Tukey-Kramer),
        ``"bonferroni"``, ``"scheffe"`` or ``"none"``. An outcome's family has only the levels it can compare.

    Returns
    -------
    ``effect se ci_low ci_high stat df p mlog10p z p_unadjusted status`` on `pair`.

    Notes
    -----
    ``dg.correct(result, "bonferroni", over=<the outcomes' dimensions>)`` holds the family-wise error over
    all pairs and outcomes. For a false discovery rate over both, correct the result of ``adjust="none"``.
    Correcting adjusted p over the pairs again is valid, but conservative.
    """
    fit.require("Comparing pairs", "weights", "moderated", "varying", "absorbed", *WALD)
    check_level(level)
    axes, weights, n_means, grid = plan_pairs(fit.specification.design, factor, by, at, adjust)
    estimates = _Estimates(fit, weights, "differences")
    arrays = fit.gather("comparing pairs", _pairs, estimates, n_means, adjust, level)
    test, adjusted = _ADJUSTED[adjust]
    within = [name for name in axes if name != "pair"]
    what = f"pairs of {':'.join(name for name in grid.axes if name not in within)}"
    what += f" within each {', '.join(within)}" if within else ""
    methods = (
        f"Marginal means were compared for all {what}{grid.description}. "
        f"Each outcome's p-values and confidence intervals were {adjusted}."
    )
    return _labelled(
        fit, arrays, axes, attributes(fit, test, what, methods) | {"adjust": adjust, "level": level}
    )


def plan_pairs(
    design: Design, factor: Names, by: Names, at: Mapping[str, Any] | None, adjust: str
) -> tuple[dict[str, list], np.ndarray, int, ReferenceGrid]:
    """The result's axes, the weights of each difference, the number of means in a family, and their grid."""
    if not isinstance(adjust, str) or adjust not in _ADJUSTED:
        raise unknown("adjustment", adjust, _ADJUSTED)
    factors = _listed(factor)
    grid = ReferenceGrid.of(design, [*factors, *_listed(by)], at, compared=factors)
    names = list(grid.axes)
    cells = [
        ":".join(map(_text, cell))
        for cell in itertools.product(*(grid.axes[n] for n in names[: len(factors)]))
    ]
    if len(cells) < 2:
        raise DistGLMError(f"Comparing pairs needs at least 2 levels; got {listing(cells)}.")
    earlier, later = np.triu_indices(len(cells), 1)
    if len(later) * grid.weights.size / len(cells) > 2**27:
        raise DistGLMError(f"{len(cells)} levels make too many pairs ({len(later)}). Choose some with at.")
    rows = grid.weights.reshape(len(cells), -1, design.n_columns).swapaxes(0, 1)
    weights = rows[:, later] - rows[:, earlier]
    weights[np.abs(weights) < 1e-13 * np.abs(rows[:, later])] = 0.0
    axes = {name: grid.axes[name] for name in names[len(factors) :]}
    axes["pair"] = [f"{cells[b]} - {cells[a]}" for a, b in zip(earlier, later, strict=True)]
    return axes, weights.reshape(-1, design.n_columns), len(cells), grid


def _text(value: Any) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _listed(*names: Any) -> list[str]:
    groups = [name if isinstance(name, list | tuple) else [name] for name in names if name is not None]
    return [name for group in groups for name in group]


class _Estimates:
    """Rows of weights, of which some may not be estimable, each with its own null distribution if it needs one."""

    def __init__(self, fit: "Fit", weights: np.ndarray, what: str) -> None:
        basis = fit.specification.basis
        self.estimable = basis.estimable(weights) & weights.any(axis=1)
        if not self.estimable.any():
            raise DistGLMError(
                f"None of these {what} is estimable: each needs an empty cell, or is fixed by the model. "
                "Choose levels with at or by, or drop an interaction."
            )
        self.contrast = Contrast.of(basis, weights)
        self.nulls: dict[int, Callable[[Solution], Null]] = {
            k: inference.null_of(fit, Contrast.of(basis, weights[k : k + 1]))
            for k in (np.flatnonzero(self.estimable).tolist() if fit.features & WALD else ())
        }

    def of(self, solution: Solution) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[int, Null]]:
        """Estimates, standard errors, statuses, and the null distributions that are not t on the fit's df."""
        known = self.estimable & ~self.contrast.undetermined(solution)
        with np.errstate(all="ignore"):
            nulls = {k: null_of(solution) for k, null_of in self.nulls.items()}
        for k, null in nulls.items():
            known[:, k] &= ~np.isnan(null.df)
        status = status_of(solution, known)
        effect, se = self.contrast.effects(solution), self.contrast.standard_errors(solution)
        effect[status != Status.OK] = se[status != Status.OK] = np.nan
        return effect, se, status, nulls


def _means(solution: Solution, estimates: _Estimates, level: float) -> dict[str, np.ndarray]:
    effect, se, status, nulls = estimates.of(solution)
    df = np.repeat(solution["df"][:, None], effect.shape[1], axis=1)
    margin = se * distributions.t_quantile(1 - level, solution["df"])[:, None]
    for k, null in nulls.items():
        df[:, k], margin[:, k] = null.df, se[:, k] * null.critical(1 - level)
    return {
        "estimate": effect,
        "se": se,
        "ci_low": effect - margin,
        "ci_high": effect + margin,
        "df": df,
        "status": status,
    }


def _pairs(
    solution: Solution, estimates: _Estimates, n_means: int, adjust: str, level: float
) -> dict[str, np.ndarray]:
    effect, se, status, nulls = estimates.of(solution)
    stat, n_pairs = effect / se, math.comb(n_means, 2)
    df = np.repeat(solution["df"][:, None], effect.shape[1], axis=1)
    log_t, log_p, critical = (np.full(stat.shape, np.nan) for _ in range(3))
    for start in range(0, stat.shape[1], n_pairs):
        part = slice(start, start + n_pairs)
        family = pairs.Family.of(adjust, n_means, status[:, part] == Status.OK)
        if not nulls:
            log_t[:, part], log_p[:, part] = family.log_p(stat[:, part], solution["df"])
            critical[:, part] = family.critical(1 - level, solution["df"])[:, None]
        for k in nulls.keys() & range(part.start, part.stop):
            df[:, k] = nulls[k].df
            log_t[:, k], log_p[:, k], critical[:, k] = family.under(nulls[k], stat[:, k], 1 - level)
    return {
        "effect": effect,
        "se": se,
        "ci_low": effect - critical * se,
        "ci_high": effect + critical * se,
        "stat": stat,
        "df": df,
        **distributions.signed_results(stat, log_p, "two-sided"),
        "p_unadjusted": np.exp(log_t),
        "status": status,
    }


def _labelled(
    fit: "Fit", arrays: Mapping[str, np.ndarray], axes: Mapping[str, list], attrs: Mapping[str, Any]
) -> xr.Dataset:
    grid, shape = fit.specification.grid, tuple(map(len, axes.values()))
    if clash := set(axes) & {*arrays, *grid.dims, *grid.labels.coords}:
        raise DistGLMError(
            f"The result already has something named {listing(clash)}, so rename that predictor."
        )
    result = grid.dataset({name: each.reshape(-1, *shape) for name, each in arrays.items()}, axes, attrs)
    return result.assign_coords({name: _coordinate(labels) for name, labels in axes.items()})


def _coordinate(labels: list) -> np.ndarray:
    text = any(isinstance(label, str) for label in labels)
    return np.array([str(label) for label in labels], object) if text else np.array(labels)
