"""Which outcomes belong to each region of an atlas, a mask or a sphere."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError, DistGLMWarning, listing
from distglm.formats.cells import Sheet
from distglm.formats.headers import Header, Layout, space_difference
from distglm.formats.images import Opener, single_frame
from distglm.formats.tables import Reading, Table
from distglm.geometry import Geometry, Grayordinates, Grid, Surface, Volume, transform

Map = str | os.PathLike | xr.DataArray


@dataclass(frozen=True)
class Outcomes:
    """The space of the data. `template` has the outcome's dimensions and coordinates, but no rows."""

    template: xr.DataArray
    geometry: Geometry | None
    resample: bool

    def atlas(
        self, source: Map, labels: Mapping[int, str] | str | os.PathLike | None
    ) -> dict[str, np.ndarray]:
        """The flat positions of each region's outcomes. The label 0 is no region."""
        values, names, present = self._sample(source)
        if (values != np.round(values)).any():
            raise DistGLMError(
                "An atlas must hold whole numbers, one for each region; this one has fractions."
            )
        if labels is not None:
            names = dict(labels) if isinstance(labels, Mapping) else _read_labels(Path(labels).expanduser())
        order = np.argsort(values, kind="stable")
        keys, starts = np.unique(values[order].astype(int), return_index=True)
        groups = {key: cells for key, cells in zip(keys, np.split(order, starts[1:]), strict=True) if key}
        if outside := [names.get(key, key) for key in present.astype(int) if key and key not in groups]:
            message = f"Left out {len(outside)} regions that lie outside the data: {listing(outside)}."
            warnings.warn(message, DistGLMWarning, stacklevel=2)
        titles = [str(names.get(key, key)) for key in groups]
        return {
            title if titles.count(title) == 1 else f"{title}_{key}": cells
            for title, (key, cells) in zip(titles, groups.items(), strict=True)
        }

    def mask(self, source: Map) -> np.ndarray:
        return np.flatnonzero(self._sample(source)[0])

    def sphere(self, sphere: Sequence[float]) -> np.ndarray:
        if self.geometry is None or isinstance(self.geometry, Grid):
            raise DistGLMError("A sphere needs data in a volume or on a mesh.")
        if len(sphere) != 4 or not sphere[3] >= 0:
            raise DistGLMError(f"A sphere is x, y, z and a radius, in millimetres, not {sphere}.")
        distance = np.linalg.norm(self.geometry.world() - np.asarray(sphere[:3], float), axis=1)
        return np.flatnonzero(distance <= sphere[3] + 1e-6)

    def _sample(self, source: Map) -> tuple[np.ndarray, dict[int, str], np.ndarray]:
        """A map's value at each outcome, its regions' names, and all of its distinct values."""
        if isinstance(source, xr.DataArray):
            return self._aligned(source), {}, np.unique(np.nan_to_num(source.values))
        geometry = self.geometry
        opener = Opener(n_vertices=geometry.shape[0] if isinstance(geometry, Surface) else None)
        header = opener.header(Path(source).expanduser())
        whole = np.nan_to_num(single_frame(header))
        return self._at_outcomes(header, whole), header.region_names or {}, np.unique(whole)

    def _at_outcomes(self, header: Header, whole: np.ndarray) -> np.ndarray:
        ours, theirs, layout = self.geometry, header.layout.geometry, header.layout
        if ours is None or isinstance(ours, Grid):
            if layout.coords is None:
                raise DistGLMError(f"{header.path} is a brain image, but the data have no brain geometry.")
            return self._aligned(xr.DataArray(whole, layout.coords.coords, layout.dims))
        if isinstance(ours, Grayordinates) and isinstance(theirs, Grayordinates):
            if not (why := space_difference(theirs, ours)):
                return _by_brain_model(whole, theirs, ours)
        elif not (why := layout.difference(Layout(ours.shape, ours))):
            return ours.gather(whole)
        elif isinstance(ours, Volume) and isinstance(theirs, Volume):
            if self.resample:
                return _nearest(whole, theirs, ours)
            why += ". If it is in the same space on another grid, pass --resample"
        raise DistGLMError(f"{header.path} {why}.")

    def _aligned(self, values: xr.DataArray) -> np.ndarray:
        try:
            xr.align(self.template, values, join="exact")
            spread = values.variable.set_dims(dict(self.template.sizes))
        except ValueError as error:
            raise DistGLMError(f"The regions are not on the outcome's coordinates: {error}") from error
        return np.nan_to_num(spread.values.astype(float)).ravel()


def _nearest(whole: np.ndarray, source: Volume, target: Volume) -> np.ndarray:
    ijk = np.floor(transform(np.linalg.inv(source.affine), target.world()) + 0.5).astype(int)
    inside = ((ijk >= 0) & (ijk < source.shape)).all(axis=1)
    return np.where(inside, whole[tuple((ijk * inside[:, None]).T)], 0)


def _by_brain_model(whole: np.ndarray, source: Grayordinates, target: Grayordinates) -> np.ndarray:
    """CIFTI atlases often cover the cortex alone, with or without the medial wall."""
    values = np.zeros(target.shape)
    for code, name in enumerate(target.structures):
        if name in source.structures:
            ours = np.flatnonzero(target.structure == code)
            theirs = np.flatnonzero(source.structure == source.structures.index(name))
            _, here, there = np.intersect1d(target.element[ours], source.element[theirs], return_indices=True)
            values[ours[here]] = whole[theirs[there]]
    return target.gather(values)


def _read_labels(path: Path) -> dict[int, str]:
    """A table with the columns `index` and `name`, as in BIDS."""
    sheet = Sheet(path)
    sheet.position("index")
    table = Table(sheet, Reading(), ["name"], ["index", "name"]).read()
    if table["index"].dtype.kind != "i" or table["index"].duplicated().any():
        raise DistGLMError(f"The column 'index' of {path} must hold a different whole number in each row.")
    return dict(table[["index", "name"]].dropna().itertuples(index=False))
