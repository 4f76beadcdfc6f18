"""Plots of the design."""

import numpy as np

from distglm.errors import DistGLMError
from distglm.model.fitted import Fit
from distglm.reporting.canvas import (
    HALF,
    INK,
    Figure,
    add_colorbar,
    name_ticks,
    new_axes,
)
from distglm.reporting.excerpt import (
    Excerpt,
    evenly,
    outcomes_of,
    require_fit,
)


def design(fit: Fit | Excerpt) -> Figure:
    """The design matrix, with each column scaled from its least value (light) to its greatest (dark)."""
    x, names = _design_of(fit)
    span = np.ptp(x, axis=0)
    scaled = np.where(span > 0, (x - x.min(axis=0)) / np.where(span > 0, span, 1), x != 0)
    figure, axes = new_axes(HALF, 3.9, "", "observation")
    extent = (-0.5, x.shape[1] - 0.5, len(x) + 0.5, 0.5)
    axes.imshow(
        evenly(scaled, 500),
        cmap="Blues",
        vmin=-0.05,
        vmax=1.15,
        aspect="auto",
        interpolation="nearest",
        extent=extent,
    )
    axes.locator_params(axis="y", integer=True)
    name_ticks(axes.xaxis, names, 20, rotation=45, ha="right", rotation_mode="anchor")
    return figure


def correlations(fit: Fit | Excerpt) -> Figure:
    """Pearson's correlations among the columns of the design that vary."""
    x, names = _design_of(fit)
    varies = np.ptp(x, axis=0) > 0
    if varies.sum() < 2:
        raise DistGLMError("The design has fewer than two columns that vary, so it has no correlations.")
    r, names = np.corrcoef(x[:, varies].T), names[varies]
    figure, axes = new_axes(HALF, 3.9)
    add_colorbar(figure, axes.imshow(r, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto"), axes, "correlation")
    name_ticks(axes.xaxis, names, 20, rotation=45, ha="right", rotation_mode="anchor")
    name_ticks(axes.yaxis, names, 20)
    for (row, column), value in np.ndenumerate(r) if len(r) <= 8 else ():
        colour = "white" if abs(value) > 0.6 else INK
        axes.text(
            column, row, f"{round(value, 2) + 0:.2f}", ha="center", va="center", fontsize=7.5, color=colour
        )
    return figure


def _design_of(fit: Fit | Excerpt) -> tuple[np.ndarray, np.ndarray]:
    excerpt = fit if isinstance(fit, Excerpt) else Excerpt.read(require_fit(fit), outcomes_of(fit)[0][:1])
    x, names = excerpt.design()
    if not x.size:
        raise DistGLMError(
            "There is no design to draw: no column is shared by all outcomes, or no early row is used."
        )
    return x, names
