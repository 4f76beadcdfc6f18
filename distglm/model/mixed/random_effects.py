"""Linear mixed models, by exact REML at every outcome."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.engine.passes import Problem
from distglm.engine.reml import fit_reml
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError
from distglm.kernels.contrasts import Contrast, Null
from distglm.kernels.reml_blocks import first_unidentified
from distglm.kernels.reml_null import satterthwaite
from distglm.kernels.reml_strata import Groups
from distglm.kernels.solution import Solution
from distglm.kernels.triangular import unpack_symmetric
from distglm.model.data import ModelData
from distglm.model.error_models import ErrorModel
from distglm.model.grouping import lies_within
from distglm.model.mixed.terms import Structure, Term, build, read_term
from distglm.model.row_filter import RowFilter

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_NESTED_EFFORT = 256


@dataclass(frozen=True)
class RandomEffects(ErrorModel):
    """A formula's random effects. Each of `terms` is the text inside one pair of lme4's parentheses."""

    terms: tuple[str, ...]

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "RandomEffects":
        return cls(tuple(record["terms"]))

    @property
    def _expanded(self) -> list[Term]:
        return [term for text in self.terms for term in read_term(text)]

    @property
    def _text(self) -> str:
        return " + ".join(f"({text})" for text in self.terms)

    @property
    def description(self) -> str:
        return "a linear mixed model (REML)"

    @property
    def effort(self) -> float:
        first, *others = self._expanded
        return _NESTED_EFFORT if others or first.effects.variables else 16

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(name for term in self._expanded for name in (*term.effects.variables, *term.by))
        )

    def dependent_within(self, data: ModelData) -> list[np.ndarray]:
        """Only groupings as fine as the subjects: an effect of site does not model a subject's return."""
        groupings = [term.codes(data) for term in self._expanded]
        if (name := data.variables.subject_id(data.dim)) is None:
            return groupings
        keep = RowFilter(None).select(data.table.read())[1]
        ids = pd.factorize(np.asarray(data.variables[name].values))[0]
        used = (ids >= 0) & (True if keep is None else keep)
        return [codes for codes in groupings if lies_within(codes[used], ids[used])]

    def estimate(self, data: ModelData, problem: Problem) -> tuple[Summaries, dict[str, xr.DataArray]]:
        rows = problem.held.rows
        structure = build(self._expanded, data, rows.scale)
        effects = structure.effects
        q = np.ascontiguousarray(rows.z[:, effects.order])
        culprit = first_unidentified(effects, effects.order.astype(np.uint64), _orthonormal(q))
        if culprit >= 0:
            raise _unidentified(structure, culprit)
        if structure.names == ["Intercept"] and not np.ptp(rows.scale[effects.order]):
            summaries = fit_reml(problem, Groups(effects.codes[0], effects.order, True), self.effort)
        else:
            summaries = fit_reml(problem, effects, _NESTED_EFFORT)
        attrs = {"groups": structure.groups, "names": structure.names, "free": effects.free.ravel().tolist()}
        transform = xr.DataArray(structure.transform, dims=("random_effect", "standardised"), attrs=attrs)
        return summaries, {"random_effects": transform}

    def null(self, fit: "Fit", contrast: Contrast) -> Callable[[Solution], Null]:
        return partial(satterthwaite, contrast=contrast)

    def parameters(self, fit: "Fit") -> xr.Dataset:
        """`variance` on `component`, `icc` on `grouping`, `covariance` and `correlation` on `pair`, and flags."""
        stored, grid = fit.extras["random_effects"], fit.specification.grid
        groups, names = list(stored.attrs["groups"]), list(stored.attrs["names"])
        pairs = [(b, a) for a, b in np.reshape(stored.attrs["free"], (-1, 2)) if a != b]
        levels = list(dict.fromkeys(groups))
        # Rows that share a group also share every group around it.
        shared = np.array([[levels.index(group) >= k for k in range(len(levels))] for group in groups], float)
        first, second = np.array(pairs, np.intp).reshape(-1, 2).T
        arrays = fit.gather("variance components", _components, stored.values, shared, first, second)
        labels = {
            "component": [
                *(f"{group}: {name}" for group, name in zip(groups, names, strict=True)),
                "Residual",
            ],
            "grouping": levels,
            "pair": [f"{groups[a]}: {names[a]}, {names[b]}" for a, b in pairs],
        }
        out = grid.dataset({name: arrays[name] for name in ("boundary", "status")})
        for name, dim in {
            "variance": "component",
            "icc": "grouping",
            "covariance": "pair",
            "correlation": "pair",
        }.items():
            if labels[dim]:
                out[name] = grid.array(name, arrays[name], {dim: labels[dim]})
        return out

    def methods(self, fit: "Fit") -> str:
        return (
            f"A linear mixed model with the random effects {self._text} was fitted to each outcome by restricted "
            "maximum likelihood. Tests used Satterthwaite's degrees of freedom. P-values and intervals also "
            "allowed for the estimated variances' effect on the coefficients, and for singular fits, where that "
            "changed them materially."
        )


def _orthonormal(z: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.linalg.qr(z.T)[0].T)


def _unidentified(structure: Structure, parameter: int) -> DistGLMError:
    a, b = structure.effects.free[parameter]
    names, group = structure.names, structure.groups[a]
    what = f"variance of {names[a]}" if a == b else f"covariance of {names[b]} and {names[a]}"
    return DistGLMError(
        f"The {what} between the groups of {group!r} can't be told from the rest of the model. That happens when "
        "each group has too few rows (a random slope needs more than two times), when the grouping is also a "
        "fixed factor, or when two terms say the same."
    )


def _components(
    solution: Solution, transform: np.ndarray, shared: np.ndarray, first: np.ndarray, second: np.ndarray
) -> dict[str, np.ndarray]:
    standardised = unpack_symmetric(solution["components"])
    covariance = transform @ standardised @ transform.T
    # Each standardised variance is what its effect adds to the variance of a row, on average over the rows.
    added, variances = np.einsum("jaa->ja", standardised), np.einsum("jaa->ja", covariance)
    residual = np.where(np.isnan(added[:, 0]), np.nan, solution["sigma"] ** 2)
    with np.errstate(all="ignore"):
        correlation = covariance[:, first, second] / np.sqrt(variances[:, first] * variances[:, second])
    return {
        "variance": np.column_stack([variances, residual]),
        "icc": added @ shared / (added.sum(axis=1) + residual)[:, None],
        "covariance": covariance[:, first, second],
        "correlation": np.clip(correlation, -1, 1),
        "boundary": solution["boundary"] > 0,
        "status": solution["status"],
    }
