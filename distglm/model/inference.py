"""t and F tests of a Fit."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from distglm.engine.robust import calibrate
from distglm.errors import DistGLMError, unknown
from distglm.kernels.calibration import Calibrator
from distglm.kernels.contrasts import Contrast, ExactNull, Null, f_test, t_test
from distglm.kernels.sandwich import Sandwich
from distglm.kernels.sandwich_null import sandwich_null
from distglm.kernels.solution import Solution
from distglm.model.grouping import cluster_setting
from distglm.model.hypothesis import Hypothesis

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

ALTERNATIVES = ("two-sided", "greater", "less")


def check_options(hypothesis: Hypothesis, alternative: str) -> None:
    if alternative not in ALTERNATIVES:
        raise unknown("alternative", alternative, ALTERNATIVES)
    if hypothesis.joint and alternative != "two-sided":
        raise DistGLMError(
            f"{hypothesis.text!r} is an F test, which has no direction; alternative must be 'two-sided'."
        )


def test(fit: "Fit", hypothesis: Hypothesis, alternative: str, level: float) -> xr.Dataset:
    check_options(hypothesis, alternative)
    specification = fit.specification
    attrs = {
        "test": "F" if hypothesis.joint else "t",
        "hypothesis": hypothesis.text,
        "hypothesis_kind": hypothesis.kind,
        "alternative": alternative,
        "formula": fit.formula,
        "estimator": specification.estimator,
        "coefficients": specification.design.names,
        "contrast": hypothesis.weights.ravel().tolist(),  # row by row: NetCDF has no nested attributes
        "null_value": hypothesis.target.tolist(),
    }
    if not hypothesis.joint:
        attrs["level"] = level
    methods = [] if specification.errors is None else [specification.errors.methods(fit)]
    methods += [fit.extras["prior"].attrs["methods"]] if "prior" in fit.extras else []
    if methods:
        attrs["methods"] = " ".join(methods)
    return specification.grid.dataset(test_arrays(fit, hypothesis, alternative, level), attrs=attrs)


def test_arrays(
    fit: "Fit", hypothesis: Hypothesis, alternative: str = "two-sided", level: float = 0.95
) -> dict[str, np.ndarray]:
    contrast = Contrast.of(fit.specification.basis, hypothesis.weights, hypothesis.target)
    statistic = f_test if hypothesis.joint else partial(t_test, alternative=alternative, level=level)
    return fit.gather("testing", _test, statistic, contrast, null_of(fit, contrast))


def joint_arrays(fit: "Fit", contrast: Contrast) -> dict[str, np.ndarray]:
    """The F test of a contrast that is already in the basis."""
    return fit.gather("testing", _test, f_test, contrast, null_of(fit, contrast))


def null_of(fit: "Fit", contrast: Contrast) -> Callable[[Solution], Null]:
    """What gives the null distribution of a contrast's statistic, for any part of the summaries."""
    specification = fit.specification
    if specification.errors is not None:
        return specification.errors.null(fit, contrast)
    if specification.vcov is not None:
        sandwich, rows = (
            cluster_setting(fit.extras)
            if specification.vcov == "CR2"
            else (Sandwich(specification.vcov), None)
        )
        return partial(sandwich_null, contrast=contrast, sandwich=sandwich, rows=rows)
    if specification.robust is None or not specification.robust.calibrate:
        return _exact_null
    sampled = fit.extras["calibration_rows"].values
    calibrator = Calibrator(
        sampled, specification.rows.used, specification.basis.noise, specification.robust, contrast
    )
    return partial(calibrator.null, curves=calibrate(calibrator, fit.summaries))


def _exact_null(solution: Solution) -> Null:
    return ExactNull(solution["df"])


def _test(
    solution: Solution, statistic: Callable, contrast: Contrast, null: Callable[[Solution], Null]
) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
        return statistic(solution, contrast, null(solution))
