"""The multivariate linear model YM = XB + E, for many voxels that each have several responses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distglm.kernels import distributions, triangular
from distglm.kernels.basis import Rows, merge_factors
from distglm.kernels.contrasts import Contrast
from distglm.kernels.influence import weighted_residuals
from distglm.kernels.jit import jit
from distglm.kernels.least_squares import fit_panel
from distglm.kernels.sequential import Steps
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.kernels.triangular import add_scaled, dot

Arrays = dict[str, np.ndarray]

STATISTICS = ("pillai", "wilks", "hotelling", "roy")
_DEPENDENT = 1e-6  # of a response's residuals, left after those of the earlier responses
ROUNDING = 2e-15  # of the values themselves
_FACTORED_ROUNDING = 1e-13


@dataclass(frozen=True)
class Request:
    """`transform` is M', (n_transformed, n_responses). Each result has an axis for the tests of `hypotheses`."""

    transform: np.ndarray
    hypotheses: Contrast | Sequence[Steps]
    noise: float


@dataclass(frozen=True)
class Factors:
    """For each voxel: R of [Z, YM] over its complete rows, their number, and YM's size before it cancels."""

    triangles: np.ndarray
    n: np.ndarray
    magnitude: np.ndarray


def test_panel(y: np.ndarray, rows: Rows, request: Request) -> Arrays:
    """`y` is (n_obs, n_voxels), of records whose "values" are the responses."""
    responses, magnitude = _responses(y, rows, request)
    return test_responses(rows, responses.reshape(-1, len(y)).T, ROUNDING * magnitude, None, request)


def factor(rows: Rows, y: np.ndarray, request: Request) -> Factors:
    responses, magnitude = _responses(y, rows, request)
    size = len(rows.z) + len(request.transform)
    triangles, n = np.zeros((len(responses), size, size)), np.zeros(len(responses), np.int64)
    for j, own in enumerate(responses):
        complete = ~np.isnan(own[0])
        triangle = np.linalg.qr(np.vstack([rows.z, own * rows.scale]).T[complete], mode="r")
        triangles[j, : len(triangle)], n[j] = triangle, complete.sum()
    return Factors(triangles, n, magnitude)


def merge(parts: list[Factors]) -> Factors:
    triangles = [merge_factors(list(each)) for each in zip(*(part.triangles for part in parts), strict=True)]
    magnitude = np.linalg.norm([part.magnitude for part in parts], axis=0)
    return Factors(np.array(triangles), np.sum([part.n for part in parts], axis=0), magnitude)


def test_factors(total: Factors, request: Request) -> Arrays:
    """A triangle has the same cross products as the rows that it came from, so it can stand in for them."""
    rank, results = total.triangles.shape[1] - len(request.transform), []
    for j, triangle in enumerate(total.triangles):
        # Further rows, missing in y, give the design full rank: what the voxel lost then shows as gaps do.
        z = np.hstack([triangle[:, :rank].T, np.eye(rank) * (np.abs(triangle[:, :rank]).max() or 1.0)])
        y = np.vstack([triangle[:, rank:], np.full((rank, len(request.transform)), np.nan)])
        y[: len(triangle)][~np.isfinite(triangle[:, rank:])] = np.inf
        rows, floor = Rows(z, np.ones(len(y)), False), _FACTORED_ROUNDING * total.magnitude[j : j + 1]
        results.append(test_responses(rows, y, floor, total.n[j : j + 1], request))
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]}


def _responses(y: np.ndarray, rows: Rows, request: Request) -> tuple[np.ndarray, np.ndarray]:
    values = y["values"]
    values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
    responses, norms = transformed_responses(values, request.transform, rows.scale)
    return responses, norms @ np.abs(request.transform.T)


