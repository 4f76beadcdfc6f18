"""Build a store from a table that may be larger than memory."""

import fnmatch
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
import zarr

from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown
from distglm.formats.cells import Block, Sheet
from distglm.formats.columns import Survey, is_text, to_numbers
from distglm.formats.participants import OBSERVATION, Keys, covariates, rows_of_frames, storable_names
from distglm.formats.tables import Reading, Table, as_text, in_order
from distglm.formats.transposing import Piece, batch_bytes, create_outcome, fill, scratch_in
from distglm.storage.writing import CODECS, write_dataset

FEATURE = "feature"
_CHUNK_ROWS = 2**17


def write_matrix(
    store: Path, sheet: Sheet, frame: pd.DataFrame, keys: Keys, name: str, reading: Reading, ordered: bool
) -> None:
    """Store a table of samples by features, either way round, with the participant table's columns."""
    ids = set(frame[keys.id]) if keys.id else set()
    key = sheet.names.index(keys.id) if keys.id in sheet.names else 0
    labels = [
        label for block in sheet.blocks() for label in as_text(block.take([key]).to_pandas()).fillna("")
    ]
    others = [column for column in range(len(sheet.names)) if column != key]
    in_header, in_rows = len(ids.intersection(sheet.names)), len(ids.intersection(labels))
    if in_header == in_rows > 0 and keys.id not in sheet.names:
        raise DistGLMError(
            f"The ids are in both the header and the first column of {sheet.path}. If its rows are the "
            f"samples, name that column {keys.id!r}; otherwise give the features names that are not ids."
        )
    across = in_header > in_rows and keys.id not in sheet.names
    if not in_header and not in_rows and ordered:
        raise DistGLMError(f"{sheet.path} names none of the table's ids, in its header or its first column.")
    if across:
        samples, features = [sheet.names[column] for column in others], labels
    else:
        samples, features = labels, [sheet.names[column] for column in others]
    rows = rows_of_frames(frame, keys, samples, len(samples), ordered, sheet.path)
    kept = rows >= 0
    if (repeated := pd.Index(features).duplicated()).any():
        message = f"{sheet.path} repeats the features {listing(np.array(features)[repeated])}. All are kept."
        warnings.warn(message, DistGLMWarning, stacklevel=2)
    table = covariates(frame.iloc[rows[kept]], OBSERVATION, keys.factors(frame), [name, FEATURE])
    if across:
        _write_outcome(
            store, name, sheet, np.array(others)[kept], reading, np.arange(kept.sum()), len(features)
        )
    else:
        _write_outcome(store, name, sheet, others, reading, np.where(kept, np.cumsum(kept) - 1, -1), None)
    attrs = {**keys.attrs, "outcome": name, "zeros": "data"}
    write_dataset(table.assign_coords({FEATURE: np.array(features, object)}).assign_attrs(attrs), store)


def write_table(
    store: Path, sheet: Sheet, keys: Keys, outcomes: Sequence[str], name: str, reading: Reading
) -> None:
    """Store each column as a variable, but gather those that match `outcomes` into one."""
    features = _matching(outcomes, [column for column in sheet.names if column != keys.id])
    gathered = set(features)
    others = [column for column in sheet.names if column not in gathered]
    names = storable_names(others, [name, FEATURE] if features else [])
    table = Table(sheet, reading, [keys.id] if keys.id else [], others)
    dataset = xr.Dataset(attrs={**keys.attrs, "zeros": "data"})
    if features:
        columns = [at for at, column in enumerate(sheet.names) if column in gathered]
        _write_outcome(store, name, sheet, columns, reading, np.arange(table.n_rows), None)
        dataset = dataset.assign_coords({FEATURE: np.array(features, object)}).assign_attrs(outcome=name)
    write_dataset(dataset, store)
    if names:
        _write_columns(store, table, names, keys.id)


def _matching(patterns: Sequence[str], columns: list[str]) -> list[str]:
    chosen: set[str] = set()
    known = set(columns)
    for pattern in patterns:
        first, _, last = pattern.partition(":")
        if pattern in known:
            found = [pattern]
        elif first in known and last in known:
            found = columns[columns.index(first) : columns.index(last) + 1]
        else:
            found = [column for column in columns if fnmatch.fnmatchcase(column, pattern)]
        if not found:
            raise unknown("outcome column", pattern, columns)
        chosen.update(found)
    return [column for column in columns if column in chosen]


