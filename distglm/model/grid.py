"""The outcomes' own dimensions and coordinates, which every result carries."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError, listing
from distglm.geometry import geometry_of, without_geometry
from distglm.kernels.status import Status

_RESULT_NAMES = {
    "term",
    "effect",
    "se",
    "ci_low",
    "ci_high",
    "stat",
    "df",
    "df_num",
    "p",
    "mlog10p",
    "status",
    "p_adj",
}
_STATUS_ATTRS = {
    "flag_values": [int(status) for status in Status],
    "flag_meanings": " ".join(status.name.lower() for status in Status),
}


@dataclass(frozen=True)
class Grid:
    """`labels` has no data variables: only the coordinates that don't involve the observations, and the geometry."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    labels: xr.Dataset

    @classmethod
    def of(cls, dataset: xr.Dataset, outcome: xr.Variable, dim: str, extra: Mapping[str, Any]) -> "Grid":
        dims = tuple(str(name) for name in outcome.dims if name != dim)
        attrs = {"geometry": dataset.attrs["geometry"]} if "geometry" in dataset.attrs else {}
        # A mesh's faces lie along dimensions of their own; without a geometry those belong to other variables.
        unrelated = [
            name
            for name, each in dataset.coords.items()
            if dim in each.dims or not (attrs or set(each.dims) <= set(dims))
        ]
        labels = (
            xr.Dataset(coords=dataset.coords, attrs=attrs).drop_vars(unrelated).compute()
            if dataset.coords
            else xr.Dataset(attrs=attrs)
        )
        if clash := _RESULT_NAMES & {*dims, *labels.coords}:
            raise DistGLMError(
                f"Results have a variable named {listing(clash)}, so rename that coordinate of the outcome."
            )
        return cls(
            dims,
            tuple(outcome.sizes[name] for name in dims),
            labels.assign_coords(extra) if extra else labels,
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))

    def coords_on(self, dims: Sequence[str]) -> xr.Coordinates:
        return self.labels.drop_vars(
            [name for name, each in self.labels.coords.items() if not set(each.dims) <= set(dims)]
        ).coords

    def dataset(
        self,
        arrays: Mapping[str, np.ndarray],
        along: Mapping[str, Sequence] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> xr.Dataset:
        """Label (n_outcomes, ...) arrays. The dimensions `along` are their further axes, and come first."""
        along, variables = along or {}, {}
        for name, values in arrays.items():
            leading = tuple(along)[: values.ndim - 1]
            data = np.moveaxis(values, 0, -1).reshape((*values.shape[1:], *self.shape))
            # Images often have a z axis, and one name can't be both.
            label = "z_score" if name == "z" and ("z" in self.dims or "z" in self.labels.coords) else name
            variables[label] = xr.Variable(
                (*leading, *self.dims), data, _STATUS_ATTRS if name == "status" else None, fastpath=True
            )
        out = xr.Dataset(variables, self.labels.coords, {**self.labels.attrs, **(attrs or {})})
        return (
            out.assign_coords({name: np.array(labels, object) for name, labels in along.items()})
            if along
            else out
        )

    def array(
        self, name: str, values: np.ndarray, along: Mapping[str, Sequence] | None = None
    ) -> xr.DataArray:
        key = name if name in _RESULT_NAMES else "stat"  # a dimension may well be called n or sigma
        return self.dataset({key: values}, along)[key].rename(name).assign_attrs(self.labels.attrs)

    def require_free(self, names: Collection[str]) -> None:
        """Refuse if an analysis can't add variables of these names."""
        if clash := set(names) & {*self.dims, *self.labels.coords}:
            raise DistGLMError(
                f"The result has a variable named {listing(clash)}, so rename that dimension or coordinate."
            )

    def without(self, dim: str) -> "Grid":
        """What is left once an analysis has used up a dimension."""
        labels = self.labels.drop_vars(
            [name for name, each in self.labels.coords.items() if dim in each.dims]
        )
        if geometry_of(labels) is None:
            labels = without_geometry(labels)
        rest = {other: size for other, size in self.sizes.items() if other != dim}
        return Grid(tuple(rest), tuple(rest.values()), labels)

    def mask_at(self, index: np.ndarray) -> np.ndarray:
        """True at these flat positions."""
        mask = np.zeros(self.shape, bool)
        mask.flat[index] = True
        return mask

    def mask(self, mask: Any) -> np.ndarray:
        """A mask as booleans on this grid, matched by its labels."""
        if not isinstance(mask, xr.DataArray):
            raise DistGLMError(
                f"The mask must be a variable's name or a boolean DataArray, not a {type(mask).__name__}."
            )
        if not set(mask.dims) <= set(self.dims):
            raise DistGLMError(
                f"The mask has the dimensions {mask.dims}, but the outcomes have {self.dims}. "
                "To drop single values, set them to NaN."
            )
        for name, size in self.sizes.items():
            if mask.sizes.get(name, size) != size:
                raise DistGLMError(
                    f"The mask has {mask.sizes[name]} entries along {name!r}, but the outcome has {size}."
                )
            own, given = self.labels.indexes.get(name), mask.indexes.get(name)
            if own is not None and given is not None and not own.equals(given):
                if not (given.is_unique and own.isin(given).all()):
                    raise DistGLMError(f"The mask's {name!r} coordinate differs from the outcome's.")
                mask = mask.isel({name: given.get_indexer(own)})
        values = mask.variable.compute().set_dims(self.sizes).values
        if values.dtype.kind not in "biuf" or not (np.isin(values, (0, 1)) | np.isnan(values)).all():
            raise DistGLMError("The mask must hold only True and False (or 1 and 0). Threshold it first.")
        if not (values == 1).any():
            raise DistGLMError("The mask leaves no outcomes.")
        return np.asarray(values == 1)
