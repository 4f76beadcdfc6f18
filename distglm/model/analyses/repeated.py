"""`dg.rm_anova`: repeated-measures ANOVA."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd
import xarray as xr

from distglm.engine.design_rows import Table
from distglm.engine.outcome_maps import Bundled, map_panels
from distglm.engine.source import Source
from distglm.errors import DistGLMError, listing, unknown
from distglm.kernels import repeated
from distglm.model.analyses import anova
from distglm.model.data import ModelData, bind, with_varying
from distglm.model.design import Design
from distglm.model.formula import Formula, parse
from distglm.model.grid import Grid
from distglm.model.problem import make_problem
from distglm.model.row_filter import RowFilter, is_missing
from distglm.model.survey import learn_design
from distglm.model.variables import Data, Variables

_CORRECTIONS = {
    "multivariate": "Tests are multivariate (Wilks' lambda with Rao's F), and do not assume sphericity. An effect "
    "with more contrasts than half the error degrees of freedom is tested on that many principal components.",
    "gg": "P-values have the Greenhouse-Geisser correction for non-sphericity; degrees of freedom are before it.",
    "hf": "P-values have the Huynh-Feldt correction for non-sphericity; degrees of freedom are before it.",
    "wilks": "Tests are multivariate (Wilks' lambda with Rao's F), and do not assume sphericity.",
}
_MAX_CELLS = 2000


def rm_anova(
    formula: str,
    data: Data,
    *,
    within: str | Sequence[str],
    subject: str | None = None,
    dim: str | None = None,
    mask: str | xr.DataArray | None = None,
    type: int | str = 3,
    sphericity: str = "multivariate",
) -> xr.Dataset:
    """Test within-subject factors, between-subject terms and all their interactions, at every outcome.

    A subject that lacks a cell of an outcome is dropped for that outcome.

    Parameters
    ----------
    formula
        The between-subject model, such as ``"y ~ group * sex"``, or ``"y ~ 1"``.
    data, dim, mask
        As for `fit`.
    within
        The within-subject factors. Each is a column with a value for every row, or a dimension of the outcome.
    subject
        The column of subject ids, needed if a factor is a column. By default, the one recorded in the store.
    type
        1, 2 or 3: how between-subject terms are adjusted for each other, as in `Fit.anova`. Type 3 tests the
        within-subject effects on the unweighted mean of the groups, and needs centred covariates.
    sphericity
        The test that gives `stat`, its degrees of freedom and `p`. ``"multivariate"`` holds its level under any
        covariance: it is ``"wilks"``, but on principal components where subjects are few. ``"gg"``
        (Greenhouse-Geisser) and ``"hf"`` (Huynh-Feldt) correct the univariate F, and are liberal in the far tail.

    Returns
    -------
    xarray.Dataset
        On `term`: ``ss ss_error stat df_num df p mlog10p z eta2_partial stat_univariate df_num_univariate
        df_univariate p_unadjusted p_gg p_hf epsilon_gg epsilon_hf mauchly_w mauchly_p status``; and `n`, the
        subjects used. Univariate degrees of freedom are those before the correction.
    """
    factors = [within] if isinstance(within, str) else list(within)
    if not factors or len(set(factors)) < len(factors):
        raise DistGLMError("within needs one or more factors, each named once.")
    if sphericity not in _CORRECTIONS:
        raise unknown("correction for sphericity", sphericity, _CORRECTIONS)
    variables = Variables(data)
    parsed = _between_formula(formula, variables, factors)
    subject = subject or variables.subject_id(dim)
    if subject is not None and dim is None and variables[subject].ndim == 1:
        dim = str(variables[subject].dims[0])
    bound = bind(parsed, variables, dim, None)
    in_dims = [name for name in factors if name in bound.grid.dims]
    in_rows = [name for name in factors if name not in in_dims]
    subjects, slots, sizes = _arrange(bound, subject, in_rows)
    sizes |= {name: bound.grid.sizes[name] for name in in_dims}
    _check_sizes(sizes)
    complete = np.asarray((slots >= 0).all(axis=1))
    table = _subject_table(bound.table, subjects, complete)
    design, counts = learn_design(parsed, table, None, bound.declared, True)
    held = make_problem(replace(bound, table=table), design, None, True).held
    assert counts is not None
    if counts.used <= held.basis.rank:
        raise DistGLMError(
            f"Only {counts.used} of {len(slots)} subjects have every cell and predictor, which leaves no degrees "
            f"of freedom for the error of {formula!r}."
        )
    number = anova.type_number(type)
    if len(parsed.terms) == 1:  # without between-subject terms, the types agree
        number = 3
    if number == 3:
        _refuse_uncentred(design, table)
    steps = [anova.steps_of(design, held.basis, number, term) for term in range(len(parsed.terms))]
    effects = [each for k in range(len(factors) + 1) for each in itertools.combinations(factors, k)]
    strata = [repeated.stratum(list(sizes.values()), [*map(list(sizes).index, each)]) for each in effects]
    if sphericity == "wilks" and len(strata[-1]) > counts.used - held.basis.rank:
        raise DistGLMError(
            f"The multivariate test of {':'.join(factors)} needs {len(strata[-1]) + held.basis.rank} subjects, "
            f"but there are {counts.used}."
        )
    request = repeated.Request(slots[complete], strata, steps, sphericity, held.basis.noise)
    source, inside = _bundled(
        bound, in_dims, xr.DataArray(variables[mask]) if isinstance(mask, str) else mask
    )
    arrays = map_panels("repeated measures", source, inside, repeated.test_panel, held.rows, request)
    between = [(), *((name,) for name in design.term_names[1:])]
    terms = [":".join((*term, *effect)) for effect in effects for term in between][1:]
    attrs = {
        "test": "Repeated-measures ANOVA",
        "hypothesis": f"each term (Type {'I' * number})",
        "formula": formula,
        "estimator": "ordinary least squares",
        "type": number,
        "within": factors,
        "sphericity": sphericity,
        "note": _CORRECTIONS[sphericity],
        "methods": f"A repeated-measures ANOVA (Type {'I' * number} sums of squares) had the within-subject "
        f"factor{'s' * (len(factors) > 1)} {', '.join(factors)} and the between-subject model {formula}. Of "
        f"{len(slots)} subjects, {counts.used} had a row for every cell and all predictors; those with a missing "
        f"value were dropped for that outcome. {_CORRECTIONS[sphericity]}",
    }
    grid = reduce(Grid.without, in_dims, bound.grid)
    return grid.dataset(arrays, {"term": terms}, attrs)


def _between_formula(formula: str, variables: Variables, factors: Sequence[str]) -> Formula:
    parsed = with_varying(parse(formula), variables, None)[0]
    if parsed.random or parsed.has_layers or parsed.terms[0]:
        raise DistGLMError(
            "The formula of rm_anova needs an intercept, and can have neither random effects nor predictors "
            "that differ by outcome."
        )
    if both := [name for name in factors if name in parsed.variables]:
        raise DistGLMError(
            f"Leave {listing(both)} out of the formula, which holds the between-subject terms only. "
            "The within-subject factors are crossed with all of them."
        )
    return parsed


def _labels(data: ModelData, name: str) -> pd.Categorical:
    variable = data.variables[name]
    if variable.dims != (data.dim,):
        raise DistGLMError(f"{name!r} must have one value for each {data.dim!r}, but is on {variable.dims}.")
    return pd.Categorical(_blanked(np.asarray(variable.values)))


def _blanked(values: np.ndarray) -> pd.Series:
    missing = is_missing(values)
    return pd.Series(values) if missing is None else pd.Series(values).mask(missing)


def _arrange(
    data: ModelData, subject: str | None, factors: Sequence[str]
) -> tuple[pd.Categorical, np.ndarray, dict[str, int]]:
    """Each row's subject; the row of each subject's cells, or -1; and the factors' numbers of levels."""
    columns = {name: _labels(data, name) for name in factors}
    if subject is None and factors:
        raise DistGLMError("Say which column identifies the subjects, with subject= (--subject).")
    named = subject or (data.dim if data.dim in data.variables else None)
    subjects = pd.Categorical(np.arange(data.table.n_obs)) if named is None else _labels(data, named)
    sizes = {name: len(column.categories) for name, column in columns.items()}
    _check_sizes(sizes)
    codes = np.array([subjects.codes, *(column.codes for column in columns.values())], np.int64)
    used = np.flatnonzero((codes >= 0).all(axis=0))
    slots = np.full((len(subjects.categories), math.prod(sizes.values())), -1)
    places = np.ravel_multi_index(tuple(codes[:, used]), (len(slots), *sizes.values()))
    if (twice := used[pd.Index(places).duplicated()]).size:
        cell = "".join(f", {name} {str(column[twice[0]])!r}" for name, column in columns.items())
        raise DistGLMError(
            f"Several rows have the {named} {str(subjects[twice[0]])!r}{cell}. Name every within-subject "
            "factor, or average each cell's rows first."
        )
    slots.flat[places] = used
    if not (slots >= 0).all(axis=1).any():
        raise DistGLMError(
            f"No subject has a row for all {slots.shape[1]} cells of {listing(factors)}. A factor that differs "
            "between subjects belongs in the formula."
        )
    return subjects, slots, sizes


