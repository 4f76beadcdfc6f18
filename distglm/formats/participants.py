"""The participant table: its ids, its rows' match to the data, and its columns as variables."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown
from distglm.formats.cells import Sheet
from distglm.formats.tables import Reading, Table, as_factor, as_text, in_order

OBSERVATION = "observation"
RECORD = "_ingest"  # the group in which a store keeps what an append needs

_USUAL_IDS = ("participant_id", "subject_id", "subject", "sample_id", "id")
_USUAL_VISITS = ("visit", "visit_id", "session", "session_id", "ses", "timepoint", "run", "task", "condition")
_LISTED_PROBLEMS = 200


class Participants:
    """A table from a file or a DataFrame, whose column names are known before its rows are read."""

    def __init__(self, table: str | os.PathLike | pd.DataFrame, reading: Reading) -> None:
        self.reading = reading
        self._source: Sheet | pd.DataFrame
        if isinstance(table, pd.DataFrame):
            named_index = all(name is not None and name not in table for name in table.index.names)
            self._source = table.reset_index(drop=not named_index).rename(columns=str)
            self.columns, self.folder = list(self._source.columns), Path.cwd()
        else:
            self._source = Sheet(Path(table).expanduser(), reading.sheet)
            self.columns, self.folder = self._source.names, self._source.path.absolute().parent

    def read(self, verbatim: Sequence[str]) -> pd.DataFrame:
        """The typed table, with the `verbatim` columns as plain text."""
        if isinstance(self._source, Sheet):
            return Table(self._source, self.reading, verbatim).read()
        frame = self._source.copy()
        if frame.empty or not frame.columns.is_unique:
            raise DistGLMError("The table must have rows, and no two columns of one name.")
        require_columns([*verbatim, *self.reading.factors], self.columns)
        for name in self.columns:
            if name in verbatim:
                frame[name] = as_text(frame[name])
            elif name in self.reading.factors or isinstance(frame[name].dtype, pd.CategoricalDtype):
                frame[name] = as_factor(frame[name])
            elif frame[name].dtype.kind in "OT" and not _looks_numeric(frame[name]):
                frame[name] = as_factor(as_text(frame[name]))
        return frame

    def as_written(self, names: Sequence[str]) -> pd.DataFrame:
        """Some columns as plain text, for file names."""
        if isinstance(self._source, Sheet):
            return Table(self._source, self.reading, names, names).read()
        return self._source[list(dict.fromkeys(names))].apply(as_text)


def _looks_numeric(column: pd.Series) -> bool:
    text = as_text(column).dropna().astype(str).str.replace(",", ".")
    return bool(pd.to_numeric(text, errors="coerce").notna().mean() >= 0.5)


@dataclass(frozen=True)
class Keys:
    """The columns that identify a row: the subject, and the visit if subjects return."""

    id: str | None
    visit: tuple[str, ...] = ()

    @classmethod
    def choose(cls, columns: Sequence[str], id: str | None, visit: Sequence[str]) -> "Keys":
        require_columns([*([id] if id else []), *visit], columns)
        by_lowercase = {name.lower(): name for name in columns}
        id = id or next((by_lowercase[name] for name in _USUAL_IDS if name in by_lowercase), None)
        usual = [name for name in columns if name.lower() in _USUAL_VISITS and name != id]
        return cls(id, tuple(visit or usual) if id else ())

    @property
    def attrs(self) -> dict:
        return {"subject_id": self.id, "visit": list(self.visit)} if self.id else {}

    def factors(self, frame: pd.DataFrame) -> list[str]:
        """Ids are labels, and so are visits such as '01'."""
        coded = [name for name in self.visit if frame[name].dtype.kind in "OT"]
        return [self.id, *coded] if self.id else []

    def problems(self, frame: pd.DataFrame, must_differ: bool = False) -> list[str]:
        """Rows without an id, and rows with the same id and visit. With no visit, ids may repeat."""
        if self.id is None:
            return []
        problems = [f"Row {row + 1} has no {self.id}." for row in np.flatnonzero(frame[self.id].isna())]
        if self.visit or must_differ:
            names = [self.id, *self.visit]
            keys = frame[names].apply(as_text).fillna("").itertuples(index=False)
            described = (", ".join(f"{n} {v!r}" for n, v in zip(names, key, strict=True)) for key in keys)
            problems += repeats(described)
        return problems


def require_columns(names: Iterable[str], columns: Sequence[str]) -> None:
    for name in names:
        if name not in columns:
            raise unknown("column", name, columns)


def repeats(descriptions: Iterable[str]) -> list[str]:
    rows = defaultdict(list)
    for row, description in enumerate(descriptions, 1):
        rows[description].append(str(row))
    return [f"Rows {', '.join(same)} are duplicates: {what}." for what, same in rows.items() if len(same) > 1]


def refuse(problems: Sequence[str]) -> None:
    """Raise one error for all problems, if there are any."""
    if len(problems) == 1:
        raise DistGLMError(problems[0])
    if problems:
        more = len(problems) - _LISTED_PROBLEMS
        lines = [*problems[:_LISTED_PROBLEMS], *([f"... and {more} more."] if more > 0 else [])]
        raise DistGLMError("\n  ".join([f"{len(problems)} problems:", *lines]))


def rows_of_frames(
    frame: pd.DataFrame,
    keys: Keys,
    labels: Sequence[str] | None,
    count: int,
    in_order: bool,
    source: object,
    wanted: np.ndarray,
) -> np.ndarray:
    """For each of a stack's `count` observations, its row of the table, or -1 to leave it out.

    Only the `wanted` rows need data.
    """
    if in_order:
        if count != len(frame):
            raise DistGLMError(f"The table has {len(frame)} rows, but {source} has {count} observations.")
        refuse(keys.problems(frame))
        ids = [] if keys.id is None else list(frame[keys.id])
        if labels is not None and list(labels) != ids and set(labels) == set(ids):
            raise DistGLMError(f"{source} has the table's ids in another order. Leave out --in-order.")
        return np.where(wanted, np.arange(count), -1)
    advice = "If the rows are in the order of the data, say so with --in-order (in_order=True)."
    if labels is None or keys.id is None:
        lack = (
            f"{source} does not name its observations" if labels is None else "No id column is given (--id)"
        )
        raise DistGLMError(f"{lack}, so rows can't be joined by id. {advice}")
    ids, named = pd.Index(frame[keys.id]), pd.Index(labels)
    if not ids.isin(named).any():
        raise DistGLMError(
            f"No {keys.id} of the table ({listing(ids, 3)}) is among the observations of {source} "
            f"({listing(labels, 3)}). {advice}"
        )
    refuse(
        Keys(keys.id).problems(frame, must_differ=True)
        + [f"{source} has {name!r} more than once." for name in named[named.duplicated() & named.isin(ids)]]
        + [f"{source} has no data for {name!r}." for name in ids[wanted & ~ids.isin(named)].dropna()]
    )
    rows = ids.get_indexer(named)
    if (rows < 0).any():
        left_out = named[rows < 0]
        message = (
            f"Left out {len(left_out)} observations of {source} that the table lacks: {listing(left_out)}."
        )
        warnings.warn(message, DistGLMWarning, stacklevel=2)
    return np.where(wanted[rows], rows, -1)


def stored_name(column: str) -> str:
    """A slash would start a folder."""
    return column.replace("/", "_")


def storable_names(columns: Sequence[str], taken: Iterable[object]) -> dict[str, str]:
    """Each column's name in a store."""
    names = {column: stored_name(column) for column in columns}
    used = {*map(str, taken), ".", "..", "zarr.json", "_distglm", RECORD}
    for column, name in names.items():
        if name in used:
            raise DistGLMError(
                f"The column {column!r} can't be stored, as the name {name!r} is taken. Rename the column, "
                "or the outcome (--name) if that is what has the name."
            )
        used.add(name)
    if changed := [name for column, name in names.items() if name != column]:
        message = f"A stored name can't contain '/', so these columns have '_' instead: {listing(changed)}."
        warnings.warn(message, DistGLMWarning, stacklevel=2)
    return names


def storable_columns(frame: pd.DataFrame, factors: Iterable[str], taken: Iterable[object]) -> pd.DataFrame:
    """A table under its stored names. A factor keeps only the levels that occur."""
    factors, columns = set(factors), {}
    for column, name in storable_names(list(frame.columns), taken).items():
        values = frame[column]
        if column in factors and not isinstance(values.dtype, pd.CategoricalDtype):
            values = as_text(values)
            values = values.astype(pd.CategoricalDtype(in_order(values.dropna().unique())))
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values.cat.remove_unused_categories()
        columns[name] = values.array if values.dtype.kind != "M" else values.to_numpy("M8[ns]")
    return pd.DataFrame(columns, index=pd.RangeIndex(len(frame)))


def covariates(frame: pd.DataFrame, dim: str, factors: Iterable[str], taken: Iterable[object]) -> xr.Dataset:
    """A table's columns as variables on `dim`."""
    columns = storable_columns(frame, factors, taken).items()
    return xr.Dataset({name: (dim, v.to_numpy() if v.dtype.kind == "M" else v.array) for name, v in columns})
