"""A variance for each group, at every outcome."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from distglm.engine.passes import Problem
from distglm.engine.reml import fit_reml
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError, listing
from distglm.kernels.contrasts import Contrast, Null
from distglm.kernels.reml_null import welch_james
from distglm.kernels.reml_strata import Groups
from distglm.kernels.solution import Solution
from distglm.model import grouping
from distglm.model.data import ModelData
from distglm.model.error_models import ErrorModel

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_MOST_GROUPS = 100


@dataclass(frozen=True)
class Welch(ErrorModel):
    """Independent errors whose variance differs between groups, estimated by REML at every outcome.

    Without covariates, the tests are Welch's t test and Welch's analysis of variance.

    Parameters
    ----------
    by
        The name of the variable that holds the groups.

    Examples
    --------
    >>> import distglm as dg, pandas as pd
    >>> data = pd.DataFrame({"group": list("aaabbbb"), "y": [1.0, 2, 3, 2, 6, 10, 14]})
    >>> float(dg.fit("y ~ group", data, errors=dg.Welch("group")).test("group").df.round(2))
    3.3
    """

    by: str

    def __post_init__(self) -> None:
        if not isinstance(self.by, str):
            raise DistGLMError(f"Welch takes the name of a variable, not a {type(self.by).__name__}.")

    @property
    def description(self) -> str:
        return f"generalised least squares with a variance for each level of {self.by} (Welch)"

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.by,)

    def estimate(self, data: ModelData, problem: Problem) -> tuple[Summaries, dict[str, xr.DataArray]]:
        rows = problem.held.rows
        used = np.flatnonzero(rows.scale)
        own, found = grouping.ordered_codes(data, self.by, used)
        levels = found.tolist()
        if not 2 <= len(levels) <= _MOST_GROUPS:
            raise DistGLMError(f"Welch needs 2 to {_MOST_GROUPS} groups, but {self.by!r} has {len(levels)}.")
        codes = np.zeros(rows.scale.size, np.intp)
        codes[used] = own
        leverage = np.square(np.linalg.qr(rows.z[:, used].T)[0]).sum(axis=1)
        if (spent := np.flatnonzero(np.bincount(own, 1 - leverage) < 1e-6)).size:
            raise DistGLMError(
                f"The model fits the group {listing([levels[k] for k in spent])} of {self.by!r} exactly, "
                "so its variance can't be estimated. Merge or drop it."
            )
        order = used[np.argsort(own, kind="stable")]
        sizes = xr.DataArray(np.bincount(own), dims="welch_group", attrs={"levels": list(map(str, levels))})
        return fit_reml(problem, Groups(codes, order, False), self.effort), {"group_sizes": sizes}

    def null(self, fit: "Fit", contrast: Contrast) -> Callable[[Solution], Null]:
        return partial(welch_james, contrast=contrast)

    def parameters(self, fit: "Fit") -> xr.Dataset:
        """`variance` on `component`, which names the groups, and `boundary` where one of them is zero."""
        along = {"component": fit.extras["group_sizes"].attrs["levels"]}
        return fit.specification.grid.dataset(fit.gather("variance components", _variances), along)

    def methods(self, fit: "Fit") -> str:
        return (
            f"Each level of {self.by} had its own error variance, estimated at each outcome by restricted maximum "
            "likelihood. t tests used Satterthwaite's degrees of freedom, and F tests the Welch-James approximation."
        )


def _variances(solution: Solution) -> dict[str, np.ndarray]:
    return {
        "variance": solution["components"],
        "boundary": solution["boundary"] > 0,
        "status": solution["status"],
    }
