"""An estimator on a study: distglm's fit under each schedule, and the plain answers."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from unittest import mock

import dask
import numpy as np
import xarray as xr

import distglm as dg
from distglm.engine import design_rows
from distglm.kernels.shrinkage import Prior
from distglm.kernels.status import Status
from tests.combinations import plain
from tests.combinations.estimators import ESTIMATORS
from tests.combinations.studies import PARTS, SIZE, TERMS, Study

# The chunks of the store, if there is one, and the settings.
SCHEDULES = {
    "memory": (None, {}),
    "panels": ({"u": 1}, {"block-size": "64 KiB"}),
    "split rows": ({"obs": 9}, {"block-size": "1500 B"}),
    "streamed": ({"obs": 16}, {"block-size": "1500 B"}),
    "scratch": ({"u": 1, "v": 2}, {"summary-memory": "1 B", "block-size": "64 KiB"}),
    "loaded": ({"u": 1, "obs": 30}, {}),
    "cluster": ({"u": 1}, {"block-size": "64 KiB"}),
}


@dataclass(frozen=True)
class Case:
    name: str
    study: Study
    moderate: bool = False

    @property
    def estimator(self):
        return replace(ESTIMATORS[self.name], moderated=True) if self.moderate else ESTIMATORS[self.name]

    @property
    def terms(self):
        return [*TERMS[self.study.design][1:], *["own_x"] * (self.estimator.term == "own_x")]

    def formula(self, without=()):
        terms = [*TERMS[self.study.design], self.estimator.term]
        return "y ~ " + " + ".join(term for term in terms if term and term not in without)

    @cached_property
    def options(self):
        options = {"mask": "inside" if self.study.masked else None, **self.estimator.options}
        if self.study.weighted:
            options["weights"] = "w * own_w" if "weights" in options else "w"
        return options

    @cached_property
    def names(self):
        intercept = self.study.design != "origin" and "absorb" not in self.options
        return ["Intercept"] * intercept + [name for term in self.terms for name in PARTS.get(term, [term])]

    def contrast(self, *terms):
        names = [name for term in terms for name in PARTS.get(term, [term])]
        return np.array([np.array(self.names) == name for name in names], float)

    @property
    def joint(self):
        """A hypothesis of two rows, as distglm's text and as weights."""
        return (
            ("site", self.contrast("site"))
            if "site" in self.terms
            else ("age, dose", self.contrast("age", "dose"))
        )

    @property
    def rtol(self):
        return self.estimator.rtol

    def fit(self, data, without=(), **options):
        fit = dg.fit(self.formula(without), data, **{**self.options, **options})
        return fit.moderate() if self.estimator.moderated else fit

    @contextmanager
    def scheduled(self, schedule, folder):
        """The data and their fit. The caller provides the client of a cluster."""
        (chunks, settings), data = SCHEDULES[schedule], self.study.data
        if chunks:
            dg.save(data.chunk(chunks), folder / "data.zarr")
            data = dg.open(folder / "data.zarr")
        with ExitStack() as stack:
            stack.enter_context(dask.config.set({f"distglm.{key}": value for key, value in settings.items()}))
            if schedule == "split rows":  # which a held design otherwise needs far more outcomes for
                stack.enter_context(mock.patch.object(design_rows, "fits_in_memory", return_value=True))
            fit = self.fit(data)
            if schedule == "loaded":
                dg.save(fit, folder / "fit.zarr")
                fit = dg.load(folder / "fit.zarr")
            yield data, fit

    @cached_property
    def used(self):
        """The rows that are not dropped for all outcomes."""
        shared = [self.study.columns[name] for name in self.names if name != "own_x"]
        per_row = self.options.get("weights") == "w"
        return np.isfinite(shared).all(axis=0) & (self.study["w"] > 0 if per_row else True)

    def sample(self, j, rows=True, y=None):
        study, weights = self.study, self.options.get("weights") or ""
        labels = {name: study[name] for name in ("family", "visit", "sex", "site")}
        labels["known"] = study["known"][:, j]
        columns = {**study.columns, "own_x": study["own_x"][:, j]}
        x = np.column_stack([columns[name] for name in self.names])
        y = study["y"][:, j].astype(float) if y is None else y
        if "absorb" in self.options:
            x = np.hstack([x, np.equal.outer(labels["family"], np.unique(labels["family"]))])
        w = (
            np.ones(y.size)
            * (study["w"] if study.weighted else 1)
            * (study["own_w"][:, j] if "own_w" in weights else 1)
        )
        kept = rows & np.isfinite(x).all(axis=1) & ~np.isnan(y) & (w > 0)
        if isinstance(self.options.get("errors"), dg.Variances):
            kept &= labels["known"] > 0
        root, centred = np.sqrt(w[kept]), study.design != "origin" or "absorb" in self.options
        return plain.Sample(
            labels, np.flatnonzero(kept), x[kept] * root[:, None], y[kept] * root, root, centred
        )

    @cached_property
    def samples(self):
        return [self.sample(j) for j in range(SIZE)]

    @cached_property
    def sample_of_design(self):
        return self.sample(0, y=np.zeros(self.used.size))

    @cached_property
    def failures(self):
        """The statuses that an outcome without residuals may have."""
        inside = self.study["inside"] | (not self.study.masked)
        found = [_failure(each) if inside[j] else {Status.MASKED} for j, each in enumerate(self.samples)]
        return {j: statuses for j, statuses in enumerate(found) if statuses}

    @cached_property
    def answers(self):
        """By position, for the outcomes that can be tested."""
        valid = {j: each for j, each in enumerate(self.samples) if j not in self.failures}
        solve = self.estimator.solve
        if self.name == "fixed variances":  # which need no residuals
            valid |= self._failed_by(Status.NO_RESIDUAL_DF)
        found = solve(list(valid.values())) if self.estimator.pooled else map(solve, valid.values())
        answers = dict(zip(valid, found, strict=True))
        return self._moderated(answers) if self.estimator.moderated else answers

    def _failed_by(self, status):
        return {j: self.samples[j] for j, statuses in self.failures.items() if status in statuses}

    def _moderated(self, answers):
        """The prior's own estimator is tested against limma; here, which variances it is given."""
        variances, df = np.transpose([each.variance for each in answers.values()])
        prior = Prior.of(variances, df)
        out = {j: plain.moderated(each, prior) for j, each in answers.items()}
        if self.estimator.least_squares:
            borrowing = self._failed_by(Status.NO_RESIDUAL_DF) | self._failed_by(Status.EXACT_FIT)
            out |= {j: plain.moderated(plain.least_squares(each), prior) for j, each in borrowing.items()}
        return out

    @cached_property
    def tidy(self):
        """A fit in memory of just the rows that are used, with the failed outcomes masked."""
        data = self.study.data.isel(obs=self.used)
        data = data.assign(y=data.y.astype(float)).transpose("obs", "u", "v")
        valid = np.isin(np.arange(SIZE), list(self.answers)).reshape(data.inside.shape)
        with dask.config.set({"distglm.block-size": "128 MiB", "distglm.summary-memory": "1 GiB"}):
            return self.fit(data, mask=xr.DataArray(valid, data.inside.coords))


def _failure(sample):
    if not sample.n:
        return {Status.NO_DATA}
    if np.isinf(sample.y).any():
        return {Status.INFINITE}
    if not sample.df:
        return {Status.NO_RESIDUAL_DF}
    if sample.rss < 1e-22 * (sample.y @ sample.y):
        return {Status.CONSTANT if np.ptp(sample.y / sample.root) < 1e-9 else Status.EXACT_FIT}
    return set()
