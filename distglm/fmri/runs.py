"""Find the runs' files, and read their timing, events and confounds."""

import fnmatch
import json
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown
from distglm.formats.cells import Sheet, is_table
from distglm.formats.from_images import Space
from distglm.formats.headers import Header
from distglm.formats.images import Opener, naming, read_headers
from distglm.formats.participants import refuse, repeats
from distglm.formats.tables import Reading, Table, as_text

Tabular: TypeAlias = Path | pd.DataFrame

_MOTION = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
_MATRICES = (".txt", ".par", ".1d")  # realignment parameters of SPM, FSL and AFNI, which have no header
_LONGEST_TR = 30


@dataclass(frozen=True)
class Run:
    """`start` is the time of the first scan on the events' clock, in seconds."""

    header: Header
    events: Tabular
    confounds: Tabular | None
    tr: float
    start: float

    @property
    def times(self) -> np.ndarray:
        return self.start + self.tr * np.arange(self.header.n_frames)


def as_list(files: Any) -> list[Any]:
    """One file or table, or several."""
    several = [files] if isinstance(files, str | os.PathLike | pd.DataFrame) else list(files)
    for each in several:
        if not isinstance(each, str | os.PathLike | pd.DataFrame):
            raise DistGLMError(f"Expected a file's path or a DataFrame, not a {type(each).__name__}.")
    return [each if isinstance(each, pd.DataFrame) else Path(each).expanduser() for each in several]


def open_runs(
    bold: Sequence[Path],
    events: Sequence[Tabular],
    confounds: Sequence[Tabular] | None,
    space: Space,
    tr: float | None,
    start: float | None,
) -> list[Run]:
    for name, files in {"events": events, "confounds": confounds}.items():
        if not bold or (files is not None and len(files) != len(bold)):
            raise DistGLMError(f"Each run needs its {name}: got {len(files or ())} for {len(bold)} images.")
    headers, problems = read_headers(bold, Opener(n_vertices=space.n_vertices))
    problems += repeats(f"the file {os.path.abspath(path)}" for path in bold)
    problems += [f"{each.path} holds one scan, not a time series." for each in headers if each.n_frames < 2]
    refuse(problems + space.problems(headers))
    if headers[0].layout.geometry is None:
        raise DistGLMError(f"{bold[0]} holds neither a volume, a surface nor grayordinates.")
    return [
        Run(header, events[k], confounds[k] if confounds else None, *_timing(header.path, tr, start))
        for k, header in enumerate(headers)
    ]


def _timing(bold: Path, tr: float | None, start: float | None) -> tuple[float, float]:
    """Image headers too often hold a wrong repetition time, so only the user and the sidecar are believed."""
    sidecar = bold.with_name(re.sub(r"(\.(dtseries|func))?\.\w+(\.gz)?$", ".json", bold.name))
    with naming(sidecar):
        record = json.loads(sidecar.read_bytes()) if sidecar.is_file() else {}
        recorded, first = float(record.get("RepetitionTime", 0)), float(record.get("StartTime", 0))
    if tr is None and not recorded:
        raise DistGLMError(f"Give the repetition time with tr= (--tr): there is none in {sidecar}.")
    if tr is not None and recorded and abs(tr - recorded) > 1e-3:
        raise DistGLMError(f"The repetition time is given as {tr:g} s, but {sidecar} says {recorded:g} s.")
    tr, start = recorded if tr is None else tr, first if start is None else start
    if not (0 < tr <= _LONGEST_TR and np.isfinite(start)):
        raise DistGLMError(f"The repetition time and the start must be in seconds; got {tr:g} and {start:g}.")
    return tr, start


def _name(source: Tabular, role: str, run: Run) -> str:
    return str(source) if isinstance(source, Path) else f"the {role} of {run.header.path}"


def _numbers(frame: pd.DataFrame, column: str, name: str) -> np.ndarray:
    if column not in frame:
        raise unknown(f"column of {name}:", column, frame.columns)
    try:
        return np.array(frame[column].to_numpy(float, na_value=np.nan))
    except (TypeError, ValueError):
        raise DistGLMError(f"The column {column!r} of {name} must hold numbers.") from None


