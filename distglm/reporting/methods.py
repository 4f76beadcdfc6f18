"""The methods paragraph, written from what the fit and the results record."""

from collections.abc import Iterator, Sequence

import xarray as xr

from distglm import __version__
from distglm.geometry import TEST_DIMS, Grid, geometry_of
from distglm.kernels.robust import Robust
from distglm.kernels.status import TESTABLE, Status
from distglm.reporting.family import level_of
from distglm.reporting.overview import Overview, reason
from distglm.reporting.tables import counted

_CORRECTIONS = {
    "bonferroni": "the family-wise error rate by Bonferroni's method",
    "holm": "the family-wise error rate by Holm's step-down method",
    "hochberg": "the family-wise error rate by Hochberg's step-up method",
    "fdr": "the false discovery rate by the method of Benjamini and Hochberg",
    "fdr_by": "the false discovery rate by the method of Benjamini and Yekutieli",
    "fdr_bky": "the false discovery rate by the two-stage method of Benjamini, Krieger and Yekutieli",
}
_PLURALS = {"voxel": "voxels", "vertex": "vertices", "grayordinate": "grayordinates", "region": "regions"}
_CLUSTER_DF = {
    "CR1": "one fewer degrees of freedom than clusters",
    "CR2": "Satterthwaite's degrees of freedom, with p-values widened if the clusters are few and very unequal",
}
_SIDES = {"two-sided": "two-sided ", "greater": "one-sided (greater) ", "less": "one-sided (less) "}


def outcomes_text(count: int, labelled: xr.Dataset, dims: Sequence) -> str:
    """Such as "12 voxels"."""
    if isinstance(geometry := geometry_of(labelled), Grid) and set(dims) == set(geometry.dims):
        return counted(count, "grid cell")
    return (
        counted(count, dims[0], _PLURALS[dims[0]])
        if len(dims) == 1 and dims[0] in _PLURALS
        else counted(count, "outcome")
    )


def methods(overview: Overview | None, results: Sequence[xr.Dataset], alpha: float | None) -> str:
    """Results that were tested and corrected alike share their sentences."""
    sentences = list(dict.fromkeys(r.attrs["first_level"] for r in results if "first_level" in r.attrs))
    sentences += _model(overview) if overview else _recorded_models(results)
    several = overview is None or overview.fit.specification.grid.size > 1
    groups: dict[tuple[str, str, str], list[str]] = {}
    for result in results:
        added = str(result.attrs.get("methods", ""))
        for said in sentences:
            added = added.replace(said, "").strip()
        key = _test(result), added, _correction(result, alpha, several)
        groups.setdefault(key, []).append(str(result.attrs.get("hypothesis", "")))
    corrections = {correction for *_, correction in groups if correction}
    for (test, added, correction), hypotheses in groups.items():
        if test and all(hypotheses):
            tests = f"{test}s" if len(hypotheses) > 1 else f"{'an' if test[0] == 'F' else 'a'} {test}"
            sentences.append(f"We tested {_joined(hypotheses)} with {tests}.")
        sentences += [added, correction if len(corrections) > 1 else ""]
    sentences += corrections if len(corrections) == 1 else ()
    return " ".join(filter(None, [*sentences, f"The analysis used distglm {__version__}."]))


