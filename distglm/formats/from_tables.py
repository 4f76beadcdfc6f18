"""Build a store from a table that may be larger than memory."""

import fnmatch
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown
from distglm.formats.cells import Block, Sheet
from distglm.formats.columns import Survey, is_text, to_numbers
from distglm.formats.destination import Destination
from distglm.formats.existing import Existing
from distglm.formats.participants import Keys, rows_of_frames, storable_columns, storable_names, stored_name
from distglm.formats.repeats import key_columns
from distglm.formats.tables import Reading, Table, as_text, in_order
from distglm.formats.transposing import Piece, scratch_in

FEATURE = "feature"


def write_matrix(out: Destination, sheet: Sheet, frame: pd.DataFrame, keys: Keys) -> None:
    """Store a table of samples by features, either way round, with the participant table's columns."""
    name, ordered, wanted = out.options.outcome, out.options.in_order, out.new_rows(frame)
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
    rows = rows_of_frames(frame, keys, samples, len(samples), ordered, sheet.path, wanted)
    kept = rows >= 0
    if (repeated := pd.Index(features).duplicated()).any():
        message = f"{sheet.path} repeats the features {listing(np.array(features)[repeated])}. All are kept."
        warnings.warn(message, DistGLMWarning, stacklevel=2)
    places = _places(out, features, sheet)
    out.write_frame(storable_columns(frame.iloc[rows[kept]], keys.factors(frame), [name, FEATURE]))
    if across:
        _write_outcome(out, sheet, np.array(others)[kept], np.arange(kept.sum()), places, across)
    else:
        _write_outcome(out, sheet, others, _numbered(kept), places, across)
    out.write_labels(xr.Dataset(coords={FEATURE: np.array(features, object)}), keys, outcome=name)


def write_table(out: Destination, sheet: Sheet) -> None:
    """Store each column as a variable, but gather those that match the option `outcomes` into one."""
    options, keys = out.options, out.keys(sheet.names)
    candidates = [column for column in sheet.names if column != keys.id]
    if out.old and out.old.outcome and not options.outcomes:
        features = _as_before(out.old, candidates)
    else:
        features = _matching(options.outcomes, candidates)
    has_outcome = bool(features or (out.old and out.old.outcome))
    places = _places(out, features, sheet) if has_outcome else np.arange(0)
    gathered = set(features)
    others = [column for column in sheet.names if column not in gathered]
    names = storable_names(others, [options.outcome, FEATURE] if features else [])
    ids, reading = [keys.id] if keys.id else [], out.reading(others)
    table, wanted = Table(sheet, reading, ids, others), None
    if out.old:
        named = key_columns(out.old, options, others)
        wanted = out.new_rows(pd.concat([frame[named] for frame in table.frames()], ignore_index=True))
    columns = {name: column for column, name in names.items()}
    out.write_columns(
        (frame.rename(columns=names) for frame in _chosen_rows(table, wanted, keys.id)),
        table.n_rows if wanted is None else int(wanted.sum()),
        lambda name, seen: in_order(seen) if columns[name] == keys.id else table.levels(columns[name], seen),
    )
    if not features:
        return out.write_labels(xr.Dataset(), keys)
    rows = np.arange(table.n_rows) if wanted is None else _numbered(wanted)
    positions = [at for at, column in enumerate(sheet.names) if column in gathered]
    _write_outcome(out, sheet, positions, rows, places, across=False)
    out.write_labels(xr.Dataset(coords={FEATURE: np.array(features, object)}), keys, outcome=options.outcome)


def _places(out: Destination, features: Sequence[str], sheet: Sheet) -> np.ndarray:
    return out.old.feature_places(features, sheet.path) if out.old else np.arange(len(features))


def _numbered(kept: np.ndarray) -> np.ndarray:
    return np.where(kept, np.cumsum(kept) - 1, -1)


def _as_before(old: Existing, columns: list[str]) -> list[str]:
    """The store's features, wherever they now stand, and any new column that its patterns would gather."""
    chosen = set(old.dataset[FEATURE].values) if FEATURE in old.dataset.coords else set()
    for pattern in set(old.record["outcomes"]) - chosen:
        chosen.update(name for name in _matches(pattern, columns) if stored_name(name) not in old.columns)
    return [column for column in columns if column in chosen]


def _chosen_rows(table: Table, wanted: np.ndarray | None, id: str | None) -> Iterator[pd.DataFrame]:
    start = 0
    for frame in table.frames():
        if id:
            frame[id] = frame[id].astype("category")
        if wanted is not None and not (chosen := wanted[start : (start := start + len(frame))]).all():
            frame = frame[chosen]
            for column in frame.select_dtypes("category"):
                frame[column] = frame[column].cat.remove_unused_categories()
        yield frame


def _matching(patterns: Sequence[str], columns: list[str]) -> list[str]:
    chosen: set[str] = set()
    known = set(columns)
    for pattern in patterns:
        if not (found := [pattern] if pattern in known else _matches(pattern, columns)):
            raise unknown("outcome column", pattern, columns)
        chosen.update(found)
    return [column for column in columns if column in chosen]


def _matches(pattern: str, columns: list[str]) -> list[str]:
    first, _, last = pattern.partition(":")
    if first in columns and last in columns:
        return columns[columns.index(first) : columns.index(last) + 1]
    return [column for column in columns if fnmatch.fnmatchcase(column, pattern)]


def _write_outcome(
    out: Destination,
    sheet: Sheet,
    columns: Sequence[int] | np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    across: bool,
) -> None:
    """`rows` places each sample and `places` each feature. If `across`, the samples are the `columns`."""
    with scratch_in(out.store) as folder:
        pieces, start = [], 0
        for values in _numbers(sheet, list(columns), out.options.reading):
            lines = slice(start, start := start + values.shape[1])
            if across:
                pieces.append(Piece.write(folder, values, rows, places=places[lines]))
            elif (rows[lines] >= 0).any():
                pieces.append(Piece.write(folder, values.T, rows[lines], places=places))
        sizes = {out.dim: int(rows.max()) + 1, FEATURE: places.size}
        out.write_outcome(
            out.options.outcome, sizes, np.result_type(*{piece.dtype for piece in pieces}), pieces
        )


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
