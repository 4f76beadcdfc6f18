"""Repeated-measures ANOVA: univariate, with the tests and corrections for sphericity, and multivariate.

Orthonormal contrasts of a subject's cells fall into strata, one for each within-subject effect. A stratum's
sums of squares add up those of its contrasts, each fitted by the between-subject design.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.linalg
from scipy import special

from distglm.kernels import distributions, multivariate
from distglm.kernels.basis import Rows
from distglm.kernels.influence import weighted_residuals
from distglm.kernels.jit import jit
from distglm.kernels.least_squares import fit_panel
from distglm.kernels.multivariate import ROUNDING, Arrays, transformed_responses
from distglm.kernels.sequential import GIVEN, Steps
from distglm.kernels.status import Status
from distglm.kernels.triangular import dot, inverse_root, row

_SINGULAR = 1e-13  # of a contrast's error, left after the earlier contrasts'
_ABSENT = 1e-12  # a principal component's variance, over the first's


@dataclass(frozen=True)
class Request:
    """
    Attributes
    ----------
    slots
        (n_subjects, n_row_cells): the row that holds each cell. Subjects that lack one have no weight.
    strata
        For each within-subject effect, its contrasts of the cells. The subjects' mean comes first.
    steps
        The between-subject hypotheses. The intercept comes first.
    correction
        The name of the p-value to report as `p`: "gg" or "hf"; or "multivariate" or "wilks" for those tests.
    """

    slots: np.ndarray
    strata: Sequence[np.ndarray]
    steps: Sequence[Steps]
    correction: str
    noise: float


def stratum(sizes: Sequence[int], effect: Sequence[int]) -> np.ndarray:
    """Orthonormal contrasts for the interaction of the factors `effect`, over cells in C order."""
    full = [scipy.linalg.helmert(size, full=True) for size in sizes]
    return reduce(np.kron, [each[1:] if k in effect else each[:1] for k, each in enumerate(full)])


def test_panel(y: np.ndarray, rows: Rows, request: Request) -> Arrays:
    """`y` is (n_obs, n_outcomes), of nested records if some factors are dimensions.

    Results have a column for each stratum and hypothesis in turn, but for the grand mean.
    """
    while y.dtype.names:
        y = y["values"]
    (n_subjects, _), size = request.slots.shape, y.shape[1]
    cells = y[request.slots].swapaxes(1, 2).reshape(n_subjects, size, -1)
    cells, transform = np.ascontiguousarray(cells, float), np.vstack(request.strata)
    responses, norms = transformed_responses(cells, transform, rows.scale)
    columns, n_cells = responses.reshape(-1, n_subjects).T, len(transform)
    solution = fit_panel(rows, columns, request.noise)
    residuals = weighted_residuals(rows, columns, solution).reshape(size, n_cells, n_subjects)
    parts, *totals = zip(*(step.decompose(solution) for step in request.steps), strict=True)
    ss, df_num = (np.hstack(each).reshape(size, n_cells, -1) for each in totals)
    effects = [
        each[:, step.group != GIVEN].reshape(size, n_cells, -1)
        for each, step in zip(parts, request.steps, strict=True)
    ]
    n, df, own = solution["n"][::n_cells], solution["df"][::n_cells], solution["status"][::n_cells]
    floor = np.square(ROUNDING * norms @ np.abs(transform.T))
    rss, tss = solution["rss"].reshape(size, -1), solution["tss"].reshape(size, -1)
    unusable = np.isin(own, (Status.NO_DATA, Status.INFINITE, Status.NO_RESIDUAL_DF))
    tables: list[Arrays] = []
    first = 0
    for contrasts in request.strata:
        part = slice(first, first := first + len(contrasts))
        error, least = rss[:, part].sum(axis=1), floor[:, part].sum(axis=1)
        status = np.select(
            [unusable, tss[:, part].sum(axis=1) <= least, error <= least],
            [own, Status.CONSTANT, Status.EXACT_FIT],
        )
        shape = _sphericity(residuals, part.start, part.stop, df, status == Status.OK, n_cells)
        tested = slice(0 if tables else 1, None)
        sums = ss[:, part, tested].sum(axis=1), df_num[:, part.start, tested]
        tables.append(_table(*sums, error, df, len(contrasts), shape, status, request.correction))
        if request.correction in ("multivariate", "wilks") and len(contrasts) > 1:
            own_effects = [each[:, part] for each in effects[tested]]
            tables[-1] |= _multivariate(residuals[:, part], own_effects, df, tables[-1], request.correction)
    return {**{name: np.hstack([each[name] for each in tables]) for name in tables[0]}, "n": n}


def _multivariate(
    residuals: np.ndarray, effects: list[np.ndarray], df: np.ndarray, table: Arrays, correction: str
) -> Arrays:
    """Wilks' tests of one stratum, from (n_outcomes, d, any) residuals and each hypothesis' independent parts.

    With few subjects they take the leading principal components of H + E. Those depend on the data through that
    sum alone, which leaves the null distribution as it is (Läuter, Glimm and Kropf 1996).
    """
    d, status = residuals.shape[1], table["status"].copy()
    valid = (status == Status.OK).any(axis=1)
    data = np.where(valid[:, None, None], np.concatenate([*effects, residuals], axis=2), 0.0)
    if d > data.shape[2]:  # a rotation of the contrasts leaves only so many
        data = np.asarray(np.linalg.qr(data, "r"))
    *effects, residuals = np.split(data, np.cumsum([each.shape[2] for each in effects]), axis=2)
    error, columns = residuals @ residuals.mT, []
    wanted = np.full(len(df), d) if correction == "wilks" else np.minimum(np.ceil(df / 2), d)
    for k, effect in enumerate(effects):
        variances, axes = (each[..., ::-1] for each in np.linalg.eigh(error + effect @ effect.mT))
        kept = (np.arange(variances.shape[1]) < wanted[:, None]) & (variances > _ABSENT * variances[:, :1])
        scores = effect.mT @ axes * np.where(kept, variances**-0.5, 0)[:, None]
        shares = np.linalg.eigvalsh(scores @ scores.mT)[:, ::-1].clip(0, 1 - _ABSENT)
        status[:, k] = np.select(
            [status[:, k] != Status.OK, df < wanted, (kept.sum(axis=1) < d) & (correction == "wilks")],
            [status[:, k], Status.NO_RESIDUAL_DF, Status.EXACT_FIT],
        )
        df_between = np.where(status[:, k] == Status.OK, table["df_num"][:, k] / d, np.nan)
        columns.append(multivariate.statistics(shares / (1 - shares), kept.sum(axis=1), df_between, df))
    wilks, names = multivariate.STATISTICS.index("wilks"), ("stat", "df_num", "df", "p", "mlog10p", "z")
    found = {name: np.column_stack([each[name][:, wilks] for each in columns]) for name in names}
    return {**found, "status": status}


def _table(
    ss: np.ndarray,
    df_between: np.ndarray,
    error: np.ndarray,
    df_subjects: np.ndarray,
    d: int,
    shape: Arrays,
    status: np.ndarray,
    correction: str,
) -> Arrays:
    """One stratum of `d` contrasts, as (n_outcomes, n_hypotheses) arrays."""
    status = np.where(
        (status[:, None] == Status.OK) & (df_between == 0), Status.NOT_ESTIMABLE, status[:, None]
    )

    def tested(values: np.ndarray) -> np.ndarray:
        return np.where(status == Status.OK, values if values.ndim == 2 else values[:, None], np.nan)

    ss, error, df_num, df = tested(ss), tested(error), tested(d * df_between), tested(d * df_subjects)
    stat = ss * df / (error * df_num)
    log_p = dict.fromkeys(("unadjusted", "gg", "hf"), distributions.log_f_tail(stat, df_num, df))
    for name in ("gg", "hf") if d > 1 else ():
        epsilon = np.minimum(shape[f"epsilon_{name}"], 1)[:, None]
        log_p[name] = distributions.log_f_tail(stat, epsilon * df_num, epsilon * df)
    return {
        "ss": ss,
        "ss_error": error,
        "stat": stat,
        "df_num": df_num,
        "df": df,
        **distributions.upper_tail_results(log_p.get(correction, log_p["gg"])),
        "eta2_partial": ss / (ss + error),
        "stat_univariate": stat,
        "df_num_univariate": df_num,
        "df_univariate": df,
        **{f"p_{name}": np.exp(values) for name, values in log_p.items()},
        **{name: tested(values) for name, values in shape.items()},
        "status": status.astype(np.int8),
    }


def _sphericity(
    residuals: np.ndarray, first: int, stop: int, df: np.ndarray, valid: np.ndarray, n_cells: int
) -> Arrays:
    """The epsilons (Huynh and Feldt's with Lecoutre's correction, uncapped) and Mauchly's test."""
    d, ones = stop - first, np.ones(len(df))
    if d == 1:
        return {
            "epsilon_gg": ones,
            "epsilon_hf": ones,
            "mauchly_w": ones * np.nan,
            "mauchly_p": ones * np.nan,
        }
    gg, log_w = _shapes(residuals, first, stop, np.flatnonzero(valid))
    hf = np.where(df > 1, ((df + 1) * d * gg - 2) / (d * np.maximum(df - d * gg, 0)), gg)
    log_w = np.where(df >= d, np.minimum(log_w, 0), np.nan)
    rho = 1 - (2 * d * d + d + 2) / (6 * d * df)
    # Box's second-order term as R has it, with the number of cells in the place of one d.
    second = (
        (d + 2) * (d - 1) * (d - 2) * (2 * d**3 + 6 * d * d + 3 * n_cells + 2) / (288 * (df * d * rho) ** 2)
    )
    near, far = (special.chdtrc(d * (d + 1) / 2 - 1 + more, -df * rho * log_w) for more in (0, 4))
    p = np.minimum(near + second * (far - near), 1)
    return {"epsilon_gg": gg, "epsilon_hf": hf, "mauchly_w": np.exp(log_w), "mauchly_p": p}


@jit
def _shapes(residuals: np.ndarray, first: int, stop: int, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Greenhouse and Geisser's epsilon and the log of Mauchly's W. It zeroes the residuals that are NaN."""
    d, size = stop - first, len(residuals)
    gg, log_w = np.full(size, np.nan), np.full(size, np.nan)
    products, root, work = np.empty(d * (d + 1) // 2), np.empty(d * (d + 1) // 2), np.empty(d)
    for j in which:
        trace = squares = 0.0
        for a in range(d):
            own, sums = residuals[j, first + a], row(products, a)
            for i in range(own.size):
                own[i] = 0.0 if np.isnan(own[i]) else own[i]
            for b in range(a + 1):
                sums[b] = dot(own, residuals[j, first + b])
            trace += sums[a]
        products *= d / trace
        for a in range(d):
            sums = row(products, a)
            squares += 2 * dot(sums, sums) - sums[a] ** 2
        gg[j], log_w[j] = d / squares, -np.inf
        if inverse_root(products, root, work):
            log_w[j] = 0.0
            for a in range(d):
                pivot = 1 / row(root, a)[a] ** 2
                log_w[j] += np.log(pivot) if pivot > _SINGULAR * row(products, a)[a] else -np.inf
    return gg, log_w
