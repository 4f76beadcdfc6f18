"""`dg.rank_test`: Wilcoxon signed-rank, Mann-Whitney, Kruskal-Wallis and Spearman at every outcome."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm import settings
from distglm.engine.outcome_maps import map_panels
from distglm.errors import DistGLMError, listing, unknown
from distglm.kernels import rank_nulls, rank_tests
from distglm.model.expressions import Expression
from distglm.model.fitting import Model
from distglm.model.formula import parse
from distglm.model.inference import ALTERNATIVES
from distglm.model.row_filter import RowFilter
from distglm.model.variables import Data

_BYTES_PER_ROW = 16  # of the block size: sorting holds a few copies of a whole column
_DIFFERENCE_TOLERANCE = 1e-12  # 0.3 - 0.1 and 0.4 - 0.2 differ in their last bits


@dataclass(frozen=True)
class _Test:
    """`used` marks the rows that take part (None: all), and `args` follow the kernel's options."""

    name: str
    symbol: str
    hypothesis: str
    description: str
    kernel: Callable[..., dict[str, np.ndarray]]
    used: np.ndarray | None = None
    args: tuple = ()


def rank_test(
    formula: str,
    data: Data,
    *,
    dim: str | None = None,
    mask: str | xr.DataArray | None = None,
    levels: Sequence | None = None,
    alternative: str = "two-sided",
    exact: bool = True,
    continuity: bool = True,
    errors: str | None = None,
) -> xr.Dataset:
    """Test every outcome by its ranks. The right-hand side of the formula chooses the test.

    Parameters
    ----------
    formula
        ``"y ~ 1"`` or ``"I(after - before) ~ 1"`` for Wilcoxon's signed-rank test; ``"y ~ group"`` for
        Mann-Whitney's (two levels) or Kruskal-Wallis' (more); ``"y ~ x"``, with numbers, for Spearman's.
    data, dim, mask, errors
        As for `fit`. NaN in an outcome drops that observation for that outcome alone.
    levels
        The groups to compare, in this order. By default, all.
    alternative
        ``"two-sided"``, ``"greater"`` or ``"less"``: the values against 0, the second group against the
        first, or the correlation against 0.
    exact
        Use the exact distribution for outcomes without ties or zeros and with fewer than 50 observations
        in each sample (Spearman: up to 13). Others, and Kruskal-Wallis, always get the approximation.
    continuity
        Correct the normal approximations of the signed-rank and Mann-Whitney tests for continuity.

    Returns
    -------
    ``effect stat p mlog10p z n exact status``; Kruskal-Wallis has `df` in place of `exact`. `stat` is V, the
    first group's U, H or rho. `effect` is the rank-biserial correlation, epsilon squared or rho.

    Examples
    --------
    >>> float(rank_test("y ~ 1", pd.DataFrame({"y": [1.0, 2, 3, 4, 5]}), alternative="greater").p.round(5))
    0.03125
    """
    if alternative not in ALTERNATIVES:
        raise unknown("alternative", alternative, ALTERNATIVES)
    if errors not in (None, "independent") or parse(formula).random:
        raise DistGLMError(
            "A rank test takes its rows as independent: it has no random effects or error model."
        )
    model = Model(formula, data, dim=dim, mask=mask, errors=errors, absorb=False)
    if (n_obs := model.data.table.n_obs) > (most := settings.block_bytes() // _BYTES_PER_ROW):
        raise DistGLMError(
            f"A rank test sorts whole columns, and {n_obs} rows are more than the {most} that a task may hold. "
            "Raise the Dask setting distglm.block-size."
        )
    test = _choose(model, levels)
    if test.kernel is rank_tests.kruskal_wallis and alternative != "two-sided":
        raise DistGLMError(
            "The Kruskal-Wallis test has no direction; alternative must be 'two-sided'. Or choose two levels."
        )
    subtracted = all(map(_is_difference, model.design.formula.outcomes.values()))
    options = rank_tests.Options(
        test.used, alternative, bool(exact), bool(continuity), _DIFFERENCE_TOLERANCE * subtracted
    )
    arrays = map_panels("ranking", model.data.outcome, model.problem.mask, test.kernel, options, *test.args)
    attrs = {
        "test": test.name,
        "hypothesis": test.hypothesis,
        "alternative": alternative,
        "formula": formula,
        "methods": f"{test.description} {_how(test, options)}",
    }
    result = model.data.grid.dataset(arrays, attrs=attrs)
    result["stat"].attrs["symbol"] = test.symbol
    return result


def _is_difference(expression: Expression) -> bool:
    return any(node.name is ast.Sub for node in expression.walk())


def _choose(model: Model, levels: Sequence | None) -> _Test:
    design, table = model.design, model.data.table
    if design.formula.varying:
        raise DistGLMError("A rank test can't have a predictor that differs by outcome.")
    terms = [term for term in design.formula.terms if term]
    if len(terms) > 1 or any(len(term) > 1 for term in terms):
        raise DistGLMError(
            f"A rank test takes one predictor at most, but {design.formula.text!r} has "
            f"{listing(design.formula.predictors)}. To adjust for covariates, use fit(...).permute(...)."
        )
    name = terms[0][0] if terms else None
    if levels is not None and name not in design.levels:
        raise DistGLMError("levels needs a factor as the predictor. For numeric codes, write C(x).")
    if name is None:
        description = (
            "Each outcome was compared with zero by the Wilcoxon signed-rank test, without its zeros."
        )
        return _Test("Wilcoxon signed-rank", "V", "location", description, rank_tests.signed_rank)
    columns, used = RowFilter(None).select(table.read())
    values = design.formula.predictors[name].expression.evaluate(columns, design.states)
    if name in design.levels:
        return _of_groups(name, values, _chosen(design.levels[name], levels), used)
    if values.dtype.kind == "b" and values.any() and not values.all():
        return _of_groups(name, values, [False, True], used)
    if values.ndim > 1:
        raise DistGLMError(f"A rank test needs a predictor with one column, which {name} is not.")
    ranked = rank_tests.Ranked.of(np.array([values], float))
    if ranked.runs[0] < 2:
        raise DistGLMError(f"The predictor {name} is constant in the rows that are used.")
    description = f"Each outcome was related to {name} by Spearman's rank correlation."
    return _Test("Spearman", "rho", name, description, rank_tests.spearman, used, (ranked,))


def _chosen(present: Sequence, levels: Any) -> list:
    """Levels may be given as text, as on the command line."""
    if levels is None:
        return list(present)
    by_text = {str(level): level for level in present}
    chosen = []
    for level in [levels] if np.ndim(levels) == 0 else levels:
        if level not in present and str(level) not in by_text:
            raise unknown("level", level, present)
        chosen.append(level if level in present else by_text[str(level)])
    if len(set(chosen)) < max(len(chosen), 2):
        raise DistGLMError(f"levels must name two or more different levels; got {listing(chosen)}.")
    return chosen


def _of_groups(name: str, values: np.ndarray, levels: list, used: np.ndarray | None) -> _Test:
    codes = pd.Index(levels, dtype=object).get_indexer(pd.Index(values, dtype=object))
    if (codes < 0).any():
        used = np.ones(codes.size, bool) if used is None else used.copy()
        used[np.flatnonzero(used)[codes < 0]] = False
        codes = codes[codes >= 0]
    groups = np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))
    if len(levels) > 2:
        description = (
            f"Each outcome was compared among {len(levels)} levels of {name} by the Kruskal-Wallis test."
        )
        return _Test("Kruskal-Wallis", "H", name, description, rank_tests.kruskal_wallis, used, groups)
    first, second = levels
    description = (
        f"Each outcome was compared between levels {second} and {first} of {name} by the Mann-Whitney test."
    )
    hypothesis = f"{name}[{second}] - {name}[{first}]"
    return _Test("Mann-Whitney", "U", hypothesis, description, rank_tests.mann_whitney, used, groups)


def _how(test: _Test, options: rank_tests.Options) -> str:
    if test.kernel is rank_tests.kruskal_wallis:
        return "P-values came from the chi-square approximation, corrected for ties."
    if test.kernel is rank_tests.spearman:
        small, approximation = (
            f"at most {rank_nulls.MAX_SPEARMAN} observations and no ties",
            "t approximation",
        )
    else:
        small = f"at most {rank_nulls.MAX_WILCOXON} observations" + (
            " and no ties or zeros" if test.kernel is rank_tests.signed_rank else " in each group and no ties"
        )
        approximation = "normal approximation, corrected for ties" + " and continuity" * options.continuity
    sides = "Two-sided" if options.alternative == "two-sided" else f"One-sided ({options.alternative})"
    exact = f"were exact for outcomes with {small}, and otherwise " * options.exact
    return f"{sides} p-values {exact}came from the {approximation}."
