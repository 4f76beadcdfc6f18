"""`Fit.rft`: peak and cluster inference by random field theory."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from distglm.engine.summaries import on_grid
from distglm.errors import DistGLMError, DistGLMWarning
from distglm.kernels import euler
from distglm.kernels.clusters import label_clusters
from distglm.kernels.peaks import find_peaks
from distglm.model.correction import correct
from distglm.model.fields.adjacency import neighbours_of
from distglm.model.fields.clusters import FORMING_P, signs_of
from distglm.model.fields.smoothness import SUPPORTED, Measurement, measure
from distglm.model.fields.spaces import SMALLEST_FWHM, Mesh

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_ADDED_NAMES = {"cluster", "cluster_resels", "p_cluster", "p_cluster_fdr", "p_peak_fdr"}
_TOUCHING = {
    4: "a side",
    8: "a side or a corner",
    6: "a face",
    18: "a face or an edge",
    26: "a face, an edge or a corner",
}


def rft(
    fit: "Fit",
    h: Any,
    alternative: str = "two-sided",
    *,
    cluster_threshold: float = FORMING_P,
    mask: str | xr.DataArray | None = None,
    connectivity: int | None = None,
    level: float = 0.95,
) -> xr.Dataset:
    """Test a hypothesis, and correct peaks and clusters by random field theory.

    It assumes that the errors are a smooth Gaussian field. Cluster p-values also assume a Gaussian
    autocorrelation, which real images often lack; `Fit.permute` assumes neither.

    Parameters
    ----------
    h, alternative, level
        As for `Fit.test`.
    cluster_threshold
        Clusters are formed where the test's own p, one- or two-sided, is below this.
    mask
        Correct for this region alone: a variable's name or a boolean DataArray. The smoothness still comes
        from all outcomes.
    connectivity
        On a grid, 6 (the default), 18 or 26.

    Returns
    -------
    xarray.Dataset
        As from `Fit.test`, plus `p_adj` (family-wise, by height; never above Bonferroni's), `cluster` (0 for
        none), `cluster_resels`, `p_cluster` (family-wise, by extent), `p_cluster_fdr` and, at the peaks,
        `p_peak_fdr`. These are NaN outside the search region.
    """
    fit.require("rft", *SUPPORTED)
    check_threshold(cluster_threshold)
    grid, result = fit.specification.grid, fit.test(h, alternative, level)
    grid.require_free(_ADDED_NAMES)
    maps = {name: result[name].values.reshape(-1) for name in ("p", "mlog10p", "stat", "df")}
    searched = np.isfinite(maps["p"]) & _region(fit, mask)
    inside = np.flatnonzero(searched)
    if not inside.size:
        raise DistGLMError("No outcome in the search region could be tested.")
    graph = neighbours_of(grid.labels, grid.dims, grid.shape, inside, connectivity)
    measured = measure(fit)
    noise, statistic = measured.regions(searched[measured.inside])
    # Tunnels and gaps make counts negative, but they don't lower the chance of a high peak.
    peak_resels, resels = np.maximum(statistic.resels, 0), np.maximum(noise.resels, 0)
    peak_resels[0], resels[0] = max(peak_resels[0], 1), max(resels[0], 1)

    p, heights, stat, df = (values[inside] for values in maps.values())
    df_num = float(result["df_num"].max()) if "df_num" in result else 1.0
    field = euler.Field(df_num, float(np.median(df)), alternative != "two-sided")
    labels = label_clusters(
        np.where(p < cluster_threshold, signs_of(result, stat) * heights, 0), graph, 0, True
    )[0]
    on_mesh = isinstance(measured.space, Mesh)
    extents = np.bincount(labels, noise.node_resels)[1:]
    # k cells span k - 1 steps. Counting them all made 7% of rough null planes significant.
    rounding = 0 if on_mesh else noise.node_resels[0]
    uncorrected, family_wise = field.cluster_p(extents - rounding, cluster_threshold, resels, on_mesh)
    if unfit := _why_no_cluster_p(measured, field, resels):
        warnings.warn(
            f"Cluster p-values are NaN, since {unfit}. Use permute for clusters.", DistGLMWarning, 2
        )
    elif cluster_threshold > FORMING_P * (1 if field.one_sided or "df_num" in result else 2):
        message = "Random-field cluster p-values are liberal at thresholds above p = .001. Use permute."
        warnings.warn(message, DistGLMWarning, 2)

    def by_cluster(values: np.ndarray) -> np.ndarray:
        return np.full(inside.size, np.nan) if unfit else np.append(1.0, values)[labels]

    arrays = {
        "p_adj": euler.peak_p(p, df_num, df, field.one_sided, peak_resels),
        "cluster": labels,
        "cluster_resels": np.append(0.0, extents)[labels],
        "p_cluster": by_cluster(family_wise),
        "p_cluster_fdr": by_cluster(
            _fdr(uncorrected, 0 if unfit else field.expected(cluster_threshold, resels)[0])
        ),
        "p_peak_fdr": _peak_fdr(p, find_peaks(heights, labels, graph), field, cluster_threshold, peak_resels),
    }
    attrs = {
        "correction": "rft",
        "correction_over": list(grid.dims),
        "cluster_threshold": float(cluster_threshold),
        **({} if graph.is_mesh else {"connectivity": int(connectivity or 6)}),
        "fwhm": [float(width) for width in measured.fwhm if np.isfinite(width)],
        "fwhm_units": measured.space.units,
        "resels": noise.resels.tolist(),
        "peak_resels": statistic.resels.tolist(),
        "n_searched": inside.size,
    }
    attrs["methods"] = _methods(attrs, on_mesh, mask is not None, np.ptp(df.clip(max=1e10)) > 0, unfit)
    spread = grid.dataset(on_grid(grid.size, [(inside, arrays)]))
    return result.assign({name: spread[name].variable for name in arrays}).assign_attrs(attrs)


def check_threshold(threshold: float) -> None:
    if not 0 < threshold <= euler.LARGEST_P:
        raise DistGLMError(
            f"cluster_threshold is a p-value, above 0 and at most {euler.LARGEST_P}; got {threshold}."
        )


def _region(fit: "Fit", mask: str | xr.DataArray | None) -> np.ndarray | bool:
    if mask is None:
        return True
    if isinstance(mask, str):
        variables = fit.inputs()[0].variables
        variables[mask]  # refuses an unknown name
        mask = variables.dataset[mask]
    return fit.specification.grid.mask(mask).reshape(-1)


def _why_no_cluster_p(measured: Measurement, field: euler.Field, resels: np.ndarray) -> str:
    if (width := measured.fwhm_in_cells) < SMALLEST_FWHM:
        return f"the errors are too rough (a FWHM of {width:.2g} cells, under {SMALLEST_FWHM})"
    if field.df < euler.dimensions(resels) + 1:
        return f"the test has only {field.df:.2g} degrees of freedom"
    return ""


def _fdr(p: np.ndarray, expected: float = 0) -> np.ndarray:
    """Over at least the `expected` number of tests, since the smallest clusters fall between the cells."""
    if not p.size:
        return p
    adjusted = correct(xr.Dataset({"p": ("test", p)}), "fdr")["p_adj"].values
    return np.minimum(adjusted * max(expected / p.size, 1), 1)


def _peak_fdr(
    p: np.ndarray, peaks: np.ndarray, field: euler.Field, threshold: float, resels: np.ndarray
) -> np.ndarray:
    """From the share of the peaks above the threshold that are expected to be as high (Chumbley et al. 2010)."""
    out = np.full(p.size, np.nan)
    with np.errstate(invalid="ignore"):
        shares = field.expected(p[peaks], resels) / field.expected(threshold, resels)
    out[peaks] = _fdr(np.minimum(shares, 1))
    return out


def _methods(attrs: dict[str, Any], on_mesh: bool, masked: bool, df_differ: bool, unfit: str) -> str:
    widths = " by ".join(f"{width:.3g}" for width in attrs["fwhm"])
    resels = attrs["resels"][euler.dimensions(np.array(attrs["resels"]))]
    touching = _TOUCHING.get(attrs.get("connectivity", 0), "an edge of the mesh")
    extent = (
        "their extent in resels, measured locally" if on_mesh else "their extent, assuming uniform smoothness"
    )
    sentences = [
        f"Family-wise error was controlled by random field theory over {'a search mask of ' if masked else ''}"
        f"{attrs['n_searched']:,} outcomes ({resels:.4g} resels).",
        f"The smoothness of the errors, estimated from the residuals, was {widths} {attrs['fwhm_units']} FWHM.",
        "Each peak's corrected p-value is the smaller of the random-field and Bonferroni values.",
        "Where degrees of freedom differed, outcomes were compared by their uncorrected p-values."
        * bool(df_differ),
        f"Clusters were formed at an uncorrected p < {attrs['cluster_threshold']:g}, "
        f"among outcomes that share {touching}, "
        + (f"but were not tested, since {unfit}." if unfit else f"and tested by {extent}."),
        "Topological false discovery rates are Benjamini and Hochberg's, over the peaks"
        + ("." if unfit else " and over the clusters."),
    ]
    return " ".join(filter(None, sentences))
