"""Plots of one outcome's observations, fit and residuals."""

from collections.abc import Mapping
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
    HALF,
    INK,
    RED,
    Figure,
    add_colorbar,
    distinct_points,
    literal,
    name_ticks,
    new_axes,
    styled,
)
from distglm.reporting.excerpt import (
    Excerpt,
    evenly,
    require_fit,
)
from distglm.reporting.family import Family

_WEIGHTS = LinearSegmentedColormap.from_list("weight", ["#ffffff", BLUE])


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
    grid, variables = require_fit(fit).specification.grid, fit.specification.design.formula.variables
    if against is not None and against not in variables:
        raise unknown("predictor", against, variables)
    if isinstance(at, xr.Dataset):
        family = Family.of(at)
        index = position_in(fit, family, family.peak)
        against = against or tested_variable(fit, family.result)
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
    if name in model.formula.predictors:
        predictors = [name]
    elif list(result.attrs.get("coefficients", ())) == model.names:
        weights = np.reshape(result.attrs["contrast"], (-1, model.n_columns))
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
