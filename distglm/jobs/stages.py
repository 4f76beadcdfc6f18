"""The work of a run: data, fit, tests and outputs, each taken from finished work where there is some."""

import datetime
import logging
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import xarray as xr

from distglm import __version__, settings
from distglm.engine.resumption import resumable
from distglm.errors import DistGLMError
from distglm.jobs import records
from distglm.jobs.analyses import PER_OBSERVATION, Materials, Test, perform
from distglm.jobs.assessment import Assessment
from distglm.jobs.description import Job
from distglm.jobs.failures import RetryError, is_transient
from distglm.jobs.inputs import digest
from distglm.jobs.ownership import Owner, claim
from distglm.jobs.records import Recorded, undamaged
from distglm.jobs.rehearsal import Rehearsal, model_of
from distglm.jobs.workspace import Workspace
from distglm.model.fitted import Fit
from distglm.model.fitting import Model
from distglm.model.origin import Origin
from distglm.model.problem import make_problem
from distglm.model.updating import obstacle
from distglm.storage import files, reading

log = logging.getLogger(__name__)

_LIBRARIES = ("dask", "distributed", "formulaic", "numba", "numpy", "pandas", "scipy", "xarray", "zarr")


def obstacle_to_update(job: Job, fit: Fit, model: Model) -> str | None:
    """Why adding the new rows to a fit would not give what a fresh fit gives."""
    old, new = fit.specification.design, model.design
    if old.states != new.states:
        return "the formula learns from the data, and must do so from all rows"
    if moved := [name for name, levels in old.levels.items() if levels[:1] != new.levels.get(name, ())[:1]]:
        return f"a new level becomes the reference of {moved[0]!r}"
    if old.formula.absorbed != new.formula.absorbed:
        return f"{new.formula.absorbed!r} now has so many levels that it is absorbed"
    return (reason := obstacle(fit)) and reason[0].lower() + reason[1:].rstrip(".")


