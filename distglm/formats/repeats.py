"""Find which of the rows to be appended a store already has."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError, DistGLMWarning, listing
from distglm.formats.existing import Existing
from distglm.formats.options import Options
from distglm.formats.participants import stored_name
from distglm.formats.tables import as_text

_ROWS_AT_ONCE = 2**20
_ROWS_COMPARED = 32


class NothingNew(Exception):
    """Ends an append before it changes anything."""


def key_columns(old: Existing, options: Options, columns: Sequence[str]) -> list[str]:
    """What names a row: its id and visit; failing those, its coordinate (such as time) or its file."""
    if options.id:
        return [options.id, *options.visit]
    return [name for name in (old.dim, options.images, "file") if name in columns and name in old.columns][:1]  # type: ignore[return-value]


def new_rows(old: Existing, options: Options, frame: pd.DataFrame) -> np.ndarray:
    """Which rows to append. Repeats are refused, unless they are to be skipped."""
    names = key_columns(old, options, list(frame.columns))
    if not names:
        if options.skip_existing:
            raise DistGLMError(f"--skip-existing needs ids, and {old.path} has none.")
        return np.ones(len(frame), bool)
    if lacking := [name for name in names if name not in frame]:
        raise DistGLMError(f"The new data have no {listing(lacking)}, which names the store's rows.")
    given = _keys(old, frame[names])
    stored = _stored_keys(old, names, given)
    given_keys, stored_keys = pd.MultiIndex.from_frame(given), pd.MultiIndex.from_frame(stored)
    repeated = given_keys.isin(stored_keys)
    if options.id:
        _warn_of_respellings(old, given[options.id], stored[options.id])
    if not repeated.any():
        return ~repeated
    what = " and ".join(names)
    if not options.skip_existing:
        found = given_keys[repeated].unique()
        raise DistGLMError(
            f"{old.path} already has the {what} {listing(map(' '.join, found))}: {repeated.sum():,} of the "
            f"{len(frame):,} rows. To add only the others, pass --skip-existing (skip_existing=True)."
        )
    if "scan" in old.columns and "scan" not in frame:  # a row of the table became several
        stored = stored[old.dataset["scan"].values[stored.index] == 0]
    surplus = given[repeated].value_counts().sub(stored.value_counts(), fill_value=0)
    if (surplus > 0).any():
        raise DistGLMError(
            f"The table has more rows than {old.path} for the {what} "
            f"{listing(map(' '.join, surplus.index[surplus > 0]))}, and nothing tells which are new. Name the "
            "column that tells a subject's rows apart (--visit)."
        )
    _warn_of_corrections(
        old, frame[repeated].drop(columns=[*names, options.images], errors="ignore"), given[repeated], stored
    )
    if repeated.all():
        raise NothingNew
    return ~repeated


def _keys(old: Existing, frame: pd.DataFrame) -> pd.DataFrame:
    """As text, in which equal values of the store's type are spelt alike."""

    def spelt(column: pd.Series) -> pd.Series:
        kind = old.dataset[stored_name(str(column.name))].dtype.kind
        if kind in "iuf" and column.dtype.kind not in "iuf":
            column = pd.to_numeric(as_text(column), errors="coerce")
        elif kind == "M" and column.dtype.kind != "M":
            column = pd.to_datetime(as_text(column), errors="coerce", format="ISO8601")
        codes, values = pd.factorize(column)
        return pd.Series(np.array([*as_text(pd.Series(values)), ""], object)[codes], column.index, "str")

    return pd.DataFrame({name: spelt(frame[name]) for name in frame})


def _loosely(ids: pd.Series) -> pd.Series:
    return ids.str.lower().str.lstrip("0")


def _stored_keys(old: Existing, names: list[str], given: pd.DataFrame) -> pd.DataFrame:
    """The keys of the store's rows, by number, whose id resembles a given one."""
    wanted, found = _loosely(given[names[0]]).unique(), []
    for start in range(0, old.n_rows, _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, old.n_rows))
        block = {name: old.dataset.variables[stored_name(name)][rows].values for name in names}
        keys = _keys(old, pd.DataFrame(block, pd.RangeIndex(rows.start, rows.stop)))
        found.append(keys[_loosely(keys[names[0]]).isin(wanted)])
    return pd.concat(found)


def _warn_of_respellings(old: Existing, given: pd.Series, stored: pd.Series) -> None:
    """A spreadsheet turns 007 into 7."""
    if (alike := given[_loosely(given).isin(_loosely(stored)) & ~given.isin(stored)]).size:
        warnings.warn(
            f"{listing(alike.unique())} are taken for new subjects, but differ from ids in {old.path} only in "
            "case or leading zeros.",
            DistGLMWarning,
            stacklevel=2,
        )


def _warn_of_corrections(
    old: Existing, frame: pd.DataFrame, keys: pd.DataFrame, stored: pd.DataFrame
) -> None:
    """Skipped rows keep the store's values. Only rows with a key of their own can be compared."""
    stored = stored.drop_duplicates(keep=False)
    at = pd.MultiIndex.from_frame(stored).get_indexer(pd.MultiIndex.from_frame(keys))
    frame, rows, differing = frame[at >= 0], stored.index[at[at >= 0]], []
    for column in frame:
        if (name := stored_name(column)) in old.columns and name not in ("scan", "file"):
            before, now = pd.Series(old.dataset[name].values[rows], frame.index), frame[column]
            if before.dtype.kind in "biuf" and now.dtype.kind in "biuf":
                same = np.allclose(before, now.to_numpy(float, na_value=np.nan), 1e-6, 0, equal_nan=True)
            else:
                same = _keys(old, before.to_frame(name)).equals(_keys(old, now.to_frame(name)))
            if not same:
                differing.append(column)
    if differing:
        warnings.warn(
            f"The table has other values of {listing(differing)} for some skipped rows. {old.path} keeps its "
            "own; to take the table's, use join with --replace.",
            DistGLMWarning,
            stacklevel=2,
        )


def refuse_copy(old: Existing, grown: xr.Dataset) -> None:
    """Rows without names show only by their values that they repeat the first or the last ingest."""
    starts, n_new = [*old.record["starts"], old.n_rows], grown.sizes[old.dim] - old.n_rows
    names = sorted(set(old.arrays) - {"file", old.record["images"]}, key=lambda name: grown[name].ndim)
    for start, stop in {(starts[0], starts[1]), (starts[-2], starts[-1])}:
        count = min(stop - start, _ROWS_COMPARED)
        if n_new >= stop - start and all(
            grown.variables[name][start : start + count].equals(grown.variables[name][old.n_rows :][:count])
            for name in names
        ):
            raise DistGLMError(
                f"The new data start with the same values as row {start + 1:,} of {old.path} and those after "
                "it. Pass only the rows that it lacks."
            )