@jit
def transformed_responses(
    y: np.ndarray, transform: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """YM as (n_voxels, n_transformed, n_obs), NaN in rows that lack any response; and the responses' norms."""
    n_obs, n_voxels, n_responses = y.shape
    out, norms = np.empty((n_voxels, len(transform), n_obs)), np.empty((n_voxels, n_responses))
    own, fate = np.empty((n_responses, n_obs)), np.empty(n_obs)
    for j in range(n_voxels):
        for i in range(n_obs):
            missing, infinite = scale[i] == 0, False
            for k in range(n_responses):
                own[k, i] = value = y[i, j, k]
                missing, infinite = missing | np.isnan(value), infinite | np.isinf(value)
            fate[i] = np.nan if missing else np.inf if infinite else 0.0
        for k in range(n_responses):
            squares = 0.0
            for i in range(n_obs):
                own[k, i] = own[k, i] if fate[i] == 0 else 0.0
                squares += (own[k, i] * scale[i]) ** 2
            norms[j, k] = np.sqrt(squares)
        for a in range(len(transform)):
            for i in range(n_obs):
                out[j, a, i] = fate[i]
            for k in range(n_responses):
                if transform[a, k]:
                    add_scaled(transform[a, k], own[k], out[j, a])
    return out, norms


@jit
def _whiteners(residuals: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """K with K E K' = I, by Gram-Schmidt on (n_voxels, size, n_obs) residuals; and where E is singular."""
    n_voxels, size, n_obs = residuals.shape
    out, singular = np.zeros((n_voxels, size, size)), np.zeros(n_voxels, np.bool_)
    for j in range(n_voxels):
        for a in range(size):
            own, weights = residuals[j, a], out[j, a]
            for i in range(n_obs):
                own[i] = 0.0 if np.isnan(own[i]) else own[i]
            least = max(_DEPENDENT * np.sqrt(dot(own, own)), floor[j, a])
            weights[a] = 1.0
            for b in range(a):
                along = dot(residuals[j, b], own)
                add_scaled(-along, residuals[j, b], own)
                add_scaled(-along, out[j, b], weights)
            length = np.sqrt(dot(own, own))
            singular[j] |= not length > least
            inverse = 1 / length if length > least else 0.0
            for i in range(n_obs):
                own[i] *= inverse
            for b in range(a + 1):
                weights[b] *= inverse
    return out, singular


def test_responses(
    rows: Rows, y: np.ndarray, floor: np.ndarray, n: np.ndarray | None, request: Request
) -> Arrays:
    """The columns of `y` run over each voxel's responses in turn. `n` is given if its rows are stand-ins."""
    solution, size = fit_panel(rows, y, request.noise), len(request.transform)
    residuals = weighted_residuals(rows, y, solution).reshape(-1, size, len(y))
    whiteners, singular = _whiteners(residuals, floor)
    seen, df, own = solution["n"][::size], solution["df"][::size], solution["status"].reshape(-1, size)
    n, df = (seen, df) if n is None else (n, np.maximum(df + n - seen, 0))
    infinite, constant, exact = (
        (own == code).any(axis=1) for code in (Status.INFINITE, Status.CONSTANT, Status.EXACT_FIT)
    )
    status = np.select(
        [n == 0, infinite, df < size, constant, exact | singular],
        [Status.NO_DATA, Status.INFINITE, Status.NO_RESIDUAL_DF, Status.CONSTANT, Status.EXACT_FIT],
    )
    if isinstance(request.hypotheses, Contrast):
        products, df_num = _of_contrast(request.hypotheses, solution, whiteners)
    else:
        products, df_num = _of_steps(request.hypotheses, solution, whiteners)
    status = np.where((status[:, None] == Status.OK) & (df_num == 0), Status.NOT_ESTIMABLE, status[:, None])
    tested = status == Status.OK
    products[~tested] = 0.0
    roots = products[..., 0] if products.shape[-1] == 1 else np.linalg.eigvalsh(products)[..., ::-1]
    results = statistics(roots, size, np.where(tested, df_num, np.nan), df[:, None])
    return {**results, "n": n, "status": status.astype(np.int8)}


def _of_contrast(
    contrast: Contrast, solution: Solution, whiteners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric (n_voxels, 1, s, s) matrices with the eigenvalues of H / E, and the hypothesis' df."""
    n_voxels, size, _ = whiteners.shape
    roots, unit = solution.gram_roots.take(slice(None, None, size)), contrast.orthonormal()
    effects = whiteners @ unit.effects(solution).reshape(n_voxels, size, -1)
    shapes = triangular.pack(triangular.covariances(roots.table, unit.weights))
    parts = effects @ triangular.unpack(_inverse_roots(shapes, len(unit)))[roots.pattern].mT
    products = parts.mT @ parts if len(unit) < size else parts @ parts.mT
    return products[:, None], np.where(contrast.lost(roots).any(axis=1), 0, len(unit))[:, None]


@jit
def _inverse_roots(packed: np.ndarray, size: int) -> np.ndarray:
    out, work = np.zeros_like(packed), np.empty(size)
    for j in range(len(packed)):
        triangular.inverse_root(packed[j], out[j], work)
    return out


def _of_steps(
    steps: Sequence[Steps], solution: Solution, whiteners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `_of_contrast`, for every term. A sum of squares is a quadratic form in the response, so those of
    the whitened responses' sums in pairs give the cross products."""
    n_voxels, size, _ = whiteners.shape
    first, second = np.tril_indices(size)
    mix = (whiteners[:, first] + whiteners[:, second]) / 2
    coef = mix @ solution["coef"].reshape(n_voxels, size, -1)
    shift = mix @ solution["shift"].reshape(n_voxels, size, 1)
    pairs = solution.take(np.repeat(np.arange(n_voxels) * size, first.size))
    pairs = pairs.with_values(coef=coef.reshape(len(pairs), -1), shift=shift.ravel())
    ss, df = (
        np.hstack(each).reshape(n_voxels, first.size, -1).mT
        for each in zip(*(step.sums_of_squares(pairs) for step in steps), strict=True)
    )
    own = ss[..., first == second]
    return triangular.unpack_symmetric(2 * ss - (own[..., first] + own[..., second]) / 2), df[..., 0]


def statistics(roots: np.ndarray, p: np.ndarray | int, q: np.ndarray, df: np.ndarray) -> Arrays:
    """The `STATISTICS` on a last axis, with their F approximations.

    `roots` are the eigenvalues of H / E in descending order, for p responses, q hypothesis df and `df` error
    df. Where q is NaN, so are the results.
    """
    s, larger = np.minimum(p, q), np.maximum(p, q)
    counted = np.arange(roots.shape[-1]) < s[..., None]
    roots = np.where(counted, np.maximum(roots, 0), 0.0)
    pillai, rest = (roots / (1 + roots)).sum(axis=-1), (counted / (1 + roots)).sum(axis=-1)
    log_wilks, hotelling, roy = -np.log1p(roots).sum(axis=-1), roots.sum(axis=-1), roots[..., 0]
    rao = np.where(p * p + q * q > 5, np.sqrt((p * p * q * q - 4) / (p * p + q * q - 5)), 1.0)
    each = [
        (pillai, pillai / rest, p * q, s * (df - p + s)),
        (np.exp(log_wilks), np.expm1(-log_wilks / rao), p * q, (df - (p - q + 1) / 2) * rao - p * q / 2 + 1),
        (hotelling, hotelling / s, p * q, s * (df - p - 1) + 2),
        (roy, roy, larger, df - larger + q),
    ]
    value, odds, df_num, df_den = (np.stack(column, axis=-1) for column in zip(*each, strict=True))
    value[np.isnan(q)] = np.nan
    df_den[df_den <= 0] = np.nan
    stat = odds * df_den / df_num
    tails = distributions.upper_tail_results(distributions.log_f_tail(stat, df_num, df_den))
    return {"value": value, "stat": stat, "df_num": df_num, "df": df_den, **tails}
