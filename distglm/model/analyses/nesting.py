"""Whether one fit's model lies within another's, and the constraints that reduce the larger to it."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from distglm.engine.design_rows import Columns, Table, in_pieces
from distglm.errors import DistGLMError
from distglm.kernels.basis import Basis, merge_factors, triangular_factor
from distglm.kernels.contrasts import Contrast
from distglm.kernels.sequential import estimable_combinations
from distglm.model.design import Design

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def constraints(small: "Fit", large: "Fit") -> Contrast:
    """Orthonormal rows in the larger fit's basis. Predictors are read only if the columns' names don't tell."""
    inner, outer = small.specification.design, large.specification.design
    basis = large.specification.basis
    if _shares_columns(inner, outer):
        zeroed = np.eye(outer.n_columns)[np.isin(outer.names, inner.names, invert=True)]
        return Contrast.of(basis, estimable_combinations(zeroed, basis.null)[0] @ zeroed).orthonormal()
    if inner.formula.varying or outer.formula.varying or outer.formula.absorbed:
        raise DistGLMError(
            "With an absorbed factor or covariates that differ by outcome, the larger model must have every "
            f"column of the smaller, but {large.formula!r} lacks some of {small.formula!r}."
        )
    tables = [fit.inputs()[0].table for fit in (small, large)]
    both = Table({**tables[0].columns, **tables[1].columns}, tables[1].n_obs)
    models = [(outer, basis), (inner, small.specification.basis)]
    factor = both.scan("comparing the designs", partial(_joint_factor, models), merge_factors)
    rank, tolerance = basis.rank, max(1e-9, 1e3 * basis.noise, 1e3 * small.specification.basis.noise)
    lengths = np.linalg.norm(factor[:, rank:], axis=0)
    if (np.linalg.norm(factor[rank:, rank:], axis=0) > 100 * tolerance * lengths).any():
        raise DistGLMError(
            f"{small.formula!r} is not nested in {large.formula!r}, so no F test compares them. "
            "Their goodness() gives AIC and BIC."
        )
    within = np.linalg.solve(factor[:rank, :rank], factor[:rank, rank:])
    weights = np.ascontiguousarray(np.linalg.qr(within, mode="complete")[0][:, small.rank :].T)
    on_shift = np.zeros(len(weights))
    if basis.centring.active and not small.specification.basis.centring.active:
        on_shift = weights[:, 0] / basis.transform[0, 0]
    return Contrast(weights, on_shift, np.zeros(len(weights)), tolerance)


def _shares_columns(inner: Design, outer: Design) -> bool:
    return (
        set(inner.names) <= set(outer.names)
        and all(outer.levels.get(name) == levels for name, levels in inner.levels.items())
        and all(outer.states.get(name) == state for name, state in inner.states.items())
    )


def _joint_factor(models: list[tuple[Design, Basis]], columns: Columns, n_rows: int) -> np.ndarray:
    """The triangular factor of both bases side by side, built a bounded number of rows at a time."""
    step, factors = max(2**21 // sum(design.n_columns for design, _ in models), 1024), []
    for piece in in_pieces(columns, n_rows, step):
        z = [basis.rows(*design.build(*piece)).z for design, basis in models]
        factors.append(triangular_factor(np.vstack(z)))
    return merge_factors(factors)
