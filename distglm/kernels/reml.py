"""What the per-outcome REML fits share.

They work on an outcome's weighted, standardised least-squares residuals r, in its own orthonormal basis Q. All they
need of the covariance V is log|V| and M = [Q r]' V^-1 [Q r]. The triangular R with R'R = M^-1 holds the rest:
its leading block is the root of the coefficients' covariance, and its last row is (-coef, 1) / sqrt(rss).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distglm.kernels.basis import Rows
from distglm.kernels.jit import jit, leaf
from distglm.kernels.own_basis import own_basis
from distglm.kernels.short_vectors import load_first, store_first
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.kernels.transposition import as_rows
from distglm.kernels.triangular import add_scaled, dot, multiply_lower, rotate, row
from distglm.kernels.vectors import LANES, splat

NO_RESIDUAL_DF, ZERO_SCALE, NOT_CONVERGED = map(
    int, (Status.NO_RESIDUAL_DF, Status.ZERO_SCALE, Status.NOT_CONVERGED)
)
_BATCH_VALUES = 2**19


class Batch(NamedTuple):
    """Outcomes in the order of their patterns of gaps, with the least-squares roots of those patterns."""

    z: np.ndarray
    residuals: np.ndarray  # (n_outcomes, n_obs)
    pattern: np.ndarray
    roots: np.ndarray
    place: np.ndarray  # among the Estimates


class Estimates(NamedTuple):
    """One row for each outcome, in units of its least-squares sigma.

    The coefficients' covariance is `scale` K'K, with K in `root`. Its own sampling error is the sum of
    `scale` K' S K over the packed matrices S in `errors`, each times an independent standard normal.
    With group variances, the last S is instead the part owed to groups whose variance is all but zero.
    For random effects, `caution` has the same S by the expected information, and last the share of the
    covariance that it lacks (see `reml_caution`).
    """

    step: np.ndarray  # from the least-squares coefficients
    root: np.ndarray
    scale: np.ndarray
    errors: np.ndarray
    caution: np.ndarray
    residual: np.ndarray
    components: np.ndarray
    boundary: np.ndarray
    failure: np.ndarray


def refit(
    rows: Rows, y: np.ndarray, start: Solution, kernel: Callable, model: Any, sizes: tuple[int, int]
) -> Solution:
    """Run `kernel(batch, model, estimates)` from least squares. `sizes` count the parameters and components."""
    roots, n, which = start.gram_roots, len(start), start.testable_by_pattern()
    n_cautions = (sizes[0] + 1) * getattr(model, "intercepts", True)  # none for group variances
    out = Estimates(
        np.zeros_like(start["coef"], order="C"),
        roots.table[roots.pattern],
        np.ones(n),
        np.zeros((n, sizes[0], roots.table.shape[1])),
        np.zeros((n, n_cautions, roots.table.shape[1])),
        np.full(n, np.nan),
        np.full((n, sizes[1]), np.nan),
        np.zeros(n, np.int8),
        np.zeros(n, np.int8),
    )
    z, step = np.ascontiguousarray(rows.z), max(_BATCH_VALUES // len(y), 8)
    scale = np.where(rows.scale > 0, rows.scale, np.nan)
    for first in range(0, which.size, step):
        some = which[first : first + step]
        residuals = as_rows(y, some)
        residuals -= start["shift"][some, None]
        residuals *= scale
        residuals -= start["coef"][some] @ z
        residuals *= 1 / start["sigma"][some, None]
        kernel(Batch(z, residuals, roots.pattern[some], np.ascontiguousarray(roots.table), some), model, out)
    failed, coef, sigma = out.failure != 0, start["coef"].copy(), start["sigma"].copy()
    coef[which] += sigma[which, None] * out.step[which]
    coef[failed] = np.nan
    sigma[which] *= np.sqrt(out.residual[which])
    return start.with_covariance(out.root).with_values(
        coef=coef,
        variance=np.where(failed, np.nan, start["variance"] * out.scale),
        sigma=sigma,
        status=np.where(failed, out.failure, start["status"]),
        covariance_errors=out.errors,
        **({"caution": out.caution.astype(np.float32)} if n_cautions else {}),
        components=out.components * start["variance"][:, None],
        boundary=out.boundary,
    )


@jit
def pattern_basis(batch: Batch, j: int, order: np.ndarray) -> tuple:
    """Outcome j's observed rows among `order`, its basis on them, and a packed matrix to add to M.

    That matrix has a 1 for each direction which the gaps have lost, so that M can be inverted.
    """
    observed, count = np.empty(order.size, np.uint64), 0
    for i in order:
        observed[count] = i
        count += not np.isnan(batch.residuals[j, i])
    q = own_basis(batch.z, batch.roots[batch.pattern[j]], observed[:count], False)[0]
    filler = np.zeros((len(q) + 1) * (len(q) + 2) // 2)
    for k in range(len(q)):
        row(filler, k)[k] = dot(q[k], q[k]) < 1e-6
    return observed[:count], q, filler


@jit
def runs(labels: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Where each run of equal labels starts among the observed rows, and where the last ends."""
    starts, count = np.zeros(observed.size + 1, np.intp), 1
    for i in range(1, observed.size):
        starts[count] = i
        count += labels[observed[i]] != labels[observed[i - 1]]
    starts[count] = observed.size
    return starts[: count + 1]


@leaf
def log_determinant(root: np.ndarray, size: int) -> float:
    """Of the leading block of M."""
    total = 0.0
    for i in range(size):
        total -= 2 * np.log(row(root, i)[i])
    return total


@leaf
def congruence(root: np.ndarray, matrix: np.ndarray, out: np.ndarray, work: np.ndarray) -> None:
    """out = R matrix R', all packed. `work` is (size + 1, size)."""
    size, zero = work.shape[1], splat(0.0)
    for i in range(size):
        for k in range(i + 1):
            work[i, k] = work[k, i] = row(matrix, i)[k]
    for i in range(size):
        weights = row(root, i)
        for left in range(0, i + 1, LANES):
            total = zero
            for k in range(i + 1):
                total = total + splat(weights[k]) * load_first(work[k], left, i + 1 - left, zero)
            store_first(work[size], left, i + 1 - left, total)
        rotate(root, work[size], i + 1, row(out, i))


@leaf
def keep_coefficients(batch: Batch, j: int, root: np.ndarray, out: Estimates) -> None:
    """From the outcome's own basis back to the design's."""
    rank, first, place = len(batch.z), batch.roots[batch.pattern[j]], batch.place[j]
    last = row(root, rank)
    for k in range(rank):
        add_scaled(-last[k] / last[rank], row(first, k), out.step[place])
    multiply_lower(root, first, out.root[place], rank)
