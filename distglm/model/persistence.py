"""`dg.save` and `dg.load`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from distglm import __version__, settings
from distglm.engine.graph import Graph
from distglm.engine.summaries import Part, StoredPart, Summaries, loaded, store_part
from distglm.errors import DistGLMError
from distglm.kernels.basis import Basis, Centring
from distglm.kernels.combining import about_the_mean
from distglm.kernels.rebasing import level_of
from distglm.kernels.robust import Robust
from distglm.kernels.solution import Solution
from distglm.model import error_models
from distglm.model.design import Design
from distglm.model.fitted import Fit
from distglm.model.grid import Grid
from distglm.model.growth.pieces import Piece
from distglm.model.growth.roster import Roster
from distglm.model.origin import Origin
from distglm.model.specification import Specification
from distglm.model.survey import RowCounts
from distglm.model.variables import Data
from distglm.storage.pinning import reopening
from distglm.storage.reading import Location, OpenStore
from distglm.storage.writing import new_store, write_arrays, write_attributes, write_dataset

FIT_GROUP = "fit"


def save(
    result: xr.Dataset | xr.DataArray | Fit,
    path: str | os.PathLike,
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Write a Dataset or a Fit to a Zarr store, with checksums, completely or not at all.

    Nothing is replaced unless `overwrite` is set, and even then only a Zarr store. `path` can be an fsspec
    URL, with `storage_options` as in `open`.
    """
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=result.name or "values")
    if not isinstance(result, xr.Dataset | Fit):
        raise DistGLMError(f"save takes a Dataset or a Fit, then a path; got a {type(result).__name__}.")
    with new_store(
        path, "fit" if isinstance(result, Fit) else "dataset", overwrite, storage_options
    ) as store:
        if isinstance(result, Fit):
            _write_fit(result, store)
        else:
            write_dataset(result, store)


