"""`dg.merge`: one fit of the rows of several sites, from their fits alone."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from distglm.errors import DistGLMError, listing
from distglm.model.design import Design
from distglm.model.fitted import Fit
from distglm.model.formula import Formula, Predictor, parse
from distglm.model.growth.grids import shared_grid
from distglm.model.growth.levels import joint_levels, joint_order
from distglm.model.growth.overlap import repeated_rows
from distglm.model.growth.shares import Census, Share, combined, joint_means, total_counts
from distglm.model.growth.states import joint_states
from distglm.model.origin import Origin
from distglm.model.specification import Specification
from distglm.model.survey import check_size
from distglm.model.updating import obstacle

Constants = Mapping[str, Any]


def merge(fits: Iterable[Fit], formula: str | None = None, **constants: Sequence) -> Fit:
    """The least-squares Fit of all the rows of several fits. No data are read.

    Levels, centres and scales become those of all the rows, whatever the order of the fits. An outcome that any
    fit masked is masked.

    Parameters
    ----------
    fits
        Of the same outcomes, and of different subjects.
    formula
        The merged model. By default it is the fits' own, with a term added for each of `constants`.
    constants
        Variables that have one value in all the rows of a fit, which therefore left them out: a value for each
        fit, as in ``site=["A", "B"]``, or None for a fit that has the variable.

    Examples
    --------
    >>> import distglm as dg, pandas as pd
    >>> a = dg.fit("y ~ x", pd.DataFrame({"x": [0, 1, 2], "y": [1.1, 2.9, 5.0]}))
    >>> b = dg.fit("y ~ x", pd.DataFrame({"x": [1, 2, 3], "y": [4.0, 6.1, 7.9]}))
    >>> merge([a, b], site=["A", "B"]).coef.round(2).to_series().to_dict()
    {'Intercept': 1.05, 'x': 1.95, 'site[T.B]': 1.05}
    """
    fits = _checked(fits)
    own = [fit.specification for fit in fits]
    each_fits = _by_fit(constants, own)
    grid = own[0].grid
    for number, other in enumerate(own[1:], 2):
        grid = shared_grid(grid, other.grid, f"fit 1 and fit {number}", constants)
    design = _design(_formula(formula, own, each_fits), own, each_fits)
    shares = [
        Share.of(each, fit.summaries, Census.of(fit.summaries, each.rows), design, values)
        for fit, each, values in zip(fits, own, each_fits, strict=True)
    ]
    _refuse_overlap(own, shares)
    absent = total_counts([each.absent_chunks for each in own])
    merged = combined(replace(own[0], grid=grid, absent_chunks=absent), design, shares)
    out = Fit(*merged, {}, _origin(fits, each_fits))
    return out.moderate() if all("moderated" in fit.features for fit in fits) else out


def _checked(fits: Iterable[Fit]) -> list[Fit]:
    found = list(fits) if isinstance(fits, Iterable) else []
    if len(found) < 2 or not all(isinstance(fit, Fit) for fit in found):
        raise DistGLMError("merge needs a list of two or more Fits. Read saved ones with dg.load.")
    for number, fit in enumerate(found, 1):
        if reason := obstacle(fit):
            raise DistGLMError(f"Fit {number} can't be merged. {reason}")
    return found


def _by_fit(constants: Mapping[str, Sequence], own: Sequence[Specification]) -> Sequence[Constants]:
    out: list[dict[str, Any]] = [{} for _ in own]
    for name, given in constants.items():
        values = np.array(given, object).tolist() if np.ndim(given) == 1 else []
        if len(values) != len(own):
            raise DistGLMError(f"{name} needs one value for each of the {len(own)} fits; got {given!r}.")
        for number, (value, each) in enumerate(zip(values, own, strict=True)):
            if value is None:
                continue
            value = value.item() if isinstance(value, np.generic) else value
            if not (
                value != ""
                if isinstance(value, str)
                else isinstance(value, Real) and np.isfinite(float(value))
            ):
                raise DistGLMError(f"The values of {name} must be text or finite numbers; got {value!r}.")
            if name in _variables(each.design.formula):
                raise DistGLMError(
                    f"Fit {number + 1} has the variable {name!r} itself, so its value must be None."
                )
            out[number][name] = value
    return out


def _variables(formula: Formula) -> set[str]:
    return {name for each in formula.predictors.values() for name in each.expression.variables}


def _formula(text: str | None, own: Sequence[Specification], constants: Sequence[Constants]) -> Formula:
    formulas = [each.design.formula for each in own]
    alike: dict[str, list] = {
        "outcomes": [", ".join(each.outcomes) for each in formulas],
        "weights": [each.design.any_weights for each in own],
        "variables that differ by outcome": [
            (sorted(each.varying), each.varying_weights) for each in formulas
        ],
    }
    for what, given in alike.items():
        if any(each != given[0] for each in given):
            raise DistGLMError(f"The fits have different {what}: {listing(dict.fromkeys(map(str, given)))}.")
    added = list(dict.fromkeys(name for each in constants for name in each))
    widest = max(formulas, key=lambda each: len(each.terms))
    if text is None:
        terms = [
            {
                term
                for term in each.terms
                if not any(_is_constant(each.predictors[name], added) for name in term)
            }
            for each in formulas
        ]
        if any(each != terms[0] for each in terms):
            found = listing(dict.fromkeys(each.text for each in formulas))
            raise DistGLMError(f"The fits have different formulas: {found}.")
        new = [
            name if name.isidentifier() else f"`{name}`" for name in added if name not in _variables(widest)
        ]
        text = " + ".join([widest.text, *new])
    joint = parse(text, widest.variables)
    if joint.random or list(joint.outcomes) != list(widest.outcomes):
        raise DistGLMError(
            f"{text!r} must have the outcome of the fits, {listing(widest.outcomes)}, and no random effects."
        )
    for number, (each, values) in enumerate(zip(formulas, constants, strict=True), 1):
        if lacking := sorted(_variables(joint) - _variables(each) - set(values)):
            raise DistGLMError(
                f"Fit {number} has no variable {listing(lacking)}. If it has one value in each fit, give those, "
                f"as in {lacking[0]}=['A', 'B']."
            )
        if unused := sorted({*_variables(each), *values} - _variables(joint)):
            raise DistGLMError(f"{text!r} leaves out {listing(unused)}, which fit {number} has.")
    varying = tuple(name for name in joint.predictors if name in widest.varying)
    if len(varying) < len(widest.varying):
        raise DistGLMError(f"{text!r} must keep {listing(widest.varying)} as it was fitted.")
    return replace(joint, varying=varying, varying_weights=widest.varying_weights)


def _is_constant(predictor: Predictor, constants: Iterable[str]) -> bool:
    return set(predictor.expression.variables) <= set(constants)


def _design(formula: Formula, own: Sequence[Specification], constants: Sequence[Constants]) -> Design:
    designs, rows = [each.design for each in own], [each.rows for each in own]
    states = joint_states(formula, [each.states for each in designs], [each.used for each in rows])
    levels, orders = {}, {}
    for name, predictor in formula.shared.items():
        found = [_levels(predictor, *pair) for pair in zip(designs, constants, strict=True)]
        factors = [each for each in found if each is not None]
        if not factors and predictor.coding is None:
            continue
        if len(factors) < len(found):
            raise DistGLMError(
                f"{name} must be a factor in every fit or in none, but fit {found.index(None) + 1} differs."
            )
        if order := joint_order([order for _, order in factors]):
            orders[name] = order
        levels[name] = joint_levels(predictor, [values for values, _ in factors], order or ())
        if len(levels[name]) < 2:
            raise DistGLMError(
                f"The factor {name} has only the level {listing(levels[name])} in all the fits."
            )
    numbers = [
        {name: value for name, value in each.items() if not isinstance(value, str)} for each in constants
    ]
    means = joint_means(
        [{**each.means, **values} for each, values in zip(designs, numbers, strict=True)], rows
    )
    design = check_size(
        replace(Design.of(formula, designs[0].weights, levels, states), means=means, orders=orders)
    )
    if design.constant.any() and not all(each.constant.any() for each in designs):
        raise DistGLMError(f"{formula.text!r} fits a constant, so every fit needs an intercept.")
    return design


def _levels(predictor: Predictor, design: Design, constants: Constants) -> tuple[tuple, tuple] | None:
    """A predictor's levels in one fit and their declared order, if it is a factor there."""
    if _is_constant(predictor, constants):
        if texts := [
            name for name in predictor.expression.used_as_numbers if isinstance(constants[name], str)
        ]:
            raise DistGLMError(
                f"{predictor.name} needs a number for {texts[0]}; got {constants[texts[0]]!r}."
            )
        value = predictor.expression.evaluate(
            {name: np.array([each]) for name, each in constants.items()}, {}
        ).item()
        return ((value,), ()) if isinstance(value, str) or predictor.coding else None
    for name, levels in design.levels.items():
        if design.formula.predictors[name].expression == predictor.expression:
            return levels, design.orders.get(name, ())
    return None


