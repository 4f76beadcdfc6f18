"""A subject's design: the conditions, shared by its runs, and each run's own confounds, drift and mean."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import pandas as pd

from distglm.errors import DistGLMError, listing, unknown
from distglm.fmri.runs import Run, read_confounds, read_events

OUTCOME = "y"
_HRFS = {"spm": "SPM's canonical", "glover": "Glover's"}
_DERIVATIVES = ("", " + derivative", " + derivative + dispersion")
_RESERVED = (OUTCOME, "run", "scan", "Intercept")
_OVERSAMPLING = 50


@dataclass(frozen=True)
class Regressors:
    """The choices of `first_level` that shape the design."""

    condition: str | None
    hrf: str
    derivatives: int
    high_pass: float | None
    confounds: Sequence[str] | None
    censor: Sequence[str]

    def __post_init__(self) -> None:
        if find_spec("nilearn") is None:
            raise DistGLMError(
                "First-level designs need nilearn. Install it with: pip install 'distglm[brain]'"
            )
        if self.hrf not in _HRFS:
            raise unknown("hrf", self.hrf, _HRFS)
        if self.derivatives not in range(3):
            raise DistGLMError(
                f"derivatives must be 0, 1 (temporal) or 2 (temporal and dispersion); got {self.derivatives!r}."
            )

    def table(self, runs: Sequence[Run]) -> tuple[pd.DataFrame, str]:
        """A row for each scan, and the formula. A censored scan has NaN for the conditions, so it is a gap."""
        tasks, nuisances, censored = [], [], []
        for number, run in enumerate(runs, 1):
            confounds, flags = read_confounds(run, self.confounds, self.censor)
            own = _frame([*confounds.items(), *self._drift(run)], run)
            tasks.append(_frame(self._conditions(run), run))
            nuisances.append(own.add_suffix(f"_run{number}" if len(runs) > 1 else ""))
            censored.append(flags)
        task, nuisance = (pd.concat(each, ignore_index=True).fillna(0.0) for each in (tasks, nuisances))
        task = task[sorted(task)]
        task.loc[np.concatenate(censored)] = np.nan
        _refuse_clashes([*task, *nuisance, *_RESERVED])
        lengths = [run.header.n_frames for run in runs]
        labels = {
            "run": pd.Categorical(np.repeat(np.arange(1, len(runs) + 1), lengths)).rename_categories(str),
            "scan": np.concatenate([np.arange(length) for length in lengths]),
        }
        terms = [f"`{name}`" if not name.isidentifier() else name for name in (*task, *nuisance)]
        with_means = sum(not flags.all() for flags in censored) > 1
        formula = f"{OUTCOME} ~ {' + '.join(terms + ['run'] * with_means)}"
        return pd.concat([task, nuisance, pd.DataFrame(labels)], axis=1), formula

    def _conditions(self, run: Run) -> list[tuple[str, np.ndarray]]:
        from nilearn.glm.first_level import compute_regressor

        columns: list[tuple[str, np.ndarray]] = []
        for name, events in read_events(run, self.condition).groupby("condition"):
            # An instant counts as one second's worth. nilearn's lasts one sample, whose length follows the TR.
            amplitude = events["amplitude"] * np.where(events["duration"] == 0, _OVERSAMPLING / run.tr, 1)
            values, names = compute_regressor(
                np.array([events["onset"], events["duration"], amplitude]),
                self.hrf + _DERIVATIVES[self.derivatives],
                run.times,
                con_id=_as_name(str(name), "condition"),
                oversampling=_OVERSAMPLING,
            )
            columns += zip(names, values.T, strict=True)
        return columns

    def _drift(self, run: Run) -> list[tuple[str, np.ndarray]]:
        """The discrete cosines with periods of at least `high_pass` seconds."""
        if self.high_pass is None:
            return []
        if not self.high_pass > 4 * run.tr:
            raise DistGLMError(
                f"high_pass is a period in seconds, such as 128, and must exceed four scans; got {self.high_pass}."
            )
        n = run.header.n_frames
        return [
            (f"drift_{k}", np.sqrt(2 / n) * np.cos(np.pi * k * (np.arange(n) + 0.5) / n))
            for k in range(1, int(2 * n * run.tr / self.high_pass) + 1)
        ]

    @property
    def methods(self) -> str:
        added = ("", " and its temporal derivative", " and its temporal and dispersion derivatives")
        text = f"Events were convolved with {_HRFS[self.hrf]} haemodynamic response{added[self.derivatives]}."
        if self.high_pass is not None:
            text += f" Each run's drift was modelled by cosines with periods of {self.high_pass:g} s or more."
        return text + (f" Scans were censored by {', '.join(self.censor)}." if self.censor else "")


def _as_name(text: str, kind: str) -> str:
    """A store's names can't hold a slash, nor a formula's a backtick; and in a formula, 1 is the intercept."""
    name = text.replace("/", "_").replace("`", "_")
    return name if any(character.isalpha() for character in name) else f"{kind}_{name}"


def _frame(columns: list[tuple[str, np.ndarray]], run: Run) -> pd.DataFrame:
    names = [_as_name(name, "confound") for name, _ in columns]
    _refuse_clashes(names)
    values = {name: column for name, (_, column) in zip(names, columns, strict=True)}
    return pd.DataFrame(values, index=range(run.header.n_frames))


def _refuse_clashes(names: Sequence[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DistGLMError(
            f"The design would have two columns named {listing(twice)}. Rename that condition or confound."
        )
