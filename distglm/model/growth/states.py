"""What a transform would have learned from several sets of rows together, given what it learned from each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import comb

from distglm.errors import DistGLMError
from distglm.kernels.basis import merge_factors
from distglm.model.expressions import Expression
from distglm.model.formula import Formula


def joint_states(
    formula: Formula, states: Sequence[Mapping[str, Any]], used: Sequence[int]
) -> dict[str, Any]:
    """`used` is the number of rows behind each of `states`."""
    out: dict[str, Any] = {}
    for node in (node for each in formula.shared.values() for node in each.expression.learned):
        if not all(node.text in each for each in states):
            raise DistGLMError(f"{node.text} learns from the data, so every fit must have it.")
        if node.args[0].learned:
            raise DistGLMError(
                f"{node.text} holds another transform that learns from the data, so its fits can't be merged. "
                "Write the inner one with fixed numbers, as in I(age - 50)."
            )
        out[node.text] = _joint(node, [each[node.text] for each in states], np.array(used))
    return out


def _joint(node: Expression, states: list[dict], n: np.ndarray) -> dict:
    if not states[0]:
        return {}
    if "knots" in states[0]:
        return _knots(node, [each["knots"] for each in states])
    means = np.array([each["mean"] for each in states])
    mean = float(means.min() + n @ (means - means.min()) / n.sum())
    if "sd" not in states[0]:
        return {"mean": mean}
    sds, ddof = np.array([each["sd"] for each in states]), dict(node.options).get("ddof", 1)
    sd = float(np.sqrt(((n - ddof) @ sds**2 + n @ (means - mean) ** 2) / (n.sum() - ddof)))
    if "factor" not in states[0]:
        return {"mean": mean, "sd": sd}
    # The powers of the joint standard score are binomial sums of the powers of each fit's own.
    low, high = np.indices(np.shape(states[0]["factor"]))
    factor = merge_factors(
        [
            each["factor"] @ (comb(high, low) * slope**low * offset ** np.maximum(high - low, 0))
            for each, slope, offset in zip(states, sds / sd, (means - mean) / sd, strict=True)
        ]
    )
    return {"mean": mean, "sd": sd, "factor": (factor * np.sign(np.diag(factor))[:, None]).tolist()}


def _knots(node: Expression, knots: list[list[float]]) -> dict:
    """B-splines go on as polynomials beyond their boundary, so only their inner knots decide what they span."""
    shared = [each[1:-1] if node.name == "bs" else each for each in knots]
    if any(each != shared[0] for each in shared):
        raise DistGLMError(
            f"Each fit placed the knots of {node.text} from its own rows, so they fitted different curves. Fit "
            "again with the same knots, as in bs(age, knots=[40, 60]), or pass one fit from site to site for update."
        )
    return {"knots": [min(each[0] for each in knots), *knots[0][1:-1], max(each[-1] for each in knots)]}
