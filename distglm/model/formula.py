"""From a formula's text to its outcomes, terms and checked predictors."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import formulaic
import formulaic.errors
import numpy as np
from formulaic.parser import DefaultFormulaParser
from formulaic.transforms import contrasts

from distglm.errors import DistGLMError, unknown
from distglm.model.expressions import Expression, checked, dotted_name, literal, syntax_tree


class _Indicators(contrasts.Contrasts):
    """The overparameterised coding: a column for every level, whatever else is in the model."""

    INTERFACE_EXPLICIT_OVERRIDES = False

    def _get_coding_matrix(self, levels: Any, reduced_rank: bool = True, sparse: bool = False) -> np.ndarray:
        return np.eye(len(levels))

    def get_coding_column_names(self, levels: Any, reduced_rank: bool = True) -> Any:
        return levels

    def get_coefficient_row_names(self, levels: Any, reduced_rank: bool = True) -> Any:
        return levels


_CODINGS = {
    "indicator": _Indicators,
    "treatment": contrasts.TreatmentContrasts,
    "sum": contrasts.SumContrasts,
    "poly": contrasts.PolyContrasts,
    "helmert": contrasts.HelmertContrasts,
    "diff": contrasts.DiffContrasts,
    "sas": contrasts.SASContrasts,
}
_QUOTED = r"""`[^`]*`|"[^"]*"|'[^']*'"""


@dataclass(frozen=True)
class Predictor:
    """One factor of a term. `coding` is set if it was wrapped in C(), and `levels` if they were listed there."""

    name: str
    expression: Expression
    coding: Any = None
    levels: tuple | None = None


@dataclass(frozen=True)
class Formula:
    """Each term is a tuple of predictors' names; the intercept is the empty one.

    Attributes
    ----------
    varying, varying_weights
        The predictors, and the weights, that differ by outcome.
    absorbed
        A variable whose levels are adjusted for. It has no term, and then neither has the intercept.
    random
        The text inside each of lme4's parentheses, such as "1 + time | subject".
    """

    text: str
    outcomes: dict[str, Expression]
    predictors: dict[str, Predictor]
    terms: tuple[tuple[str, ...], ...]
    varying: tuple[str, ...] = ()
    varying_weights: str | None = None
    absorbed: str | None = None
    random: tuple[str, ...] = ()

    @property
    def shared(self) -> dict[str, Predictor]:
        """The predictors that are the same for all outcomes."""
        return {name: each for name, each in self.predictors.items() if name not in self.varying}

    @property
    def variables(self) -> list[str]:
        """Those of the shared predictors."""
        return list(
            dict.fromkeys(name for each in self.shared.values() for name in each.expression.variables)
        )

    @property
    def has_layers(self) -> bool:
        return bool(self.varying or self.varying_weights)

    def absorbing(self, variable: str) -> "Formula":
        plain = Expression("variable", variable)
        own = [(name,) for name, each in self.predictors.items() if each.expression == plain]
        terms = tuple(term for term in self.terms if term and term not in own)
        if not terms:
            raise DistGLMError(f"Nothing is left to estimate in {self.text!r} once {variable!r} is absorbed.")
        predictors = {name: self.predictors[name] for term in terms for name in term}
        return replace(self, predictors=predictors, terms=terms, absorbed=variable)


def parse(text: str, available: Iterable[str] = ()) -> Formula:
    """`available` are the variables that a "." stands for."""
    if not isinstance(text, str):
        raise DistGLMError(f"The formula must be text such as 'y ~ age + sex', not a {type(text).__name__}.")
    fixed, random = _without_random_effects(text)
    bare = re.sub(_QUOTED, "q", fixed)
    if bare.count("~") != 1 or not all(side.strip() for side in bare.split("~")):
        raise DistGLMError(f"The formula {text!r} needs the form 'outcome ~ predictors'.")
    if "|" in bare:
        raise DistGLMError(
            f"The formula {text!r} has a stray '|'. Add random effects in parentheses: + (1 | subject)."
        )
    _refuse_bare_powers(bare)
    # In Python, ^ is exclusive or; in a formula it is always a power.
    source = re.sub(rf"({_QUOTED})|\^", lambda match: match[1] or "**", fixed)
    try:
        parsed: Any = DefaultFormulaParser().get_terms(
            source, context={"__formulaic_variables_available__": list(available)}
        )
        sides = [formulaic.SimpleFormula(side) for side in (parsed.lhs, parsed.rhs)]
    except (formulaic.errors.FormulaicError, SyntaxError, ValueError) as error:
        cause = re.sub(r"\x1b\[[0-9;]*m|⧛|⧚", "", str(error)).partition("\n")[0]
        raise DistGLMError(f"Can't read the formula {text!r}: {cause}") from None
    outcomes, terms = (
        [tuple(f for f in term.factors if str(term) != "1") for term in side] for side in sides
    )
    if not terms:
        raise DistGLMError(f"The formula {text!r} has no terms; use 'y ~ 1' for a mean.")
    predictors = {factor.expr: _predictor(factor) for term in terms for factor in term}
    return Formula(
        text,
        _outcomes(outcomes),
        predictors,
        tuple(tuple(f.expr for f in term) for term in terms),
        random=random,
    )


def _without_random_effects(text: str) -> tuple[str, tuple[str, ...]]:
    """Take out each added, parenthesised term that holds a bar."""
    bare, found, depth, start = re.sub(_QUOTED, lambda match: "q" * len(match[0]), text), [], 0, 0
    for position, character in enumerate(bare):
        start = position if depth == 0 else start
        depth += (character == "(") - (character == ")")
        before, after = bare[:start].rstrip()[-1:], bare[position + 1 :].lstrip()[:1]
        added = before in ("+", "~") and after in ("", "+", "-")
        if depth == 0 and character == ")" and "|" in bare[start:position] and added:
            found.append((start, position))
    fixed = text
    for start, end in reversed(found):
        before = fixed[:start].rstrip()
        fixed = (before[:-1] if before.endswith("+") else f"{before} 1") + fixed[end + 1 :]
    return fixed, tuple(text[start + 1 : end].strip() for start, end in found)


def _refuse_bare_powers(bare: str) -> None:
    """As a formula operator, x^2 is just x, which is never what was meant."""
    previous = None
    while previous != bare:
        previous, bare = bare, re.sub(r"(?<=\w)\([^()]*\)|\{[^{}]*\}", "", bare)
        bare = re.sub(r"\(\s*([\w.]+)\s*\)", r"\1", bare)
    if re.search(r"\w\s*(\^|\*\*)", bare):
        raise DistGLMError("In a formula, x^2 means x alone. For a square, write I(x**2) or poly(x, 2).")


def _outcomes(terms: list[tuple]) -> dict[str, Expression]:
    outcomes = {}
    for term in terms:
        predictor = _predictor(term[0]) if len(term) == 1 else None
        if not predictor or predictor.coding or predictor.expression.learned:
            raise DistGLMError(
                "An outcome must be a variable, or arithmetic on variables such as log(y) or I(a - b)."
            )
        outcomes[predictor.name] = predictor.expression
    return outcomes


def _predictor(factor: Any) -> Predictor:
    if factor.eval_method.value == "lookup":
        return Predictor(factor.expr, Expression("variable", factor.expr))
    tree = syntax_tree(factor.expr)
    if isinstance(tree, ast.Call) and dotted_name(tree.func) == "C":
        predictor = _categorical(factor.expr, tree)
    else:
        predictor = Predictor(factor.expr, checked(tree))
    if not predictor.expression.variables:
        raise DistGLMError(f"The formula's {factor.expr} contains no variable.")
    return predictor


def _categorical(name: str, call: ast.Call) -> Predictor:
    options = dict(zip(("data", "contrasts"), call.args, strict=False)) | {
        str(k.arg): k.value for k in call.keywords
    }
    if "data" not in options or len(call.args) > 2 or set(options) - {"data", "contrasts", "levels"}:
        raise DistGLMError(f"Bad arguments in {name}; the form is C(x, contr.sum, levels=['a', 'b']).")
    coding = _coding(options["contrasts"]) if "contrasts" in options else contrasts.TreatmentContrasts()
    levels = literal(options["levels"]) if "levels" in options else None
    if levels is not None and not isinstance(levels, list | tuple):
        raise DistGLMError(f"The levels in {name} must be a list.")
    return Predictor(name, checked(options["data"]), coding, None if levels is None else tuple(levels))


def _coding(node: ast.expr) -> Any:
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    name = dotted_name(call.func) or ast.unparse(node)
    if (key := name.removeprefix("contr.").lower()) not in _CODINGS:
        raise unknown("coding", name, [f"contr.{known}" for known in _CODINGS])
    options = {"base" if k.arg == "reference" else str(k.arg): literal(k.value) for k in call.keywords}
    try:
        return _CODINGS[key](*map(literal, call.args), **options)
    except TypeError as error:
        raise DistGLMError(f"Bad arguments in {ast.unparse(node)}: {error}") from None
