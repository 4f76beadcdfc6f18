"""From what the user asks to test to weights on the coefficients."""

import ast
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from distglm.errors import DistGLMError, listing, unknown
from distglm.kernels.basis import Basis
from distglm.model.design import Design
from distglm.model.expressions import dotted_name, syntax_tree
from distglm.model.terms import estimable_type_three, type_three


@dataclass(frozen=True)
class Hypothesis:
    """weights @ coefficients = target, with independent, estimable rows."""

    text: str
    kind: str  # coefficient, term, expression or matrix
    weights: np.ndarray
    target: np.ndarray
    joint: bool  # whether it is tested by F


def resolve(h: Any, design: Design, basis: Basis) -> Hypothesis:
    if isinstance(h, list | tuple) and h and all(isinstance(each, str) for each in h):
        parts = [resolve(each, design, basis) for each in h]
        weights, target = (
            np.vstack([part.weights for part in parts]),
            np.concatenate([part.target for part in parts]),
        )
        return _checked(", ".join(h), "expression", weights, target, design, basis)
    if not isinstance(h, str):
        weights = _matrix(h, design)
        return _checked(
            _spelled(weights, design.names), "matrix", weights, np.zeros(len(weights)), design, basis
        )
    name, forced = h.strip(), None
    if name not in design.names and (match := re.fullmatch(r"(term|coef)\((.*)\)", name)):
        forced, name = match[1], match[2].strip()
    term, coefficient = find_term(name, design), _find(name, design.names)
    if forced == "term" and term is None:
        raise unknown("term", name, design.term_names)
    if term is not None and forced != "coef" and (design.formula.terms[term] or forced):
        weights = type_three(design, term)
        if coefficient is None or forced:
            part = estimable_type_three(design, basis, term)
            return _checked(h, "term", part if len(part) else weights, None, design, basis)
        if np.flatnonzero(weights.any(axis=0)).tolist() != [coefficient]:
            raise DistGLMError(
                f"{name!r} is both a term and a coefficient, and they differ here. Write 'term({name})' for its effect "
                f"averaged over the factors it interacts with, or 'coef({name})' for that at their reference levels."
            )
    if coefficient is not None:
        return _checked(h, "coefficient", np.eye(1, design.n_columns, coefficient), None, design, basis)
    rows = _Expressions(name, design).rows()
    return _checked(h, "expression", rows[:, :-1], 0.0 - rows[:, -1], design, basis)


def _find(name: str, names: list[str]) -> int | None:
    """An exact match, or else one but for spaces, quotes and the spelling of powers."""

    def plain(text: str) -> str:
        return re.sub(r"[\s`]", "", text).replace("^", "**").replace('"', "'")

    if name in names:
        return names.index(name)
    matches = [k for k, other in enumerate(names) if plain(other) == plain(name)]
    return matches[0] if len(matches) == 1 else None


def find_term(name: str, design: Design) -> int | None:
    """Factors may come in any order, and C(x, ...) also answers to x."""
    if (exact := _find(name, design.term_names)) is not None:
        return exact
    if name in design.names:
        return None
    predictors = design.formula.predictors
    aliases = {
        each.expression.name: key
        for key, each in predictors.items()
        if each.coding and each.expression.kind == "variable"
    }
    aliases |= {key: key for key in predictors}
    found = [_find(part, list(aliases)) for part in name.split(":")]
    wanted = sorted(list(aliases.values())[k] for k in found if k is not None)
    return next(
        (
            k
            for k, term in enumerate(design.formula.terms)
            if len(wanted) == len(found) and sorted(term) == wanted
        ),
        None,
    )


def _matrix(h: Any, design: Design) -> np.ndarray:
    """A vector or matrix; if it has labels, they name the coefficients."""
    if hasattr(h, "dims") and "term" in getattr(h, "coords", ()):
        h = h.transpose(..., "term").to_pandas()
    try:
        if hasattr(h, "keys") and any(isinstance(key, str) for key in h.keys()):  # noqa: SIM118  pandas iterates values
            if strangers := [key for key in h.keys() if key not in design.names]:  # noqa: SIM118
                raise unknown("coefficient", strangers[0], design.names)
            h = np.column_stack(
                np.broadcast_arrays(*(np.atleast_1d(h.get(name, 0.0)) for name in design.names))
            )
        weights = np.atleast_2d(np.asarray(h, dtype=float))
    except (TypeError, ValueError):
        raise DistGLMError(
            f"A hypothesis must be a name, an expression, a vector or a matrix; got {h!r}."
        ) from None
    if weights.ndim != 2 or weights.shape[1] != design.n_columns:
        raise DistGLMError(
            f"A contrast needs {design.n_columns} weights, for {listing(design.names)}; got the shape {np.shape(h)}."
        )
    return weights