def _refuse_overlap(own: Sequence[Specification], shares: Sequence[Share]) -> None:
    for (j, first), (k, second) in itertools.combinations(enumerate(shares), 2):
        both, roster = f"Fits {j + 1} and {k + 1}", second.roster
        if first.repeats(second) or _is_copy(first, second):
            raise DistGLMError(f"{both} hold the same rows, which would be counted twice.")
        keys = roster.keys if len(roster.names) == len(first.roster.names) > 1 and roster.keys.size else None
        if count := max(
            int(repeated_rows(each, first.roster, roster.subjects, keys).sum()) for each in (own[j], own[k])
        ):
            raise DistGLMError(
                f"{both} share {count} of their subjects, who would be counted twice. If the sites gave the same "
                "ids to different people, put the site's name before each id and fit again."
            )


def _is_copy(first: Share, second: Share) -> bool:
    """Without ids or predictors, two small sets of whole numbers may well agree by chance."""
    if first.roster.sums and second.roster.sums:
        return first.roster.sums == second.roster.sums
    same = first.census.totals == second.census.totals and np.array_equal(
        first.frame.loadings, second.frame.loadings
    )
    return first.summaries is second.summaries or (same and first.frame.loadings.size > 1)


def _origin(fits: Sequence[Fit], constants: Sequence[Constants]) -> Origin:
    pieces = [fit.origin.pieces(fit.specification.rows.total) for fit in fits]
    labelled = [
        replace(piece, constants={**piece.constants, **values})
        for each, values in zip(pieces, constants, strict=True)
        for piece in each
    ]
    return Origin(None, labelled if all(pieces) else [])
