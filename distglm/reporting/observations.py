"""Plots of the observations: the design, one outcome's fit, and which observations stand out."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from scipy import special

from distglm.errors import DistGLMError, unknown
from distglm.model.fitted import Fit
from distglm.reporting.canvas import (
    BLUE,
    GREY,
    HALF,
    INK,
    RED,
    WIDE,
    Figure,
    add_colorbar,
    distinct_points,
    literal,
    name_ticks,
    new_axes,
    new_figure,
    styled,
)
from distglm.reporting.excerpt import (
    Excerpt,
    evenly,
    observation_labels,
    outcomes_of,
    part_of,
    sample_outcomes,
)
from distglm.reporting.family import Family

_WEIGHTS = LinearSegmentedColormap.from_list("weight", ["#ffffff", BLUE])
_NAMED = 12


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
    name_ticks(
        axes.xaxis,
        names,
        20,
        rotation=45,
        ha="right",
        rotation_mode="anchor",
    )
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
    excerpt = fit if isinstance(fit, Excerpt) else Excerpt.read(_checked(fit), outcomes_of(fit)[0][:1])
    x, names = excerpt.design()
    if not x.size:
        raise DistGLMError(
            "There is no design to draw: no column is shared by all outcomes, or no early row is used."
        )
    return x, names


def _checked(fit: Any) -> Fit:
    if not isinstance(fit, Fit):
        raise DistGLMError(f"This plot needs a Fit, not a {type(fit).__name__}.")
    return fit


def outcome(
    fit: Fit, at: xr.Dataset | Mapping[str, Any] | None = None, *, against: str | None = None
) -> Figure:
    """One outcome's observations and fit, with the points shaded by their weight in a robust fit.

    Parameters
    ----------
    at
        A result, for its strongest outcome, or labels such as ``{"gene": "TP53"}``. A fit of one outcome
        needs none.
    against
        The variable along the horizontal axis: by default the one that was tested, or the only one. The line
        is the prediction averaged over the other variables, and the points are that plus the residuals.
        Without such a variable, the plot is of observed against fitted values.
    """
    grid, variables = _checked(fit).specification.grid, fit.specification.design.formula.variables
    if against is not None and against not in variables:
        raise unknown("predictor", against, variables)
    if isinstance(at, xr.Dataset):
        family = Family.of(at)
        index, against = (
            position_in(fit, family, family.peak),
            against or tested_variable(fit, family.result),
        )
    elif at is None and grid.size > 1:
        raise DistGLMError(
            "The fit has many outcomes. Choose one by its labels, or pass a result for its strongest."
        )
    else:
        index = _position(fit, at or {})
    return draw_outcome(Excerpt.read(fit, [index]), index, against)


def position_in(fit: Fit, family: Family, index: int) -> int:
    """A result may be a selection or a transposition of the fit's outcomes, so go by its labels."""
    grid, result = fit.specification.grid, family.result
    cell = dict(zip(family.dims, np.unravel_index(index, family.shape), strict=True))
    if all(dim in cell and result[dim].variable.equals(fit.status[dim].variable) for dim in grid.dims):
        return int(np.ravel_multi_index([cell[dim] for dim in grid.dims], grid.shape)) if grid.dims else 0
    labels = result.isel(cell).coords
    return _position(fit, {dim: labels[dim].values[()] for dim in grid.dims if dim in labels})


def _position(fit: Fit, labels: Mapping[str, Any]) -> int:
    grid = fit.specification.grid
    try:
        found = grid.array("position", np.arange(grid.size)).sel(labels)
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise DistGLMError(
            f"The fit has no outcome at {dict(labels)}; its dimensions are {grid.dims}."
        ) from error
    if found.size != 1:
        raise DistGLMError(
            f"{dict(labels)} must pick one outcome along {grid.dims}, but it picks {found.size}."
        )
    return int(found.item())


def tested_variable(fit: Fit, result: xr.Dataset) -> str | None:
    """The one variable that a result is about, if there is one."""
    model = fit.specification.design
    name = (
        str(result["term"].values)
        if "term" in result.coords
        else result.attrs.get("factor", result.attrs.get("hypothesis"))
    )
    weights = np.atleast_2d(result.attrs.get("contrast", []))
    if name in model.formula.predictors:
        predictors = [name]
    elif weights.shape[1] == model.n_columns:
        predictors = [
            name for product, span in model.spans.items() if weights[:, span].any() for name, _ in product
        ]
    else:
        return None
    variables = {
        variable for name in predictors for variable in model.formula.predictors[name].expression.variables
    }
    return variables.pop() if len(variables) == 1 else None


