"""The points at which marginal means are taken, as weights on the coefficients."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from distglm.errors import DistGLMError, listing, unknown
from distglm.kernels.sequential import without_rounding
from distglm.model.design import Design, Product
from distglm.model.formula import Predictor


@dataclass(frozen=True)
class ReferenceGrid:
    """`weights` has an axis for each of the `axes`, and then one for the coefficients."""

    axes: dict[str, list]
    weights: np.ndarray
    description: str

    @classmethod
    def of(
        cls, design: Design, names: Sequence[str], at: Mapping[str, Any] | None, compared: Sequence[str] = ()
    ) -> "ReferenceGrid":
        """Other factors are averaged equally, over their levels in `at` if it names them.

        If only differences along `compared` are wanted, the columns that cancel in them are left at 0.
        """
        if not isinstance(at, Mapping | None):
            raise DistGLMError(f"at must map variables to values, such as {{'age': 40}}; got {at!r}.")
        levels = {_key(design.formula.predictors[name]): list(each) for name, each in design.levels.items()}
        chosen = {
            (key := _find(name, design)): _values(key, each, levels) for name, each in (at or {}).items()
        }
        wanted = [_find(name, design) for name in names]
        if len(set(wanted)) < len(wanted):
            raise DistGLMError(f"A variable is named twice among {listing(names)}.")
        # Several values of a covariate are shown apart, since their average would mean little.
        wanted += [key for key, each in chosen.items() if key not in (*levels, *wanted) and len(each) > 1]
        values = {**levels, **chosen}
        if numeric := [key for key in wanted if key not in values]:
            raise DistGLMError(
                f"{numeric[0]!r} is not a factor. Give the values to use, as in at={{{numeric[0]!r}: [1, 2]}} "
                f"(--at {numeric[0]}=1,2), or fit it as C({numeric[0]})."
            )
        predictors, focal = design.formula.predictors, set(wanted[: len(compared)])
        changing = {
            name for name, each in predictors.items() if focal & {_key(each), *each.expression.variables}
        }
        products = [each for each in design.spans if not focal or changing & dict(each).keys()]
        numbers = [name for product in products for name, _ in product if name not in design.levels]
        covariates = dict.fromkeys(each for name in numbers for each in predictors[name].expression.variables)
        values |= {name: [_mean(name, design)] for name in covariates if name not in values}
        # A variable that several predictors use must take the same value in each.
        uses = [
            variable for each in design.formula.predictors.values() for variable in each.expression.variables
        ]
        shared = [key for key in values if uses.count(key) > 1 or key not in levels]
        crossed = {key: values[key] for key in dict.fromkeys([*wanted, *shared])}
        rows = _rows(design, products, crossed, values, set(wanted) | set(chosen))
        axes = {key: values[key] for key in wanted}
        weights = _average(rows.reshape(*map(len, axes.values()), -1, design.n_columns))
        rest = {key: each for key, each in values.items() if key not in axes}
        return cls(axes, weights, _describe(rest))


def _key(predictor: Predictor) -> str:
    """C(x, ...) answers to x."""
    return predictor.expression.name if predictor.expression.kind == "variable" else predictor.name


def _find(name: Any, design: Design) -> str:
    factors = {each: _key(design.formula.predictors[each]) for each in design.levels}
    used = [variable for each in design.formula.predictors.values() for variable in each.expression.variables]
    known = {variable: variable for variable in used} | factors
    if not isinstance(name, str) or name not in known:
        raise unknown("factor or covariate", name, dict.fromkeys(known.values()))
    return known[name]


def _values(key: str, given: Any, levels: Mapping[str, list]) -> list:
    values = np.ravel(np.asarray(given, object)).tolist()
    if key in levels:
        values = [_level(key, value, levels[key]) for value in values]
    else:
        values = [_number(value) for value in values]
    if not values or len(set(values)) < len(values):
        raise DistGLMError(f"at needs one or more different values for {key!r}; got {given!r}.")
    return values


def _number(value: Any) -> Any:
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


def matching_level(value: Any, levels: Sequence) -> Any:
    """The level with the same text, or else the only one that is the same number; or else the value itself."""
    matches = [level for level in levels if str(level) == str(value)] or [
        level for level in levels if _number(level) == _number(value)
    ]
    return matches[0] if len(matches) == 1 else value


def _level(key: str, value: Any, levels: list) -> Any:
    if (level := matching_level(value, levels)) not in levels:
        raise unknown(f"level of {key}", value, levels)
    return levels[levels.index(level)]


def _mean(name: str, design: Design) -> float:
    if name not in design.means:
        raise DistGLMError(f"The fit keeps no mean of {name!r}. Give its value, as in at={{{name!r}: ...}}.")
    return design.means[name]


def _rows(
    design: Design,
    products: Sequence[Product],
    crossed: Mapping[str, list],
    values: Mapping[str, list],
    asked: set[str],
) -> np.ndarray:
    """The design's rows at every combination of `crossed`, averaged over the other factors."""
    points = list(itertools.product(*crossed.values()))
    columns = {key: np.array(each) for key, each in zip(crossed, zip(*points, strict=True), strict=True)}

    def block(name: str, reduced: bool) -> np.ndarray:
        predictor = design.formula.predictors[name]
        key, variables = _key(predictor), set(predictor.expression.variables)
        if name not in design.levels:
            return np.atleast_2d(_evaluate(predictor, columns, design)).T
        coding, levels = design.coding(name, reduced), list(design.levels[name])
        if key in crossed:
            found = [point[list(crossed).index(key)] for point in points]
        elif key not in asked and variables <= asked & set(crossed):
            found = [_level(name, value, levels) for value in _evaluate(predictor, columns, design)]
        else:
            return _average(coding[[levels.index(level) for level in values[key]]])[None]
        return coding[[levels.index(level) for level in found]]

    rows = np.zeros((len(points), design.n_columns))
    for product in products:
        rows[:, design.spans[product]] = reduce(
            _row_products, (block(*part) for part in product), np.ones((len(points), 1))
        )
    return rows


def _evaluate(predictor: Predictor, columns: Mapping[str, np.ndarray], design: Design) -> np.ndarray:
    try:
        values = np.asarray(predictor.expression.evaluate(columns, design.states), float)
    except (TypeError, ValueError):
        raise DistGLMError(
            f"Can't compute {predictor.name} from the values in at; it needs numbers."
        ) from None
    if not np.isfinite(values).all():
        raise DistGLMError(f"{predictor.name} is infinite or undefined at the values for the marginal means.")
    return values


def _row_products(fast: np.ndarray, slow: np.ndarray) -> np.ndarray:
    return (slow[:, :, None] * fast[:, None, :]).reshape(len(fast), -1)


def _average(rows: np.ndarray) -> np.ndarray:
    """Over the last axis but one. A coding that sums to 0 must give exactly 0, or it may seem not estimable."""
    return without_rounding(np.ones(rows.shape[-2]), rows) / rows.shape[-2]


def _describe(rest: Mapping[str, list]) -> str:
    averaged = [key for key, each in rest.items() if len(each) > 1]
    held = [
        f"{key} = {each[0]:.6g}" if isinstance(each[0], float) else f"{key} = {each[0]}"
        for key, each in rest.items()
        if len(each) == 1
    ]
    return (f", averaged equally over {', '.join(averaged)}" if averaged else "") + (
        f", at {', '.join(held)}" if held else ""
    )
