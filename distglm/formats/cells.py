"""Find the header of a text, Excel or Parquet table, and stream its cells in blocks."""

import csv
import gzip
import io
import itertools
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown

Row = tuple[int, list[str]]

_TEXT = (".csv", ".tsv", ".txt", ".tab", ".dat")
_EXCEL = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BLOCK_CELLS = 500_000
_SAMPLE_ROWS = 60
_SPACES = " \t\r\n\xa0\u2009\u202f\u200b\ufeff"
_FILLER = _SPACES + "-"
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
# A damaged workbook gives a KeyError for a lost part, and a SyntaxError for broken XML.
_UNREADABLE = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    SyntaxError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
)
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")


def is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((*_TEXT, *_EXCEL, *_PARQUET, ".xls", ".ods"))


@dataclass(frozen=True)
class Block:
    """Consecutive rows: a Parquet batch, or all their cells as text, row after row."""

    cells: pa.Array | pa.RecordBatch
    lines: np.ndarray

    def take(self, columns: Sequence[int]) -> pa.Array:
        """The cells of these columns, one column after another."""
        if isinstance(self.cells, pa.Array):
            positions = np.add.outer(
                columns, np.arange(0, len(self.cells), len(self.cells) // len(self.lines))
            )
            return self.cells.take(positions.ravel())
        arrays = [self.cells.column(int(column)) for column in columns]
        if len({array.type for array in arrays}) > 1:
            arrays = [array.cast(pa.string()) for array in arrays]
        return pa.concat_arrays(arrays)


class Sheet:
    """A table's column names and, as often as wanted, its blocks."""

    def __init__(self, path: Path, sheet: str | None = None) -> None:
        self.path, self.separator = path, ""
        self._sheet, self._encoding = sheet, "utf-8"
        self._suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if not path.is_file():
            raise DistGLMError(f"There is no file {path}.")
        if self._suffix in (".xls", ".ods"):
            raise DistGLMError(f"{path} is in a format that distglm does not read. Save it as .xlsx or .csv.")
        with self._naming_errors():
            if self._suffix in _PARQUET:
                self.names = [name.strip(_SPACES) for name in self._parquet().schema_arrow.names]
            else:
                if self._suffix not in _EXCEL:
                    self._choose_dialect()
                self._find_header(list(itertools.islice(self._rows(), _SAMPLE_ROWS)))
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise DistGLMError(f"{path} has more than one column named {listing(repeated)}.")

    def position(self, name: str) -> int:
        if name not in self.names:
            raise unknown(f"column of {self.path.name}", name, self.names)
        return self.names.index(name)

    def blocks(self) -> Iterator[Block]:
        n_rows = max(_BLOCK_CELLS // len(self.names), 1)
        with self._naming_errors():
            if self._suffix in _PARQUET:
                start = 1
                for batch in self._parquet().iter_batches(max(2 * n_rows, 128), use_threads=False):
                    yield Block(batch, np.arange(start, start := start + len(batch)))
                return
            rows = self._body()
            while True:
                cells, lines = [], []
                for line, row in itertools.islice(rows, n_rows):
                    cells += row
                    lines.append(line)
                if not lines:
                    return
                yield Block(pc.utf8_trim(pa.array(cells, pa.string()), _SPACES), np.array(lines))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE as error:
            raise DistGLMError(f"Can't read {self.path} as a table: {error}") from error

    def _parquet(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(self.path, buffer_size=2**16, pre_buffer=False)

    def _bytes(self) -> Any:
        return gzip.open(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb")

    def _choose_dialect(self) -> None:
        with self._bytes() as file:
            head = file.read(2**20) + file.readline()
            head += file.read(len(head) % 2 if b"\0" in head else 0)  # the other half of a UTF-16 newline
        match = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS, threshold=1).best()
        if match is None:
            raise DistGLMError(f"{self.path} is not text in UTF-8, UTF-16 or Windows-1252.")
        self._encoding = "utf-8-sig" if match.encoding == "utf_8" else match.encoding

        # csv.Sniffer is misled by title rows and by decimal commas.
        def rows_split_alike(separator: str) -> int:
            rows = csv.reader(io.StringIO(str(match), newline=""), delimiter=separator, skipinitialspace=True)
            try:
                widths = Counter(len(row) for row in itertools.islice(rows, _SAMPLE_ROWS))
            except csv.Error:  # a wide row, not split at all
                return 0
            return max((count for width, count in widths.items() if width > 1), default=0)

        self.separator = max("\t;,|" if self._suffix in (".csv", ".tsv") else "\t;,| ", key=rows_split_alike)

    def _rows(self) -> Iterator[Row]:
        """Every row that is not blank, with its line number."""
        rows = self._excel_rows() if self._suffix in _EXCEL else self._text_rows()
        return (row for row in rows if any(cell.strip(_FILLER) for cell in row[1]))

    def _text_rows(self) -> Iterator[Row]:
        with io.TextIOWrapper(self._bytes(), self._encoding, newline="") as file:
            reader = csv.reader(file, delimiter=self.separator, skipinitialspace=True)
            end = 0
            for row in reader:
                start, end = end + 1, reader.line_num
                # An unclosed quote swallows the rows after it, separators and all.
                if end > start and any("\n" in c and c.count(self.separator) >= len(row) > 1 for c in row):
                    raise DistGLMError(
                        f"Line {start} of {self.path} opens a quote that runs over other rows."
                    )
                yield start, row

    def _excel_rows(self) -> Iterator[Row]:
        import openpyxl

        with self.path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            if self._sheet is None:
                visible = [page for page in book.worksheets if page.sheet_state == "visible"]
                filled = [page.title for page in visible if any(any(row) for row in page.values)]
                self._sheet = (filled or book.sheetnames)[0]
                if len(filled) > 1:
                    message = (
                        f"{self.path} has the sheets {listing(filled)}. Reading the first (see --sheet)."
                    )
                    warnings.warn(message, DistGLMWarning, stacklevel=2)
            if self._sheet not in book.sheetnames:
                raise unknown("sheet", self._sheet, book.sheetnames)
            page = book[self._sheet]
            page.reset_dimensions()  # some writers record them wrongly
            for line, row in enumerate(page.iter_rows(), 1):
                yield line, [_as_shown(cell) for cell in row]

    def _find_header(self, sample: list[Row]) -> None:
        if not sample:
            raise DistGLMError(f"{self.path} is empty.")
        filled = [[bool(cell.strip(_SPACES)) for cell in row] for _, row in sample]
        typical = sorted(map(sum, filled))[len(filled) * 3 // 4]
        width = Counter(len(row) for _, row in reversed(sample)).most_common(1)[0][0]
        for position, (line, row) in enumerate(sample):  # noqa: B007  the last values are the header's
            following = sample[position + 1][1] if position + 1 < len(sample) else []
            count, next_is_data = sum(filled[position]), any(map(_NUMBER.fullmatch, following))
            is_title = (count == 1 < typical and filled[position][0]) or 2 * count < typical
            is_sparse = count < typical if len(row) < width else 2 * count <= typical and filled[position][0]
            could_be_title = is_sparse and not next_is_data
            if not is_title and not could_be_title:
                break
        names = [" ".join(cell.strip(_SPACES).split()) for cell in row]
        if all(_NUMBER.fullmatch(name) for name in names):
            hint = " Is a decimal comma unquoted?" if position and self.separator == "," else ""
            raise DistGLMError(f"{self.path} has no header: line {line} holds numbers, not names.{hint}")
        body = filled[position + 1 :]
        # R writes no name above its row names. Between commas, though, the surplus may be a decimal's half.
        one_short = len(names) == width - 1 and all(len(r) == width and r[-1] for r in body)
        if one_short and self.separator not in ("", ","):
            names.insert(0, "")
        if not names[0] and any(r[0] for r in body):
            names[0] = "row_name"
        self._header_line, self._header, self._width = line, row, len(names)
        self._unnamed = [column for column, name in enumerate(names) if not name]
        self.names = [name for name in names if name]

    def _body(self) -> Iterator[Row]:
        width, needed = self._width, self._width
        summaries = []
        while needed - 1 in self._unnamed:
            needed -= 1
        for line, row in self._rows():
            if line <= self._header_line or row == self._header:
                continue
            if len(row) != width:
                if len(row) < needed and row[0].startswith("#"):
                    continue
                if (len(row) < needed and self.separator) or any(map(str.strip, row[width:])):
                    hint = (
                        " Is a decimal comma unquoted?" if len(row) > width and self.separator == "," else ""
                    )
                    raise DistGLMError(
                        f"Line {line} of {self.path} has {len(row)} cells, but the header on line "
                        f"{self._header_line} has {needed}. It starts with {row[0][:40]!r}.{hint}"
                    )
                row = (row + [""] * width)[:width]
            for column in reversed(self._unnamed):
                if row.pop(column).strip(_SPACES):
                    raise DistGLMError(
                        f"Column {column + 1} of {self.path} has a value on line {line}, but no name in the "
                        f"header on line {self._header_line}."
                    )
            if row[0].strip(": ").lower() in _SUMMARIES:
                summaries.append((line, row))
            yield line, row
        # In a column of such words, the last one is data like the others.
        if len(summaries) == 1 and summaries[0][0] == line:
            (_, row), *_ = summaries
            if "" in row or "total" in row[0].lower():
                raise DistGLMError(
                    f"Line {line} of {self.path} is a summary ({row[0]!r}), not data. Remove it."
                )


def _as_shown(cell: Any) -> str:
    if cell.value is None:
        return ""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:  # an id that Excel pads with zeros
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value).removesuffix(" 00:00:00") if cell.is_date else str(cell.value)
