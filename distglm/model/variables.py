"""The user's variables by name, as plain numbers or text."""

import os
import uuid
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from zarr.abc.store import Store

from distglm.engine.source import Source, sliced
from distglm.errors import DistGLMError, unknown
from distglm.storage import reading
from distglm.storage.netcdf import is_netcdf

Data: TypeAlias = xr.Dataset | xr.DataArray | pd.DataFrame | str | os.PathLike | Store

_CONTIGUOUS_BYTES = 8 * 2**20
_SUBJECT_DIMENSIONS = ("subject", "subject_id", "participant", "participant_id")


class Variables:
    """A Dataset's or a DataFrame's variables by name. A DataFrame's columns are converted only when used."""

    def __init__(self, data: Data) -> None:
        if isinstance(data, str | os.PathLike | Store):
            if isinstance(data, str | os.PathLike) and os.path.isfile(data) and not is_netcdf(data):
                raise DistGLMError(
                    f"{data} is a file, not a Zarr store. Read a table with dg.read_table, or use dg.ingest."
                )
            data = reading.open(data)
        if isinstance(data, xr.DataArray):
            data = data.to_dataset(name="y" if data.name is None else data.name)
        self.frame = data if isinstance(data, pd.DataFrame) else None
        if self.frame is not None:
            index = self.frame.index
            self.row_dim = str(index.name or "index")
            labelled = not (isinstance(index, pd.MultiIndex) or index.equals(pd.RangeIndex(len(index))))
            data = xr.Dataset(
                coords={self.row_dim: np.asarray(index)} if labelled else {}, attrs=self.frame.attrs
            )
        if not isinstance(data, xr.Dataset):
            raise DistGLMError(
                f"The data must be a Dataset, a DataFrame or a store's path, not a {type(data).__name__}."
            )
        self.dataset = data
        self.columns = [
            name
            for name in (data.data_vars if self.frame is None else self.frame.columns)
            if isinstance(name, str)
        ]

    @property
    def source(self) -> xr.Dataset | pd.DataFrame:
        return self.dataset if self.frame is None else self.frame

    def __contains__(self, name: str) -> bool:
        return name in self.columns or name in self.dataset.variables

    def __getitem__(self, name: str) -> xr.Variable:
        if name not in self:
            raise unknown("column", name, dict.fromkeys([*self.columns, *self.dataset.variables]))
        if self.frame is None or name not in self.columns:
            return _in_chunks(self.dataset.variables[name])
        column = self.frame[name]
        if isinstance(column, pd.DataFrame):
            raise DistGLMError(f"The data have {column.shape[1]} columns named {name!r}.")
        values, attrs = _from_pandas(column.array)
        return xr.Variable(self.row_dim, values, attrs, fastpath=True)

    def subject_id(self, dim: str | None = None) -> str | None:
        """The variable that the attribute `subject_id` names, or else the labels of a `dim` named like subjects."""
        name = self.dataset.attrs.get("subject_id", dim if dim in _SUBJECT_DIMENSIONS else None)
        return name if self.lies_along(name, dim) else None

    def row_keys(self, dim: str) -> tuple[str, ...]:
        """The subject id and the visit variables, which tell the rows apart; none without a subject id."""
        visits = np.ravel(self.dataset.attrs.get("visit", ())).tolist()
        subject = self.subject_id(dim)
        return (subject, *(name for name in visits if self.lies_along(name, dim))) if subject else ()

    def lies_along(self, name: Any, dim: str | None) -> bool:
        """Whether it is a variable of one dimension, and of that one unless `dim` is None."""
        return name in self and len(dims := self[name].dims) == 1 and dim in (None, *dims)

    def one_dimensional(self) -> list[str]:
        return [name for name in self.columns if self.frame is not None or self[name].ndim == 1]


def _in_chunks(variable: xr.Variable) -> xr.Variable:
    """Keep a field in a file from being read whole: xarray gave it no chunks, or one, since it has none."""
    if variable.ndim < 2 or variable._in_memory or variable.dtype.kind not in "biuf":
        return variable
    if variable.chunks is None:
        variable = variable.chunk(variable.encoding.get("preferred_chunks", -1), name=uuid.uuid4().hex)
    if "preferred_chunks" in variable.encoding or variable.data.npartitions > 1:
        return variable
    if not (source := Source.of(variable.data)).streams:
        return variable
    step = max(_CONTIGUOUS_BYTES * len(variable) // max(variable.nbytes, 1), 1)
    blocks: Any = sliced(source.data, (step, *variable.shape[1:]))
    return variable.copy(deep=False, data=blocks)


def _from_pandas(array: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """Plain values, with a categorical's levels."""
    if isinstance(array.dtype, pd.CategoricalDtype):
        categories = array.dtype.categories
        levels = (
            categories.tolist() if categories.dtype.kind in "biuf" else [str(level) for level in categories]
        )
        return np.array([*levels, None], object)[array.codes], {"levels": levels}
    if isinstance(array, pd.arrays.NumpyExtensionArray) and array.dtype.kind != "O":
        return np.asarray(array), {}
    if array.dtype.kind in "biuf":
        return array.to_numpy(float, na_value=np.nan), {}
    return np.asarray(array) if array.dtype.kind in "mM" else array.to_numpy(object, na_value=None), {}


def numbers_or_text(name: str, variable: xr.Variable) -> xr.Variable:
    """As numbers or as text."""
    if not isinstance(variable.dtype, np.dtype):
        variable = xr.Variable(variable.dims, *_from_pandas(pd.array(variable.data)), fastpath=True)
    if variable.dtype.kind in "ST":
        variable = variable.astype(str if variable.dtype.kind == "S" else object)
    if variable.dtype.kind == "O" and not variable.chunks and "levels" not in variable.attrs:
        kind = pd.api.types.infer_dtype(variable.values.ravel())
        if kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"):
            return variable.copy(
                data=np.where(pd.isna(variable.values), np.nan, variable.values).astype(float)
            )
        if kind not in ("string", "mixed", "mixed-integer") or any(
            hasattr(v, "calendar") for v in variable.values.flat[:1]
        ):
            raise _wrong_type(name, kind)
    if variable.dtype.kind not in "biufOU":
        raise _wrong_type(name, variable.dtype)
    return variable


def _wrong_type(name: str, kind: object) -> DistGLMError:
    return DistGLMError(
        f"{name!r} holds {kind} values. Convert it to real numbers (a date to years, say) or to text."
    )
