"""Numbers and tables as text for a page, and the templates that escape it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from distglm.geometry import WORLD


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    caption: str = ""

    @classmethod
    def of(cls, frame: pd.DataFrame, caption: str = "", labels: Collection = ()) -> "Table":
        """The columns `labels` are coordinates."""
        names = [str(name) for name in frame.columns]
        writers = [
            label_text if name in labels else p_text if name == "p" or name.startswith("p_") else text
            for name in names
        ]
        rows = [
            [write(cell) for write, cell in zip(writers, row, strict=True)]
            for row in frame.itertuples(index=False)
        ]
        return cls(names, rows, [dtype.kind in "iuf" for dtype in frame.dtypes], caption)


def text(value: Any, digits: int = 4) -> str:
    """Whole numbers in full, others to some digits, and a dash for what is missing."""
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if np.ndim(value) == 0 and pd.isna(value):
        return "\u2013"
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 10**digits <= abs(float(value)) < 1e10 else f"{value + 0:.{digits}g}"
    return str(value).removesuffix(" 00:00:00")


def label_text(value: Any) -> str:
    """A coordinate, with enough digits to tell it from its neighbours."""
    return text(value, 7)


def p_text(p: Any) -> str:
    if not isinstance(p, float | np.floating) or np.isnan(p):
        return text(p)
    return "< 1e-300" if float(p) < 1e-300 else f"{p:.3g}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def place_text(places: pd.DataFrame) -> str:
    """The first row of `Family.where`."""
    cells = {
        str(name): (text if name in WORLD else label_text)(column.iloc[0])
        for name, column in places.dropna(axis=1).items()
    }
    world = [cells.pop(name) for name in WORLD if name in cells]
    parts = [f"{name} {cell}" for name, cell in cells.items()]
    return ", ".join([*parts, *([f"({', '.join(world)}) mm"] if world else [])])


@cache
def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("distglm.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
