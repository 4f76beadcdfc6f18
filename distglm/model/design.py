"""A formula with everything learned from the data: it builds any rows of the design, and can be stored."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, reduce
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.parser.types import Factor, Term
from formulaic.transforms.contrasts import TreatmentContrasts

from distglm.engine.design_rows import Columns
from distglm.errors import DistGLMError, listing
from distglm.model.formula import Formula, parse
from distglm.model.row_filter import RowFilter
from distglm.model.transforms import LEARNED

Product = tuple[tuple[str, bool], ...]
"""Predictors whose columns are multiplied, each with whether it is coded by contrasts (not indicators)."""


@dataclass(frozen=True)
class Design:
    """The columns of a model.

    Attributes
    ----------
    levels
        Of each predictor that is a factor, the reference first.
    states
        What each learning transform learned, by its text.
    products
        For each term, the groups of columns that it adds to the earlier terms.
    means
        Of the numeric variables over the rows used. A long table without factors is not surveyed for them.
    orders
        The order that the data declared for a factor's levels, used or not. It places levels that come later.
    """

    formula: Formula
    weights: str | None
    levels: Mapping[str, tuple]
    states: Mapping[str, Any]
    products: tuple[tuple[Product, ...], ...]
    means: Mapping[str, float] = field(default_factory=dict)
    orders: Mapping[str, tuple] = field(default_factory=dict)

    @classmethod
    def of(
        cls, formula: Formula, weights: str | None, levels: Mapping[str, tuple], states: Mapping[str, Any]
    ) -> "Design":
        if formula.absorbed:  # it spans the constant, so factors are coded as if beside an intercept
            return cls(
                formula, weights, levels, states, _products(((), *formula.terms), frozenset(levels))[1:]
            )
        return cls(formula, weights, levels, states, _products(formula.terms, frozenset(levels)))

    def to_json(self) -> dict[str, Any]:
        return {
            "formula": self.formula.text,
            "variables": self.formula.variables,
            "varying": self.formula.varying,
            "varying_weights": self.formula.varying_weights,
            "absorbed": self.formula.absorbed,
            "weights": self.weights,
            "levels": self.levels,
            "states": self.states,
            "products": self.products,
            "means": self.means,
            "orders": self.orders,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Design":
        levels, orders = (
            {name: tuple(each) for name, each in record[key].items()} for key in ("levels", "orders")
        )
        products = tuple(tuple(tuple(map(tuple, product)) for product in term) for term in record["products"])
        formula = parse(record["formula"], record["variables"])
        formula = replace(
            formula, varying=tuple(record["varying"]), varying_weights=record["varying_weights"]
        )
        formula = formula.absorbing(record["absorbed"]) if record["absorbed"] else formula
        return cls(formula, record["weights"], levels, record["states"], products, record["means"], orders)

    @property
    def any_weights(self) -> str | None:
        """The weights, whether or not they differ by outcome."""
        return self.weights or self.formula.varying_weights

    @cached_property
    def term_names(self) -> list[str]:
        return [":".join(term) or "Intercept" for term in self.formula.terms]

    @cached_property
    def spans(self) -> dict[Product, slice]:
        """The columns of each product."""
        products = [product for term in self.products for product in term]
        sizes = [int(np.prod([len(self.labels(*part)) for part in product])) for product in products]
        ends = itertools.accumulate(sizes)
        return {
            product: slice(end - size, end) for product, size, end in zip(products, sizes, ends, strict=True)
        }

    def columns_of(self, term: int) -> list[int]:
        return [k for product in self.products[term] for k in range(self.n_columns)[self.spans[product]]]

    @property
    def n_columns(self) -> int:
        return list(self.spans.values())[-1].stop

    @cached_property
    def names(self) -> list[str]:
        """Of the coefficients. Within a product, the first predictor varies fastest."""
        return [
            ":".join(reversed(labels)) or "Intercept"
            for product in self.spans
            for labels in itertools.product(*(self.labels(*part) for part in reversed(product)))
        ]

    @cached_property
    def constant(self) -> np.ndarray:
        """Marks columns that add up to 1: the intercept, or else a full set of indicators."""
        marks = np.zeros(self.n_columns)
        for product, columns in self.spans.items():
            if not self.formula.absorbed and all(
                name in self.levels and not reduced for name, reduced in product
            ):
                marks[columns] = 1
                break
        return marks

    @cached_property
    def layers(self) -> np.ndarray:
        """For each column, the varying predictor that multiplies it, counted from 1; else 0."""
        marks, varying = np.zeros(self.n_columns, np.intp), self.formula.varying
        for product, columns in self.spans.items():
            marks[columns] = sum(varying.index(name) + 1 for name, _ in product if name in varying)
        return marks

    def coding(self, name: str, reduced: bool) -> np.ndarray:
        """The (n_levels, n_columns) matrix that codes a factor."""
        return self._contrast_matrices[name] if reduced else np.eye(len(self.levels[name]))

    @cached_property
    def _contrast_matrices(self) -> dict[str, np.ndarray]:
        return {
            name: np.asarray(self._scheme(name).get_coding_matrix(list(levels)), float)
            for name, levels in self.levels.items()
        }

    def reference_level(self, name: str) -> int:
        """The position of the level that contrasts code as all zeros, else 0."""
        return int(np.argmin(self._contrast_matrices[name].any(axis=1)))

    def _scheme(self, name: str) -> Any:
        return self.formula.predictors[name].coding or TreatmentContrasts()

    def labels(self, name: str, reduced: bool) -> list[str]:
        expression = self.formula.predictors[name].expression
        if name in self.levels:
            levels, scheme = list(self.levels[name]), self._scheme(name)
            try:
                fields = scheme.get_coding_column_names(levels, reduced_rank=reduced)
            except ValueError as error:
                raise DistGLMError(f"Can't code {name}: {error}") from None
            return [
                scheme.get_factor_format(levels, reduced).format(name=name, field=label) for label in fields
            ]
        if expression.kind == "learned" and LEARNED[expression.name].several_columns:
            transform = LEARNED[expression.name](**dict(expression.options))
            return [f"{name}[{label}]" for label in transform.labels(self.states[expression.text])]
        return [name]

    def build(self, columns: Columns, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """X' (n_columns, n_rows) and the root of each row's weight; both are 0 in rows that are not used."""
        if self.weights is None and self._plain_variables == set(columns):
            with suppress(DistGLMError):  # most blocks are complete, and a gap shows in the product
                return self.matrix(columns, n_rows), np.ones(n_rows)
        used, keep = RowFilter(self.weights).select(columns)
        x = self.matrix(used, n_rows if keep is None else int(keep.sum()))
        scale = np.ones(x.shape[1]) if self.weights is None else np.sqrt(used[self.weights], dtype=float)
        if keep is None:
            return x, scale
        all_x, all_scale = np.zeros((len(x), n_rows)), np.zeros(n_rows)
        all_x[:, keep], all_scale[keep] = x, scale
        return all_x, all_scale

    def build_shared(self, columns: Columns, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """As `build`, with 0 in the columns that a varying predictor multiplies."""
        x, scale = self.build(columns, n_rows)
        x[self.layers > 0] = 0.0
        return x, scale

    @cached_property
    def _plain_variables(self) -> set[str] | None:
        """The variables, if every predictor is a plain number, so that its gaps reach the design."""
        plain = all(each.expression.kind == "variable" for each in self.formula.shared.values())
        return set(self.formula.variables) if plain and not self.levels else None

    def matrix(self, columns: Columns, n_rows: int) -> np.ndarray:
        """X' for rows in which nothing is missing."""
        values = {
            name: each.expression.evaluate(columns, self.states) for name, each in self.formula.shared.items()
        }
        return self.matrix_of(values | dict.fromkeys(self.formula.varying, np.ones(n_rows)), n_rows)

    def matrix_of(self, values: Mapping[str, np.ndarray], n_rows: int) -> np.ndarray:
        """X' from each predictor's values."""
        codes = {name: self._codes(name, values[name]) for name in self.levels}
        x = np.empty((self.n_columns, n_rows))
        with np.errstate(all="ignore"):
            for product, span in self.spans.items():
                blocks = [
                    self.coding(name, reduced).T.take(codes[name], axis=1) if name in codes else values[name]
                    for name, reduced in product
                ]
                x[span] = reduce(_interact, blocks) if blocks else 1.0
            finite = np.isfinite(x @ np.ones(n_rows))
        if not finite.all():
            culprits = [name for name in values if name not in codes and not np.isfinite(values[name]).all()]
            raise not_finite(culprits[0] if culprits else self.names[np.argmin(finite)])
        return x

    def _codes(self, name: str, values: np.ndarray) -> np.ndarray:
        codes, found = pd.factorize(values)
        number = {level: k for k, level in enumerate(self.levels[name])}
        if unseen := [level for level in found.tolist() if level not in number]:
            raise DistGLMError(
                f"{name} has the value {listing(unseen)}, which is not among its levels {listing(number)}."
            )
        return np.array([number[level] for level in found.tolist()], np.intp)[codes]


