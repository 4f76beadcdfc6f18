"""What the analyses that follow from the summaries share."""

from typing import TYPE_CHECKING, Any

import numpy as np

from distglm.errors import DistGLMError
from distglm.kernels import distributions
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status, testable
from distglm.model import inference
from distglm.model.hypothesis import Hypothesis

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

# The features under which a contrast's covariance is not least squares'.
WALD = frozenset({"robust", "sandwich", "clustered", "covariance"})


def attributes(
    fit: "Fit", test: str, hypothesis: str, methods: str, moderated: bool = True
) -> dict[str, Any]:
    """`moderated` says whether moderation would affect the result."""
    if moderated and "moderated" in fit.features:
        methods += f" {fit.extras['prior'].attrs['methods']}"
    return {
        "test": test,
        "hypothesis": hypothesis,
        "formula": fit.formula,
        "estimator": fit.specification.estimator,
        "methods": methods,
    }


def status_of(solution: Solution, estimable: np.ndarray) -> np.ndarray:
    """(n_outcomes, m): each outcome's status for m quantities, given which its own rows can estimate."""
    own = np.where(estimable, Status.OK, Status.NOT_ESTIMABLE)
    return np.where(testable(solution["status"])[:, None], own, solution["status"][:, None]).astype(np.int8)


def f_tests(solution: Solution, ss: np.ndarray, df_num: np.ndarray) -> dict[str, np.ndarray]:
    """Least squares' tests of (n_outcomes, m) sums of squares."""
    status = status_of(solution, df_num > 0)
    ss, df_num = np.where(status == Status.OK, ss, np.nan), np.where(status == Status.OK, df_num, np.nan)
    df = np.broadcast_to(solution["df"][:, None], ss.shape)
    stat = ss / (df_num * solution["variance"][:, None])
    return {
        "ss": ss,
        "stat": stat,
        "df_num": df_num,
        "df": df,
        **distributions.upper_tail_results(distributions.log_f_tail(stat, df_num, df)),
        "eta2_partial": ss / (ss + np.where(solution["rss"] > 0, solution["rss"], np.nan)[:, None]),
        "status": status,
    }


def wald_test(fit: "Fit", weights: np.ndarray) -> dict[str, np.ndarray]:
    """The F test that independent, estimable rows of weights give 0. With no rows, there is no result."""
    if len(weights):
        return inference.test_arrays(
            fit, Hypothesis("", "matrix", weights, np.zeros(len(weights)), joint=True)
        )
    return fit.gather("testing", _untested)


def _untested(solution: Solution) -> dict[str, np.ndarray]:
    nothing = np.zeros((len(solution), 1))
    arrays = f_tests(solution, nothing, nothing)
    return {name: values[:, 0] for name, values in arrays.items() if name not in ("ss", "eta2_partial")}


def side_by_side(columns: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.stack([each[name] for each in columns], axis=1) for name in columns[0]}


def check_level(level: float) -> None:
    if not 0.5 < level < 1:
        raise DistGLMError(f"The confidence level must lie between 0.5 and 1; got {level}.")
