"""Write results as files that other programs open, with BIDS-style names."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from isal import igzip

from distglm.errors import DistGLMError, listing, unknown
from distglm.formats.maps import as_image, intent_of, mesh_image
from distglm.geometry import (
    ATTRIBUTE,
    TEST_DIMS,
    Grayordinates,
    Grid,
    Surface,
    Volume,
    geometry_of,
    places,
    without_geometry,
)
from distglm.storage.reading import OpenStore

# A file's name, and the function that writes it to a path.
Planned = tuple[str, Callable[[Path], object]]

_IMAGES: dict[str, tuple[type, str]] = {
    "nifti": (Volume, ".nii.gz"),
    "gifti": (Surface, ".func.gii"),
    "cifti": (Grayordinates, ".dscalar.nii"),
}
FORMATS = (*_IMAGES, "netcdf", "csv", "parquet")

_WORDS = {"-": " minus ", "+": " plus ", ":": " by ", "*": " times ", "=": " eq ", "/": " over ", ".": "p"}
_COLUMN_ORDER = ("effect", "se", "ci_low", "ci_high", "stat", "df_num", "df", "p", "p_adj", "mlog10p", "z")
_LONGEST_LABEL = 60
_FORMULA_START = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def export(
    results: xr.Dataset | str | os.PathLike,
    out: str | os.PathLike,
    *,
    formats: str | Sequence[str] = (),
    prefix: str = "",
    overwrite: bool = False,
    tables: Callable[[xr.Dataset], dict[str, pd.DataFrame]] = lambda _: {},
) -> list[Path]:
    """`distglm.findings.export`, where `tables` gives the further tables of each test, by name."""
    formats = list(dict.fromkeys([formats] if isinstance(formats, str) else formats))
    for format in formats:
        if format not in FORMATS:
            raise unknown("format", format, FORMATS)
    if not re.fullmatch(r"(\w[\w.+-]*)?", prefix):
        raise DistGLMError(f"The prefix {prefix!r} may hold only letters, digits and the signs _ . + -")
    tests = tests_in(results)
    labels = _distinct([str(test.attrs.get("hypothesis", "test")) for test in tests])
    planned: list[Planned] = []
    for test, label in zip(tests, labels, strict=True):
        stem = "_".join(filter(None, [prefix.rstrip("_"), f"contrast-{label}"]))
        result = test.compute()
        planned += _plan(result, stem, formats)
        planned += [
            (f"{stem}_{name}.csv", partial(_write_csv, table)) for name, table in tables(result).items()
        ]
    return _write(planned, Path(out).expanduser(), overwrite)


def tests_in(results: xr.Dataset | str | os.PathLike) -> list[xr.Dataset]:
    """Every test of a store, lazily."""
    if isinstance(results, xr.Dataset):
        tests = [results]
    elif isinstance(results, str | os.PathLike):
        store = OpenStore.at(results)
        first = store.dataset()
        tests = [
            first,
            *(store.dataset(group) for group in first.attrs.get("other_tests", ())),
        ]
    else:
        raise DistGLMError(f"Can't export a {type(results).__name__}. Export a test: fit.test(...).")
    # Means and predictions have no p, but name their analysis. So do data with terms removed.
    if not {"p", "stat"} & set(tests[0].data_vars) and tests[0].attrs.get("test") in (None, "removal"):
        raise DistGLMError("There is no test result here. Fit a model and test a hypothesis (--test) first.")
    return tests


def _plan(result: xr.Dataset, stem: str, formats: list[str]) -> Iterator[Planned]:
    named = [result[name] for name in ("stat", "p") if name in result]
    geometry, main = geometry_of(result), named[0] if named else max(result.values(), key=np.ndim)
    native = [format for format, (kind, _) in _IMAGES.items() if isinstance(geometry, kind)]
    outcome_dims = set(main.dims) - set(TEST_DIMS)
    for format in (
        formats or native or ["netcdf" if isinstance(geometry, Grid) or len(outcome_dims) > 1 else "csv"]
    ):
        if format == "netcdf":
            yield f"{stem}_statmap.nc", partial(_write_netcdf, result)
        elif format in ("csv", "parquet"):
            write = _write_csv if format == "csv" else _write_parquet
            yield f"{stem}_stats.{format}", partial(write, _table(result, main.dims))
        elif format in native:
            yield from _plan_images(result, stem, _IMAGES[format][1])
        else:
            possible = listing([*native, "netcdf", "csv", "parquet"])
            raise DistGLMError(
                f"These results have no geometry for {format}. They can be written as {possible}."
            )
    if set(formats) != {"netcdf"}:
        for name, variable in result.data_vars.items():
            if not set(variable.dims) <= set(main.dims) or (not outcome_dims & set(variable.dims) and native):
                table = _table(result[[name]], variable.dims)
                yield f"{stem}_desc-{_label(str(name))}_values.csv", partial(_write_csv, table)
    yield f"{stem}_statmap.json", partial(_write_sidecar, result)


def _plan_images(result: xr.Dataset, stem: str, suffix: str) -> Iterator[Planned]:
    geometry = geometry_of(result)
    assert isinstance(geometry, Volume | Surface | Grayordinates)
    for name, variable in result.data_vars.items():
        if geometry.dim not in variable.dims:
            continue
        others = [dim for dim in variable.dims if dim != geometry.dim]
        entities = [
            [f"{_label(str(dim))}-{label}" for label in _distinct(result[dim].values)] for dim in others
        ]
        statistic = _label(
            variable.attrs.get("symbol", "F" if "df_num" in result else "t") if name == "stat" else str(name)
        )
        for at in itertools.product(*map(range, map(len, entities))):
            part = result.isel(dict(zip(others, at, strict=True)))
            chosen = [names[i] for names, i in zip(entities, at, strict=True)]
            file = "_".join([stem, *chosen, f"stat-{statistic}", "statmap"]) + suffix
            yield file, partial(_write_image, part, str(name), statistic, geometry)
    if isinstance(geometry, Surface) and geometry.points is not None:
        yield f"{stem}_mesh.surf.gii", mesh_image(geometry).to_filename


def _label(text: str) -> str:
    """BIDS allows only letters and digits in a label."""
    text = re.sub(r"\[T\.", " ", text)
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"[-+:*=/]|\.(?=\d)", lambda sign: _WORDS[sign[0]], text))
    return "".join([*words[:1], *(word[0].upper() + word[1:] for word in words[1:])])[:_LONGEST_LABEL] or "x"


def _distinct(texts: Any) -> list[str]:
    """Labels that differ even on a file system that ignores case."""
    labels: dict[str, str] = {}
    for text in texts:
        base = _label(str(text))
        candidates = itertools.chain([base], (f"{base}{number}" for number in itertools.count(2)))
        label = next(candidate for candidate in candidates if candidate.lower() not in labels)
        labels[label.lower()] = label
    return list(labels.values())


def _table(result: xr.Dataset, dims: Sequence) -> pd.DataFrame:
    """One row for each cell of `dims`, with its place in the brain."""
    geometry = geometry_of(result)
    bare = without_geometry(result)
    bare = bare.drop_vars([name for name, v in bare.variables.items() if not set(v.dims) <= set(dims)])
    if isinstance(geometry, Volume | Surface | Grayordinates) and geometry.dim in dims:
        bare = bare.assign_coords({name: (geometry.dim, values) for name, values in places(geometry).items()})
    sizes = {dim: result.sizes[dim] for dim in dims}
    usual = [name for name in _COLUMN_ORDER if name in bare.data_vars]  # a store lists them alphabetically
    names = dict.fromkeys([*dims, *bare.coords, *usual, *bare.data_vars])
    return pd.DataFrame({name: bare[name].variable.set_dims(sizes).values.ravel() for name in names})


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell

    table = table.copy()
    for name in table:
        if table[name].dtype.kind not in "biufM":
            table[name] = table[name].map(inert)
    table.rename(columns=inert).to_csv(path, index=False)


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    table.to_parquet(path, index=False)


def _write_image(result: xr.Dataset, name: str, statistic: str, geometry: Any, path: Path) -> None:
    image = as_image(result[name].values, geometry, statistic, intent_of(name, result))
    if path.suffix == ".gz":
        path.write_bytes(igzip.compress(image.to_bytes(), 1, mtime=0))  # ten times as fast as zlib
    else:
        image.to_filename(path)


def _write_netcdf(result: xr.Dataset, path: Path) -> None:
    def plain(attrs: dict) -> dict:
        """NetCDF attributes are text, numbers or lists of numbers."""
        return {
            key: value if isinstance(value, str) or _is_numeric(value) else _json(value)
            for key, value in attrs.items()
        }

    copy = result.drop_encoding().copy()
    copy.attrs = plain({key: value for key, value in result.attrs.items() if key != "other_tests"})
    for variable in copy.variables.values():
        variable.attrs = plain(variable.attrs)
    copy.to_netcdf(path, engine="netcdf4")


def _is_numeric(value: object) -> bool:
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    return all(isinstance(item, int | float | np.number) and not isinstance(item, bool) for item in items)


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=lambda other: np.asarray(other).tolist())


def _write_sidecar(result: xr.Dataset, path: Path) -> None:
    record = {key: value for key, value in result.attrs.items() if key not in (ATTRIBUTE, "other_tests")}
    record["variables"] = {name: variable.attrs for name, variable in result.data_vars.items()}
    path.write_text(_json(record, 2) + "\n", encoding="utf-8")


def write_table(table: pd.DataFrame, path: str | os.PathLike, overwrite: bool = False) -> None:
    """One CSV file, with the same care as an export."""
    path = Path(path).expanduser()
    if path.suffix.lower() != ".csv":
        raise DistGLMError(f"The table is written as CSV, so its name must end in .csv; got {path.name!r}.")
    _write([(path.name, partial(_write_csv, table))], path.parent, overwrite)


def _write(planned: list[Planned], folder: Path, overwrite: bool) -> list[Path]:
    """Write everything aside first, so that a failure leaves the folder as it was."""
    paths = [folder / name for name, _ in planned]
    if len(set(paths)) < len(paths):
        raise DistGLMError("Two variables of the result would get the same file name. Rename one.")
    if taken := [path.name for path in paths if os.path.lexists(path) and (path.is_dir() or not overwrite)]:
        raise DistGLMError(
            f"{folder} already has {listing(taken, 3)}. To replace files, pass overwrite=True (--overwrite)."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export-", dir=folder) as aside, ThreadPoolExecutor(4) as pool:
            # Compression frees the interpreter, so images go in parallel; the NetCDF library must not.
            images = [
                pool.submit(write, Path(aside, name)) for name, write in planned if name.endswith(".gz")
            ]
            for name, write in planned:
                if not name.endswith(".gz"):
                    write(Path(aside, name))
            for image in images:
                image.result()
            for path in paths:
                Path(aside, path.name).replace(path)
    except OSError as error:
        raise DistGLMError(f"Could not write to {folder}: {error}") from error
    return paths