def _write_columns(store: Path, table: Table, names: dict[str, str], id: str | None) -> None:
    """Write whole chunks only, so that none is written twice."""
    height = min(table.n_rows, _CHUNK_ROWS, max(batch_bytes() // (8 * len(names)), 1))
    arrays: dict[str, zarr.Array] = {}
    levels: dict[str, dict[str, None]] = {}
    start = 0
    for frame in _in_heights(table.frames(), height, levels, id):
        for column, name in names.items():
            values, attrs = _encoded(frame[column])
            if name not in arrays:
                arrays[name] = zarr.create_array(
                    store,
                    name=name,
                    shape=(table.n_rows,),
                    chunks=(height,),
                    dtype=str if values.dtype == object else values.dtype,
                    compressors=CODECS,
                    dimension_names=(OBSERVATION,),
                    attributes=attrs,
                    config={"write_empty_chunks": True},
                )
            arrays[name][start : start + len(frame)] = values
        start += len(frame)
    for column, seen in levels.items():
        arrays[names[column]].attrs["levels"] = in_order(seen) if column == id else table.levels(column, seen)


def _in_heights(
    frames: Iterator[pd.DataFrame], height: int, levels: dict[str, dict[str, None]], id: str | None
) -> Iterator[pd.DataFrame]:
    """Regroup the blocks, noting their factors' levels on the way."""
    held: list[pd.DataFrame] = []
    for frame in frames:
        for column in frame.select_dtypes("category"):
            levels.setdefault(column, {}).update(dict.fromkeys(frame[column].cat.categories))
        if id:
            levels.setdefault(id, {}).update(dict.fromkeys(frame[id].dropna().unique()))
        held.append(frame)
        if sum(map(len, held)) >= height:
            joined = pd.concat(held)
            whole = len(joined) - len(joined) % height
            yield joined.iloc[:whole]
            held = [joined.iloc[whole:]]
    if sum(map(len, held)):
        yield pd.concat(held)


def _encoded(column: pd.Series) -> tuple[np.ndarray, dict]:
    if column.dtype.kind in "biuf":
        return column.to_numpy(), {}
    if column.dtype.kind == "M":
        microseconds = (column - pd.Timestamp(0)) / pd.Timedelta(microseconds=1)
        return microseconds.to_numpy(float), {"units": "microseconds since 1970-01-01"}
    return column.astype("str").fillna("").to_numpy(object), {}


def _write_outcome(
    store: Path,
    name: str,
    sheet: Sheet,
    columns: Sequence[int] | np.ndarray,
    reading: Reading,
    rows: np.ndarray,
    n_features: int | None,
) -> None:
    """`rows` places each sample. The samples are the `columns` if `n_features` is given, else the lines."""
    with scratch_in(store) as folder:
        pieces, start = [], 0
        for values in _numbers(sheet, list(columns), reading):
            count = values.shape[1]
            if n_features is None:
                piece = Piece.write(folder, values.T, rows[start : start + count])
            else:
                piece = Piece.write(folder, values, rows, start)
            pieces.append(piece)
            start += count
        sizes = {
            OBSERVATION: int(rows.max()) + 1,
            FEATURE: len(columns) if n_features is None else n_features,
        }
        fill(create_outcome(store, name, sizes, np.result_type(*{piece.dtype for piece in pieces})), pieces)


def _numbers(sheet: Sheet, columns: list[int], reading: Reading) -> Iterator[np.ndarray]:
    """Each block as an array of (columns, lines). The whole matrix must be written in one style."""
    survey = Survey()
    for block in sheet.blocks():
        if not is_text(cells := block.take(columns)):
            break
        survey.see(cells, block.lines, reading.missing_numbers)
        if reading.decimal in survey.not_number or not survey.signs:
            raise _not_a_number(sheet, block, columns, survey, reading.decimal)
    evidence = {","} if sheet.separator == ";" and "," in survey.with_sign else set()
    decimal = reading.decimal or survey.decimal_sign(evidence, str(sheet.path))
    for block in sheet.blocks():
        cells = block.take(columns)
        if is_text(cells):
            values = to_numbers(cells, decimal, reading.missing_numbers)
        elif (
            pa.types.is_integer(cells.type)
            or pa.types.is_floating(cells.type)
            or pa.types.is_decimal(cells.type)
        ):
            kind = cells.type if cells.type == pa.float32() else pa.float64()
            values = cells.cast(kind, safe=False).to_numpy(zero_copy_only=False)
        else:
            raise DistGLMError(f"The outcomes in {sheet.path} are {cells.type}, not numbers.")
        yield reading.blanked(values).reshape(len(columns), -1)


def _not_a_number(
    sheet: Sheet, block: Block, columns: list[int], survey: Survey, sign: str | None
) -> DistGLMError:
    value, line = survey.stray(sign)
    at = block.take(columns).index(value).as_py()
    column = f", in column {sheet.names[columns[at // len(block.lines)]]!r}," if at >= 0 else ""
    return DistGLMError(
        f"{value!r} on line {line} of {sheet.path}{column} is not a number written like the others. "
        "If it means missing, name it with --missing."
    )
