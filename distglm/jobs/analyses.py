"""The analyses that [[tests]] can name, found from the library itself, and how to call each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import xarray as xr

from distglm.arguments import search_region
from distglm.jobs.inputs import digest
from distglm.jobs.options import Options, parameters
from distglm.model.analyses.ranks import rank_test
from distglm.model.analyses.repeated import rm_anova
from distglm.model.correction import correct
from distglm.model.fields.conjunction import conjunction
from distglm.model.fitted import Fit

OF_DATA: dict[str, Callable] = {"rank_test": rank_test, "rm_anova": rm_anova}
# Those that give p-values, and don't correct them themselves.
CORRECTABLE = {
    "test",
    "anova",
    "pairwise",
    "goodness",
    "compare",
    "manova",
    "diagnostics",
    "conjunction",
    *OF_DATA,
}
# Those with a value for each observation of each outcome, which no map or report shows.
PER_OBSERVATION = {"residuals", "fitted", "weights", "influence", "remove"}
_SUPPLIED = ("self", "fit", "data", "checkpoint", "storage_options")


@cache
def analyses() -> dict[str, Callable]:
    """Every method and property of a Fit that gives labelled values, and the analyses that need no Fit."""
    found = {}
    for name, member in vars(Fit).items():
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        if inspect.isfunction(function) and not name.startswith("_") and name != "per_observation":
            returned = function.__annotations__.get("return")
            if returned in (xr.Dataset, xr.DataArray):
                found[name] = function
    return {**found, **OF_DATA, "conjunction": conjunction}


def parameters_of(analysis: str) -> dict[str, inspect.Parameter]:
    return parameters(analyses()[analysis], *([_search] if analysis == "rft" else []), skip=_SUPPLIED)


def _search(sphere: Sequence[float] | None = None, resample: bool = False) -> None:
    """What a job adds to the options of `Fit.rft`, as the command does."""


@dataclass(frozen=True)
class Test:
    """One of a job's [[tests]], counted from 1. `results` are the tests that a conjunction combines."""

    __test__ = False  # for pytest

    number: int
    name: str
    analysis: str
    arguments: Options
    correction: Options | None
    results: tuple["Test", ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of the analysis by their Python names, with its defaults."""
        known = parameters_of(self.analysis).values()
        return {
            each.name: each.default for each in known if each.default is not each.empty
        } | self.arguments.values

    @property
    def needs_fit(self) -> bool:
        return self.analysis not in (*OF_DATA, "conjunction")

    @property
    def has_p(self) -> bool:
        return self.analysis in (*CORRECTABLE, "permute", "rft")

    @property
    def recorded(self) -> dict[str, Any]:
        correction = {"correct": self.correction.recorded} if self.correction else {}
        return {"name": self.name, "analysis": self.analysis, **self.arguments.recorded, **correction}

    def key(self, fit_key: str) -> str:
        """What its result depends on besides the data."""
        return digest(
            self._identity, fit_key if self.needs_fit else None, [each.key(fit_key) for each in self.results]
        )

    @cached_property
    def _identity(self) -> list[Any]:
        return [self.analysis, self.arguments.identity, self.correction and self.correction.recorded]

    def corrected(self, result: xr.Dataset) -> xr.Dataset:
        if self.correction is None:
            return result
        with self.correction.blamed():
            return correct(result, **self.correction.values)


@dataclass(frozen=True)
class Materials:
    """What the tests work on. `fit_other` fits another formula with the model's options."""

    data: Any
    fit: Fit | None
    fit_other: Callable[[str], Fit]
    results: Mapping[int, xr.Dataset]
    table_options: Mapping[str, Any]


def perform(test: Test, materials: Materials, **further: Any) -> xr.Dataset:
    """The test's result, before any correction."""
    options, function, fit = {**test.arguments.values, **further}, analyses()[test.analysis], materials.fit
    if test.analysis in OF_DATA:
        return function(data=materials.data, **options)
    if test.analysis == "conjunction":
        del options["results"]
        results = [materials.results[each.number] for each in test.results]
        bare = [each.drop_vars("p_adj", errors="ignore") for each in results]
        return function(bare if test.correction else results, **options)
    assert fit is not None
    if test.analysis == "rft":
        search = options.pop("mask", None), options.pop("sphere", None), options.pop("resample", False)
        options["mask"] = search_region(fit.specification.grid, *search)
    if "other" in options:
        options["other"] = materials.fit_other(options["other"])
    if isinstance(options.get("new_data"), str):
        options["new_data"] = test.arguments.files[0].read(**materials.table_options)
    factors = [options.pop("factors")] if "factors" in options else []
    result = function(fit, *factors, **options)
    if isinstance(result, xr.DataArray):
        labels = fit.specification.grid.labels
        result = result.to_dataset(name=test.analysis).assign_attrs(labels.attrs)
        result = (
            result.assign_coords(labels.coords) if test.analysis != "mean_weight" else result.drop_attrs()
        )
    # Exports and reports know a result by these.
    return result.assign_attrs(
        {"test": test.analysis, "hypothesis": test.analysis, "formula": fit.formula} | result.attrs
    )
