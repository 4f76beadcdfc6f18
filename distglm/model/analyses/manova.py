"""`Fit.manova`: multivariate tests over one of the outcome's dimensions."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.engine.design_rows import HeldDesign
from distglm.engine.outcome_maps import Bundled, map_panels, map_split_rows
from distglm.engine.passes import Problem
from distglm.errors import DistGLMError, listing, unknown
from distglm.kernels import multivariate
from distglm.kernels.basis import Basis
from distglm.kernels.contrasts import Contrast
from distglm.kernels.sequential import Steps
from distglm.model.analyses import anova
from distglm.model.design import Design
from distglm.model.grid import Grid
from distglm.model.hypothesis import find_term, independent_rows, resolve

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_TRANSFORMS = {
    "differences": lambda size: np.diff(np.eye(size), axis=0),
    "mean": lambda size: np.full((1, size), 1 / size),
}
ROY = (
    "Roy's F is an upper bound, so its p is a lower bound (too small) unless the hypothesis has one degree "
    "of freedom or there is one response."
)


def manova(
    fit: "Fit",
    h: Any = None,
    over: str | None = None,
    *,
    transform: Any = None,
    type: int | str | None = None,
) -> xr.Dataset:
    """Test the responses along one dimension jointly, at every position on the others. It reads the data.

    A row that lacks any response at a position is dropped there.

    Parameters
    ----------
    h
        As for `Fit.test`; a value on the right of an equation holds for each transformed response. By
        default, every term.
    over
        The dimension of the responses. It may be left out for ``y1 + y2 ~ x``, or if there is no other.
    transform
        M in YM = XB + E: a matrix with a row for each response (matched by label if it has labels),
        ``"differences"`` of successive responses, or their ``"mean"``.
    type
        1, 2 or 3, as for `Fit.anova`, with `h` a term or left out. Without `h` the default is 2.

    Returns
    -------
    ``value stat df_num df p mlog10p z`` on `statistic` (``pillai``, ``wilks``, ``hotelling``, ``roy``), with
    `n` and `status`; without `h`, also on `term`. `stat` is an F approximation. Roy's is an upper bound, so
    its p is too small unless `h` has one degree of freedom or there is one response.
    """
    fit.require("MANOVA", "weights")
    specification = fit.specification
    basis, grid = specification.basis, specification.grid
    hypotheses, text, terms = hypotheses_of(h, type, specification.design, basis)
    over = _responses_dim(over, grid)
    axis = grid.dims.index(over)
    matrix = _transform(transform, grid, over, specification.rows.used - basis.rank)
    _, problem = fit.inputs()
    mask = None if problem.mask is None else np.asarray(problem.mask.all(axis=axis))
    if mask is not None and not mask.any():
        raise DistGLMError(f"The mask leaves no outcome with all its responses along {over!r}.")
    source, design = Bundled.along(problem.source, axis + 1), problem.design
    request = multivariate.Request(matrix, hypotheses, basis.noise)
    if isinstance(design, HeldDesign):
        arrays = map_panels("multivariate tests", source, mask, multivariate.test_panel, design.rows, request)
    else:
        steps = multivariate.factor, multivariate.merge, multivariate.test_factors
        arrays = map_split_rows("multivariate tests", Problem(source, mask, design), steps, request)
    along: dict[str, Any] = {"statistic": multivariate.STATISTICS}
    if h is None:
        along = {"term": terms, **along}
    else:
        arrays = {name: values if name == "n" else values[:, 0] for name, values in arrays.items()}
    responses = f"the {matrix.shape[1]} responses along {over}"
    attrs = {
        "test": "MANOVA",
        "hypothesis": text,
        "formula": fit.formula,
        "estimator": specification.estimator,
        "over": over,
        "note": ROY,
        "methods": f"The multivariate linear model {fit.formula} was fitted to {responses}, using the "
        f"observations that had them all, and {text} was tested"
        + ("" if transform is None else f" on {len(matrix)} linear combinations of them")
        + " by Pillai's trace, Wilks' lambda, the Hotelling-Lawley trace and Roy's largest root, with their F "
        f"approximations. {ROY}",
    }
    if transform is not None:
        attrs["transform"] = matrix.T.tolist()
    return grid.without(over).dataset(arrays, along, attrs)


def hypotheses_of(
    h: Any, type: int | str | None, design: Design, basis: Basis
) -> tuple[Contrast | list[Steps], str, list[str]]:
    """What to test, its description, and the terms' names if it goes by type."""
    if h is not None and type is None:
        hypothesis = resolve(h, design, basis)
        return Contrast.of(basis, hypothesis.weights, hypothesis.target), hypothesis.text, []
    number, terms = anova.check_request(design, 2 if type is None else type)
    if h is not None:
        if not isinstance(h, str) or (term := find_term(h.strip(), design)) is None or term not in terms:
            raise unknown("term for a test by type", h, [design.term_names[k] for k in terms])
        terms = [term]
    steps = [anova.steps_of(design, basis, number, term) for term in terms]
    return steps, f"{h or 'each term'} (Type {'I' * number})", [design.term_names[k] for k in terms]