def read_events(run: Run, condition: str | None) -> pd.DataFrame:
    """The columns onset, duration, amplitude and condition."""
    frame, name = run.events, _name(run.events, "events", run)
    if isinstance(frame, Path):
        sheet, wanted = Sheet(frame), ["onset", "duration", "modulation", str(condition)]
        frame = Table(sheet, Reading(), [condition] if condition else [], wanted).read()
    if condition is not None and condition not in frame:
        raise unknown(f"column of {name}:", condition, frame.columns)
    events = pd.DataFrame({column: _numbers(frame, column, name) for column in ("onset", "duration")})
    events["amplitude"] = _numbers(frame, "modulation", name) if "modulation" in frame else 1.0
    events["condition"] = "event" if condition is None else as_text(frame[condition]).to_numpy(object)
    unnamed = events["condition"].isna() | events["condition"].isin(["", "n/a"])
    events = events[~unnamed]
    bad = ~np.isfinite(events[["onset", "duration", "amplitude"]]).all(axis=1) | (events["duration"] < 0)
    if bad.any():
        raise DistGLMError(
            f"Event {bad.idxmax() + 1} of {name} lacks its onset, duration or modulation, or lasts less than 0 s."
        )
    late = events["onset"] >= run.times[-1]
    if 2 * late.sum() >= len(events):
        raise DistGLMError(
            f"Only {(~late).sum()} of the {len(frame)} events of {name} have a condition and begin before the "
            f"last scan, at {run.times[-1]:g} s. Check the repetition time, and that onsets are in seconds."
        )
    for left_out, why in ((unnamed, f"have no {condition}"), (late, "begin after the last scan")):
        if left_out.any():
            message = f"{left_out.sum()} events of {name} {why}, and are not modelled."
            warnings.warn(message, DistGLMWarning, stacklevel=2)
    return events[~late]


def read_confounds(
    run: Run, regressors: Sequence[str] | None, censor: Sequence[str]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The chosen columns, and which scans are censored."""
    censored = np.zeros(run.header.n_frames, bool)
    if run.confounds is None:
        if regressors or censor:
            raise DistGLMError("regressors and censor name columns of the confounds, but there are none.")
        return {}, censored
    name, frame = _name(run.confounds, "confounds", run), _confounds_table(run.confounds)
    if len(frame) != censored.size:
        raise DistGLMError(f"{name} has {len(frame)} rows, but {run.header.path} has {censored.size} scans.")
    flags = []
    for rule in censor:
        pattern, is_threshold, limit = (part.strip() for part in rule.partition(">"))
        if np.isnan(threshold := pd.to_numeric(limit, errors="coerce") if is_threshold else 0):
            raise DistGLMError(f"Write a rule for censoring as 'column' or 'column > 0.5', not {rule!r}.")
        # A run without outliers has no columns for them.
        for column in _matching(pattern, frame, name, may_be_empty=True):
            censored |= np.abs(_numbers(frame, column, name)) > threshold
            flags += [] if is_threshold else [column]
    if regressors is not None:
        chosen = [column for pattern in regressors for column in _matching(pattern, frame, name)]
    else:
        is_fmriprep = set(_MOTION) <= set(frame.columns) and "global_signal" in frame
        chosen = list(_MOTION) if is_fmriprep else [column for column in frame if column not in flags]
    columns = {column: _numbers(frame, column, name) for column in chosen}
    for column, values in columns.items():
        if not np.isfinite(rest := values[1:][~censored[1:]]).all():
            raise DistGLMError(
                f"The column {column!r} of {name} lacks values at scans that are not censored."
            )
        if not np.isfinite(values[0]) and rest.size:  # a difference between scans has no first value
            values[0] = rest.mean()
        values[censored] = 0.0
    return columns, censored


def _confounds_table(source: Tabular) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source.rename(columns=str)
    if source.suffix.lower() in _MATRICES:
        with naming(source):
            return pd.DataFrame(np.loadtxt(source, ndmin=2)).rename(columns=lambda k: f"confound_{k + 1}")
    if not is_table(source):
        raise DistGLMError(
            f"{source} must be a table, or plain numbers in a file ending {listing(_MATRICES)}."
        )
    return Table(Sheet(source), Reading()).read()


def _matching(pattern: str, frame: pd.DataFrame, name: str, may_be_empty: bool = False) -> list[str]:
    found = [pattern] if pattern in frame else [c for c in frame if fnmatch.fnmatchcase(c, pattern)]
    if not found and not (may_be_empty and "*" in pattern):
        raise unknown(f"column of {name}:", pattern, frame.columns)
    return found
