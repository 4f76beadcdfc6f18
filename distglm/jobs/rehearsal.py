"""Check a job against its data by running it up to the moment that it would need an outcome.

The analyses thus make their own refusals, and no rule is written twice. What they can check only with a
result in hand is tried on a blank one.
"""

import copy
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import dask.array
import numpy as np
import xarray as xr

from distglm import findings
from distglm.arguments import search_region
from distglm.engine.source import LayeredSource, Source
from distglm.errors import DistGLMError
from distglm.formats import exporting
from distglm.geometry import Volume, geometry_of
from distglm.jobs.analyses import OF_DATA, PER_OBSERVATION, Materials, Test, perform
from distglm.jobs.options import Options
from distglm.jobs.outputs import Product
from distglm.model.data import bind
from distglm.model.fields.adjacency import neighbours_of
from distglm.model.fields.conjunction import conjunction
from distglm.model.fields.spaces import space_of
from distglm.model.fitted import Fit
from distglm.model.fitting import Model
from distglm.model.formula import parse
from distglm.model.grid import Grid
from distglm.model.origin import Origin
from distglm.model.specification import Specification
from distglm.model.survey import RowCounts
from distglm.model.variables import Variables

if TYPE_CHECKING:
    from distglm.jobs.description import Job

_COMBINABLE = ("test", "permute", "rft")


@dataclass(frozen=True)
class Rehearsal:
    """With a step under [data], `data` and `model` only stand for what the step will make."""

    data: Any
    model: Model | None


class _Reached(Exception):
    """The work got as far as it can without an outcome."""


def _stop(*_: object, **__: object) -> NoReturn:
    raise _Reached


class _Unreadable:
    """Stands for an array or for a fit's summaries, and ends the rehearsal when its values are asked for."""

    def __init__(self, like: Any = None) -> None:
        if like is not None:
            self.shape, self.dtype, self.ndim = like.shape, like.dtype, len(like.shape)

    __getitem__ = gather = map = covering = shared_root = _stop
    parts = property(_stop)


def model_of(job: "Job", data: Any, **changes: Any) -> Model:
    assert job.fitting is not None
    implied = job.source.step.model(data) if job.source.step else {}
    return Model(data=data, **(job.fitting.values | implied | changes))


def rehearse(job: "Job") -> Rehearsal:
    with dask.config.set(scheduler="threads"):
        job.cluster.require_packages()
        data, model, fit = job.source.outline(), None, None
        if job.fitting is not None:
            with job.fitting.blamed():
                model = model_of(job, data)
        with warnings.catch_warnings(), dask.config.set({"distglm.progress": False}):
            warnings.simplefilter("ignore")  # the run itself will give them
            if job.fitting is not None and model is not None:
                with job.fitting.blamed():
                    fit = _unfitted(model)
                if job.moderate:
                    with Options("model.moderate").blamed(), suppress(_Reached):
                        fit.moderate()
                    fit.extras = _NoExtras(prior=xr.DataArray(attrs={"methods": ""}))
            blanks = [_rehearse_test(job, test, data, model, fit) for test in job.tests]
            for product in job.output.products:
                with product.options.blamed():
                    _rehearse_product(product, list(zip(job.tests, blanks, strict=True)), fit)
    return Rehearsal(data, model)


def _unfitted(model: Model) -> Fit:
    """A Fit that has everything but its summaries, and can't read its outcome."""
    model = copy.copy(model)
    model.data = data = replace(model.data, outcome=_unreadable(model.data.outcome))
    model.problem = replace(model.problem, source=data.outcome)
    if model.errors:
        with suppress(_Reached):
            model.errors.estimate(data, model.problem)
    rows = model.rows or RowCounts(data.table.n_obs, data.table.n_obs, {})
    estimator = {"robust": model.robust, "vcov": model.vcov, "cluster": model.cluster, "errors": model.errors}
    specification = Specification(
        model.design, model.basis, data.grid, data.dim, rows, absent_chunks={}, **estimator
    )  # type: ignore[arg-type]
    return Fit(specification, _Unreadable(), _NoExtras(), Origin.of(data, model.problem))  # type: ignore[arg-type]


class _NoExtras(dict):
    __missing__ = _stop


def _unreadable(source: Source) -> Any:
    if isinstance(source, LayeredSource):
        return replace(source, layers=tuple(map(_unreadable, source.layers)))
    return replace(source, data=_Unreadable(source.data))


def _without_outcomes(data: Any, formula: str) -> Any:
    """A table is in memory already, and is left as it is."""
    if not isinstance(data, xr.Dataset):
        return data
    names = {
        name for each in parse(formula, list(map(str, data))).outcomes.values() for name in each.variables
    }
    hidden = {}
    for name in names & set(data.data_vars):
        variable = data[name].variable
        if variable.dtype.kind in "biuf":
            meta = np.empty((0,) * variable.ndim, variable.dtype)
            lazy = dask.array.from_array(_Unreadable(variable), variable.chunks or -1, name=False, meta=meta)
            hidden[name] = variable.copy(data=lazy)
    return data.assign(hidden)


