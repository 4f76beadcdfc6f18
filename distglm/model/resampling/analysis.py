"""From a request to `permute` to its result."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from distglm.engine.checkpoint import Checkpoint
from distglm.engine.design_rows import HeldDesign
from distglm.engine.graph import one_blas_thread
from distglm.engine.passes import Problem
from distglm.engine.permutation import Shuffler
from distglm.engine.summaries import on_grid
from distglm.errors import DistGLMError, DistGLMWarning
from distglm.kernels import null_counts
from distglm.kernels.absorption import Absorption
from distglm.kernels.contrasts import Contrast
from distglm.kernels.map_statistics import MapStatistic
from distglm.kernels.null_counts import NullCounts
from distglm.kernels.partition import Partition
from distglm.kernels.shuffled_panel import ShuffleTest
from distglm.model import inference
from distglm.model.hypothesis import resolve
from distglm.model.resampling import wording
from distglm.model.resampling.identity import digest, identity
from distglm.model.resampling.request import Request
from distglm.model.resampling.scheme import Scheme, choose_scheme

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_ADDED_NAMES = {"shuffle", "null_max", "p_perm", "stat_perm"}
_FEWEST_USEFUL = 20  # shuffles, for p to reach 0.05


def analyse(fit: "Fit", request: Request) -> xr.Dataset:
    fit.require("permute", "weights", "robust", "sandwich", "clustered", "absorbed")
    specification, name = fit.specification, request.spatial.statistic
    grid, hypothesis = specification.grid, resolve(request.h, specification.design, specification.basis)
    inference.check_options(hypothesis, request.alternative)
    grid.require_free(_ADDED_NAMES | {name} | ({"cluster"} if name.startswith("cluster") else set()))
    data, problem = fit.inputs()
    if not isinstance(problem.design, HeldDesign):
        raise DistGLMError(
            f"Shuffling needs whole columns in a task, and {data.table.n_obs} rows don't fit. Raise distglm.block-size."
        )
    with one_blas_thread():
        contrast = Contrast.of(specification.basis, hypothesis.weights, hypothesis.target)
        absorption = problem.own if isinstance(problem.own, Absorption) else None
        partition = Partition.of(problem.design.rows, specification.basis.noise, contrast, absorption)
        scheme = choose_scheme(fit, data, partition, int(request.n), int(request.seed), **request.scheme)
    if scheme.shuffles.exhaustive and scheme.n_shuffles < _FEWEST_USEFUL:
        _warn(f"There are only {scheme.n_shuffles} distinct arrangements, so no p-value can reach 0.05.")
    result = inference.test(fit, hypothesis, request.alternative, 0.95)
    inside = np.flatnonzero(np.isfinite(result["p"].values))
    if not inside.size:
        raise DistGLMError(f"No outcome can be tested for {hypothesis.text!r}; see the status of fit.test().")
    sizes, dfs = (each.values.ravel()[inside] for each in (fit.n, result["df"]))
    gaps = bool(sizes.min() < partition.used.size)
    # The df of a studentised statistic are not those of the fit.
    as_z = bool(np.ptp(dfs) > 0) if scheme.errors is None else gaps or scheme.errors == "Welch"
    test = ShuffleTest(
        scheme.partition.negated() if request.alternative == "less" else scheme.partition,
        scheme.shuffles,
        smith=scheme.method == "smith",
        joint=bool(hypothesis.joint),
        two_sided=request.alternative == "two-sided" and not hypothesis.joint,
        as_z=as_z,
        step_down=bool(request.step_down),
        robust=specification.robust,
        errors=scheme.errors,
        groups=scheme.groups,
    )
    df = dfs[0] if scheme.errors is None else scheme.groups.max() if scheme.errors == "CR1" else partition.df
    statistic, attrs = request.spatial.build(grid, inside, test, float(df))
    attrs |= _choices(request, scheme, "z" if as_z else result.attrs["test"])
    checkpoint = None
    if request.checkpoint is not None:
        settings = {key: value for key, value in attrs.items() if key != "cluster_height"}
        settings |= {
            "alternative": request.alternative,
            **identity(fit, data, hypothesis, scheme, inside, statistic),
        }
        checkpoint = Checkpoint(request.checkpoint, settings, request.storage_options)
    reported = _reported(result, inside, test)
    check = partial(_check_unchanged, reported, test)
    problem = replace(problem, mask=grid.mask_at(inside))
    observed, counts = _run(problem, test, statistic, scheme.n_shuffles, checkpoint, check)
    arrays, null_max, fitted_tail = _conclude(request, test, statistic, observed, counts, reported)
    attrs |= {"n_shuffles": scheme.n_shuffles, "pareto": fitted_tail}
    attrs["correction"] = wording.correction(name, attrs["null_scale"], request.step_down, fitted_tail)
    attrs["methods"] = wording.methods({**result.attrs, **attrs}, gaps, test.robust is not None)
    whole = grid.dataset(on_grid(grid.size, [(inside, arrays)]))
    variables = {key: each.variable for key, each in whole.data_vars.items()}
    return result.assign(variables).assign(null_max=("shuffle", null_max)).assign_attrs(attrs)


def _warn(message: str, depth: int = 0) -> None:
    warnings.warn(message, DistGLMWarning, stacklevel=4 + depth)


def _choices(request: Request, scheme: Scheme, scale: str) -> dict[str, Any]:
    optional = {
        "flipped": scheme.flipped,
        "variance_groups": scheme.variance_groups,
        "null_errors": scheme.errors,
    }
    return {
        "statistic": request.spatial.statistic,
        "method": scheme.method,
        "shuffle": scheme.shuffle,
        "blocks": scheme.blocks,
        "exchange": scheme.exchange,
        **{key: value for key, value in optional.items() if value is not None},
        "seed": int(request.seed),
        "exhaustive": bool(scheme.shuffles.exhaustive),
        "step_down": bool(request.step_down),
        "null_scale": scale,
    }


def _run(
    problem: Problem,
    test: ShuffleTest,
    statistic: MapStatistic | None,
    n_shuffles: int,
    checkpoint: Checkpoint | None,
    check: Callable[[np.ndarray], None],
) -> tuple[np.ndarray, NullCounts]:
    """The observed statistics, and the counts of all shuffles."""
    saved = None if checkpoint is None else checkpoint.load()
    if checkpoint is not None and saved is not None and saved.maxima.size > n_shuffles:
        raise DistGLMError(
            f"The checkpoint {checkpoint.path} already holds {saved.maxima.size} shuffles. Ask for at least as many."
        )
    with problem.panels(1.0) as plan:
        shuffler, counts = Shuffler(plan, test, statistic), NullCounts.zeros(plan.n_outcomes)
        observed, hashes = shuffler.observe(digest=checkpoint is not None)
        check(observed)
        if checkpoint is not None:
            checkpoint = replace(
                checkpoint, identity={**checkpoint.identity, "outcome values": digest(hashes)}
            )
            counts = checkpoint.load() or counts
            checkpoint.save(counts)  # an unwritable path is refused now, and not after the first round
        return observed, shuffler.run(counts, n_shuffles, None if checkpoint is None else checkpoint.save)


def _reported(result: xr.Dataset, inside: np.ndarray, test: ShuffleTest) -> np.ndarray | None:
    """The statistic that is shuffled, with the sign that it has there, if the result already holds it."""
    if test.errors is not None or (test.as_z and test.robust is not None):
        return None
    name = "stat" if not test.as_z else "z_score" if "z_score" in result.data_vars else "z"
    return result[name].values.ravel()[inside] * (-1 if result.attrs["alternative"] == "less" else 1)


def _check_unchanged(reported: np.ndarray | None, test: ShuffleTest, observed: np.ndarray) -> None:
    """Arrays can be edited after a fit. A stray difference proves nothing: a robust fit may have two solutions."""
    if reported is not None:
        limits = -5 if test.joint else -1e6, 1e6  # beyond which rounding decides
        if np.mean(~np.isclose(observed.clip(*limits), reported.clip(*limits), rtol=1e-3, atol=1e-3)) > 0.05:
            raise DistGLMError("The data have changed since the model was fitted. Fit it again.")


def _conclude(
    request: Request,
    test: ShuffleTest,
    statistic: MapStatistic | None,
    observed: np.ndarray,
    counts: NullCounts,
    reported: np.ndarray | None,
) -> tuple[dict[str, np.ndarray], np.ndarray, bool]:
    """The new variables over the outcomes tested, the maxima, and whether their tail was fitted."""
    sign, known = -1 if request.alternative == "less" else 1, np.isfinite(observed)
    arrays = {} if reported is not None else {"stat_perm": sign * observed}
    if statistic is None:
        values, bars = observed if reported is None else reported, test.bars(observed)
        ties = test.tolerance
    else:
        values, labels = statistic.describe(observed)
        arrays |= {request.spatial.statistic: sign * values if not labels else values, **labels}
        ties = test.tolerance + statistic.rounding
        bars = np.abs(values) * (1 - ties)
    # The identity and its ties take the very value reported, so that comparing them gives p_adj exactly.
    largest = (np.abs(values) if test.two_sided else values)[known].max(initial=-np.inf)
    null_max = np.where(
        np.isclose(counts.maxima, counts.maxima[0], rtol=ties, atol=0), largest, counts.maxima
    )
    p_adj, fitted = np.full(observed.size, np.nan), None
    if request.pareto and not test.shuffles.exhaustive:
        fitted = null_counts.pareto_tail(bars[known], counts.maxima)
        if fitted is None:
            _warn("No Pareto distribution fits the tail of the null, so p_adj comes from counting alone.", 1)
    if request.step_down:
        p_adj[known] = null_counts.step_down(bars[known], counts, test.tolerance)
    else:
        p_adj[known] = null_counts.single_step(bars[known], counts.maxima) if fitted is None else fitted
    p_perm = np.where(known, counts.reached / np.maximum(null_max.size - counts.undefined, 1), np.nan)
    return {"p_perm": p_perm, "p_adj": p_adj, **arrays}, null_max, fitted is not None
