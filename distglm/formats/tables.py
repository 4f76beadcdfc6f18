"""Tables as people save them, read into typed columns."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distglm.errors import DistGLMError, DistGLMWarning, listing
from distglm.formats.cells import Block, Sheet
from distglm.formats.columns import (
    DOUBTFUL,
    MISSING_NUMBER,
    MISSING_TEXT,
    Survey,
    blank_to_null,
    is_text,
    to_numbers,
)


@dataclass(frozen=True)
class Reading:
    """The user's choices about how tables are read; see `read_table`.

    An append adds what it knows of the earlier tables. `labels` are columns of text, with their levels so far.
    `markers` gathers the doubtful words, such as NA, that have been seen among numbers.
    """

    factors: Sequence[str] = ()
    decimal: str | None = None
    missing: Sequence[str] | None = None
    sheet: str | None = None
    labels: Mapping[str, frozenset[str]] = field(default_factory=dict)
    markers: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DistGLMError(f"The decimal sign must be '.' or ',', not {self.decimal!r}.")
        object.__setattr__(self, "factors", as_names(self.factors))
        if self.missing is not None:
            object.__setattr__(self, "missing", as_names(self.missing))

    @property
    def missing_numbers(self) -> tuple[str, ...]:
        return (*MISSING_NUMBER, *(self.missing or ()))

    def blanked(self, numbers: np.ndarray) -> np.ndarray:
        """NaN for the numbers named as missing, however they were written."""
        if not self.missing:
            return numbers
        codes = pd.to_numeric(pd.Series(self.missing), errors="coerce").dropna()
        return np.where(np.isin(numbers, codes), np.nan, numbers) if len(codes) else numbers


def as_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


class Table:
    """Some columns of a sheet. One pass settles their types; `frames` then converts block by block.

    Columns in `verbatim` stay exactly as written, as ids and file names must.
    """

    def __init__(
        self, sheet: Sheet, reading: Reading, verbatim: Sequence[str] = (), names: Sequence[str] | None = None
    ) -> None:
        self.sheet, self.reading, self.verbatim = sheet, reading, set(verbatim)
        for name in (*reading.factors, *verbatim):
            sheet.position(name)
        wanted = set(sheet.names if names is None else names)
        self._positions = {name: at for at, name in enumerate(sheet.names) if name in wanted}
        self._surveys: dict[str, Survey] = {}
        self._gappy: set[str] = set()
        self.n_rows = 0
        for block in sheet.blocks():
            self.n_rows += len(block.lines)
            for name, cells in self._cells(block):
                if is_text(cells):
                    self._surveys.setdefault(name, Survey()).see(cells, block.lines, reading.missing_numbers)
                elif cells.null_count:
                    self._gappy.add(name)
        if not self.n_rows:
            raise DistGLMError(f"{sheet.path} has column names but no rows.")
        self._decimals = self._settle_numbers()
        self._missing_text = self._settle_missing_text()

    def frames(self) -> Iterator[pd.DataFrame]:
        """Typed blocks. Factors are categorical, with the levels that the block holds."""
        for block in self.sheet.blocks():
            columns = {name: self._convert(name, cells) for name, cells in self._cells(block)}
            yield pd.DataFrame(columns, index=pd.RangeIndex(len(block.lines)))

    def read(self) -> pd.DataFrame:
        blocks = list(self.frames())
        frame = pd.concat(blocks, ignore_index=True)
        for name in blocks[0].select_dtypes("category"):
            levels = self.levels(name, (level for block in blocks for level in block[name].cat.categories))
            frame[name] = pd.Categorical(frame[name], levels)
        return frame

    def levels(self, name: str, seen: Iterable[str]) -> list[str]:
        """A factor's levels in order, given those of every block."""
        levels = list(dict.fromkeys(seen))
        if name in self._decimals or (name not in self._surveys and name in self.reading.factors):
            return in_order(levels)
        if name not in self._surveys:  # Parquet's own categories
            return levels
        spellings = Counter(level.casefold() for level in levels)
        if alike := sorted(level for level in levels if spellings[level.casefold()] > 1):
            self._warn(f"Column {name!r} has levels that differ only in case: {listing(alike)}.")
        return sorted(levels)

    def _cells(self, block: Block) -> Iterator[tuple[str, pa.Array]]:
        return ((name, block.take([at])) for name, at in self._positions.items())

    def _settle_numbers(self) -> dict[str, str]:
        texts = {*self.verbatim, *self.reading.labels}
        surveys = {name: survey for name, survey in self._surveys.items() if name not in texts}
        evidence = {survey.signs[0] for survey in surveys.values() if len(survey.signs) == 1}
        if not evidence and self.sheet.separator == ";" and any("," in s.with_sign for s in surveys.values()):
            evidence = {","}
        chosen, decimals = self.reading.decimal, {}
        for name, survey in surveys.items():
            if chosen in survey.signs if chosen else survey.signs:
                if not survey.has_codes:
                    where = f"{self.sheet.path} (column {name!r})"
                    decimals[name] = chosen or survey.decimal_sign(evidence, where)
            elif _mostly_numbers(survey) and name not in self.reading.factors:
                value, line = survey.stray(chosen)
                self._warn(
                    f"Column {name!r} is mostly numbers, but line {line} has {value!r}. A model can't use it "
                    "until that is corrected, or named as missing (--missing), or the column as a factor."
                )
        return decimals

    def _settle_missing_text(self) -> tuple[str, ...]:
        if self.reading.missing is not None:
            return (*MISSING_TEXT, *self.reading.missing)
        among_numbers = self.reading.markers
        among_numbers.update(
            m for name in self._decimals for m in self._surveys[name].markers if m in DOUBTFUL
        )
        for name, survey in self._surveys.items():
            if name not in self._decimals and name not in self.verbatim:
                for marker in sorted(survey.markers.intersection(DOUBTFUL) - self._known(name)):
                    self._warn(
                        f"{marker!r} in column {name!r} is read as missing, as it is among the numbers. "
                        "If it is a label, pass --missing ''."
                        if marker in among_numbers
                        else f"{marker!r} in column {name!r} is read as a label. If it means missing, pass "
                        f"--missing {marker}."
                    )
        return (*MISSING_TEXT, *among_numbers)

    def _known(self, name: str) -> frozenset[str]:
        return self.reading.labels.get(name, frozenset())

    def _convert(self, name: str, cells: pa.Array) -> Any:
        is_factor = name in self.reading.factors or name in self.reading.labels
        if name in self._decimals:
            survey = self._surveys[name]
            numbers = to_numbers(cells, self._decimals[name], self.reading.missing_numbers)
            numbers = self.reading.blanked(numbers)
            if is_factor:
                return as_factor(pd.Series(numbers))
            return (
                numbers.astype(np.int64)
                if survey.whole and not (survey.has_gaps or self.reading.missing)
                else numbers
            )
        if name in self.verbatim:
            text = cells if is_text(cells) else pa.array(as_text(cells.to_pandas()), pa.string())
            return blank_to_null(text, MISSING_TEXT).to_pandas()
        if name in self._surveys:
            missing = [marker for marker in self._missing_text if marker not in self._known(name)]
            text = blank_to_null(cells, missing).to_pandas()
            return text if _mostly_numbers(self._surveys[name]) and not is_factor else text.astype("category")
        if pa.types.is_nested(cells.type):
            raise DistGLMError(f"Column {name!r} of {self.sheet.path} holds {cells.type}, not single values.")
        if name in self.reading.factors or pa.types.is_dictionary(cells.type):
            return as_factor(cells.to_pandas())
        is_countable = pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type)
        if pa.types.is_decimal(cells.type) or (is_countable and name in self._gappy):
            cells = cells.cast(pa.float64(), safe=False)
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            return self.reading.blanked(cells.to_numpy(zero_copy_only=False))
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            cells = cells.cast(pa.timestamp("us"), safe=False)
        return cells.to_pandas()

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self.sheet.path.name}: {message}", DistGLMWarning, stacklevel=2)