def save_analysis(
    fit: Fit | None,
    tests: Sequence[xr.Dataset],
    path: str | os.PathLike,
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> None:
    with new_store(path, "dataset" if tests else "fit", overwrite, storage_options) as store:
        write_analysis(fit, tests, store)


def write_analysis(fit: Fit | None, tests: Sequence[xr.Dataset], store: Path) -> None:
    """The first test at the store's root, the others in tests/2, tests/3, ... and the Fit in fit."""
    groups = [f"tests/{number}" for number in range(2, len(tests) + 1)]
    for test, group in zip(tests, ["", *groups], strict=False):
        write_dataset(test if group else test.assign_attrs(other_tests=groups), store, group)
    if fit is not None:
        _write_fit(fit, store)


@reopening
def load(
    path: Location,
    *,
    group: str = "",
    data: Data | list[Data] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> xr.Dataset | Fit:
    """Return what `save` wrote: a lazy, checked Dataset, or a Fit.

    Parameters
    ----------
    group
        In a store from ``distglm fit``, ``"fit"`` gives the Fit and ``"tests/2"`` the second test.
    data
        The Fit's data, if they have moved or were never in a store. Only residuals and the like need them.
        For an updated or merged fit they can be a list, which together holds each row once.
    """
    store = OpenStore.at(path, storage_options)
    if store.manifest is not None and (group == FIT_GROUP or (not group and store.manifest.kind == "fit")):
        return read_fit(store, data)
    return store.dataset(group)


@reopening
def load_fit(path: Location, storage_options: dict[str, Any] | None = None) -> Fit:
    """The Fit in a store from `save` or from `save_analysis`."""
    store = OpenStore.at(path, storage_options)
    if store.manifest is None or FIT_GROUP not in store.root:
        raise DistGLMError(f"{store.root.store} holds no saved fit. To fit it as data, give a formula.")
    return read_fit(store, None)


def _write_fit(fit: Fit, store: Path) -> None:
    specification = fit.specification
    basis, grid = specification.basis, specification.grid
    write_dataset(grid.labels, store, f"{FIT_GROUP}/grid")
    for name, extra in fit.extras.items():
        write_dataset(extra.to_dataset(name=name), store, f"{FIT_GROUP}/extras/{name}")
    arrays = {**asdict(basis.centring), "kept": basis.kept, "transform": basis.transform, "null": basis.null}
    write_arrays(arrays, store, f"{FIT_GROUP}/basis")
    roster = None
    if specification.roster is not None and specification.dependence is not None:
        roster, hashes = specification.roster.to_record()
        write_arrays({**hashes, "dependence": specification.dependence}, store, f"{FIT_GROUP}/growth")
    write_arrays({}, store, f"{FIT_GROUP}/parts")
    graph, parts, level = Graph("saving"), [], level_of(basis) if roster else 0.0
    for number, piece in enumerate(fit.summaries.pieces()):
        args = piece, level, store, f"{FIT_GROUP}/parts/{number}"
        held = isinstance(piece, Solution)
        parts.append(
            _store_shareable(*args) if held else graph.work("save-summaries", _store_shareable, *args)
        )
    copied = iter(graph.run([part for part in parts if not isinstance(part, StoredPart)]))
    stored = [part if isinstance(part, StoredPart) else next(copied) for part in parts]
    write_attributes(
        store,
        FIT_GROUP,
        {
            "version": __version__,
            "design": specification.design.to_json(),
            "noise": basis.noise,
            "dims": grid.dims,
            "shape": grid.shape,
            "dim": specification.dim,
            "rows": asdict(specification.rows),
            "robust": specification.robust and asdict(specification.robust),
            "absent_chunks": specification.absent_chunks,
            "vcov": specification.vcov,
            "cluster": specification.cluster,
            "errors": specification.errors
            and [type(specification.errors).__name__, specification.errors.to_json()],
            "source": fit.origin.address,
            "snapshot": fit.origin.snapshot,
            "roster": roster,
            "parts": [(part.first, part.last) for part in stored],
            "extras": list(fit.extras),
        },
    )


def _store_shareable(part: Part, level: float, store: Path, group: str) -> StoredPart:
    return store_part(about_the_mean(loaded(part), level), store, group)


def read_fit(store: OpenStore, data: Data | list[Data] | None) -> Fit:
    record: dict[str, Any] = store.group(FIT_GROUP).attrs.asdict()
    arrays = store.read_arrays(f"{FIT_GROUP}/basis")
    basis = Basis(Centring(arrays.pop("constant"), arrays.pop("means")), noise=record["noise"], **arrays)
    grid = Grid(tuple(record["dims"]), tuple(record["shape"]), store.dataset(f"{FIT_GROUP}/grid").compute())
    specification = Specification(
        Design.from_json(record["design"]),
        basis,
        grid,
        record["dim"],
        RowCounts(**record["rows"]),
        record["robust"] and Robust(**record["robust"]),
        record["absent_chunks"],
        record["vcov"],
        record["cluster"],
        record["errors"] and error_models.named(record["errors"][0]).from_json(record["errors"][1]),
    )
    if record["roster"] is not None:
        hashes = store.read_arrays(f"{FIT_GROUP}/growth")
        dependence = hashes.pop("dependence")
        specification = replace(
            specification, roster=Roster.from_record(record["roster"], hashes), dependence=dependence
        )
    stored = [StoredPart(store, f"{FIT_GROUP}/parts/{k}", *ends) for k, ends in enumerate(record["parts"])]
    size = sum(
        np.prod(array.shape) * array.dtype.itemsize
        for part in stored
        for array in store.arrays(part.group).values()
    )
    parts: Sequence[Part] = [part.load() for part in stored] if size <= settings.summary_bytes() else stored
    extras = {name: store.dataset(f"{FIT_GROUP}/extras/{name}")[name].compute() for name in record["extras"]}
    given = [] if data is None else data if isinstance(data, list | tuple) else [data]
    origin = Origin(record["source"], [Piece(each) for each in given], snapshot=record["snapshot"])
    return Fit(specification, Summaries.of(parts), extras, origin)
