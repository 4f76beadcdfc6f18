"""Maps in a volume and on a mesh."""

import itertools
import os
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import TriMesh
from matplotlib.tri import Triangulation
from scipy import ndimage

from distglm.errors import DistGLMError
from distglm.formats.images import Opener, single_frame
from distglm.geometry import Surface, Volume, transform
from distglm.reporting.canvas import INK, WIDE, Figure, new_figure
from distglm.reporting.family import Family
from distglm.reporting.shading import Layer, outline

_MNI = 4  # NIfTI's code
_PIXELS = 256
_AXIAL_SLICES = 7
_SIDES = ("LR", "PA", "IS")
# For each view, the directions of the picture's right and top.
_VIEWS = {
    "from the left": ((0, -1, 0), (0, 0, 1)),
    "from the right": ((0, 1, 0), (0, 0, 1)),
    "from above": ((1, 0, 0), (0, 1, 0)),
    "from below": ((-1, 0, 0), (0, 1, 0)),
}


@dataclass(frozen=True)
class Anatomy:
    """An image to draw under the slices, as grey levels."""

    grey: np.ndarray
    affine: np.ndarray
    name: str

    @classmethod
    def of(
        cls, values: np.ndarray, affine: np.ndarray, name: str, greys: tuple[float, float] = (0.5, 0.95)
    ) -> "Anatomy":
        inside = np.isfinite(values) & (values != 0)
        low, high = np.quantile(values[inside], [0.01, 0.99]) if inside.any() else (0, 1)
        grey = greys[0] + (greys[1] - greys[0]) * np.clip((values - low) / (high - low or 1), 0, 1)
        return cls(np.where(inside, grey, 1).astype(np.float32), affine, name)

    @classmethod
    def read(cls, background: "str | os.PathLike | Anatomy | None", volume: Volume) -> "Anatomy | None":
        if background == "mni" or (background is None and volume.space == _MNI and find_spec("nilearn")):
            image = _nilearn("datasets").load_mni152_template(resolution=1)
            return cls.of(image.get_fdata(dtype=np.float32), image.affine, "the MNI152 template")
        if background is None or isinstance(background, Anatomy):
            return background
        header = Opener().header(Path(background).expanduser())
        if not isinstance(header.layout.geometry, Volume):
            raise DistGLMError(f"The background {background} is not a volume.")
        return cls.of(single_frame(header), header.layout.geometry.affine, header.path.name)


def slices(
    result: xr.Dataset | Family,
    variable: str | None = None,
    *,
    alpha: float | None = None,
    background: str | os.PathLike | Anatomy | None = None,
) -> Figure:
    """Three planes through the strongest voxel and a row of axial slices, with the left on the left.

    `background` is an anatomical image in the same space, or ``"mni"`` for nilearn's template, which is the
    default for images that declare MNI space.
    """
    family = Family.of(result, alpha)
    volume = _volume_of(family)
    layer = Layer.of(family, variable, volume.dims)
    world = volume.world()
    margin = np.abs(volume.affine[:3, :3]).sum(axis=1)
    used = world[np.isfinite(layer.values)] if np.isfinite(layer.values).any() else world
    low, high = used.min(axis=0), used.max(axis=0)
    position = volume.scatter(np.arange(volume.index.size), -1)
    slicer = _Slicer(
        layer,
        position,
        volume.affine,
        Anatomy.read(background, volume),
        low - 1.5 * margin,
        high + 1.5 * margin,
    )
    peak, extent = world[layer.peak[0]], slicer.high - slicer.low
    levels = np.linspace(low[2], high[2], _AXIAL_SLICES + 2)[1:-1]
    levels = np.unique(peak[2] + ((levels - peak[2]) / margin[2]).round() * margin[2])

    widths, tallest = extent[[1, 0, 0]], extent[1:].max()
    heights = [min(8.6 * tallest / widths.sum(), 3.2) + 0.3]
    if levels.size > 1:
        heights.append(min(8.6 / levels.size * extent[1] / extent[0], 2) + 0.3)
    figure = new_figure(WIDE, sum(heights))
    rows = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    cells = rows[0].subgridspec(1, 3, width_ratios=widths)
    for normal in range(3):
        slicer.draw(figure.add_subplot(cells[normal]), normal, peak[normal], peak)
    if levels.size > 1:
        cells = rows[1].subgridspec(1, levels.size)
        for number, level in enumerate(levels):
            slicer.draw(figure.add_subplot(cells[number]), 2, level, None)
    return layer.finish(figure, figure.axes[:3])


