"""`Fit.vif`: variance inflation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError
from distglm.kernels.basis import Basis
from distglm.kernels.inflation import inflation
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.model.analyses.results import WALD, attributes, status_of

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def vif(fit: "Fit") -> xr.Dataset:
    """Each term's variance inflation, on each outcome's own rows. No data are read.

    Returns
    -------
    On `term`: `vif`, generalised for a term with `df_num` columns (Fox and Monette 1992); `se_inflation`,
    its 2 * `df_num`-th root, which is comparable between terms; and `status`.
    """
    fit.require("Variance inflation", "weights", "moderated", "varying", *WALD)
    design, basis = fit.specification.design, fit.specification.basis
    if design.formula.terms[0] or len(design.formula.terms) == 1:
        raise DistGLMError("Variance inflation needs a model with an intercept and at least one term.")
    if basis.rank < design.n_columns:
        raise DistGLMError(
            f"Variance inflation is infinite: the design has rank {basis.rank} with {design.n_columns} columns."
        )
    columns = [design.columns_of(term) for term in range(1, len(design.formula.terms))]
    arrays = fit.gather("measuring collinearity", _inflation, basis, columns)
    methods = "Collinearity was measured by each term's generalised variance inflation factor (Fox and Monette 1992)."
    attrs = attributes(fit, "variance inflation", "each term", methods, moderated=False)
    return fit.specification.grid.dataset(arrays, {"term": design.term_names[1:]}, attrs)


def _inflation(solution: Solution, basis: Basis, columns: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    values = inflation(solution.gram_roots, basis.transform, columns)
    status = status_of(solution, np.isfinite(values))
    # It depends on the rows alone, so an outcome that is constant or fits exactly has one too.
    status[np.isfinite(values) & np.isfinite(solution["rss"])[:, None]] = Status.OK
    values[status != Status.OK] = np.nan
    sizes = np.broadcast_to([float(len(each)) for each in columns], values.shape)
    return {"vif": values, "df_num": sizes, "se_inflation": values ** (0.5 / sizes), "status": status}
