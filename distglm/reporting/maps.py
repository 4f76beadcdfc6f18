"""Maps on grids and along lists, and the choice of the map that suits a result."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from distglm.errors import DistGLMError
from distglm.geometry import Grayordinates, Grid, Surface, Volume
from distglm.reporting import brains
from distglm.reporting.canvas import GREY, WIDE, Figure, literal, name_ticks, new_axes, new_figure, styled
from distglm.reporting.evidence import scatter_by_significance
from distglm.reporting.family import Family
from distglm.reporting.shading import Layer, default_variable, outline

_MOST_CELLS = (300, 900)  # rows and columns that a picture can show apart
_NO_RESULT = 0.75


def stat_map(
    result: xr.Dataset | Family, variable: str | None = None, *, alpha: float | None = None
) -> Figure:
    """Whichever of `slices`, `surface`, `latlon`, `heatmap` and `profile` suits the result.

    Parameters
    ----------
    variable
        What to draw; by default the test statistic.
    alpha
        Outcomes with `p_adj` (or else `p`) at most this, 0.05 by default, are in full colour; others are faded.
    """
    family = Family.of(result, alpha)
    return map_for(family)(family, variable)


def map_for(family: Family) -> Any:
    geometry = family.geometry
    if isinstance(geometry, Volume):
        return brains.slices
    if isinstance(geometry, Surface) and geometry.points is not None:
        return brains.surface
    if isinstance(geometry, Grid):
        return latlon
    return heatmap if sum(size > 1 for size in family.shape) > 1 else profile


def latlon(result: xr.Dataset | Family, variable: str | None = None, *, alpha: float | None = None) -> Figure:
    """A latitude-longitude map, north up. Cells without a result, such as land, are grey."""
    family = Family.of(result, alpha)
    grid = family.geometry
    if not isinstance(grid, Grid):
        raise DistGLMError(
            "This plot needs latitude and longitude coordinates. dg.plot.stat_map draws any result."
        )
    layer = Layer.of(family, variable, grid.dims)
    longitude = np.unwrap(grid.longitude, period=360)  # a region may cross the date line
    shape = np.ptp(grid.latitude) / (np.ptp(longitude) or 1)
    figure, axes = new_axes(WIDE, np.clip(8.2 * shape, 1.6, 4.6) + 0.6, "longitude (°E)", "latitude (°N)")
    _draw_cells(axes, layer, grid.latitude, longitude)
    if shape > 0.2:  # a narrow band is stretched, or it could not be read
        axes.set_aspect("equal")
    return layer.finish(figure, axes)


def heatmap(
    result: xr.Dataset | Family, variable: str | None = None, *, alpha: float | None = None
) -> Figure:
    """Outcomes on two dimensions, such as channels by time; on more, planes through the strongest one."""
    family = Family.of(result, alpha)
    if len(family.dims) < 2:
        raise DistGLMError(
            "A heatmap needs outcomes on two or more dimensions. dg.plot.stat_map draws any result."
        )
    longest = sorted(family.dims, key=lambda dim: -family.sizes[dim])[:3]
    a, b, *rest = (dim for k, dim in enumerate(longest) if k < 2 or family.sizes[dim] > 1)
    planes = [(b, a), *((c, other) for c in rest for other in (a, b))]
    figure = new_figure(WIDE, 3.4 if rest else np.clip(1 + 0.11 * family.sizes[b], 2.4, 5.5))
    for number, dims in enumerate(planes, 1):
        layer = Layer.of(family, variable, dims)
        axes = styled(figure.add_subplot(1, len(planes), number), dims[1], dims[0])
        rows, columns = (family.result[dim].values for dim in dims)
        _draw_cells(
            axes,
            layer,
            _positions(axes.yaxis, rows, 36),
            _positions(axes.xaxis, columns, 40 // len(planes), rotation=90),
        )
        if rest:
            axes.set_title(literal(f"at {layer.held}", 40), fontsize=8)
    return replace(layer, held="" if rest else layer.held).finish(figure, figure.axes)


def profile(
    result: xr.Dataset | Family, variable: str | None = None, *, alpha: float | None = None
) -> Figure:
    """Every outcome in its stored order, as for genes, regions or grayordinates."""
    family = Family.of(result, alpha)
    if not family.dims:
        raise DistGLMError("This result has a single outcome, so there is no map. See dg.plot.outcome.")
    name, dim = variable or default_variable(family), max(family.dims, key=lambda dim: family.sizes[dim])
    values = (family.strength if name == "mlog10p" else family[name]).astype(float)
    figure, axes = new_axes(WIDE, 3, dim, family.label(name))
    labels, x = family.result[dim].values, np.arange(family.size, dtype=float)
    if isinstance(family.geometry, Grayordinates) and family.size == labels.size:
        starts = np.flatnonzero(np.diff(family.geometry.gather(family.geometry.structure), prepend=-1))
        large = starts[np.diff(starts, append=family.size) > family.size / 60]
        axes.set_xticks(
            large,
            [
                literal(name.removeprefix("CIFTI_STRUCTURE_").lower())
                for name in family.where(large)["structure"]
            ],
            rotation=45,
            ha="right",
        )
    elif family.size == labels.size and (labels.dtype.kind in "iuf" or labels.size <= 60):
        x = _positions(axes.xaxis, labels, 60, rotation=90)
    axes.axhline(0, color=GREY, linewidth=0.6)
    scatter_by_significance(axes, family, x, values, values < 0)
    axes.margins(x=0.01)
    return figure


def _positions(axis: Any, labels: np.ndarray, most: int, **style: Any) -> np.ndarray:
    """Ordered numbers are their own positions; other labels are written at 0, 1, ..."""
    if labels.dtype.kind in "iuf" and labels.size > 12:
        steps = np.diff(labels.astype(float))
        if (steps > 0).all() or (steps < 0).all():
            return labels.astype(float)
    name_ticks(axis, labels, most, **style)
    return np.arange(labels.size, dtype=float)


def _draw_cells(axes: Axes, layer: Layer, y: np.ndarray, x: np.ndarray) -> None:
    values, significant, edges = layer.values, layer.significant, []
    for axis, (centres, most) in enumerate(zip((y, x), _MOST_CELLS, strict=True)):
        order = np.argsort(centres)
        starts = np.arange(0, centres.size, -(-centres.size // most))
        # Merged cells show their most extreme value, so that no peak is lost.
        low, high = (pick.reduceat(values.take(order, axis), starts, axis) for pick in (np.fmin, np.fmax))
        values = np.where(-low > high, low, high)
        significant = np.logical_or.reduceat(significant.take(order, axis), starts, axis)
        edges.append(_edges(centres[order])[[*starts, -1]])
    colours = layer.colours(values, significant, 1.0)
    colours[np.isnan(values)] = _NO_RESULT
    axes.pcolormesh(edges[1], edges[0], colours.clip(0, 1))
    outline(axes, significant, edges[1], edges[0])


def _edges(centres: np.ndarray) -> np.ndarray:
    if centres.size == 1:
        return centres + np.array([-0.5, 0.5])
    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2