def not_finite(name: str) -> DistGLMError:
    return DistGLMError(
        f"The predictor {name} is infinite or undefined in some rows. Set them to NaN to drop them."
    )


def _interact(fast: np.ndarray, slow: np.ndarray) -> np.ndarray:
    fast, slow = np.atleast_2d(fast).astype(float, copy=False), np.atleast_2d(slow)
    return (slow[:, None] * fast).reshape(len(slow) * len(fast), -1 if fast.size else 0)


@lru_cache(maxsize=64)
def _products(terms: tuple[tuple[str, ...], ...], factors: frozenset[str]) -> tuple[tuple[Product, ...], ...]:
    """Ask formulaic, on stand-in data, where it would use contrasts and where indicators."""
    names = dict.fromkeys(name for term in terms for name in term)
    if not factors:
        return tuple((tuple((name, False) for name in term),) for term in terms)
    stand_in = pd.DataFrame(
        {name: pd.Categorical(["a", "b"]) if name in factors else [0.0, 1.0] for name in names}
    )
    plain = [
        Term([Factor(name, eval_method="lookup") for name in term] or [Factor("1", eval_method="literal")])
        for term in terms
    ]
    structure = (
        formulaic.SimpleFormula(plain, _ordering="none")
        .get_model_matrix(stand_in, output="numpy")
        .model_spec.structure
    )
    return tuple(
        tuple(
            tuple((part.factor.expr, part.reduced) for part in product.factors)
            for product in term.scoped_terms
        )
        for term in structure or ()
    )