@dataclass(frozen=True)
class _Slicer:
    """Samples planes of the world, so that flipped, permuted and oblique grids all come out upright."""

    layer: Layer
    position: np.ndarray
    affine: np.ndarray
    anatomy: Anatomy | None
    low: np.ndarray
    high: np.ndarray

    def draw(self, axes: Axes, normal: int, level: float, mark: np.ndarray | None) -> None:
        across, up = (axis for axis in range(3) if axis != normal)
        x, y = (np.linspace(self.low[k], self.high[k], 2 * _PIXELS + 1) for k in (across, up))
        points = np.full((_PIXELS, _PIXELS, 3), level)
        points[..., across], points[..., up] = x[1::2], y[1::2, None]
        at = _sample(self.position, self.affine, points, 0, -1)
        values = np.where(at >= 0, self.layer.values[at], np.nan)
        significant = (at >= 0) & self.layer.significant[at]
        if self.anatomy is None:
            under = np.where(np.isnan(values), 1, 0.88)
        else:
            under = _sample(self.anatomy.grey, self.anatomy.affine, points, 1, 1)
        image = self.layer.colours(values, significant, under).clip(0, 1)
        axes.imshow(image, origin="lower", extent=(x[0], x[-1], y[0], y[-1]), interpolation="nearest")
        outline(axes, significant, x[::2], y[::2])
        axes.set_title(f"{'xyz'[normal]} = {round(level, 1) + 0:g}", fontsize=8, color=INK, pad=2)
        axes.set_axis_off()
        if mark is not None:
            axes.axvline(mark[across], color=INK, linewidth=0.4, alpha=0.5)
            axes.axhline(mark[up], color=INK, linewidth=0.4, alpha=0.5)
            for side, letter in zip((0.06, 0.94), _SIDES[across], strict=True):
                axes.text(side, 0.02, letter, transform=axes.transAxes, ha="center", fontsize=8, color=INK)


def _sample(
    image: np.ndarray, affine: np.ndarray, points: np.ndarray, order: int, outside: int
) -> np.ndarray:
    ijk = np.moveaxis(transform(np.linalg.inv(affine), points), -1, 0)
    return ndimage.map_coordinates(image, ijk, order=order, mode="grid-constant", cval=outside)


def glass_brain(
    result: xr.Dataset | Family, variable: str | None = None, *, alpha: float | None = None
) -> Figure:
    """The significant voxels projected on nilearn's outline of the MNI brain. The data must be in that space."""
    family = Family.of(result, alpha)
    volume = _volume_of(family)
    layer = Layer.of(family, variable, volume.dims)
    whole = volume.scatter(np.where(layer.significant, layer.values, 0), 0.0)
    figure = Figure((WIDE, 3.2))
    low, high = layer.scale.get_clim()
    _nilearn("plotting").plot_glass_brain(
        import_module("nibabel").Nifti1Image(whole, volume.affine),
        figure=figure,
        plot_abs=False,
        cmap=layer.scale.cmap,
        vmin=low,
        vmax=high,
        colorbar=True,
    )
    return figure


def _volume_of(family: Family) -> Volume:
    if not isinstance(family.geometry, Volume):
        raise DistGLMError("This plot needs results in a volume. dg.plot.stat_map draws any result.")
    return family.geometry


def _nilearn(module: str) -> Any:
    if not find_spec("nilearn"):
        raise DistGLMError("The MNI template and the glass brain need nilearn: pip install nilearn.")
    return import_module(f"nilearn.{module}")


def surface(
    result: xr.Dataset | Family, variable: str | None = None, *, alpha: float | None = None
) -> Figure:
    """The mesh from the left, the right, above and below."""
    family = Family.of(result, alpha)
    mesh = family.geometry
    if not isinstance(mesh, Surface) or mesh.points is None or mesh.faces is None:
        raise DistGLMError(
            "This plot needs results on a mesh (ingest --mesh). dg.plot.stat_map draws any result."
        )
    layer = Layer.of(family, variable, mesh.dims)
    colours = layer.colours(mesh.scatter(layer.values), mesh.scatter(layer.significant, False))
    points, faces = mesh.points.astype(float), mesh.faces
    normals = _vertex_normals(points, faces)
    extent = np.maximum(np.ptp(points, axis=0), 0.1 * np.ptp(points, axis=0).max())
    widths = extent[[1, 1, 0, 0]]
    figure = new_figure(WIDE, min(8.6 * extent[1:].max() / widths.sum(), 4) + 0.5)
    panels = figure.subplots(1, len(_VIEWS), width_ratios=widths)
    for axes, (title, (right, top)) in zip(panels, _VIEWS.items(), strict=True):
        towards = np.cross(right, top)
        x, y = points @ right, points @ top
        far_to_near = faces[np.argsort((points @ towards)[faces].sum(axis=1))]
        light = 0.55 + 0.45 * np.abs(normals @ towards)
        shaded = TriMesh(Triangulation(x, y, far_to_near), facecolors=(colours * light[:, None]).clip(0, 1))
        axes.add_collection(shaded, autolim=False)
        axes.update_datalim([(x.min(), y.min()), (x.max(), y.max())])
        axes.autoscale_view()
        axes.set_aspect("equal", "datalim")
        axes.set_title(title, fontsize=8, color=INK)
        axes.set_axis_off()
    return layer.finish(figure, panels)


def _vertex_normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    corners = points[faces]
    of_faces = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    sums = np.zeros_like(points)
    for corner, axis in itertools.product(range(3), repeat=2):
        sums[:, axis] += np.bincount(faces[:, corner], of_faces[:, axis], len(points))
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-300)