class Stages:
    """Finished work is kept under a name made of all that it depends on, once the inputs are seen to be the same.

    Even fresh work is read back from there, so that what follows can't depend on whether the run was interrupted.
    """

    def __init__(self, state: Assessment, rehearsal: Rehearsal, workspace: Workspace, scratch: Path) -> None:
        self.state, self.job, self.workspace, self.scratch = state, state.job, workspace, scratch
        self.data, self.model = rehearsal.data, rehearsal.model
        self._checked_with_block = settings.block_bytes()
        self.action: Any = "reused" if state.has_model and state.change.kind == "unchanged" else "fitted"
        self.reason, self._recomputed = state.reason, False
        tables = [self.job.recorded["model"] or {}, *self.job.recorded["tests"]]
        self.snapshot = self.job.source.snapshot(
            state.variables_in(tables), self.model.data.dim if self.model else ""
        )
        self.require_same_inputs()
        if state.forced:
            workspace.clear()
        workspace.keep_only(digest(self.snapshot))
        # The fit's history, which its last digits depend on.
        self.history: dict[str, Any] = {"id": digest(state.fit_key, self.snapshot), "updated_from_rows": []}

    def run(self) -> None:
        state, results = self.state, dict[int, xr.Dataset]()
        if self.model is not None and settings.block_bytes() != self._checked_with_block:
            self.model = model_of(self.job, self.data)  # small workers have lowered it
        self._make_data()
        fit = None if self.model is None else self._fit(self.model)
        if fit is not None and log.isEnabledFor(logging.INFO):
            log.info("The fit:\n%s", fit.summary())
        materials = Materials(self.data, fit, self._fit_other, results, self.job.source.reading.values)
        for test in self.job.tests:
            results[test.number] = self._test(test, materials)
        tests = [(test, results[test.number]) for test in self.job.tests]
        record, made = self._record(), []
        # Damage may have come to light only when the earlier results were read.
        kept = state.keeps_results and self.action == "reused" and not self._recomputed
        for delivery in state.undelivered if kept else state.deliveries:
            log.info("Making %s", delivery)
            made.append((delivery, delivery.make(self.scratch / delivery.product.kind, fit, tests)))
        if kept and state.earlier:
            record = state.earlier.record
            self.require_same_inputs()
        else:
            log.info("Writing %s", files.public_address(self.job.output.path))
            self._publish("output.path", self.job.output.path, record, fit=fit, tests=list(results.values()))
        for delivery, folder in made:
            log.info("Publishing %s", delivery)
            delivery.check()
            delivery.put(folder, record["id"])

    def require_same_inputs(self) -> None:
        for each in (*self.job.inputs, *self.job.output.inputs):
            if each.has_moved():
                raise RetryError(
                    f"{each.key}: {each.address} changed during the run, so its results were discarded. Run it again."
                )

    def _publish(self, key: str, location: str, record: dict[str, Any], **contents: Any) -> Recorded:
        def confirm() -> None:
            self.require_same_inputs()
            claim(self.job, key, location)
            log.info("Publishing %s", files.public_address(location))

        overwrite = claim(self.job, key, location) is not None or self.job.output.overwrite
        options = self.job.output.options_for(location)
        record = record | Owner.of(self.job, location).recorded
        return records.write(location, options, record, overwrite=overwrite, confirm=confirm, **contents)

    def _make_data(self) -> None:
        source = self.job.source
        if source.step is None or source.target is None:
            return
        if not self.state.keeps_data:
            log.info("Making the data of [%s]", source.step.options.where)
            with source.step.options.blamed():
                data = source.step.make(self.scratch)
            record = {"job": self.job.recorded, "key": self.state.data_key, "inputs": self.snapshot}
            self._publish(source.step.options.where, source.target, record, data=data)
        self.data = reading.open(source.target, storage_options=self.job.output.options_for(source.target))
        if self.job.fitting is not None:
            with self.job.fitting.blamed():
                self.model = model_of(self.job, self.data)

    def _fit(self, model: Model) -> Fit:
        earlier, fit = self.state.earlier, None
        if earlier and self.state.has_model and self.state.change.kind != "changed":
            old = undamaged(earlier.fit)
            if old is None:
                self.action, self.reason = "fitted", "the earlier fit is damaged"
            elif self.state.change.kind == "unchanged":
                log.info("Reusing the earlier fit")
                fit, self.history = old, earlier.record["fit"]
            else:
                fit = self._update(old, earlier.record["fit"], model)
        if fit is None:
            fit = self._finished("the fit", self.history["id"], lambda: self._fresh(model))
        # The inputs are known to be the fit's, so it need not read them to find that out.
        specification, whole = fit.specification, bool(model.cluster or model.errors)
        problem = make_problem(
            model.data, specification.design, model.problem.mask, whole, specification.basis
        )
        return Fit(
            specification, fit.summaries, fit.extras, Origin.of(model.data, problem, fit.origin.snapshot)
        )

    def _fresh(self, model: Model) -> Fit:
        grid, name = model.data.grid, model.design.formula.text
        log.info(
            "Fitting %.200s: %s rows, %s outcomes", name, f"{model.data.table.n_obs:,}", f"{grid.size:,}"
        )
        assert self.job.fitting is not None
        with (
            self.job.fitting.blamed(),
            resumable(self._unfinished(self.state.fit_key), self.workspace.storage_options),
        ):
            fit = model.fit()
        if self.job.source.implies_model:
            fit.specification.grid.labels.attrs["first_level"] = self.data.attrs["first_level"]
        return fit.moderate() if self.job.moderate else fit

    def _update(self, old: Fit, history: dict[str, Any], model: Model) -> Fit | None:
        def update() -> Fit:
            log.info("Updating the fit: %s", self.state.change.reason)
            fit = old.update(self.data)
            ours, fresh = fit.specification.design, model.design
            if (ours.names, ours.levels) != (fresh.names, fresh.levels):
                raise DistGLMError("a new level changes the coding of its factor")
            return fit

        rows = [*history["updated_from_rows"], self.state.change.old_rows]
        updated = {"id": digest(self.history["id"], history["id"]), "updated_from_rows": rows}
        if (why := obstacle_to_update(self.job, old, model)) is None:
            try:
                fit = self._finished("the update", str(updated["id"]), update)
                self.action, self.history = "updated", updated
                return fit
            except DistGLMError as error:
                if type(error) is not DistGLMError or is_transient(error):
                    raise
                why = str(error)
        self.reason += f", but {why}"
        log.info("The fit can't be updated: %s", why)
        return None

    def _fit_other(self, formula: str) -> Fit:
        with resumable(self._unfinished(self.state.fit_key, formula), self.workspace.storage_options):
            return model_of(self.job, self.data, formula=formula).fit()

    def _test(self, test: Test, materials: Materials) -> xr.Dataset:
        earlier, key = self.state.earlier, digest(self.state.key_of(test), self.history["id"])
        what, lazy = f"{test.arguments.where} ({test.name})", test.analysis in (*PER_OBSERVATION, "predict")
        same_fit = self.action == "reused" or not (test.needs_fit or test.results)
        if earlier and same_fit and (number := self.state.earlier_number(test)):
            if (result := undamaged(lambda: earlier.test(number, lazy))) is not None:
                log.info("Reusing %s", what)
                return result
            self._recomputed = True

        def compute() -> xr.Dataset:
            log.info("Running %s: %s", what, test.analysis)
            with test.arguments.blamed():
                result = (
                    self._shuffle(test, materials, key)
                    if test.analysis == "permute"
                    else perform(test, materials)
                )
            return test.corrected(result)

        if lazy:  # it is as large as the data, and is computed as it is written
            return compute()
        location, options = self.workspace / f"{key}.zip", self.workspace.storage_options
        if (result := records.unpacked(files.read_bytes(location, options))) is not None:
            log.info("Resuming after %s", what)
            return result
        content = records.packed(compute())
        self.require_same_inputs()
        files.write_bytes(location, content, options)
        result = records.unpacked(content)
        assert result is not None
        return result

    def _shuffle(self, test: Test, materials: Materials, key: str) -> xr.Dataset:
        checkpoint, options = self._unfinished(key), self.workspace.storage_options
        shuffle = partial(perform, test, materials, checkpoint=checkpoint, storage_options=options)
        if files.folder_at(checkpoint, options).stat(""):
            log.info("Resuming the shuffles")
            if (result := undamaged(shuffle)) is not None:
                return result
            log.warning("Starting the shuffles again, since their checkpoint can't be used")
            files.remove_tree(checkpoint, options)
        return shuffle()

    def _unfinished(self, *key: str) -> str | Path:
        """Work in progress can't be checked against its inputs, so it holds only while nothing has written to them."""
        stamps = [each.stamp for each in self.job.inputs]
        return (
            self.workspace
            / f"partial-{digest(key, stamps, settings.block_bytes(), settings.summary_bytes())}"
        )

    def _finished(self, what: str, key: str, compute: Callable[[], Fit]) -> Fit:
        location, options = self.workspace / f"{key}.zarr", self.workspace.storage_options
        if (kept := Recorded.at(location, options)) and kept.is_whole and (fit := undamaged(kept.fit)):
            log.info("Resuming after %s", what)
            return fit
        fit = compute()
        files.remove_tree(location, options)
        return records.write(location, options, {}, fit=fit, confirm=self.require_same_inputs).fit()

    def _record(self) -> dict[str, Any]:
        job, state = self.job, self.state
        keys = {"data": state.data_key, "fit": state.fit_key, "tests": list(map(state.key_of, job.tests))}
        versions = {"distglm": __version__, "python": platform.python_version()}
        for name in _LIBRARIES:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        named = [
            {"key": each.key, "address": each.address, "identity": each.identity} for each in job.inputs[1:]
        ]
        return {
            "job": job.recorded,
            "written": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "versions": versions,
            "cluster": job.cluster.public(),
            "settings": {"block-size": settings.block_bytes(), "summary-memory": settings.summary_bytes()},
            "inputs": {"address": job.source.data.address, "data": self.snapshot, "files": named},
            "fit": self.history,
            "keys": keys,
            "id": digest(keys, self.history["id"], self.snapshot, [test.name for test in job.tests]),
        }
