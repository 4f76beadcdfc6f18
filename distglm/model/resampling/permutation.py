"""Inference by shuffling the observations."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def permute(
    fit: "Fit",
    h: Any,
    n: int = 5000,
    statistic: str = "stat",
    alternative: str = "two-sided",
    seed: int = 0,
    *,
    method: str | None = None,
    shuffle: str | None = None,
    blocks: str | Sequence[str] | None = None,
    exchange: str | Sequence[str] | None = None,
    variance_groups: str | None = None,
    step_down: bool = False,
    pareto: bool = False,
    cluster_threshold: float | None = None,
    mass: str | None = None,
    tfce_e: float | None = None,
    tfce_h: float | None = None,
    connectivity: int | None = None,
    adjacency: Any = None,
    wrap: bool | str | Sequence[str] | None = None,
    extent: str | None = None,
    checkpoint: str | os.PathLike | None = None,
    storage_options: dict[str, Any] | None = None,
) -> xr.Dataset:
    """Test a hypothesis by shuffling, with family-wise p-values. This reads the data again.

    Parameters
    ----------
    h, alternative
        As for `test`.
    n, seed
        The number of shuffles, the observed arrangement included. If there are no more distinct
        arrangements than that, each is used once. Otherwise shuffle k depends on the seed and k alone.
    statistic
        ``"stat"`` (t or F), ``"cluster_size"``, ``"cluster_mass"`` or ``"tfce"``.
    method
        ``"freedman-lane"`` (the default); ``"smith"``, which is faster with many covariates; or ``"wild"``,
        the wild bootstrap, which is the only one for fits with sandwich or clustered errors. Within blocks
        whose means the model lacks, the default is Smith's if those means are tied to the covariates.
    shuffle
        ``"permute"``, ``"flip"`` or ``"both"``. By default signs are flipped if the hypothesis involves a
        mean that permuting would keep, as it usually does with weights, and rows are permuted otherwise.
    blocks
        A variable that groups dependent rows, or nested ones from the outermost in. By default, a fit's
        clusters, or a subject id that is in the model.
    exchange
        For all blocks or for each: ``"within"`` (the default), ``"whole"`` or ``"both"``. Blocks trade
        places only with others of the same structure.
    variance_groups
        A variable within whose levels the variance is constant. Welch's statistic is then shuffled.
    step_down
        Westfall and Young's step-down `p_adj`, in place of the single-step one.
    pareto
        Take the smallest `p_adj` from a generalised Pareto fit to the tail of `null_max`.
    cluster_threshold
        The p-value, under `alternative`, that forms clusters. The default is 0.001.
    mass
        The ``"excess"`` over the threshold (the default) or the ``"sum"``.
    tfce_e, tfce_h
        The powers of extent (0.5 on grids, 1 on meshes) and of height (2).
    connectivity, adjacency, wrap, extent
        6, 18 or 26; a matrix of neighbours, or one for each of some dimensions; the dimensions whose ends
        touch; and ``"area"`` or ``"count"``. The defaults follow from the data's geometry.
    checkpoint
        A file or URL, written as the run goes. The same call resumes from it, and a larger `n` extends it.
    storage_options
        For a checkpoint at a URL, as in `open`.

    Returns
    -------
    The variables of `test`; ``p_perm``, each outcome's own statistic against its own shuffles; ``p_adj``,
    family-wise; and ``null_max`` on the dimension ``shuffle``. A spatial statistic adds a variable of its
    name, and clusters their labels, ``cluster``. Where the statistic shuffled is neither ``stat`` nor ``z``,
    it is ``stat_perm``. The attributes record every choice, and ``methods`` puts them in words.

    Examples
    --------
    >>> import distglm as dg, pandas as pd
    >>> data = pd.DataFrame({"y": [0.4, 1.1, 0.7, 2.0, 1.3]})
    >>> float(dg.fit("y ~ 1", data).permute("Intercept", alternative="greater").p_perm)
    0.03125
    """
    arguments = {name: value for name, value in locals().items() if name != "fit"}
    from distglm.model.resampling.analysis import analyse  # only now, since every command imports Fit
    from distglm.model.resampling.request import Request

    return analyse(fit, Request.of(arguments))