def _spelled(weights: np.ndarray, names: list[str]) -> str:
    rows = [
        " + ".join(name if w == 1 else f"{w:g}*{name}" for w, name in zip(row, names, strict=True) if w)
        for row in weights
    ]
    return ", ".join(row.replace("+ -", "- ").replace("- 1*", "- ") or "0" for row in rows)


def _checked(
    text: str, kind: str, weights: np.ndarray, target: np.ndarray | None, design: Design, basis: Basis
) -> Hypothesis:
    target = np.zeros(len(weights)) if target is None else target
    if not (np.isfinite(weights).all() and np.isfinite(target).all()):
        raise DistGLMError(f"The contrast {text!r} has weights that are not finite.")
    if not weights.any():
        raise DistGLMError(f"The contrast {text!r} has only zero weights, so it tests nothing.")
    if not basis.estimable(weights).all():
        tied = [design.names[k] for k in np.flatnonzero(basis.null.any(axis=0))]
        raise DistGLMError(
            f"{text!r} is not estimable: the design has rank {basis.rank} with {design.n_columns} columns, "
            f"and can't separate {listing(tied)}."
        )
    rows = independent_rows(weights)
    if len(rows) < len(weights) and len(independent_rows(np.column_stack([weights, target]))) > len(rows):
        raise DistGLMError(f"The parts of {text!r} contradict each other.")
    return Hypothesis(text, kind, weights[rows], target[rows], joint=len(weights) > 1)


def independent_rows(weights: np.ndarray) -> np.ndarray:
    """Rows that span the same hypothesis."""
    if len(weights) == 1:
        return np.arange(1)
    scaled = weights / np.where(weights.any(axis=0), np.abs(weights).max(axis=0), 1)
    scaled /= np.where(scaled.any(axis=1), np.linalg.norm(scaled, axis=1), 1)[:, None]
    triangle, order = scipy.linalg.qr(scaled.T, mode="r", pivoting=True)
    return np.sort(order[: np.count_nonzero(np.abs(np.diag(triangle)) > 1e-10)])


class _Expressions:
    """Linear expressions in the coefficients, such as "a - 2*b = 1, c". Each becomes weights and a constant."""

    def __init__(self, text: str, design: Design) -> None:
        self.text, self.design = text, design

    def rows(self) -> np.ndarray:
        names = sorted(self.design.names, key=len, reverse=True)
        known = "|".join(rf"(?<![\w.]){re.escape(name)}(?![\w.(\[:])" for name in names)
        pattern = rf"(`[^`]*`)|({known})|([\w.]+(?:\([^()]*\))?\[[^\]]*\])|(==?)"
        source = re.sub(pattern, lambda m: m[1] or ("==" if m[4] else f"`{m[2] or m[3]}`"), self.text)
        if re.fullmatch(r"[^`=,+*/-]*", source) or re.search(r"[\w`)]:", re.sub(r"`[^`]*`", "x", source)):
            raise self._unknown(self.text)
        tree = syntax_tree(source)
        return np.array(
            [self._equation(node) for node in (tree.elts if isinstance(tree, ast.Tuple) else [tree])]
        )

    def _unknown(self, name: str) -> DistGLMError:
        return unknown(
            "term or coefficient", name, dict.fromkeys([*self.design.term_names, *self.design.names])
        )

    def _equation(self, node: ast.expr) -> np.ndarray:
        if isinstance(node, ast.Compare) and [type(op) for op in node.ops] == [ast.Eq]:
            return self._linear(node.left) - self._linear(node.comparators[0])
        return self._linear(node)

    def _linear(self, node: ast.expr) -> np.ndarray:
        size = self.design.n_columns + 1
        match node:
            case ast.Constant(int() | float() as value):
                return np.eye(1, size, size - 1)[0] * value
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return self._coefficient(name)
            case ast.Name() | ast.Attribute() | ast.Call():
                return self._coefficient(
                    dotted_name(node) or re.sub(r"Q\('(.*?)'\)", r"\1", ast.unparse(node))
                )
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
                return self._linear(operand) * (-1 if isinstance(op, ast.USub) else 1)
            case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
                return self._linear(left) + self._linear(right) * (-1 if isinstance(op, ast.Sub) else 1)
            case ast.BinOp(left, ast.Mult() | ast.Div() as op, right):
                a, b = self._linear(left), self._linear(right)
                if not b[:-1].any() and (b[-1] or isinstance(op, ast.Mult)):
                    return a * b[-1] if isinstance(op, ast.Mult) else a / b[-1]
                if not a[:-1].any() and isinstance(op, ast.Mult):
                    return a[-1] * b
        raise DistGLMError(
            f"{self.text!r} is not a linear equation in the coefficients, such as 'a - 2*b = 1'."
        )

    def _coefficient(self, name: str) -> np.ndarray:
        if (position := _find(name, self.design.names)) is None:
            raise unknown("coefficient", name, self.design.names)
        return np.eye(1, self.design.n_columns + 1, position)[0]
