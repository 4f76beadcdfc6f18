"""The small-sample theory of clustered errors: CR2's degrees of freedom.

After Bell and McCaffrey (2002), with the approximate Hotelling test of Pustejovsky and Tipton (2018).
The basis q is (n_obs, rank) and orthonormal, with the rows of cluster g from starts[g] on.
"""

import numpy as np

from distglm.kernels.cluster_roots import adjust_clusters
from distglm.kernels.jit import jit, leaf
from distglm.kernels.short_vectors import load_first, store_first
from distglm.kernels.triangular import add_scaled, dot
from distglm.kernels.vectors import LANES, splat

_SHARED = 2.0  # a cluster's effect, over the variance of its rows' own errors


@leaf
def _cluster_sums(
    q: np.ndarray, weights: np.ndarray, starts: np.ndarray, out: np.ndarray, first: int
) -> None:
    """Each cluster's weighted sum of rows, in the columns of `out` from `first` on."""
    rank, zero = q.shape[1], splat(0.0)
    for g in range(len(out)):
        for left in range(0, rank, LANES):
            total = zero
            for i in range(np.uint64(starts[g]), np.uint64(starts[g + 1])):
                total = total + splat(weights[i]) * load_first(q[i], left, rank - left, zero)
            store_first(out[g], first + left, rank - left, total)


@jit
def effective_df(q: np.ndarray, starts: np.ndarray, contrast: np.ndarray) -> tuple[float, float, float]:
    """The df of the Wishart matrix that is as variable as a (k, rank) contrast's CR2 covariance.

    For one row they are Satterthwaite's. Then come the share of them that is left, and the true variance over CR2's
    mean, if each cluster's errors share an effect. No matrix of clusters by clusters is formed.
    """
    (k, rank), adjusted = contrast.shape, adjust_clusters(q, starts, True)[0]
    unit = contrast.copy()
    for s in range(k):
        for t in list(range(s)) * 2:  # twice is enough for Gram-Schmidt
            add_scaled(-dot(unit[s], unit[t]), unit[t], unit[s])
        unit[s] /= np.sqrt(dot(unit[s], unit[s]))
    sums = np.empty((starts.size - 1, rank))
    _cluster_sums(q, np.ones(len(q)), starts, sums, 0)
    if k > 1:  # principal axes, so that it does not matter how the hypothesis is written
        shared = np.dot(sums, unit.T)
        unit = np.dot(np.linalg.eigh(np.dot(shared.T, shared))[1].T, unit)
    # The estimate's moments follow from P_gh = [g = h] u_g'u_g - v_g'v_h, with v_g = q_g'u_g.
    u, v = np.dot(unit, adjusted.T), np.empty((starts.size - 1, k * rank))
    for s in range(k):
        _cluster_sums(q, u[s], starts, v, s * rank)
    variability = _within_clusters(u, starts, v)
    across = np.dot(v.T, v).reshape(k, rank, k, rank)
    for s, a, t, b in np.ndindex(k, rank, k, rank):
        variability += across[s, a, t, b] * (across[s, a, t, b] + across[t, a, s, b])
    left = inflation = 0.0
    for s in range(k):
        own = u[s], v[:, s * rank : (s + 1) * rank].copy(), sums, starts, unit[s].copy()
        df, ratio = _under_dependence(*own, _SHARED)
        usual = _under_dependence(*own, 0.0)[0] if k > 1 else 2 / variability
        left, inflation = left + df / usual / k, inflation + ratio / k
    return k * (k + 1) / variability, left, inflation


@jit
def _under_dependence(
    u: np.ndarray, v: np.ndarray, f: np.ndarray, starts: np.ndarray, unit: np.ndarray, tau: float
) -> tuple[float, float]:
    """Satterthwaite's df, and the true variance over CR2's mean, where clusters have effects of variance tau.

    With s_g and f_g the sums of u_g and q_g, the clusters' scores have the covariance
    [g = h] (u_g'u_g + tau s_g^2) + a_g'b_h, where a = [v, s f] and b = [v (tau f'f - I) - tau s f, -tau v].
    """
    (n_clusters, rank), true = v.shape, 1.0
    own = np.empty(n_clusters)
    a, b = np.zeros((n_clusters, 2 * rank)), np.zeros((n_clusters, 2 * rank))
    for g in range(n_clusters):
        scores, total = u[starts[g] : starts[g + 1]], 0.0
        for i in range(starts[g], starts[g + 1]):
            total += u[i]
        own[g] = dot(scores, scores) + tau * total**2
        true += tau * dot(f[g], unit) ** 2
        add_scaled(1.0, v[g], a[g])
        add_scaled(total, f[g], a[g, rank:])
    pulled, mean, squares = np.dot(v, np.dot(f.T, f)), 0.0, 0.0
    for g in range(n_clusters):
        for c in range(rank):
            b[g, c], b[g, rank + c] = tau * (pulled[g, c] - a[g, rank + c]) - v[g, c], -tau * v[g, c]
        shared = dot(a[g], b[g])
        mean, squares = mean + own[g] + shared, squares + own[g] * (own[g] + 2 * shared)
    across = np.dot(a.T, b)
    for c, d in np.ndindex(2 * rank, 2 * rank):
        squares += across[c, d] * across[d, c]
    return mean**2 / squares, true / mean


@leaf
def _within_clusters(u: np.ndarray, starts: np.ndarray, v: np.ndarray) -> float:
    """What the pairs g = h add to the variability beyond their v_g'v_g."""
    k, rank, total = len(u), v.shape[1] // len(u), 0.0
    for g in range(len(v)):
        own_trace = projected_trace = 0.0
        for s in range(k):
            for t in range(k):
                own = dot(u[s, starts[g] : starts[g + 1]], u[t, starts[g] :])
                projected = dot(v[g, s * rank : (s + 1) * rank], v[g, t * rank :])
                total += own * (own - 2 * projected)
                own_trace, projected_trace = (
                    own_trace + own * (s == t),
                    projected_trace + projected * (s == t),
                )
        total += own_trace * (own_trace - 2 * projected_trace)
    return total


@jit
def cluster_rows(
    observed: np.ndarray, order: np.ndarray, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The observed rows in `order`, which groups them by cluster, and where each cluster starts among them."""
    used, starts, count, n_clusters = (
        np.empty(order.size, np.uint64),
        np.empty(order.size + 1, np.int64),
        0,
        0,
    )
    for i in order:
        if observed[i]:
            if count == 0 or clusters[i] != clusters[used[count - 1]]:
                starts[n_clusters] = count
                n_clusters += 1
            used[count] = i
            count += 1
    starts[n_clusters] = count
    return used[:count], starts[: n_clusters + 1]
