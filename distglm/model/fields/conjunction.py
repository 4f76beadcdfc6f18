"""`dg.conjunction`: where several effects are all present."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown
from distglm.geometry import ATTRIBUTE
from distglm.kernels.distributions import p_values
from distglm.kernels.status import Status

NULLS = ("conjunction", "global")
# Their error adds up over regions, so it holds although a different effect may be absent in each region.
_ADDITIVE = {"rft", "bonferroni"}


def conjunction(
    *results: xr.Dataset | Sequence[xr.Dataset], null: str = "conjunction", same_sign: bool = True
) -> xr.Dataset:
    """Combine tests of the same outcomes by their minimum statistic (Nichols et al. 2005).

    Parameters
    ----------
    results
        Two or more t or F tests, from any fits, or a list of them.
    null
        ``"conjunction"`` tests that every effect is present, and is valid however the tests depend on each
        other. ``"global"`` shows only that at least one is, and needs independent tests, as of separate samples.
    same_sign
        Whether two-sided t tests must agree in direction. Where they don't, p is 1.

    Returns
    -------
    xarray.Dataset
        ``stat df p mlog10p z status``, where `stat` and `df` are the weakest test's, and `weakest`, that test's
        position. Under the conjunction null, `p_adj` too, if all tests were corrected by `Fit.rft` or Bonferroni.
    """
    tests: list[Any] = list(
        results[0] if len(results) == 1 and isinstance(results[0], list | tuple) else results
    )
    if null not in NULLS:
        raise unknown("null", null, NULLS)
    tests = _checked(tests)
    first = tests[0]

    def stacked(name: str) -> np.ndarray:
        return np.array(
            [test[name].broadcast_like(first["p"]).transpose(*first["p"].dims).values for test in tests]
        )

    strengths = stacked("mlog10p")
    weakest = strengths.argmin(axis=0)  # the first NaN, if there is one

    def of_weakest(name: str) -> np.ndarray:
        return np.take_along_axis(stacked(name), weakest[None], axis=0)[0]

    joint = ["df_num" in test for test in tests]
    signed = [
        not each and test.attrs["alternative"] == "two-sided" for each, test in zip(joint, tests, strict=True)
    ]
    n_signed = sum(signed) if same_sign else 0
    signs, log_p = np.sign(stacked("stat"))[signed], -strengths.min(axis=0) * np.log(10)
    tested = ~np.isnan(log_p)
    opposed = tested & (n_signed > 1) & (signs != signs[:1]).any(axis=0)
    if null == "global":
        log_p = len(tests) * log_p - max(n_signed - 1, 0) * np.log(2)  # signs agree by chance
    log_p = np.where(opposed, 0.0, log_p)

    arrays = {"stat": np.where(opposed, 0.0, of_weakest("stat")), "df": of_weakest("df"), **p_values(log_p)}
    z = "z_score" if "z_score" in first else "z"
    with np.errstate(divide="ignore"):
        if all(signed):
            arrays[z] = np.copysign(special.ndtri_exp(log_p - np.log(2)), arrays["stat"])
        else:
            downwards = all(test.attrs["alternative"] == "less" for test in tests)
            arrays[z] = special.ndtri_exp(log_p) * (1 if downwards else -1)
    if all(joint):
        arrays["df_num"] = of_weakest("df_num")
    elif any(joint):
        # Signs would split clusters where a negative t and an F take turns at being the weakest.
        ranks = [
            test["df_num"] if each else xr.ones_like(test["p"])
            for each, test in zip(joint, tests, strict=True)
        ]
        tests = [test.assign(df_num=rank) for test, rank in zip(tests, ranks, strict=True)]
        arrays["stat"] = np.where(np.array(joint)[weakest], arrays["stat"], arrays["stat"] ** 2)
        arrays["df_num"] = of_weakest("df_num")
    arrays["weakest"] = np.where(tested, weakest, np.nan)
    status = (
        of_weakest("status")
        if all("status" in test for test in tests)
        else np.where(tested, Status.OK, Status.NO_DATA)
    )

    attrs = _attrs(tests, null, n_signed > 1, any(joint))
    corrections = {test.attrs.get("correction") if "p_adj" in test else None for test in tests}
    if null == "conjunction" and corrections <= _ADDITIVE:
        adjusted = stacked("p_adj").max(axis=0)
        arrays["p_adj"] = np.where(opposed & ~np.isnan(adjusted), 1.0, adjusted)
        attrs["correction"] = " and ".join(sorted(map(str, corrections)))
        attrs["methods"] += " Its family-wise p-value is the largest of the tests' corrected p-values."
    elif corrections != {None}:
        message = (
            "The tests' corrections don't carry over to this conjunction, so it has no p_adj. Use dg.correct."
        )
        warnings.warn(message, DistGLMWarning, stacklevel=2)
    dims = first["p"].dims
    variables = {name: (dims, values) for name, values in arrays.items()}
    labels = first.drop_vars([*first.data_vars, "shuffle"], errors="ignore").coords
    flags = first["status"].attrs if "status" in first else {}
    return xr.Dataset({**variables, "status": (dims, status, flags)}, labels, attrs)


def _checked(tests: list[Any]) -> list[xr.Dataset]:
    if len(tests) < 2:
        raise DistGLMError(f"A conjunction needs at least two tests; got {len(tests)}.")
    for test in tests:
        if (
            not isinstance(test, xr.Dataset)
            or not {"stat", "df", "p", "mlog10p"} <= set(test.data_vars)
            or "alternative" not in test.attrs
        ):
            raise DistGLMError(
                "A conjunction takes the results of t or F tests, such as fit.test(...) returns."
            )
        if test.attrs.get("hypothesis_kind") == "conjunction":
            raise DistGLMError("Pass all the tests to one conjunction, not a conjunction to another.")
        if set(test["p"].dims) != set(tests[0]["p"].dims) or test.attrs.get(ATTRIBUTE) != tests[0].attrs.get(
            ATTRIBUTE
        ):
            raise DistGLMError("The tests of a conjunction must have the same dimensions and geometry.")
    try:
        xr.align(*(test["p"] for test in tests), join="exact", copy=False)
    except ValueError as error:
        raise DistGLMError(f"The tests of a conjunction must cover the same outcomes: {error}") from error
    return [test.compute() for test in tests]


def _attrs(tests: list[xr.Dataset], null: str, agreeing: bool, joint: bool) -> dict[str, Any]:
    def distinct(name: str) -> list[str]:
        return list(dict.fromkeys(str(test.attrs.get(name, "")) for test in tests))

    names = [str(test.attrs.get("hypothesis", "test")) for test in tests]
    against = (
        "the conjunction null, so a significant result shows that every effect is present"
        if null == "conjunction"
        else "the global null, assuming independent tests, "
        "so a significant result shows that at least one effect is present"
    )
    methods = (
        f"The tests of {listing(names, len(names))} were combined by their minimum statistic "
        f"and tested against {against}."
    )
    return {
        **{name: value for name, value in tests[0].attrs.items() if name == ATTRIBUTE},
        "test": "F" if joint else "t",
        "hypothesis": " and ".join(names),
        "hypothesis_kind": "conjunction",
        "alternative": " and ".join(distinct("alternative")),
        "formula": "; ".join(distinct("formula")),
        "estimator": "; ".join(distinct("estimator")),
        "null": null,
        "methods": methods + " Two-sided effects had to agree in sign." * agreeing,
    }
