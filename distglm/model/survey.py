"""Look through the predictors: count and check the rows, find the factors' levels, and learn the transforms."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from distglm.engine.design_rows import Columns, Table
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError, listing
from distglm.kernels.solution import Solution
from distglm.model.design import Design, not_finite
from distglm.model.expressions import Expression
from distglm.model.formula import Formula, Predictor
from distglm.model.row_filter import RowFilter
from distglm.model.transforms import LEARNED

MAX_COLUMNS = 5000
_MARKERS = ("", "nan", "n/a", "<na>")
_NUMBER = re.compile(r"\s*[-+<>]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?\s*%?\s*")


@dataclass(frozen=True)
class RowCounts:
    """How many rows there are, how many are used, and how many each variable rules out."""

    total: int
    used: int
    dropped_by: dict[str, int]
    log_weights: float = 0.0  # summed over the rows used


@dataclass(frozen=True)
class Findings:
    used: int
    dropped_by: Counter
    values: dict[str, Counter]
    totals: dict[str, float]
    log_weights: float

    def counts(self, table: Table) -> RowCounts:
        return RowCounts(table.n_obs, self.used, dict(self.dropped_by), self.log_weights)

    @property
    def means(self) -> dict[str, float]:
        return {name: total / self.used for name, total in self.totals.items()}


def is_text(table: Table, name: str) -> bool:
    return table.columns[name].data.dtype.kind in "OUT"


def learn_design(
    formula: Formula, table: Table, weights: str | None, declared: Mapping[str, list], thorough: bool
) -> tuple[Design, RowCounts | None]:
    """The design, and the row counts if they were taken: always if `thorough`, else only along with levels.

    `declared` gives the order of the levels of variables that are known to be factors.
    """
    factors = {name: each for name, each in formula.shared.items() if _is_factor(each, table, declared)}
    require_numbers(formula, table, weights)
    states: dict[str, Any] = {}
    for node in (node for each in formula.shared.values() for node in each.expression.learned):
        if node.text not in states:
            states[node.text] = _learn(node, table, weights, states)
    if not (thorough or factors or weights):
        return Design.of(formula, weights, {}, states), None
    findings = _survey(table, weights, factors, states)
    orders = {name: order for name, each in factors.items() if (order := declared_order(each, declared))}
    levels = {
        name: _levels(each, findings.values[name], orders.get(name, ())) for name, each in factors.items()
    }
    design = replace(Design.of(formula, weights, levels, states), means=findings.means, orders=orders)
    return check_size(design), findings.counts(table)


def require_numbers(formula: Formula, table: Table, weights: str | None) -> None:
    """Refuse text wherever the model calculates with a variable."""
    as_numbers = [name for each in formula.shared.values() for name in each.expression.used_as_numbers]
    for name in (*as_numbers, *([weights] if weights else [])):
        if is_text(table, name):
            _refuse_text(name, table.head(100_000)[name])


def check_size(design: Design) -> Design:
    if design.n_columns > MAX_COLUMNS:
        raise DistGLMError(f"The design has {design.n_columns} columns; the limit is {MAX_COLUMNS}.")
    return design


def count_rows(table: Table, weights: str | None) -> RowCounts:
    return _survey(table, weights, {}, {}).counts(table)


def rows_fitted(table: Table, weights: str | None, summaries: Summaries) -> RowCounts:
    """Without reading the table, if some outcome used every row."""
    complete = not weights and max(summaries.map("counting rows", _most_rows)) == table.n_obs
    return RowCounts(table.n_obs, table.n_obs, {}) if complete else count_rows(table, weights)


def _most_rows(solution: Solution) -> int:
    return int(solution["n"].max())


def declared_order(predictor: Predictor, declared: Mapping[str, list]) -> tuple:
    return (
        tuple(declared.get(predictor.expression.name, ())) if predictor.expression.kind == "variable" else ()
    )


def _is_factor(predictor: Predictor, table: Table, declared: Mapping[str, list]) -> bool:
    plain = predictor.expression.name if predictor.expression.kind == "variable" else None
    return predictor.coding is not None or (
        plain is not None and (plain in declared or is_text(table, plain))
    )


def look_through(
    table: Table, weights: str | None, factors: Mapping[str, Predictor], states: Mapping[str, Any]
) -> Findings:
    return table.scan("checking the predictors", partial(_look, RowFilter(weights), factors, states), _merge)


def _survey(
    table: Table, weights: str | None, factors: Mapping[str, Predictor], states: Mapping[str, Any]
) -> Findings:
    findings = look_through(table, weights, factors, states)
    if findings.used == 0:
        causes = ", ".join(f"{name!r} rules out {count}" for name, count in findings.dropped_by.most_common())
        raise DistGLMError(
            f"No rows are left of {table.n_obs} after dropping missing values and zero weights: {causes}."
        )
    return findings


def _look(
    rows: RowFilter,
    factors: Mapping[str, Predictor],
    states: Mapping[str, Any],
    columns: Columns,
    n_rows: int,
) -> Findings:
    dropped = Counter({name: int(flags.sum()) for name, flags in rows.dropped(columns).items()})
    used, keep = rows.select(columns)
    with np.errstate(invalid="ignore"):
        totals = {
            name: float(each.sum(dtype=float)) for name, each in used.items() if each.dtype.kind in "biuf"
        }
    for name, total in totals.items():
        if not np.isfinite(total):
            raise not_finite(name)
    log_weights = float(np.log(used[rows.weights], dtype=float).sum()) if rows.weights else 0.0
    values = {}
    for name, predictor in factors.items():
        codes, found = pd.factorize(predictor.expression.evaluate(used, states))
        if (codes < 0).any():
            raise not_finite(name)
        values[name] = Counter(dict(zip(found.tolist(), np.bincount(codes).tolist(), strict=True)))
    return _merge(
        [Findings(n_rows if keep is None else int(keep.sum()), dropped, values, totals, log_weights)]
    )


def _merge(parts: list[Findings]) -> Findings:
    values = {name: sum((part.values[name] for part in parts), Counter()) for name in parts[0].values}
    # The levels of a column of measurements would otherwise grow with the rows.
    values = {name: Counter(dict(counts.most_common(MAX_COLUMNS + 1))) for name, counts in values.items()}
    return Findings(
        sum(part.used for part in parts),
        sum((part.dropped_by for part in parts), Counter()),
        values,
        {name: sum(part.totals[name] for part in parts) for name in parts[0].totals},
        sum(part.log_weights for part in parts),
    )


def _levels(predictor: Predictor, counts: Counter, order: Sequence) -> tuple:
    name = predictor.name
    if not order and predictor.coding is None:
        _refuse_numbers_as_text(name, counts)
        refuse_accidental_levels(name, counts)
    if len(counts) < 2:
        raise DistGLMError(
            f"The factor {name} has only the level {listing(counts)} in the rows that are used. If this fit is to "
            "be merged with others, leave the factor out here, and give each fit's level to dg.merge."
        )
    return ordered_levels(predictor, counts, order)


def ordered_levels(predictor: Predictor, found: Collection, order: Sequence) -> tuple:
    """Those that the formula lists or the data declare come first, and the others are sorted."""
    if len(found) > MAX_COLUMNS:
        raise DistGLMError(
            f"The factor {predictor.name} has more than {MAX_COLUMNS} levels; it can only be absorbed (absorb=)."
        )
    if predictor.levels and (unlisted := set(found) - set(predictor.levels)):
        raise DistGLMError(f"{predictor.name} does not list the level {listing(sorted(unlisted, key=str))}.")
    known = [level for level in predictor.levels or order if level in found]
    return (*known, *sorted(set(found) - set(known), key=level_key))


def level_key(level: Any) -> tuple[bool, Any]:
    return isinstance(level, str), level


def looks_numeric(distinct: Collection) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(str(value))) for value in distinct) > len(distinct)


def _refuse_numbers_as_text(name: str, counts: Counter) -> None:
    """Text that is mostly numbers is a factor only if it looks like a few codes."""
    if not looks_numeric(counts):
        return
    numbers = [str(value) for value in counts if _NUMBER.fullmatch(str(value))]
    others = [value for value in counts if not _NUMBER.fullmatch(str(value))]
    whole = not others and all(value.strip().isdigit() for value in numbers)
    padded = any(len(value) > 1 and value[0] == "0" for value in numbers)
    if not (whole and (padded or len(counts) <= min(12, counts.total() / 2))):
        found = (
            f"holds the text {listing(others, 3)} among numbers"
            if others
            else f"holds numbers as text, such as {listing(numbers, 3)}"
        )
        raise DistGLMError(
            f"The column {name!r} {found}. Convert it to numbers, or write C({name}) if it is a factor."
        )


def refuse_accidental_levels(name: str, levels: Collection) -> None:
    stripped = Counter(str(level).strip() for level in levels)
    suspects = [
        level
        for level in levels
        if stripped[str(level).strip()] > 1 or str(level).strip().lower() in _MARKERS
    ]
    if suspects:
        raise DistGLMError(
            f"The column {name!r} has the levels {listing(suspects, 4)}, like stray spaces or missing values. "
            f"Clean them (dg.read_table does), or write C({name}) if they are meant."
        )


def _refuse_text(name: str, values: np.ndarray) -> None:
    found = [value for value in pd.unique(values) if not pd.isna(value)]
    examples = [value for value in found if not _NUMBER.fullmatch(str(value))] or found
    raise DistGLMError(
        f"The column {name!r} must hold numbers, but it holds labels such as {listing(examples, 3)}."
    )


def _learn(node: Expression, table: Table, weights: str | None, states: Mapping[str, Any]) -> Any:
    def reduce(summarise: Callable, merge: Callable) -> Any:
        summary = partial(_summarise_argument, RowFilter(weights), node, dict(states), summarise)
        return table.scan(f"learning {node.name}", summary, merge)

    try:
        return LEARNED[node.name](**dict(node.options)).learn(reduce)
    except ValueError as error:
        count_rows(table, weights)  # no rows at all is the better explanation
        raise DistGLMError(f"Can't compute {node.text}: {error}.") from None


def _summarise_argument(
    rows: RowFilter,
    node: Expression,
    states: Mapping[str, Any],
    summarise: Callable,
    columns: Columns,
    n_rows: int,
) -> Any:
    values = np.asarray(node.args[0].evaluate(rows.select(columns)[0], states), dtype=float)
    if not np.isfinite(values).all():
        raise not_finite(node.text)
    return summarise(values)