def _check_sizes(sizes: Mapping[str, int]) -> None:
    if single := [name for name, size in sizes.items() if size < 2]:
        raise DistGLMError(f"The within-subject factor {listing(single)} needs at least two levels.")
    if (cells := math.prod(sizes.values())) > _MAX_CELLS:
        raise DistGLMError(f"The factors {listing(sizes)} make {cells} cells; the limit is {_MAX_CELLS}.")


def _subject_table(table: Table, subjects: pd.Categorical, kept: np.ndarray) -> Table:
    """The predictors, with one row for each subject that is kept."""
    columns = {}
    for name, values in table.read().items():
        codes = pd.Series(pd.factorize(_blanked(values))[0])
        groups = codes.groupby(subjects, observed=True)
        if (varies := codes.where(codes >= 0).groupby(subjects, observed=True).nunique() > 1).any():
            raise DistGLMError(
                f"{name!r} varies within the subject {str(varies.idxmax())!r}, so it is no between-subject "
                "predictor. Name it in within=, or fit a mixed model with (1 | subject)."
            )
        columns[name] = Source.of(values[groups.idxmax().to_numpy()[kept]])  # a row where it is known
    return Table(columns, int(kept.sum()))


def _refuse_uncentred(design: Design, table: Table) -> None:
    """Type III tests the other effects where the covariates are 0, which may be far from every subject."""
    columns = RowFilter(None).select(table.read())[0]
    for name, predictor in design.formula.predictors.items():
        if name not in design.levels:
            values = np.asarray(predictor.expression.evaluate(columns, design.states), float)
            values = values.reshape(-1, len(next(iter(columns.values()))))
            if (np.abs(values.mean(axis=1)) > 0.25 * values.std(axis=1)).any():
                raise DistGLMError(
                    f"The within-subject effects would be tested where {name} is 0, not at its mean. Write "
                    f"center({name}), or C({name}) if it is a factor, or use type=2."
                )


def _bundled(
    data: ModelData, dims: Sequence[str], mask: xr.DataArray | None
) -> tuple[Source, np.ndarray | None]:
    """The outcome with its within-subject dimensions inside its items, and the mask on the others."""
    source, own = data.outcome, [data.grid.dims.index(name) for name in dims]
    order = [*(k for k in range(len(source.axes)) if k - 1 not in own), *(k + 1 for k in own)]
    source = source.transposed(order)
    for _ in dims:
        source = Bundled.along(source, len(source.axes) - 1)
    inside = None if mask is None else np.asarray(data.grid.mask(mask).all(axis=tuple(own)))
    if inside is not None and not inside.any():
        raise DistGLMError(f"The mask leaves no outcome with all its cells along {listing(dims)}.")
    return source, inside