def _rehearse_test(job: "Job", test: Test, data: Any, model: Model | None, fit: Fit | None) -> xr.Dataset:
    """Returns a blank result."""
    options, grid = test.options, model.data.grid if model else None
    with test.arguments.blamed():
        if test.analysis == "conjunction":
            if other := [each for each in test.results if each.analysis not in _COMBINABLE]:
                raise DistGLMError(f"Its results must be t or F tests, and {other[0].name!r} is not.")
            blanks = [_blank(Grid((), (), xr.Dataset()), False) for _ in test.results]
            conjunction(blanks, null=options["null"])
        else:
            hidden = _without_outcomes(data, options["formula"]) if test.analysis in OF_DATA else data
            other_fit = lambda formula: _unfitted(model_of(job, data, formula=formula))  # noqa: E731
            with suppress(_Reached):
                perform(test, Materials(hidden, fit, other_fit, {}, job.source.reading.values))
        if test.analysis in OF_DATA:
            grid = None
            with suppress(DistGLMError):  # rm_anova has more ways than this to find the observations
                variables = Variables(data)
                parsed = parse(options["formula"], variables.one_dimensional())
                grid = bind(parsed, variables, options["dim"], None).grid
        elif model is not None:
            _rehearse_space(test, model)
    blank = _blank(
        grid or Grid((), (), xr.Dataset()), test.correction is not None or test.analysis in ("permute", "rft")
    )
    if test.correction is not None:
        dims = (
            [*map(str, blank["p"].dims), *_own_dims(test)]
            if grid
            else np.ravel(test.correction.values.get("over", []))
        )
        dims = list(dict.fromkeys(dims))
        blank.attrs |= test.corrected(xr.Dataset({"p": (dims, np.ones((1,) * len(dims)))})).attrs
    return blank.assign_attrs(known=grid is not None)


def _own_dims(test: Test) -> list[str]:
    """The dimensions that a result has besides the outcomes'."""
    options = test.options
    return {
        "anova": ["term"],
        "rm_anova": ["term"],
        "manova": ["statistic", *["term"] * (options.get("h") is None)],
        "diagnostics": ["statistic"],
        "pairwise": ["pair", *np.ravel(options.get("by") or []).tolist(), *(options.get("at") or ())],
    }.get(test.analysis, [])


def _rehearse_space(test: Test, model: Model) -> None:
    """Spatial analyses learn their neighbours only once they know which outcomes have a result."""
    options, grid, mask = test.options, model.data.grid, model.problem.mask
    if not (test.analysis in ("rft", "smoothness") or options.get("statistic", "stat") != "stat"):
        return
    inside = np.arange(grid.size) if mask is None else np.flatnonzero(mask)
    touching = {
        name: options[name] for name in ("connectivity", "adjacency", "wrap", "extent") if name in options
    }
    neighbours_of(grid.labels, grid.dims, grid.shape, inside, **touching)
    if test.analysis != "permute":
        space_of(grid, inside)
    if test.analysis == "rft":
        region = search_region(grid, options["mask"], options["sphere"], options["resample"])
        if region is not None:
            grid.mask(xr.DataArray(model.data.variables[region]) if isinstance(region, str) else region)


def _blank(grid: Grid, corrected: bool) -> xr.Dataset:
    names = ["stat", "df", "p", "mlog10p", *["p_adj"] * corrected]
    ones = np.broadcast_to(1.0, grid.size)
    return grid.dataset(dict.fromkeys(names, ones), attrs={"alternative": "two-sided", "test": "t"})


def _rehearse_product(product: Product, tests: list[tuple[Test, xr.Dataset]], fit: Fit | None) -> None:
    options = dict(product.options.values)
    shown = [(test, blank) for test, blank in tests if test.analysis not in PER_OBSERVATION]
    if not shown and (product.kind != "report" or fit is None):
        raise DistGLMError("No test gives a result for each outcome, so there is nothing to write.")
    if product.kind == "clusters" and not any(test.has_p for test, _ in shown):
        raise DistGLMError("No test gives p-values, so there are no clusters.")
    if not options and product.kind != "clusters":
        return
    regions = {name: options.pop(name) for name in ("atlas", "labels", "resample") if name in options}
    for test, blank in shown:
        if not blank.attrs["known"]:
            continue
        if product.kind == "clusters" and test.has_p:
            findings.clusters(blank, **regions, **options)
        elif regions and product.kind != "clusters":
            if not test.has_p and product.kind == "maps":
                raise DistGLMError(f"An atlas names clusters, and {test.name!r} has no p-values to form any.")
            findings.clusters(blank, **regions)
        if product.kind == "maps":
            with suppress(_Reached):
                exporting.export(blank[["p"]], Path(), **options, tables=_stop)
        if product.kind == "report":
            _rehearse_report(blank, options)


def _rehearse_report(blank: xr.Dataset, options: dict[str, Any]) -> None:
    from distglm.reporting.brains import Anatomy
    from distglm.reporting.family import level_of

    level_of(blank, options.get("alpha"))
    if "background" in options:
        if not isinstance(volume := geometry_of(blank), Volume):
            raise DistGLMError("A background needs results in a volume.")
        Anatomy.read(options["background"], volume)
