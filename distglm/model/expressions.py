"""The expressions inside a formula. They are interpreted here, from a fixed list, and never run as Python."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distglm.errors import DistGLMError, unknown
from distglm.model.transforms import LEARNED

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "I": lambda x: x,
    **{
        name: getattr(np, name)
        for name in ("abs", "cos", "exp", "log", "log10", "log1p", "log2", "sin", "sqrt")
    },
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: np.true_divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.FloorDiv: np.floor_divide,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Expression:
    """A checked expression: a `kind` with its `name` (or value) and arguments."""

    kind: str  # variable, constant, operator, comparison, function or learned
    name: Any
    args: tuple["Expression", ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    text: str = ""

    def walk(self) -> Iterator["Expression"]:
        """Innermost first."""
        for arg in self.args:
            yield from arg.walk()
        yield self

    @property
    def variables(self) -> list[str]:
        return [node.name for node in self.walk() if node.kind == "variable"]

    @property
    def learned(self) -> list["Expression"]:
        """The transforms in it that learn from the data, innermost first."""
        return [node for node in self.walk() if node.kind == "learned"]

    @property
    def used_as_numbers(self) -> list[str]:
        """The variables that are not just compared with text, or passed on as they are."""
        compares_text = self.kind == "comparison" and any(
            isinstance(arg.name, str) and arg.kind == "constant" for arg in self.args
        )
        own = [] if compares_text else [arg.name for arg in self.args if arg.kind == "variable"]
        return own + [name for arg in self.args for name in arg.used_as_numbers]

    def evaluate(self, columns: Mapping[str, Any], states: Mapping[str, Any]) -> Any:
        """(n_obs,) values, or (k, n_obs) from a transform with several columns."""
        if self.kind == "variable":
            return columns[self.name]
        if self.kind == "constant":
            return self.name
        args = [arg.evaluate(columns, states) for arg in self.args]
        if self.kind == "comparison":
            return _COMPARISONS[self.name](*args)
        # Integers would overflow, and single precision would round before the fit.
        args = [np.asarray(arg, dtype=float) for arg in args]
        if self.kind == "learned":
            return LEARNED[self.name](**dict(self.options)).apply(args[0], states[self.text])
        with np.errstate(all="ignore"):
            return (FUNCTIONS if self.kind == "function" else _OPERATORS)[self.name](*args)


def syntax_tree(text: str) -> ast.expr:
    """Parse an expression in which `backticks` quote names."""
    quoted = re.sub(r"""("[^"]*"|'[^']*')|`([^`]*)`""", lambda match: match[1] or f"Q({match[2]!r})", text)
    try:
        return ast.parse(quoted.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise DistGLMError(f"Can't read {text!r}: {getattr(error, 'msg', error)}.") from None


def dotted_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute) and (prefix := dotted_name(node.value)):
        return f"{prefix}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise DistGLMError(f"Expected a constant in the formula, but found {ast.unparse(node)}.") from None


def checked(node: ast.expr) -> Expression:
    """Translate a syntax tree, refusing anything that is not on the list."""
    match node:
        case ast.Name() | ast.Attribute() if name := dotted_name(node):
            return Expression("constant", np.pi) if name == "np.pi" else Expression("variable", name)
        case ast.Constant(value=int() | float() | str() as value):
            return Expression("constant", value)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return Expression("operator", type(op), (_number(left), _number(right)))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return Expression("operator", type(op), (_number(operand),))
        case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
            return Expression("comparison", type(op), (checked(left), checked(right)))
        case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return Expression("variable", name)
        case ast.Call(function) if name := dotted_name(function):
            return _checked_call(name.removeprefix("np."), node)
    raise DistGLMError(
        f"A formula can't contain {ast.unparse(node)}; "
        "only arithmetic, comparisons and the documented transforms are allowed."
    )


def _number(node: ast.expr) -> Expression:
    expression = checked(node)
    if expression.kind == "constant" and isinstance(expression.name, str):
        raise DistGLMError(f"A formula can't calculate with the text {expression.name!r}.")
    if expression.kind == "learned" and LEARNED[expression.name].several_columns:
        raise DistGLMError(
            f"{expression.text} gives several columns, so it can't be part of another expression."
        )
    return expression


def _checked_call(name: str, call: ast.Call) -> Expression:
    text = ast.unparse(call)
    if name == "C":
        raise DistGLMError(f"{text} can't be part of another expression.")
    if name not in FUNCTIONS and name not in LEARNED:
        raise unknown("transform", name, sorted([*FUNCTIONS, *LEARNED, "C", "Q"]))
    if not call.args or (name in FUNCTIONS and (len(call.args) > 1 or call.keywords)):
        raise DistGLMError(f"{text} needs exactly one variable or expression.")
    if name in FUNCTIONS:
        return Expression("function", name, (_number(call.args[0]),))
    try:
        transform = LEARNED[name](
            *map(literal, call.args[1:]), **{str(k.arg): literal(k.value) for k in call.keywords}
        )
    except (TypeError, ValueError) as error:
        raise DistGLMError(f"Bad arguments in {text}: {error}") from None
    return Expression("learned", name, (_number(call.args[0]),), tuple(vars(transform).items()), text)
