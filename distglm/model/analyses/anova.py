"""`Fit.anova`: tables of types I, II and III."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import scipy.linalg
import xarray as xr

from distglm.errors import DistGLMError
from distglm.kernels.basis import Basis
from distglm.kernels.contrasts import Contrast
from distglm.kernels.sequential import GIVEN, Steps, estimable_combinations
from distglm.kernels.solution import Solution
from distglm.kernels.triangular import unpack
from distglm.model.analyses.results import WALD, attributes, f_tests, side_by_side, wald_test
from distglm.model.design import Design
from distglm.model.terms import estimable_effects, estimable_type_three

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_TYPES = {
    1: ("I", "after the terms before it"),
    2: ("II", "after all other terms that do not contain it"),
    3: ("III", "after all other terms, averaging equally over the levels of the factors it interacts with"),
}


def anova(fit: "Fit", type: int | str = 2) -> xr.Dataset:
    """Test every term at every outcome, each on its own observed rows. No data are read.

    Parameters
    ----------
    type
        1 tests each term after those before it; 2, after all that do not contain it; 3, after all others,
        as `Fit.test` does, whatever the coding. Empty cells cost degrees of freedom.

    Returns
    -------
    ``ss stat df_num df p mlog10p z eta2_partial status`` on `term`, and each outcome's `ss_residual`.
    Robust and sandwich fits get Wald tests, which have no sums of squares, of the hypotheses that least
    squares would test without gaps. An absorbed factor has no row, and comes before all terms.
    """
    fit.require("ANOVA", "weights", "moderated", "absorbed", "varying", *WALD)
    design, basis = fit.specification.design, fit.specification.basis
    number, terms = check_request(design, type)
    if wald := bool(fit.features & WALD):
        arrays = side_by_side([wald_test(fit, _hypothesis(fit, number, term)) for term in terms])
    elif number == 1:
        arrays = fit.gather("testing", _table, [_dropping_steps(design, basis, terms, [])])
    else:
        arrays = fit.gather("testing", _table, [steps_of(design, basis, number, term) for term in terms])
    name, adjusted = _TYPES[number]
    methods = f"Each term was tested by {'a Wald' if wald else 'an'} F test {adjusted} (Type {name})."
    if design.formula.absorbed:
        methods += f" All tests were adjusted for {design.formula.absorbed}."
    attrs = attributes(fit, f"Type {name} ANOVA", "each term", methods) | {"type": number}
    return fit.specification.grid.dataset(arrays, {"term": [design.term_names[k] for k in terms]}, attrs)


def check_request(design: Design, type: int | str) -> tuple[int, list[int]]:
    """The type as a number, and the terms to test."""
    number = type_number(type)
    if not (terms := [k for k, term in enumerate(design.formula.terms) if term]):
        raise DistGLMError("The model has no terms for an ANOVA. To test its mean, test 'Intercept'.")
    return number, terms


def type_number(type: int | str) -> int:
    for number, (name, _) in _TYPES.items():
        if str(type).upper() in (str(number), name):
            return number
    raise DistGLMError(f"The type of an ANOVA must be 1, 2 or 3; got {type!r}.")


def steps_of(design: Design, basis: Basis, number: int, term: int) -> Steps:
    """What gives one term's sum of squares of Type I, II or III."""
    if number == 3:
        return _marginal_steps(design, basis, term)
    return _dropping_steps(design, basis, [term], _terms_given(design, number, term))


def _terms_given(design: Design, number: int, term: int) -> list[int]:
    """The terms that are left out when a term gets its test of Type I or II."""
    terms = design.formula.terms
    if number == 1:
        return list(range(term + 1, len(terms)))
    return [k for k, other in enumerate(terms) if set(terms[term]) < set(other)]


def _constraints(
    design: Design, basis: Basis, tested: Sequence[int], given: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Estimable weights that drop the given terms and then the tested ones, last first; and their groups."""
    groups = {**dict.fromkeys(given[::-1], GIVEN), **{term: tested.index(term) for term in tested[::-1]}}
    columns, group = (
        np.array(
            [(column, each) for term, each in groups.items() for column in design.columns_of(term)[::-1]],
            int,
        )
        .reshape(-1, 2)
        .T
    )
    zeroed = (columns[:, None] == np.arange(design.n_columns)).astype(float)
    mix, positions = estimable_combinations(zeroed, basis.null)
    return mix @ zeroed, group[positions]


def _dropping_steps(design: Design, basis: Basis, tested: Sequence[int], given: Sequence[int]) -> Steps:
    weights, group = _constraints(design, basis, tested, given)
    return Steps(Contrast.of(basis, weights).orthonormal(), group, len(tested))


def _marginal_steps(design: Design, basis: Basis, term: int) -> Steps:
    effects = estimable_effects(design, basis, term)
    weights = np.linalg.solve(
        np.linalg.cholesky(effects.products), np.vstack([effects.containing, effects.own])
    )
    group = np.repeat([GIVEN, 0], [len(effects.containing), len(effects.own)])
    return Steps(Contrast.of(basis, weights), group, 1, marginal=True)


def _table(solution: Solution, steps: Sequence[Steps]) -> dict[str, np.ndarray]:
    ss, df_num = (
        np.hstack(each) for each in zip(*(step.sums_of_squares(solution) for step in steps), strict=True)
    )
    return {**f_tests(solution, ss, df_num), "ss_residual": solution["rss"]}


def _hypothesis(fit: "Fit", number: int, term: int) -> np.ndarray:
    """The weights that least squares would test if no outcome had gaps."""
    design, basis = fit.specification.design, fit.specification.basis
    if number == 3:
        return estimable_type_three(design, basis, term)
    weights, group = _constraints(design, basis, [term], _terms_given(design, number, term))
    own, given = weights[group != GIVEN], weights[group == GIVEN]
    if not (len(own) and len(given)):
        return own
    root = unpack(fit.summaries.shared_root())
    q, triangle = np.linalg.qr(root @ basis.contrast(given)[0].T)
    return own - scipy.linalg.solve_triangular(triangle, q.T @ root @ basis.contrast(own)[0].T).T @ given
