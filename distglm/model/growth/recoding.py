"""The matrix that turns one design's columns into another's, on the rows that the first describes.

Both designs are built for made-up rows that cover every cell, and one is solved for the other. That serves any
coding, interaction and change of centre alike, and shows where no such matrix exists.
"""

import ast
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distglm.errors import DistGLMError, listing
from distglm.model.design import Design
from distglm.model.expressions import Expression

_SMOOTH = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub, ast.UAdd, "I")
_TOLERANCE = 1e-10
_EPSILON = float(np.finfo(float).eps)


def recoding(own: Design, joint: Design, constants: Mapping[str, Any]) -> np.ndarray:
    """M with X_joint = X_own @ M. `constants` holds the variables that have one value in all of `own`'s rows."""
    same = (own.formula.terms, own.levels, own.states) == (joint.formula.terms, joint.levels, joint.states)
    if same and not constants:
        return np.eye(own.n_columns)
    probes = _Probes(own, joint, constants)
    mix = _solve(*probes.draw())
    x, wanted = probes.draw()
    misfit = np.linalg.norm(mix.T @ x - wanted, axis=1)
    scale = np.linalg.norm(np.abs(mix.T) @ np.abs(x), axis=1)
    if (failed := np.flatnonzero(~(misfit <= _TOLERANCE * scale))).size:
        raise _no_recoding(own, [joint.names[k] for k in failed])
    return mix


def _no_recoding(own: Design, names: list[str]) -> DistGLMError:
    return DistGLMError(
        f"The column {listing(names, 3)} can't be had from the columns of {own.formula.text!r} as they were "
        "fitted. Each fit needs every term, but for variables that are constant in it. If the fits differ in "
        "their centres, write one centre into the formula, as in I(age - 50), and fit again."
    )


def _solve(x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Exact wherever the answer is a whole number, so that no column takes on the errors of a larger one."""
    mix, known = np.zeros((len(x), len(wanted))), {column.tobytes(): k for k, column in enumerate(x + 0.0)}
    rest = []
    for k, column in enumerate(wanted + 0.0):
        if column.tobytes() in known:
            mix[known[column.tobytes()], k] = 1.0
        elif column.any():
            rest.append(k)
    if rest:
        lengths, sizes = np.linalg.norm(x, axis=1)[:, None], np.linalg.norm(wanted[rest], axis=1)
        found, _, rank, singular = np.linalg.lstsq((x / lengths).T, wanted[rest].T / sizes, rcond=1e-12)
        noise = 64 * _EPSILON * singular[0] / singular[rank - 1] * sizes / lengths
        found *= sizes / lengths
        mix[:, rest] = np.where(np.abs(found - found.round()) <= noise, found.round(), found)
    return mix


class _Probes:
    """Made-up rows. Whatever both designs compute alike is drawn as if it were a variable."""

    def __init__(self, own: Design, joint: Design, constants: Mapping[str, Any]) -> None:
        self.own, self.joint, self.constants = own, joint, constants
        self.rng, self.n_rows = np.random.default_rng(0), 0
        self.drawn: dict[Expression, np.ndarray] = {}
        self.levels = {own.formula.predictors[name].expression: each for name, each in own.levels.items()}
        self.moved = {
            node.args[0]: node
            for each in own.formula.predictors.values()
            for node in each.expression.walk()
            if self._differs(node)
        }

    def _differs(self, node: Expression) -> bool:
        return node.kind == "learned" and self.own.states.get(node.text) != self.joint.states.get(node.text)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        """X' of both designs, for new rows."""
        own, cells = self.own, list[dict[Expression, int]]()
        for product in own.spans:
            factors = [own.formula.predictors[name].expression for name, _ in product if name in own.levels]
            width = math.prod(len(own.labels(*part)) for part in product if part[0] not in own.levels)
            for cell in itertools.product(*(range(len(self.levels[each])) for each in factors)):
                cells += [dict(zip(factors, cell, strict=True))] * (3 if width == 1 else 12 * width)
        cells += [{}] * 64
        self.n_rows, self.drawn = len(cells), {}
        for expression, levels in self.levels.items():
            anywhere = self.rng.integers(len(levels), size=self.n_rows)
            codes = [cell.get(expression, code) for cell, code in zip(cells, anywhere, strict=True)]
            self.drawn[expression] = np.array(levels, object)[codes]
        return self._matrix(own), self._matrix(self.joint)

    def _matrix(self, design: Design) -> np.ndarray:
        values = {}
        for name, predictor in design.formula.predictors.items():
            expression, is_factor = predictor.expression, name in design.levels
            if set(expression.variables) <= set(self.constants):
                columns = {key: np.full(self.n_rows, value) for key, value in self.constants.items()}
                values[name] = expression.evaluate(columns, design.states)
            elif is_factor != (expression in self.levels) or (is_factor and self._moves(expression)):
                raise _no_recoding(self.own, [name])
            elif is_factor:
                values[name] = self.drawn[expression]
            else:
                drawn = self._drawn_below(expression, name, len(design.labels(name, False)))
                values[name] = drawn.evaluate({}, design.states)
        return design.matrix_of(values, self.n_rows)

    def _moves(self, expression: Expression) -> bool:
        return any(map(self._differs, expression.walk()))

    def _drawn_below(self, node: Expression, name: str, width: int = 1) -> Expression:
        """With drawn values in the place of the parts that don't depend on the design."""
        if not node.variables:
            return node
        if not self._moves(node):
            if node not in self.drawn:
                self.drawn[node] = (
                    self._numbers(node) if width == 1 else self.rng.standard_normal((width, self.n_rows))
                )
            return Expression("constant", self.drawn[node])
        if node.kind != "learned" and node.name not in _SMOOTH:  # a step could fall between the draws
            raise _no_recoding(self.own, [name])
        return replace(node, args=tuple(self._drawn_below(arg, name) for arg in node.args))

    def _numbers(self, node: Expression) -> np.ndarray:
        """Around where the data lie, if a transform that differs will be applied to them."""
        normal = self.rng.standard_normal(self.n_rows)
        if (transform := self.moved.get(node)) is None:
            return normal
        state = self.own.states[transform.text]
        if knots := state.get("knots"):
            return np.interp(self.rng.uniform(0, len(knots) - 1, self.n_rows), range(len(knots)), knots)
        apart = abs(state["mean"] - self.joint.states.get(transform.text, state)["mean"])
        return state["mean"] + normal * (state.get("sd") or max(apart, 1e-6 * abs(state["mean"])) or 1.0)
