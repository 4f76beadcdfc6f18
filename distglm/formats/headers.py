"""What an image file holds, as far as can be told without its values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xarray as xr

from distglm.geometry import Grayordinates, Surface, Volume

# Headers hold affines in single precision, and programs round them differently.
_TOLERANCE_IN_VOXELS = 0.01


@dataclass(frozen=True, eq=False)
class Layout:
    """The space of one frame: a brain geometry (with no mask yet), or labelled dimensions."""

    shape: tuple[int, ...]
    geometry: Volume | Surface | Grayordinates | None = None
    dims: tuple[str, ...] = ()
    coords: xr.Dataset | None = None
    order: str = "C"  # how a frame's values are flattened

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def positions(self, index: np.ndarray) -> np.ndarray:
        """Where the cells with these C-order indices lie in a frame."""
        if self.order == "C":
            return index
        return np.ravel_multi_index(np.unravel_index(index, self.shape), self.shape, order="F")

    def difference(self, other: "Layout") -> str | None:
        """Why this is not the same space as `other`, or None."""
        if self is other:
            return None
        ours, theirs = self.geometry, other.geometry
        if type(ours) is not type(theirs):
            return f"holds {_kind(self)}, not {_kind(other)}"
        if self.shape != other.shape or self.dims != other.dims:
            return f"has the shape {_shape(self)}, not {_shape(other)}"
        if isinstance(ours, Volume) and isinstance(theirs, Volume):
            return _affine_difference(ours.affine, theirs.affine, self.shape)
        if isinstance(ours, Surface) and isinstance(theirs, Surface):
            if ours.structure and theirs.structure and ours.structure != theirs.structure:
                return f"belongs to {ours.structure}, not {theirs.structure}"
        elif isinstance(ours, Grayordinates) and isinstance(theirs, Grayordinates):
            same_rows = np.array_equal([ours.structure, ours.element], [theirs.structure, theirs.element])
            if ours.structures != theirs.structures or not same_rows:
                return "has other brain models"
            return space_difference(ours, theirs)
        elif self.coords is not None and other.coords is not None:
            for name in self.dims:
                if not _same_labels(self.coords.indexes.get(name), other.coords.indexes.get(name)):
                    return f"has other {name} coordinates"
        return None


@dataclass(frozen=True, eq=False, slots=True)
class Header:
    """A file of one or more frames. `frames()` yields each, flattened in the layout's order.

    `labels` name the frames, if the file does. `along` holds a NetCDF file's variables on `dim`, its
    dimension of frames.
    """

    path: Path
    layout: Layout
    n_frames: int
    dtype: np.dtype
    frames: Callable[[], Iterator[np.ndarray]]
    labels: list[str] | None = None
    dim: str | None = None
    along: xr.Dataset | None = None
    attrs: dict = field(default_factory=dict)
    region_names: dict[int, str] | None = None


def space_difference(ours: Grayordinates, theirs: Grayordinates) -> str | None:
    """Why two sets of brain models don't refer to the same meshes and volume, or None."""
    if any(theirs.mesh_sizes.get(name, size) != size for name, size in ours.mesh_sizes.items()):
        return "is on meshes of another size"
    if ours.affine is None or theirs.affine is None or ours.volume_shape is None:
        return None
    if ours.volume_shape != theirs.volume_shape:
        return f"has the volume shape {ours.volume_shape}, not {theirs.volume_shape}"
    return _affine_difference(ours.affine, theirs.affine, ours.volume_shape)


def float_type(dtype: np.dtype, slope: float = 1, intercept: float = 0) -> np.dtype:
    """float32, unless it would lose some of the stored precision."""
    if dtype.kind not in "biuf":
        raise ValueError(f"its values are {dtype}, not real numbers")
    if dtype.kind == "f":
        is_single = dtype.itemsize <= 4 and intercept == 0
    else:
        is_single = dtype.itemsize <= 2 and abs(intercept) <= abs(slope) * 2**16
    return np.dtype(np.float32 if is_single else np.float64)


def _affine_difference(ours: np.ndarray, theirs: np.ndarray, shape: tuple[int, ...]) -> str | None:
    furthest = (np.abs(ours - theirs)[:3] @ [*shape, 1]).max()
    if furthest <= _TOLERANCE_IN_VOXELS * np.linalg.norm(theirs[:3, :3], axis=0).min():
        return None
    ours_shown, theirs_shown = ((affine[:3].round(3) + 0.0).tolist() for affine in (ours, theirs))
    return f"has the affine {ours_shown}, not {theirs_shown}"


def _same_labels(ours: np.ndarray | None, theirs: np.ndarray | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    if ours.dtype.kind == theirs.dtype.kind == "f":
        step = np.abs(np.diff(theirs)).min() if len(theirs) > 1 else 0
        return bool(np.allclose(ours, theirs, rtol=0 if step else 1e-6, atol=_TOLERANCE_IN_VOXELS * step))
    return np.array_equal(ours, theirs)


def _kind(layout: Layout) -> str:
    kinds = {Volume: "a volume", Surface: "surface data", Grayordinates: "grayordinates"}
    return kinds.get(type(layout.geometry), "a labelled array")  # type: ignore[arg-type]


def _shape(layout: Layout) -> object:
    return dict(zip(layout.dims, layout.shape, strict=True)) if layout.dims else layout.shape
