"""Where the rows lie: their groups and their times."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from distglm.errors import DistGLMError
from distglm.kernels.autoregression import Timeline
from distglm.model import grouping

if TYPE_CHECKING:
    from distglm.model.data import ModelData

_TIME_TOLERANCE = 0.01  # of a step, for times that were rounded


def check_names(model: str, **names: object) -> None:
    for option, value in names.items():
        if not isinstance(value, str | None):
            raise DistGLMError(
                f"{model}'s {option} must be the name of a variable, not a {type(value).__name__}."
            )


def check_flag(model: str, option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise DistGLMError(f"{model}'s {option} must be True or False; got {value!r}.")


def numbers(data: "ModelData", name: str, used: np.ndarray) -> np.ndarray:
    values = data.table.column(name)[used]
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise DistGLMError(f"{name!r} must hold finite numbers.")
    return values.astype(float)


def levels(data: "ModelData", name: str, used: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """As `grouping.ordered_codes`, with the levels as text."""
    codes, found = grouping.ordered_codes(data, name, used)
    return codes, [f"{level:.15g}" if isinstance(level, float) else str(level) for level in found]


def runs(data: "ModelData", by: str | None) -> np.ndarray:
    """Each row's run. A row without one is dropped, and leaves a gap in the run of the row before it."""
    if by is None:
        return np.zeros(data.table.n_obs, np.int64)
    codes = pd.factorize(data.table.column(by))[0]
    return codes[np.maximum.accumulate(np.where(codes >= 0, np.arange(codes.size), 0))].astype(np.int64)


def timeline(data: "ModelData", used: np.ndarray, by: str | None, time: str | None) -> tuple[Timeline, float]:
    """The rows `used` in order, and the length of one step. Without `time`, a step is a row of the run."""
    run = runs(data, by)
    times = numbers(data, time, used) if time else pd.Series(run).groupby(run).cumcount().to_numpy()[used]
    order = np.lexsort((times, run[used]))
    run, intervals = run[used][order], np.diff(times[order])
    within = np.diff(run) == 0
    if not within.any():
        raise DistGLMError(
            f"Serial correlation needs a run of at least two rows, but no level of {by!r} has them."
        )
    if (intervals[within] == 0).any():
        where = f"within a level of {by!r}" if by else "and no `by` separates the series"
        raise DistGLMError(f"A value of {time!r} repeats {where}.")
    step = 1.0 if time is None else _step(intervals[within], time)
    steps = np.cumsum(np.append(0, np.rint(intervals * within / step))).astype(np.int64)
    return Timeline(used[order], run, steps), step


def _step(intervals: np.ndarray, name: str) -> float:
    if (intervals == np.rint(intervals)).all():
        return float(np.gcd.reduce(intervals.astype(np.int64)))
    step = intervals[intervals < 1.5 * intervals.min()].mean()
    if (np.abs(intervals / step - np.rint(intervals / step)) > _TIME_TOLERANCE).any():
        raise DistGLMError(
            f"The intervals of {name!r} must be whole numbers, or multiples of the shortest, {intervals.min():g}. "
            "Give the number of each scan or visit instead."
        )
    return float(step)
