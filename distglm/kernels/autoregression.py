"""Stationary autoregressions of unit variance, observed with gaps.

Their parameters, `theta`, are the inverse hyperbolic tangents of the partial autocorrelations.
"""

from dataclasses import dataclass

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.products import add_gram
from distglm.kernels.triangular import add_scaled


@dataclass(frozen=True)
class Timeline:
    """The rows in use, in `order` of run and time, with the run and the whole-numbered time of each."""

    order: np.ndarray
    run: np.ndarray
    time: np.ndarray

    @property
    def gaps(self) -> np.ndarray:
        """The time since the row before, or 0 at the start of a run."""
        return np.concatenate([[0], np.diff(self.time) * (np.diff(self.run) == 0)])


def process(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Coefficients, autocorrelations from lag 0, and prediction variances from order 0 (Durbin-Levinson)."""
    partial, order = np.tanh(theta), theta.shape[-1]
    phi = np.zeros_like(theta)
    correlation, variance = np.ones((2, *theta.shape[:-1], order + 1))
    for k in range(order):
        new, backwards = partial[..., k], phi[..., :k][..., ::-1]
        correlation[..., k + 1] = new * variance[..., k] + (backwards * correlation[..., 1 : k + 1]).sum(-1)
        phi[..., :k] -= new[..., None] * backwards
        phi[..., k] = new
        variance[..., k + 1] = variance[..., k] / np.cosh(theta[..., k]) ** 2
    return phi, correlation, variance


@leaf
def _multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(a)):
        for j in range(b.shape[1]):
            out[i, j] = 0.0
        for k in range(len(b)):
            for j in range(b.shape[1]):
                out[i, j] += a[i, k] * b[k, j]


@leaf
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = source[i, j]


@leaf
def _advance(gap: int, phi: np.ndarray, stationary: np.ndarray, doubt: np.ndarray, work: np.ndarray) -> None:
    """Move the state's covariance on by `gap` steps, and leave the transition in work[0]."""
    order, power, square, spare = phi.size, work[0], work[1], work[2]
    for a in range(order):
        for b in range(order):
            power[a, b], square[a, b] = (a == b) * (gap > 0), phi[b] if a == 0 else 1.0 * (a == b + 1)
            doubt[a, b] -= stationary[a, b]
    while gap:
        if gap & 1:
            _multiply(power, square, spare)
            _copy(spare, power)
        _multiply(square, square, spare)
        _copy(spare, square)
        gap >>= 1
    _multiply(power, doubt, spare)
    for a in range(order):
        for b in range(order):
            doubt[a, b] = stationary[a, b]
            for k in range(order):
                doubt[a, b] += spare[a, k] * power[b, k]


@jit
def _whiten(
    x: np.ndarray,
    gaps: np.ndarray,
    phi: np.ndarray,
    correlation: np.ndarray,
    variance: float,
    out: np.ndarray,
) -> float:
    """Kalman's standardised innovations of each series in `x`. Returns the log determinant of the correlation."""
    order, (width, n) = phi.size, x.shape
    for c in range(width):  # right wherever the last `order` times were all observed
        out[c] = 0.0
        add_scaled(variance**-0.5, x[c], out[c])
        for k in range(min(order, n - 1)):
            add_scaled(-phi[k] * variance**-0.5, x[c, : n - k - 1], out[c, k + 1 :])
    stationary, doubt, work = np.empty((order, order)), np.zeros((order, order)), np.empty((3, order, order))
    for a in range(order):
        for b in range(order):
            stationary[a, b] = correlation[abs(a - b)]
    state, ahead, gain = np.zeros((order, width)), np.empty((order, width)), np.empty(order)
    known, plain, log_det = 0, 0, 0.0
    for i in range(n):
        if known >= order and gaps[i] == 1:
            plain += 1
            continue
        if known >= order:
            for a in range(order):
                for c in range(width):
                    state[a, c] = x[c, i - 1 - a]
            doubt[:] = 0.0
        known = known + 1 if gaps[i] == 1 else 1
        _advance(gaps[i], phi, stationary, doubt, work)
        _multiply(work[0], state, ahead)
        own = doubt[0, 0]
        log_det, unit = log_det + np.log(own), 1 / np.sqrt(own)
        for a in range(order):
            gain[a] = doubt[a, 0] * unit
        for c in range(width):
            out[c, i] = (x[c, i] - ahead[0, c]) * unit
        for a in range(order):
            for c in range(width):
                state[a, c] = ahead[a, c] + gain[a] * out[c, i]
            for b in range(order):
                doubt[a, b] -= gain[a] * gain[b]
    return log_det + plain * np.log(variance)


@jit
def whitened_grams(
    z: np.ndarray,
    y: np.ndarray,
    run: np.ndarray,
    time: np.ndarray,
    phi: np.ndarray,
    correlation: np.ndarray,
    variance: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The packed [Z y]' V^-1 [Z y] over each outcome's observed rows, and log det V.

    `y` is (n_outcomes, n_obs), and the process's arrays are (n_outcomes, n_points, ...).
    """
    rank, (count, n_points, order) = len(z), phi.shape
    grams, log_det = np.zeros((count, n_points, (rank + 1) * (rank + 2) // 2)), np.empty((count, n_points))
    for j in range(count):
        seen = np.flatnonzero(y[j] == y[j])
        x, out, gaps = np.empty((rank + 1, seen.size)), np.empty((rank + 1, seen.size)), np.zeros_like(seen)
        for c in range(rank + 1):
            series = z[c] if c < rank else y[j]
            for i in range(seen.size):
                x[c, i] = series[seen[i]]
        for i in range(1, seen.size):
            gaps[i] = (time[seen[i]] - time[seen[i - 1]]) * (run[seen[i]] == run[seen[i - 1]])
        for s in range(n_points):
            log_det[j, s] = _whiten(x, gaps, phi[j, s], correlation[j, s], variance[j, s, order], out)
            add_gram(out, None, grams[j, s])
    return grams, log_det
