"""Plots of a whole family of tests: its p-values, its effects and its permutation null."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from scipy import special

from distglm.errors import DistGLMError
from distglm.reporting.canvas import (
    BLUE,
    GREY,
    INK,
    RED,
    THIRD,
    WIDE,
    Figure,
    add_legend,
    distinct_points,
    new_axes,
)
from distglm.reporting.family import Family

_HEIGHT = 2.8


def p_histogram(result: xr.Dataset | Family) -> Figure:
    """Histogram of the uncorrected p-values, which is flat where nothing is going on."""
    family = Family.of(result)
    counts, edges = np.histogram(family["p"][family.tested], 20, (0, 1))
    figure, axes = new_axes(THIRD, _HEIGHT, "uncorrected p", "outcomes")
    axes.bar(edges[:-1], counts, 0.05, align="edge", color=BLUE, edgecolor="white", linewidth=0.5)
    axes.axhline(counts.mean(), color=INK, linestyle="--", linewidth=0.8)
    axes.set_xlim(0, 1)
    return figure


def qq(result: xr.Dataset | Family) -> Figure:
    """Observed against expected -log10 p, with the pointwise 95% band of independent null tests."""
    family = Family.of(result)
    observed = np.sort(family.strength[family.tested])[::-1]
    n = observed.size
    figure, axes = new_axes(
        THIRD, _HEIGHT, *(f"{side} {family.label('mlog10p')}" for side in ("expected", "observed"))
    )
    if n:
        rank = np.unique(np.geomspace(1, n, 2000).round().astype(int)) if n > 2000 else np.arange(1, n + 1)
        expected = -np.log10(rank / (n + 1))
        low, high = (-np.log10(special.betaincinv(rank, n + 1 - rank, tail)) for tail in (0.975, 0.025))
        axes.fill_between(expected, low, high, color=GREY, alpha=0.35, linewidth=0)
        axes.plot([0, expected[0]], [0, expected[0]], color=INK, linestyle="--", linewidth=0.8)
        axes.plot(expected, observed[rank - 1], ".", color=BLUE, markersize=3.5)
    return figure


def volcano(result: xr.Dataset | Family, *, alpha: float | None = None) -> Figure:
    """Each outcome's effect against its -log10 p, coloured where it is significant at `alpha`."""
    family = Family.of(result, alpha)
    figure, axes = new_axes(THIRD, _HEIGHT, "effect", family.label("mlog10p"))
    scatter_by_significance(
        axes, family, family["effect"].astype(float), family.strength, family["effect"] < 0
    )
    axes.locator_params(axis="x", nbins=5)
    return figure


def scatter_by_significance(
    axes: Axes, family: Family, x: np.ndarray, y: np.ndarray, negative: np.ndarray
) -> None:
    found = family.significant
    for among, colour in ((~found, GREY), (found & negative, BLUE), (found & ~negative, RED)):
        shown = distinct_points(x, y, among)
        size = 9 if family.size <= 200 else 3.5
        axes.plot(x[shown], y[shown], ".", color=colour, markersize=size, markeredgewidth=0)


def null(result: xr.Dataset | Family, *, alpha: float | None = None) -> Figure:
    """The permutation null of the maximum, with the observed maximum and the threshold for `alpha`."""
    family = Family.of(result, alpha)
    if "null_max" not in family.result:
        raise DistGLMError("This plot needs a result with 'null_max', such as fit.permute(...) returns.")
    maxima = family.result["null_max"].values.ravel()
    observed, threshold = maxima[0], null_threshold(maxima, family.alpha)  # the first shuffle changes nothing
    figure, axes = new_axes(WIDE, 2.3, f"largest {_null_label(family)} of a shuffle", "shuffles")
    axes.hist(maxima[np.isfinite(maxima)], 100, color=GREY)
    if np.isfinite(threshold):
        label = f"{100 * family.alpha:g}% threshold: {threshold:.4g}"
        axes.axvline(threshold, color=INK, linestyle="--", linewidth=1, label=label)
    axes.axvline(observed, color=RED, linewidth=1.5, label=f"observed: {observed:.4g}")
    add_legend(axes, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    axes.locator_params(axis="y", integer=True)
    return figure


def null_threshold(maxima: np.ndarray, alpha: float) -> float:
    """What a statistic must exceed for at most `alpha` of the maxima to reach it."""
    allowed = int(np.searchsorted(np.arange(1, maxima.size + 1) / maxima.size, alpha, side="right"))
    return float(np.sort(maxima)[::-1][allowed])


def _null_label(family: Family) -> str:
    attrs = family.result.attrs
    name = str(attrs.get("statistic", "stat"))
    if name.startswith("cluster"):
        return name.replace("_", " ")
    name = "TFCE" if name == "tfce" else attrs.get("null_scale", family.label("stat"))
    if "df_num" in family.result or attrs.get("alternative") == "greater":
        return name
    return f"\u2212{name}" if attrs.get("alternative") == "less" else f"|{name}|"
