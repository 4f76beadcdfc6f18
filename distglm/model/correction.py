"""`dg.correct`: multiple-comparison corrections over labelled families."""

from collections.abc import Sequence
from typing import Any

import dask.array
import numpy as np
import xarray as xr

from distglm.engine.adjustment import adjust_chunked, adjust_in_memory, block_size
from distglm.errors import DistGLMError, unknown
from distglm.kernels.adjustment import METHODS

_APART = ("term", "statistic")


def check_method(method: str) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise unknown("correction", method, METHODS)


def correct(
    result: xr.Dataset, method: str, over: str | Sequence[str] | None = None, *, alpha: float = 0.05
) -> xr.Dataset:
    """Add `p_adj`, exact over the whole family of tests. NaN does not count as a test.

    Parameters
    ----------
    result
        Any Dataset with `p` and no `p_adj` yet. If `p` is lazy, so is `p_adj`.
    method
        ``"bonferroni"``, ``"holm"``, ``"hochberg"``, ``"fdr"`` (Benjamini-Hochberg), ``"fdr_by"``
        (Benjamini-Yekutieli) or ``"fdr_bky"`` (Benjamini, Krieger and Yekutieli's two stages).
    over
        The dimensions that make up one family. By default, all but `term` and `statistic`.
    alpha
        Only ``"fdr_bky"`` depends on it: compare its `p_adj` with this level and no other.

    Examples
    --------
    >>> correct(xr.Dataset({"p": ("test", [0.01, np.nan, 0.04])}), "fdr").p_adj.values
    array([0.02,  nan, 0.04])
    """
    check_method(method)
    if (
        not isinstance(result, xr.Dataset)
        or "p" not in result.data_vars
        or result["p"].dtype.kind not in "fiu"
    ):
        raise DistGLMError(
            "correct needs a Dataset with a numeric variable 'p', such as fit.test(...) returns."
        )
    if "p_adj" in result:
        raise DistGLMError(
            "The result already has 'p_adj'. To correct it another way, use result.drop_vars('p_adj')."
        )
    if not 0 < alpha < 1:
        raise DistGLMError(f"alpha must lie between 0 and 1; got {alpha}.")
    p = result["p"].variable
    if over is None:
        over = [str(dim) for dim in p.dims if dim not in _APART]
    family = [over] if isinstance(over, str) else list(over)
    for dim in family:
        if dim not in p.dims:
            raise unknown("dimension", dim, p.dims)
    ordered = p.transpose(*(dim for dim in p.dims if dim not in family), ...)
    adjusted = _each_family(ordered.data, p.ndim - len(set(family)), method, alpha)
    attrs = {"correction": method, "correction_over": [str(dim) for dim in family]}
    if method == "fdr_bky":
        attrs["correction_alpha"] = alpha  # type: ignore[assignment]
    return result.assign(p_adj=xr.Variable(ordered.dims, adjusted, attrs).transpose(*p.dims)).assign_attrs(
        attrs
    )


def _each_family(p: Any, n_apart: int, method: str, alpha: float) -> np.ndarray | dask.array.Array:
    """The first `n_apart` axes tell the families apart."""
    lazy, small = isinstance(p, dask.array.Array), np.prod(p.shape[n_apart:]) <= block_size()
    if lazy and small:
        whole = p.rechunk({axis: "auto" if axis < n_apart else -1 for axis in range(p.ndim)})
        return whole.map_blocks(_each_family, n_apart, method, alpha, dtype=float, token="p_adj")
    if n_apart and p.size:
        return np.stack([_each_family(p[k, ...], n_apart - 1, method, alpha) for k in range(len(p))])
    if small or not p.size:
        return adjust_in_memory(p, method, alpha)
    if lazy:
        return adjust_chunked(p, method, alpha)
    chunks = dask.array.core.normalize_chunks("auto", p.shape, limit=block_size() * p.itemsize, dtype=p.dtype)
    return adjust_chunked(dask.array.from_array(p, chunks, name=False), method, alpha).compute(
        scheduler="threads"
    )
