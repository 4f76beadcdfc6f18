"""Decide whether cells are numbers, and how they are written, from all of a column's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distglm.errors import DistGLMError

MISSING_TEXT = ("", "n/a", "N/A", "#N/A", "<NA>")
# Among numbers these can only mean "missing". Among labels, they may be labels.
DOUBTFUL = ("NA", "NaN", "nan", "NULL", "null")
MISSING_NUMBER = (
    *MISSING_TEXT,
    *DOUBTFUL,
    "na",
    "N/a",
    "n.a.",
    "NAN",
    "None",
    "none",
    ".",
    "-",
    "\u2013",
    "\u2014",
)

_GROUP = " '\xa0\u2009\u202f\u2019"


def _number_pattern(decimal: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_GROUP}]\d{{3}})+)"
    return rf"^[-+\x{{2212}}]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_CODE = r"^(0\d+|\d{16,})$"  # as a number, it would lose its leading zeros or its last digits


def is_text(cells: pa.Array) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def blank_to_null(cells: pa.Array, markers: Sequence[str]) -> pa.Array:
    return pc.if_else(pc.is_in(cells, pa.array(markers, cells.type)), None, cells)


@dataclass
class Survey:
    """What the text cells seen so far look like. Examples are (value, line)."""

    n_values: int = 0
    n_numbers: int = 0
    has_codes: bool = False
    has_gaps: bool = False
    whole: bool = True
    markers: set[str] = field(default_factory=set)
    not_number: dict[str, tuple[str, int]] = field(default_factory=dict)  # by decimal sign
    with_sign: dict[str, tuple[str, int]] = field(default_factory=dict)

    def see(self, cells: pa.Array, lines: np.ndarray, missing: Sequence[str]) -> None:
        def example(flags: pa.Array) -> tuple[str, int] | None:
            at = pc.index(flags, True).as_py()
            return None if at < 0 else (cells[at].as_py(), int(lines[at % len(lines)]))

        raw, cells = cells, blank_to_null(cells, missing)
        if cells.null_count:
            self.has_gaps = True
            self.markers.update(raw.filter(cells.is_null()).unique().to_pylist())
        self.n_values += len(cells) - cells.null_count
        fits = {sign: pc.match_substring_regex(cells, pattern) for sign, pattern in _PATTERNS.items()}
        self.n_numbers += pc.or_(*fits.values()).true_count
        for sign in _PATTERNS:
            if sign not in self.not_number and (found := example(pc.invert(fits[sign]))):
                self.not_number[sign] = found
            if sign not in self.with_sign and (found := example(pc.match_substring(cells, sign))):
                self.with_sign[sign] = found
        self.has_codes = self.has_codes or pc.match_substring_regex(cells, _CODE).true_count > 0
        self.whole = self.whole and not pc.match_substring_regex(cells, r"^[-+]?\d{1,15}$").false_count

    @property
    def signs(self) -> list[str]:
        """The decimal signs under which every value is a number."""
        return [sign for sign in _PATTERNS if sign not in self.not_number]

    def stray(self, sign: str | None) -> tuple[str, int]:
        """A value that is no number under `sign`, or under the sign that held for longest."""
        return self.not_number[sign] if sign else max(self.not_number.values(), key=lambda found: found[1])

    def decimal_sign(self, evidence: set[str], where: str) -> str:
        """The one reading of a column of numbers. `evidence` has the signs that the rest of the file uses."""
        if len(self.signs) == 1:
            return self.signs[0]
        if not self.with_sign or (set(self.with_sign) == {"."} and evidence != {","}):
            return "."
        if set(self.with_sign) == evidence == {","}:
            return ","
        value, line = next(iter(self.with_sign.values()))
        raise DistGLMError(
            f"{value!r} on line {line} of {where} could be a decimal or a number of thousands. Name the "
            "decimal sign (--decimal , or --decimal .), or save the table without thousands separators."
        )


def to_numbers(cells: pa.Array, decimal: str, missing: Sequence[str]) -> np.ndarray:
    """Convert cells that a survey found to be numbers."""
    cells = blank_to_null(cells, missing)
    if decimal == ".":
        try:
            return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            pass
    cells = pc.replace_substring_regex(cells, f"[{',' if decimal == '.' else '.'}{_GROUP}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