def _mostly_numbers(survey: Survey) -> bool:
    return 2 * survey.n_numbers >= survey.n_values > 0


def _label(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def as_text(column: pd.Series) -> pd.Series:
    """Labels for any values, with 2.0 as '2'. Missing values stay missing."""
    return column.astype(object).map(_label, na_action="ignore")


def in_order(levels: Iterable[str]) -> list[str]:
    """Sorted by value if all are numbers, else as text."""
    levels = list(levels)
    try:
        return sorted(levels, key=float)
    except ValueError:
        return sorted(levels)


def as_factor(column: pd.Series) -> pd.Series:
    """A categorical with text levels, which keep any order that they had."""
    return column.astype("category").cat.rename_categories(_label)


def read_table(
    path: str | os.PathLike,
    *,
    factors: Sequence[str] = (),
    decimal: str | None = None,
    missing: Sequence[str] | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Excel or Parquet table, however it was saved.

    The encoding, separator, decimal sign and header row are found from the file. Anything ambiguous is
    refused with its line and value.

    Parameters
    ----------
    path
        The table. Text may be gzipped.
    factors
        Columns to take as factors although they hold numbers, such as site codes.
    decimal
        ``"."`` or ``","``; needed only where values such as ``1,234`` leave it open.
    missing
        Further values that mean "missing" in every column, such as ``"-999"``.
    sheet
        The Excel sheet, by default the first.

    Returns
    -------
    pandas.DataFrame
        Numbers are numeric and labels categorical. Codes such as ``007``, and numbers mixed with stray
        text, stay plain text, which `fit` refuses to take for a factor.
    """
    reading = Reading(factors, decimal, missing, sheet)
    return Table(Sheet(Path(path).expanduser(), sheet), reading).read()
