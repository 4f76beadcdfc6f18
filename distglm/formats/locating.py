"""Find each row's file, from a column of the table or a pattern."""

import glob
import os
import re
import string
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from distglm.errors import DistGLMError, unknown

_DIGITS = re.compile(r"(\d+)")


def columns_named(spec: str, columns: Sequence[str], id: str | None) -> dict[str, str]:
    """The column behind each field of a pattern (`{id}` is the id), or `spec` if it is a column itself."""
    if spec in columns:
        return {spec: spec}
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(spec) if field is not None]
    except ValueError as error:
        raise DistGLMError(f"Can't read the pattern {spec!r}: {error}.") from error
    named = {field: id if field == "id" and id else field for field in fields}
    for column in named.values():
        if column not in columns:
            raise unknown(f"column in the pattern {spec!r}:", column, columns)
    return named


def files_of_rows(
    spec: str, frame: pd.DataFrame, folder: Path, id: str | None
) -> tuple[list[Path], list[str]]:
    """Every row's file, and the problems of rows that have none. Paths are relative to `folder`."""
    named = columns_named(spec, list(frame.columns), id)
    parts = [("", spec, "", None)] if spec in named else list(string.Formatter().parse(spec))
    has_wildcards = any(glob.has_magic(literal) for literal, *_ in parts)
    paths, problems = [], []
    for row, cells in zip(frame.index, frame[list(named.values())].to_numpy(object), strict=True):
        values = dict(zip(named, cells, strict=True))
        if blank := [named[field] for field, value in values.items() if pd.isna(value)]:
            problems.append(f"{_row_name(frame, row, id)} has no {blank[0]}.")
            continue
        text = "".join(
            literal + ("" if field is None else _fill(values[field], style or "", has_wildcards))
            for literal, field, style, _ in parts
        )
        text = os.path.expanduser(text.replace("\\", "/"))  # tables typed on Windows
        matches = matching_files(text, folder) if has_wildcards else [folder / text]
        if len(matches) == 1:
            paths.append(matches[0])
        else:
            problems.append(f"{folder / text} matches {len(matches)} files, not one.")
    return paths, problems


def matching_files(pattern: str, folder: Path) -> list[Path]:
    """The file of that name, or the wildcard's matches, with 2 before 10. An Analyze pair counts once."""
    pattern = os.path.expanduser(pattern)
    if (folder / pattern).is_file():
        return [folder / pattern]
    found = set(glob.glob(pattern, root_dir=folder))
    names = [name for name in found if not (name.endswith(".hdr") and f"{name[:-4]}.img" in found)]
    names.sort(
        key=lambda name: ([int(part) if part.isdigit() else part for part in _DIGITS.split(name)], name)
    )
    return [folder / name for name in names]


def _fill(value: object, style: str, escape: bool) -> str:
    try:
        text = format(int(str(value)) if style.endswith("d") else str(value), style)
    except ValueError as error:
        raise DistGLMError(f"Can't write {value!r} in the pattern's format {style!r}.") from error
    return glob.escape(text) if escape else text


def _row_name(frame: pd.DataFrame, row: int, id: str | None) -> str:
    return f"Row {row + 1}" + (f" ({frame[id].loc[row]})" if id else "")
