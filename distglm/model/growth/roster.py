"""Which rows a fit holds, so that none is counted twice. It is saved with the fit, so it holds only hashes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from distglm.engine.design_rows import Columns, Table
from distglm.engine.row_ranges import table_rows
from distglm.model.data import ModelData
from distglm.model.row_filter import is_missing

_MOST_SUMMED_ROWS, _MOST_LABELS = 2**20, 2**17
_BLOCK_ROWS, _BLOCKS, _FEWEST_DISTINCT = 8, 8, 6
_NO_HASHES = np.empty(0, np.uint64)


@dataclass(frozen=True)
class Ids:
    """Each row's subject and, with its visit, its key: as text and as hashes. Rows without an id hash to 0."""

    labels: np.ndarray
    subjects: np.ndarray
    keys: np.ndarray

    @classmethod
    def read(cls, data: ModelData, names: Sequence[str]) -> "Ids":
        columns = [np.asarray(data.variables[name].values) for name in names]
        hashes = [_hashed_text(column) for column in columns]
        keys = hashes[0]
        for visit in hashes[1:]:
            keys = _mixed(keys, visit)
        missing = is_missing(columns[0])
        known = 1 if missing is None else ~missing
        return cls(columns[0], hashes[0] * known, keys * known)

    def __getitem__(self, rows: slice) -> "Ids":
        return Ids(self.labels[rows], self.subjects[rows], self.keys[rows])


@dataclass(frozen=True)
class Roster:
    """What is known of a fit's rows.

    Attributes
    ----------
    names
        The subject id and the visit variables; none if the rows have no ids.
    subjects, keys
        The distinct hashes of the subjects, and of the subjects with their visits if there are any.
    sums
        A checksum of the keys, under "", and of each predictor with them. The order of rows does not matter.
    opening
        For rows without ids: digests of the predictors in the first few blocks; "" where those are mere codes.
    batches
        For rows without ids: the totals of each set of rows that was combined, if they are distinctive.
    independent
        Whether the user declared rows with the same subject id to be independent.
    """

    names: tuple[str, ...] = ()
    subjects: np.ndarray = field(default_factory=_NO_HASHES.copy)
    keys: np.ndarray = field(default_factory=_NO_HASHES.copy)
    sums: Mapping[str, int] = field(default_factory=dict)
    opening: Sequence[str] = ()
    batches: Sequence[Sequence[float]] = ()
    independent: bool = False

    @classmethod
    def of(cls, table: Table, names: Sequence[str], ids: Ids | None, independent: bool) -> "Roster":
        if ids is None:
            return cls(opening=opening_of(table), independent=independent)
        keys = _distinct(ids.keys) if len(names) > 1 else _NO_HASHES
        return cls(tuple(names), _distinct(ids.subjects), keys, sums_of(table, ids), independent=independent)

    @classmethod
    def union(cls, rosters: Sequence["Roster"], batches: Sequence[Sequence[float]]) -> "Roster":
        named = [each for each in rosters if each.names]
        names = min((each.names for each in named), key=len, default=())
        summed = set.intersection(*(set(each.sums) for each in rosters))
        same_keys = all(len(each.names) == len(names) for each in named)
        return cls(
            names,
            _distinct(np.concatenate([each.subjects for each in rosters])),
            _distinct(np.concatenate([each.keys for each in rosters])) if same_keys else _NO_HASHES,
            {name: sum(each.sums[name] for each in rosters) % 2**64 for name in sorted(summed) if same_keys},
            rosters[0].opening,
            batches,
            all(each.independent for each in rosters),
        )

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What goes into JSON, and the arrays."""
        sums = {name: f"{value:016x}" for name, value in self.sums.items()}
        record = {name: getattr(self, name) for name in ("names", "opening", "batches", "independent")}
        return {**record, "sums": sums}, {"subjects": self.subjects, "keys": self.keys}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Roster":
        sums = {name: int(value, 16) for name, value in record["sums"].items()}
        return cls(**{**record, **arrays, "names": tuple(record["names"]), "sums": sums})


def id_names(data: ModelData) -> tuple[str, ...]:
    """The subject id and visits; or else the observations' coordinate, if it is text that never repeats."""
    variables = data.variables
    if names := variables.row_keys(data.dim):
        return names
    # Hashing the labels of a very long table would take longer than fitting it.
    labels = variables.dataset.indexes.get(data.dim) if data.table.n_obs <= _MOST_LABELS else None
    return (data.dim,) if labels is not None and labels.inferred_type == "string" and labels.is_unique else ()


def sums_of(table: Table, ids: Ids) -> dict[str, int]:
    columns = table.read() if table.n_obs <= _MOST_SUMMED_ROWS else {}
    hashes = {"": ids.keys, **{name: _mixed(ids.keys, _hashed(each)) for name, each in columns.items()}}
    return {name: int(each.sum()) for name, each in hashes.items()}


def opening_of(table: Table) -> list[str]:
    n_rows = min(table.n_obs // _BLOCK_ROWS, _BLOCKS) * _BLOCK_ROWS
    columns = table_rows(table, slice(0, n_rows)).head(n_rows) if n_rows else {}
    return [_digest(columns, slice(start, start + _BLOCK_ROWS)) for start in range(0, n_rows, _BLOCK_ROWS)]


def _digest(columns: Columns, rows: slice) -> str:
    """Of the measurements only. Codes recur in every balanced design, and could be found by trying them all."""
    numbers = (each[rows] for _, each in sorted(columns.items()) if each.dtype.kind in "iuf")
    measured = [each.astype("<f8") for each in numbers if len(set(each.tolist())) >= _FEWEST_DISTINCT]
    return hashlib.sha256(np.nan_to_num(measured).tobytes()).hexdigest()[:16] if measured else ""


def _hashed(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        return _hashed_text(values)
    return pd.util.hash_array(np.where(np.isnan(numbers := values + 0.0), np.nan, numbers).astype(float))


def _hashed_text(values: np.ndarray) -> np.ndarray:
    """By SipHash, with 7, 7.0 and "7" alike, since one file format gives numbers where another gives text."""
    codes, found = pd.factorize(values)
    text = [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in pd.Index(found).tolist()]
    return pd.util.hash_array(np.array([*text, ""], object), categorize=False)[codes]


def _mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(pd.util.hash_array(first) ^ second)


def _distinct(hashes: np.ndarray) -> np.ndarray:
    return np.sort(pd.unique(hashes[hashes > 0]))