def _joined(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _recorded_models(results: Sequence[xr.Dataset]) -> Iterator[str]:
    for formula, estimator in dict.fromkeys(
        (r.attrs.get("formula"), r.attrs.get("estimator")) for r in results
    ):
        if formula and estimator:
            yield f"We fitted the linear model {formula} by {estimator}."


def _model(overview: Overview) -> Iterator[str]:
    fit = overview.fit
    specification = fit.specification
    design, grid, rows = specification.design, specification.grid, specification.rows
    fitted = grid.size - int(overview.statuses[Status.MASKED])
    where = f" at each of {outcomes_text(fitted, grid.labels, grid.dims)}" if grid.size > 1 else ""
    where += " inside the mask" if fitted < grid.size else ""
    used = overview.n_used
    if specification.errors:
        how = specification.errors.description
    elif specification.robust:
        how = "robust regression"
    else:
        how = f"{'weighted' if design.any_weights else 'ordinary'} least squares"
    yield f"We fitted the linear model {fit.formula} to {counted(used, 'observation')}{where} by {how}."
    if design.weights:
        yield f"Observations were weighted by {design.weights}, taken as inverse variances."
    if weights := design.formula.varying_weights:
        yield f"Each outcome had its own weights, {weights}, taken as inverse variances."
    if design.formula.varying:
        yield f"Each outcome had its own values of {_joined(design.formula.varying)}."
    if design.formula.absorbed:
        yield f"Fixed effects of {design.formula.absorbed} were absorbed, by centring within its levels."
    if design.levels:
        yield (
            f"We took {_joined([f'{name} ({len(levels)} levels)' for name, levels in design.levels.items()])} "
            "as categorical."
        )
    if used < rows.total:
        causes = [f"{name}{' (or zero)' if name == design.weights else ''}" for name in rows.dropped_by]
        causes += ["the outcome"] if used < rows.used else []
        yield (
            f"We excluded {counted(rows.total - used, 'observation')} of "
            f"{rows.total:,} for missing values of {' or '.join(causes)}."
        )
    if overview.n_incomplete and grid.size > 1:
        yield (
            f"Where an outcome was missing ({outcomes_text(overview.n_incomplete, grid.labels, grid.dims)}), the "
            f"observation was dropped for that outcome alone, which left at least {overview.n.min():,}."
        )
    failed = [
        f"{count:,} with {reason(code)}"
        for code, count in enumerate(overview.statuses)
        if count and code not in (*TESTABLE, Status.MASKED)
    ]
    if failed:
        yield f"Outcomes without a result were left out of all tests: {'; '.join(failed)}."
    if specification.robust:
        yield from _robust(specification.robust)
    if specification.cluster:
        yield (
            f"Standard errors were cluster-robust ({specification.vcov}), "
            f"with {specification.cluster} as the clusters, "
            f"and {_CLUSTER_DF[str(specification.vcov)]}."
        )
    elif specification.vcov:
        yield f"Standard errors were heteroscedasticity-consistent ({specification.vcov})."
    if specification.errors:
        yield specification.errors.methods(fit)
    if "prior" in fit.extras:
        yield fit.extras["prior"].attrs["methods"]


def _robust(robust: Robust) -> Iterator[str]:
    psi = "Tukey's bisquare" if robust.bisquare else "Huber's"
    yield (
        f"The robust fit used iteratively reweighted least squares with {psi} weights (tuning constant "
        f"{robust.cutoff:g}) and a scale from the median absolute residual"
        + (
            ", with residuals adjusted for leverage."
            if robust.leverage
            else ", without adjustment for leverage."
        )
    )
    yield "Standard errors came from Huber's corrected variance" + (
        " and the weighted design." if robust.leverage else "."
    )
    yield (
        "Parametric p-values were calibrated by simulating the statistic's null distribution for this design "
        "under Gaussian errors, except where the sample was so large that the t or F distribution held."
        if robust.calibrate
        else "Parametric p-values came from the t or F distribution, uncalibrated, which is liberal in small samples."
    )


def _test(result: xr.Dataset) -> str:
    """Analyses other than a contrast's test describe themselves, in attrs["methods"]."""
    attrs = result.attrs
    if attrs.get("test") not in ("t", "F") or attrs.get("hypothesis_kind") == "conjunction":
        return ""
    return "F test" if attrs["test"] == "F" else f"{_SIDES.get(attrs.get('alternative', ''), '')}t test"


def _correction(result: xr.Dataset, alpha: float | None, several: bool) -> str:
    if "p" not in result or result["p"].size == 1:
        return ""
    level = level_of(result, alpha)
    if "p_adj" not in result:
        many = several and set(result["p"].dims) - set(TEST_DIMS)
        return "P-values were not corrected for the number of outcomes." if many else ""
    if (method := result.attrs.get("correction")) not in _CORRECTIONS:
        return f"Results were called significant at a corrected p of at most {level:g}."
    over = result.attrs.get("correction_over", result["p"].dims)
    apart = [str(dim) for dim in result["p"].dims if dim not in over]
    family = "for each hypothesis" + (f" and each {_joined(apart)}" if apart else "")
    pairs = " and pairs" if "pair" in over else ""
    return f"We controlled {_CORRECTIONS[method]} at {level:g} over the tested outcomes{pairs}, separately {family}."
