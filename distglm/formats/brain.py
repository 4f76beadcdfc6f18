"""Read NIfTI, Analyze, MGH, GIFTI, CIFTI and FreeSurfer files through nibabel."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import xarray as xr
from isal import isal_zlib
from nibabel.openers import ImageOpener

from distglm.formats.headers import Header, Layout, float_type
from distglm.geometry import Grayordinates, Surface, Volume

STRUCTURE_KEY = "AnatomicalStructurePrimary"

_MORPHOMETRY = (".thickness", ".curv", ".area", ".sulc", ".volume")
_HEMISPHERES = {"lh": "CortexLeft", "rh": "CortexRight"}
_MESH_INTENTS = (nib.nifti1.intent_codes["pointset"], nib.nifti1.intent_codes["triangle"])
_GZIP_FRAMING = 16 + isal_zlib.MAX_WBITS
_WHOLE_FILE_BYTES = 32 * 2**20


@dataclass(frozen=True, slots=True)
class RawFrames:
    """Frames that follow one another in a file, read without parsing its header again."""

    path: str
    offset: int
    dtype: np.dtype
    size: int
    count: int
    slope: float
    intercept: float

    def __call__(self) -> Iterator[np.ndarray]:
        length = self.size * self.dtype.itemsize
        with self._open(length * self.count) as file:
            file.seek(self.offset)
            for _ in range(self.count):
                raw = file.read(length)
                if len(raw) < length:
                    raise ValueError("it is truncated")
                values = np.frombuffer(raw, self.dtype)
                is_scaled = (self.slope, self.intercept) != (1, 0)
                yield values * np.float64(self.slope) + self.intercept if is_scaled else values
            file.read(_WHOLE_FILE_BYTES)  # gzip verifies its checksum only at the end

    def _open(self, length: int) -> Any:
        if self.path.endswith((".gz", ".mgz")) and length <= _WHOLE_FILE_BYTES:
            # One call, which frees the interpreter for other threads throughout.
            whole = isal_zlib.decompress(
                Path(self.path).read_bytes(), _GZIP_FRAMING, self.offset + length + 1
            )
            if len(whole) >= self.offset + length:  # else there are further gzip members
                return io.BytesIO(whole)
        return ImageOpener(self.path)


def brain_header(path: Path, n_vertices: int | None = None) -> Header:
    """`n_vertices` is the size of the mesh, if one was given."""
    if path.suffix in (*_MORPHOMETRY, ".annot"):
        return _freesurfer_header(path)
    if path.name.endswith((".nii", ".nii.gz")) and (plain := _plain_nifti(path)):
        return _volume_header(path, *plain, n_vertices)
    image: Any = nib.load(path)
    if isinstance(image, nib.GiftiImage):
        return _gifti_header(path, image)
    if isinstance(image, nib.Cifti2Image):
        return _cifti_header(path, image)
    if not isinstance(image, nib.AnalyzeImage | nib.MGHImage):
        raise ValueError(f"{type(image).__name__} is not a supported format")
    proxy: Any = image.dataobj
    return _volume_header(path, _facts(proxy, image.header, image.affine), proxy.file_like, n_vertices)


def read_mesh(path: Path) -> Surface:
    """A GIFTI or FreeSurfer mesh."""
    if path.suffix == ".gii":
        image: Any = nib.load(path)
        found = [image.get_arrays_from_intent(intent) for intent in _MESH_INTENTS]
        if not all(found):
            raise ValueError("it holds no points and triangles")
        points, faces, structure = found[0][0].data, found[1][0].data, _structure(image)
    else:
        (points, faces), structure = nib.freesurfer.read_geometry(path), _hemisphere(path)
    if faces.size and not 0 <= faces.min() <= faces.max() < len(points):
        raise ValueError("its triangles refer to points that it lacks")
    return Surface(
        shape=(len(points),), points=points.astype(float), faces=faces.astype(np.int32), structure=structure
    )


def _plain_nifti(path: Path) -> tuple[tuple, str] | None:
    """A cohort's NIfTI-1 headers are mostly identical, and parsing one costs as much as reading its image."""
    with ImageOpener(str(path)) as file:
        block = file.read(nib.Nifti1Header.sizeof_hdr)
    return (_nifti_facts(block), str(path)) if block.endswith(b"n+1\0") else None


@lru_cache(maxsize=64)
def _nifti_facts(block: bytes) -> tuple:
    header = nib.Nifti1Header(block)
    return _facts(nib.arrayproxy.ArrayProxy("", header), header, header.get_best_affine())


def _facts(proxy: Any, header: Any, affine: np.ndarray) -> tuple:
    space = 2
    if isinstance(header, nib.Nifti1Header):
        space = int(header["sform_code"]) or int(header["qform_code"]) or space
    shape = tuple(int(size) for size in proxy.shape)
    storage = (int(proxy.offset), proxy.dtype, float(proxy.slope), float(proxy.inter))
    return shape, tuple(affine.ravel().tolist()), space, storage


