"""The [data] table: a store or a table, or data that are first made from them, such as regions' means."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from distglm.errors import DistGLMError
from distglm.formats import averaging
from distglm.formats.tables import read_table
from distglm.jobs.inputs import Input, changed, digest
from distglm.jobs.options import (
    Options,
    check_keys,
    location_in,
    parameters,
    public,
    read_options,
    storage_options_in,
)
from distglm.jobs.outputs import Output
from distglm.jobs.workspace import beside
from distglm.storage import reading
from distglm.storage.addresses import child
from distglm.storage.identity import Change

_STEPS = ("regions", "first_level")


class Step(ABC):
    """Makes the data that are analysed from those that are read. `implies_model` if it makes a design too."""

    options: Options
    inputs: list[Input]
    implies_model = False

    @abstractmethod
    def outline(self) -> xr.Dataset:
        """Check the step, and give data like those that it would make, without reading an outcome."""

    @abstractmethod
    def make(self, scratch: Path) -> xr.Dataset: ...

    def model(self, data: xr.Dataset) -> dict[str, Any]:
        """The arguments of `dg.fit` that it implies."""
        return {}


@dataclass(frozen=True)
class Source:
    """`target` is where the data that `step` makes are kept."""

    data: Input
    written: str
    reading: Options
    step: Step | None
    target: str | None

    @property
    def implies_model(self) -> bool:
        return bool(self.step and self.step.implies_model)

    @property
    def inputs(self) -> list[Input]:
        return [self.data, *(self.step.inputs if self.step else ())]

    @property
    def recorded(self) -> dict[str, Any]:
        step = {self.step.options.where.rpartition(".")[2]: self.step.options.recorded} if self.step else {}
        return {"path": self.written, **self.reading.recorded, **step}

    @cached_property
    def variables(self) -> list[str]:
        """Of a store; a table is known as a whole."""
        if self.data.is_file:
            return []
        return sorted(reading.OpenStore.at(self.data.location, self.data.storage_options).root.array_keys())

    def outline(self) -> Any:
        """The data, or what stands for them until a step has made them."""
        if self.step is not None:
            with self.step.options.blamed():
                return self.step.outline()
        with self.reading.blamed():
            return self.data.read(**self.reading.values)

    def snapshot(self, variables: list[str], dim: str) -> dict[str, Any]:
        if self.step is None:
            return self.data.snapshot(variables, dim)
        return {"files": self._files, **self.data.snapshot(self.variables, "")}

    def change_since(self, snapshot: Mapping[str, Any]) -> Change:
        if snapshot.get("files") != (self._files if self.step else None):
            return changed("the files that the data are made from have changed")
        return self.data.change_since({key: value for key, value in snapshot.items() if key != "files"})

    @cached_property
    def _files(self) -> str:
        return digest(self.variables, [each.identity for each in self.inputs[1:]])


def read_source(table: Any, folder: Path, output: Output) -> Source:
    known = parameters(read_table, skip=["path"])
    own = ["path", "storage_options", *_STEPS]
    options = read_options(table, "data", known, folder, own)
    steps = [name for name in _STEPS if name in table]
    if len(steps) > 1:
        raise DistGLMError("data: A job takes regions or first_level, not both. Give each a job of its own.")
    runs = table.get("path") if steps == ["first_level"] and isinstance(table.get("path"), list) else None
    if (location := location_in({"path": runs[0]} if runs else table, "data", "path", folder)) is None:
        raise DistGLMError("data.path is missing.")
    with Options("data.path").blamed():
        data = Input("data.path", location, storage_options_in(table, "data"), bulky=steps == ["first_level"])
    if options.values and (steps or not data.is_file):
        raise DistGLMError(
            f"data.{next(iter(options.values))} applies only to a table that is analysed itself."
        )
    if not steps:
        return Source(data, public(table["path"]), options, None, None)
    where, given = f"data.{steps[0]}", table[steps[0]]
    step: Step
    if steps == ["regions"]:
        step = _Regions(given, folder, data)
    else:
        from distglm.jobs.first_level import FirstLevel

        step = FirstLevel(given, folder, table["path"])
    place, name = beside(output.path)
    target = location_in(given, where, "out", folder) or child(
        place, f"{name.removesuffix('.zarr')}-data.zarr"
    )
    return Source(data, public(table["path"]), options, step, str(target))


def with_defaults(function: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = inspect.signature(function).bind_partial(**values)
    arguments.apply_defaults()
    return dict(arguments.arguments)


class _Regions(Step):
    def __init__(self, table: Any, folder: Path, data: Input) -> None:
        known = parameters(averaging.regions, skip=["data", "out", "overwrite"])
        check_keys(table, "data.regions", [*known, "out"])
        self.options, self._data = read_options(table, "data.regions", known, folder, ["out"]), data
        self.inputs = list(self.options.files)
        if data.is_file:
            raise DistGLMError("data.regions needs a store as data.path, not a table.")

    def outline(self) -> xr.Dataset:
        data: Any = self._data.read()
        values = averaging.outcome_of(data, *map(self.options.values.get, ("outcome", "dim")))
        dim, first = values.dims[0], data.isel({values.dims[0]: [0]})
        blank = (values.dims, np.zeros((1, *values.shape[1:]), np.float32))
        sample = averaging.regions(first.assign({values.name: blank}), **self.options.values)
        whole = data[[name for name in sample.variables if dim in sample[name].dims and name != values.name]]
        means = sample[values.name].variable.isel({dim: np.zeros(data.sizes[dim], int)})
        return sample.drop_dims([dim]).merge(whole, compat="override").assign({values.name: means})

    def make(self, scratch: Path) -> xr.Dataset:
        data: Any = self._data.read()
        return averaging.regions(data, **self.options.values)