def draw_outcome(excerpt: Excerpt, index: int, against: str | None) -> Figure:
    specification, column = excerpt.fit.specification, excerpt.column(index)
    formula, used = specification.design.formula, np.isfinite(excerpt.residuals[:, column])
    if not used.any():
        raise DistGLMError("That outcome has no fitted values to plot.")
    residuals, fitted = excerpt.residuals[used, column], excerpt.fitted[used, column]
    name = next(iter(formula.outcomes)) if len(formula.outcomes) == 1 else "outcome"
    if against is None and len(formula.variables) == 1:
        against = formula.variables[0]
    figure, axes = new_axes(HALF, 3.3)
    if against and not formula.varying and (along := _draw_curve(axes, excerpt, index, against, used)):
        x, fitted = along
        styled(
            axes,
            against,
            name + (", adjusted" if len(formula.variables) > 1 or "absorbed" in excerpt.fit.features else ""),
        )
    elif np.ptp(fitted) > 1e-9 * np.abs(fitted).max():
        x = fitted
        axes.plot(*[[fitted.min(), fitted.max()]] * 2, color=RED, linewidth=1.5, zorder=3)
        styled(axes, "fitted", name)
    else:
        x = np.flatnonzero(used) + 1.0
        axes.axhline(fitted[0], color=RED, linewidth=1.5, zorder=3)
        axes.locator_params(axis="x", integer=True)
        styled(axes, "observation", name)
    y = fitted + residuals
    shown = distinct_points(x, y)
    style: dict[str, Any] = {
        "s": 22 if shown.size < 500 else 5,
        "linewidths": 0.6 if shown.size < 500 else 0.2,
    }
    if specification.robust is None:
        axes.scatter(x[shown], y[shown], color=BLUE, alpha=0.75, edgecolors="white", **style)
    else:
        weights = excerpt.weights[used, column][shown]
        points = axes.scatter(
            x[shown], y[shown], c=weights, cmap=_WEIGHTS, vmin=0, vmax=1, edgecolors=INK, **style
        )
        add_colorbar(figure, points, axes, "robust weight")
    return figure


def _draw_curve(
    axes: Axes, excerpt: Excerpt, index: int, variable: str, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Draw the fit along a variable, and give each observation's place on it."""
    model, values = excerpt.fit.specification.design, excerpt.columns[variable][used]
    factors = [
        name for name in model.levels if variable in model.formula.predictors[name].expression.variables
    ]
    present = pd.unique(values)
    if factors:
        order = {level: k for k, level in enumerate(model.levels[factors[0]])}
        knots = np.array(
            sorted(present.tolist(), key=lambda level: (order.get(level, 0), level)), values.dtype
        )
    else:
        knots = evenly(np.sort(present))
    if (curve := excerpt.curve(index, variable, knots)) is None:
        return None
    x = pd.Index(knots).get_indexer(values) if factors else values.astype(float)
    on_curve = curve[x] if factors else np.interp(x, knots, curve)
    level = excerpt.fitted[used, excerpt.column(index)].mean() - on_curve.mean()
    if factors:
        at = np.arange(knots.size)
        axes.hlines(curve + level, at - 0.35, at + 0.35, color=RED, linewidth=1.5, zorder=3)
        name_ticks(
            axes.xaxis, knots, 20, rotation=90 if sum(len(literal(knot)) + 2 for knot in knots) > 50 else 0
        )
        x = x + np.random.default_rng(0).uniform(-0.22, 0.22, x.size)
    else:
        axes.plot(knots, curve + level, color=RED, linewidth=1.5, zorder=3)
    return x, on_curve + level


def draw_residual_qq(excerpt: Excerpt, index: int) -> Figure:
    scaled = excerpt.scaled_residuals(np.array([index]))[:, 0]
    observed = np.sort(scaled[np.isfinite(scaled)])
    expected = special.ndtri((np.arange(observed.size) + 0.5) / observed.size)
    shown = distinct_points(expected, observed)
    figure, axes = new_axes(HALF, 3.3, "normal quantile", "residual / sigma")
    axes.axline((0, 0), slope=1, color=INK, linestyle="--", linewidth=0.8)
    axes.plot(expected[shown], observed[shown], ".", color=BLUE)
    return figure


def outliers(fit: Fit) -> Figure:
    """The observations ranked by outlyingness, with the most outlying named.

    After a robust fit this is the mean weight over all outcomes, and needs no data. Otherwise it is the root
    mean square of the residual over `sigma`, in a sample of the outcomes if they are many.
    """
    if "mean_weight" in _checked(fit).extras:
        weight = fit.mean_weight
        labelled = weight.to_dataset()
        with suppress(DistGLMError):  # the ids may be in the data alone
            labelled = part_of(fit, outcomes_of(fit)[0][:1])[1].variables.dataset
        labels = observation_labels(labelled, fit.specification.dim, weight.size)
        return _draw_ranking(weight.values, labels, "mean robust weight", descending=False)
    if not (sample := sample_outcomes(fit)).size:
        raise DistGLMError("No outcome of this fit has residuals to compare.")
    return draw_residual_sizes(Excerpt.read(fit, sample), sample)


def draw_residual_sizes(excerpt: Excerpt, sample: np.ndarray) -> Figure:
    label = "RMS of residual / sigma" if sample.size > 1 else "|residual| / sigma"
    return _draw_ranking(excerpt.outlyingness(sample), excerpt.labels, label, descending=True)


def _draw_ranking(scores: np.ndarray, labels: np.ndarray, label: str, descending: bool) -> Figure:
    order = np.argsort(-scores if descending else scores, kind="stable")[: np.isfinite(scores).sum()]
    figure = new_figure(WIDE, 2.8)
    everyone, worst = figure.subplots(1, 2, width_ratios=(3, 2))
    ranks, ranked = np.arange(1.0, order.size + 1), scores[order]
    shown = distinct_points(ranks, ranked)
    styled(everyone, "observations, the most outlying first", label).plot(
        ranks[shown], ranked[shown], ".", color=BLUE
    )
    everyone.locator_params(axis="x", integer=True)
    if order.size:
        named, median = order[:_NAMED], np.median(ranked)
        everyone.axhline(median, color=GREY, linestyle="--", linewidth=0.8)
        styled(worst, label).hlines(range(named.size), median, scores[named], color=GREY, linewidth=1)
        worst.axvline(median, color=GREY, linestyle="--", linewidth=0.8)
        worst.plot(scores[named], range(named.size), "o", color=BLUE, markersize=4.5)
        name_ticks(worst.yaxis, labels[named], _NAMED)
        worst.invert_yaxis()
    return figure