def _responses_dim(over: str | None, grid: Grid) -> str:
    if not grid.dims:
        raise DistGLMError("MANOVA needs several responses, such as 'y1 + y2 ~ x', but this fit has one.")
    if over is None and "outcome" not in grid.dims and len(grid.dims) > 1:
        raise DistGLMError(f"Say which of {listing(grid.dims)} holds the responses, with over= (--over).")
    if over is None:
        return "outcome" if "outcome" in grid.dims else grid.dims[0]
    if over not in grid.dims:
        raise unknown("outcome dimension", over, grid.dims)
    return over


def _transform(transform: Any, grid: Grid, over: str, df: int) -> np.ndarray:
    """M', with a column for each response."""
    size = grid.sizes[over]
    if isinstance(transform, str):
        if transform not in _TRANSFORMS:
            raise unknown("transform", transform, _TRANSFORMS)
        count = {"differences": size - 1, "mean": 1}[transform]
    elif transform is not None:
        matrix = _given_matrix(transform, grid.labels.indexes.get(over), over, size)
        count = len(matrix)
    else:
        count = size
    if not 0 < count <= df:
        raise DistGLMError(
            f"MANOVA needs from 1 to {df} responses, the residual degrees of freedom, but has {count} along "
            f"{over!r}. Choose another dimension, or a transform to fewer."
        )
    if transform is None or isinstance(transform, str):
        return _TRANSFORMS[transform](size) if transform else np.eye(size)
    return matrix


def _given_matrix(transform: Any, labels: pd.Index | None, over: str, size: int) -> np.ndarray:
    if isinstance(transform, xr.DataArray) and over in transform.dims and transform.ndim <= 2:
        ordered = transform.transpose(over, ...)
        transform = ordered.to_pandas() if over in transform.indexes else ordered.values
    if isinstance(transform, pd.DataFrame | pd.Series) and labels is not None:
        given, own = transform.index.map(str), labels.map(str)
        if given.is_unique and len(given) == size and own.is_unique and own.isin(given).all():
            transform = transform.iloc[given.get_indexer(own)]
        elif not isinstance(transform.index, pd.RangeIndex):
            raise DistGLMError(
                f"The transform's rows are labelled {listing(given)}, but the responses are {listing(own)}."
            )
    try:
        matrix = np.atleast_2d(np.asarray(transform, float).T)
    except (TypeError, ValueError):
        raise DistGLMError(f"The transform must be a matrix of numbers, or {listing(_TRANSFORMS)}.") from None
    if matrix.ndim != 2 or matrix.shape[1] != size or not matrix.size:
        raise DistGLMError(
            f"The transform needs {size} rows, one for each response along {over!r}; got the shape {matrix.T.shape}."
        )
    if not (np.isfinite(matrix).all() and matrix.any()) or len(independent_rows(matrix)) < len(matrix):
        raise DistGLMError("The transform's columns must be finite and linearly independent.")
    return np.ascontiguousarray(matrix)
