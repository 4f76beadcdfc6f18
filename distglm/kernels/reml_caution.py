"""What Satterthwaite's test of a mixed model leaves out, after Kenward and Roger (1997).

Estimated variances move the coefficients, and make their stated covariance too small. A variance that is estimated
as zero is no more known than any other. Both need the expected information, in parameters that V is linear in.
With D = log|V| + log|M[:rank, :rank]|, that information is (-D'' - D'D' / df) / 2.
"""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.reml import congruence
from distglm.kernels.reml_blocks import Blocks
from distglm.kernels.reml_deviance import Points, ahead, evaluate
from distglm.kernels.triangular import add_scaled, dot, row

_DIFFERENCE = 2e-3
_INSIDE = 2.5 * _DIFFERENCE  # so that the differences stay among valid covariances


@leaf
def add_direction(
    slope: np.ndarray, level: float, df: float, work: np.ndarray, errors: np.ndarray, inflation: np.ndarray
) -> None:
    """Account for one standard error of the parameters, along which R M' R' is `slope` and D' is `level`."""
    rank = work.shape[1] - 1
    for i in range(rank):
        for k in range(i + 1):
            work[i, k] = work[k, i] = row(slope, i)[k]
    moved = row(slope, rank)
    for i in range(rank):
        for k in range(i + 1):
            row(inflation, i)[k] += df * moved[i] * moved[k] - dot(work[i, :rank], work[k])
            row(errors, i)[k] = work[i, k] + (i == k) * level / df


@leaf
def finish(curvature: np.ndarray, df: float, rank: int, caution: np.ndarray) -> None:
    """`curvature` is R M'' R' / 2, summed over the directions."""
    for k in range(caution.shape[1]):
        caution[-1, k] += curvature[k]
    for i in range(rank):
        row(caution[-2], i)[i] = np.sqrt(2 / df)


@leaf
def _set_points(free: np.ndarray, factor: np.ndarray, units: np.ndarray, points: Points) -> None:
    """Factors of L L' + U E U', for the small steps E of a stencil."""
    n, factors = len(factor), points.factors
    for point in factors:
        for a in range(n):
            for b in range(a + 1):
                point[a, b] = dot(factor[a], factor[b]) + _INSIDE * dot(units[a], units[b])
    for k in range(len(free)):
        for a in range(n):
            for b in range(a + 1):
                i, j = free[k, 0], free[k, 1]
                step = _DIFFERENCE * (units[a, i] * units[b, j] + units[a, j] * units[b, i]) / 2
                for other in range(len(free)):
                    at = ahead(max(k, other), min(k, other))
                    factors[at, a, b] += step
                    factors[at + 1, a, b] -= step
    for point in factors:
        for a in range(n):
            for b in range(a + 1):
                rest = point[a, b] - dot(point[a, :b], point[b])
                point[a, b] = rest / point[b, b] if b < a else np.sqrt(rest)


@jit
def nested_caution(
    blocks: Blocks, free: np.ndarray, factor: np.ndarray, units: np.ndarray, points: Points, out: np.ndarray
) -> None:
    """Fill an outcome's row of `Estimates.caution`, by differences. It overwrites `points`."""
    _set_points(free, factor, units, points)
    evaluate(blocks, points)
    size, rank, df, root = len(free), len(blocks.rest) - 1, blocks.df, points.roots[0]
    values = np.empty((len(points.totals), root.size + 1))  # M, then D, each less its value at the centre
    for s in range(len(values)):
        for i in range(root.size):
            values[s, i] = points.totals[s, i] - points.totals[0, i]
        values[s, -1] = points.deviances[s] - points.deviances[0]
        values[s, -1] += 2 * df * np.log(points.roots[s, -1] / root[-1])
    first, second = np.zeros((size, root.size + 1)), np.zeros((size, size, root.size + 1))
    information = np.empty((size, size))
    for k in range(size):
        add_scaled(0.5 / _DIFFERENCE, values[ahead(k, k)], first[k])
        add_scaled(-0.5 / _DIFFERENCE, values[ahead(k, k) + 1], first[k])
        for other in range(k, -1, -1):
            for side in range(2):  # off the diagonal, twice the mixed derivative
                add_scaled(_DIFFERENCE**-2, values[ahead(k, other) + side], second[k, other])
            if other < k:
                add_scaled(-1.0, second[k, k], second[k, other])
                add_scaled(-1.0, second[other, other], second[k, other])
            own = -second[k, other, -1] / (1 + (other < k)) - first[k, -1] * first[other, -1] / df
            information[k, other] = information[other, k] = own
    if not np.isfinite(dot(information.ravel(), information.ravel())):
        return
    amounts, directions = np.linalg.eigh(information)
    slope, curvature, work = np.empty(root.size + 1), np.zeros(root.size + 1), np.empty((rank + 2, rank + 1))
    for a in range(size):
        variance = 2 / max(amounts[a], 1e-3)
        slope[:] = 0.0
        for k in range(size):
            add_scaled(np.sqrt(variance) * directions[k, a], first[k], slope)
            for other in range(k + 1):
                add_scaled(
                    variance * directions[k, a] * directions[other, a] / 2, second[k, other], curvature
                )
        congruence(root, slope, slope, work)
        add_direction(slope, slope[-1], df, work, out[a], out[-1])
    congruence(root, curvature, curvature, work)
    finish(curvature, df, rank, out)