def _volume_header(path: Path, facts: tuple, data_file: str, n_vertices: int | None) -> Header:
    shape, affine, space, (offset, dtype, slope, intercept) = facts
    grid, others = (*shape, 1, 1)[:3], shape[3:]
    if sum(size > 1 for size in others) > 1:
        raise ValueError(f"its shape {shape} has more than four dimensions")
    size, count = math.prod(grid), math.prod(others)
    # FreeSurfer keeps vertices in a volume: a column, or folded where a side would be too long.
    if size == n_vertices or (grid[1:] == (1, 1) and path.suffix in (".mgh", ".mgz")):
        layout = _surface_layout(size, _hemisphere(path))
    else:
        layout = _volume_layout(grid, affine, space)
    frames = RawFrames(data_file, offset, dtype, size, count, slope, intercept)
    return Header(path, layout, count, float_type(dtype, slope, intercept), frames)


@lru_cache(maxsize=64)
def _volume_layout(shape: tuple[int, ...], affine: tuple[float, ...], space: int) -> Layout:
    return Layout(shape, Volume(shape=shape, affine=np.reshape(affine, (4, 4)), space=space), order="F")


@lru_cache(maxsize=64)
def _surface_layout(size: int, structure: str | None) -> Layout:
    return Layout((size,), Surface(shape=(size,), structure=structure))


def _hemisphere(path: Path) -> str | None:
    return _HEMISPHERES.get(path.name.partition(".")[0])


def _structure(image: Any) -> str | None:
    named = (part.meta.get(STRUCTURE_KEY) for part in (image, *image.darrays))
    return next((name for name in named if name and name != "Invalid"), None)


def _freesurfer_header(path: Path) -> Header:
    names = None
    if path.suffix == ".annot":
        names = {key: name.decode() for key, name in enumerate(nib.freesurfer.read_annot(path)[2], 1)}
        names = {key: name for key, name in names.items() if name.lower() != "unknown"}
    frames = partial(_freesurfer_frames, path)
    layout = _surface_layout(next(frames()).size, _hemisphere(path))
    return Header(path, layout, 1, np.dtype(np.float32), frames, region_names=names)


def _freesurfer_frames(path: Path) -> Iterator[np.ndarray]:
    if path.suffix != ".annot":
        yield nib.freesurfer.read_morph_data(path)
        return
    labels, _, names = nib.freesurfer.read_annot(path)
    unknown = [key for key, name in enumerate(names) if name.lower() == b"unknown"]
    yield np.where(np.isin(labels, unknown), 0, labels + 1)  # as in other atlases, 0 is no region


def _gifti_header(path: Path, image: Any) -> Header:
    frames = _gifti_arrays(image)
    if not frames or len({values.size for _, values in frames}) > 1:
        raise ValueError("its arrays differ in length" if frames else "it holds a mesh, but no values")
    labels = [name for name, _ in frames]
    return Header(
        path,
        _surface_layout(frames[0][1].size, _structure(image)),
        len(frames),
        np.result_type(*{float_type(values.dtype) for _, values in frames}),
        partial(_gifti_frames, path),
        labels if all(labels) else None,
        region_names=image.labeltable.get_labels_as_dict() or None,
    )


def _gifti_arrays(image: Any) -> list[tuple[str, np.ndarray]]:
    return [
        (array.meta.get("Name", ""), column)
        for array in image.darrays
        if array.intent not in _MESH_INTENTS
        for column in array.data.reshape(len(array.data), -1).T
    ]


def _gifti_frames(path: Path) -> Iterator[np.ndarray]:
    return (values for _, values in _gifti_arrays(nib.load(path)))


def _cifti_header(path: Path, image: Any) -> Header:
    maps, space = (image.header.get_axis(axis) for axis in range(2))
    if image.ndim != 2 or not isinstance(space, nib.cifti2.BrainModelAxis | nib.cifti2.ParcelsAxis):
        raise ValueError("only CIFTI files of maps or series by grayordinates or parcels are supported")
    if isinstance(space, nib.cifti2.ParcelsAxis):
        layout = Layout((len(space),), dims=("parcel",), coords=xr.Dataset(coords={"parcel": space.name}))
    else:
        layout = Layout((len(space),), _grayordinates(space))
    is_named = isinstance(maps, nib.cifti2.ScalarAxis | nib.cifti2.LabelAxis) and all(maps.name)
    names = None
    if isinstance(maps, nib.cifti2.LabelAxis):
        names = {int(key): name for key, (name, _) in maps.label[0].items()}
    proxy = image.dataobj
    return Header(
        path,
        layout,
        len(maps),
        float_type(proxy.dtype, proxy.slope, proxy.inter),
        partial(_cifti_frames, proxy),
        list(map(str, maps.name)) if is_named else None,
        region_names=names,
    )


def _cifti_frames(proxy: Any) -> Iterator[np.ndarray]:
    step = max(_WHOLE_FILE_BYTES // (proxy.shape[1] * proxy.dtype.itemsize), 1)
    for start in range(0, proxy.shape[0], step):
        yield from np.ascontiguousarray(proxy[start : start + step])


def _grayordinates(axis: Any) -> Grayordinates:
    structures, structure = np.unique(axis.name, return_inverse=True)
    element, voxels = axis.vertex.astype(np.int64), axis.volume_mask
    if has_volume := voxels.any():
        element[voxels] = np.ravel_multi_index(axis.voxel[voxels].T, axis.volume_shape)
    return Grayordinates(
        shape=(len(axis),),
        structures=tuple(map(str, structures)),
        structure=structure.astype(np.int16),
        element=element,
        mesh_sizes={str(name): int(size) for name, size in axis.nvertices.items()},
        volume_shape=tuple(map(int, axis.volume_shape)) if has_volume else None,
        affine=np.asarray(axis.affine) if has_volume else None,
    )
