"""What a term's name means: its Type III hypothesis, as weights on the coefficients."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.linalg

from distglm.kernels.basis import Basis
from distglm.kernels.sequential import estimable_combinations, without_rounding
from distglm.model.design import Design, Product


@dataclass(frozen=True)
class EstimableEffects:
    """The estimable effects of the terms that contain a term, and then the term's own.

    `products` holds the rows' inner products, as weights on one indicator for each cell of each term.
    That makes them independent of the coding. The own rows are orthogonal to the others.
    """

    containing: np.ndarray
    own: np.ndarray
    products: np.ndarray


def estimable_type_three(design: Design, basis: Basis, term: int) -> np.ndarray:
    """The Type III hypothesis, with no rows if nothing of it is estimable."""
    weights = type_three(design, term)
    return weights if basis.estimable(weights).all() else estimable_effects(design, basis, term).own


def estimable_effects(design: Design, basis: Basis, term: int) -> EstimableEffects:
    """Goodnight's construction of Type III functions, which also holds with empty cells."""
    terms = design.formula.terms
    larger = [k for k, other in enumerate(terms) if k != term and _contains(other, terms[term], design)]
    blocks = [type_three(design, k) for k in (*larger, term)]
    weights = np.vstack(blocks)
    metric = scipy.linalg.block_diag(
        np.empty((0, 0)),
        *(_metric(effect, design) for k in (*larger, term) for effect in _effects(design, k)),
    )
    mix, positions = estimable_combinations(weights, basis.null)
    first_own = np.searchsorted(positions, len(weights) - len(blocks[-1]))
    containing, own = mix[:first_own], mix[first_own:]
    along = np.linalg.solve(containing @ metric @ containing.T, without_rounding(containing, metric @ own.T))
    own -= along.T @ containing
    own[np.abs(own) < 1e-13] = 0.0
    return EstimableEffects(
        without_rounding(containing, weights), without_rounding(own, weights), mix @ metric @ mix.T
    )


def _contains(larger: Collection[str], smaller: Collection[str], design: Design) -> bool:
    """Whether only factors are added, so that `smaller` is an average of `larger`."""
    return set(smaller) <= set(larger) and set(larger) - set(smaller) <= set(design.levels)


def _metric(effect: frozenset[str], design: Design) -> np.ndarray:
    """The inner products of a pure effect's rows. Different effects are orthogonal."""
    spread = sum(
        1 / math.prod(len(design.levels[name]) for name in set(term) - effect)
        for term in design.formula.terms
        if _contains(term, effect, design)
    )
    parts = [
        np.eye(len(design.levels[name]) - 1) + 1  # of differences from one level
        if name in design.levels
        else np.eye(len(design.labels(name, False)))
        for name in design.formula.predictors
        if name in effect
    ]
    return spread * _kronecker(parts)


def _kronecker(parts: list[np.ndarray]) -> np.ndarray:
    return reduce(np.kron, [np.ones((1, 1)), *parts])


def effects_of(product: Product, design: Design) -> list[frozenset[str]]:
    """The pure effects (main effects, interactions, the mean) that a product's columns span."""
    optional = [name for name, reduced in product if name in design.levels and not reduced]
    everything = frozenset(name for name, _ in product)
    return [
        everything - set(left_out)
        for size in range(len(optional), -1, -1)
        for left_out in itertools.combinations(optional, size)
    ]


def _effects(design: Design, term: int) -> list[frozenset[str]]:
    return [effect for product in design.products[term] for effect in effects_of(product, design)]


def type_three(design: Design, term: int) -> np.ndarray:
    """Weights for a term's pure effects: level differences, averaged equally over all other factors."""
    effects = _effects(design, term)
    return (
        np.vstack([_pure_effect(effect, design) for effect in effects])
        if effects
        else np.empty((0, design.n_columns))
    )


def _pure_effect(effect: frozenset[str], design: Design) -> np.ndarray:
    order, blocks = [name for name in design.formula.predictors if name in effect], []
    for product, columns in design.spans.items():
        names = [name for name, _ in product]
        if _contains(names, effect, design):
            parts = [
                _averaged_or_differenced(name, reduced, name in effect, design) for name, reduced in product
            ]
            block = _kronecker(parts[::-1]).reshape(*(len(part) for part in parts[::-1]), -1)
            # Each product may list the predictors in another order.
            axes = [
                names[::-1].index(name) for name in (*order, *(name for name in names if name not in effect))
            ]
            blocks.append((columns, block.transpose(*axes, len(names)).reshape(-1, block.shape[-1])))
    weights = np.zeros((len(blocks[0][1]), design.n_columns))
    for columns, block in blocks:
        weights[:, columns] = block
    return np.where(np.abs(weights) < 1e-14, 0.0, weights)


def _averaged_or_differenced(name: str, reduced: bool, in_effect: bool, design: Design) -> np.ndarray:
    if name not in design.levels:
        return np.eye(len(design.labels(name, reduced)))
    coding = design.coding(name, reduced)
    reference = design.reference_level(name)
    return (
        np.delete(coding, reference, axis=0) - coding[reference]
        if in_effect
        else coding.mean(axis=0, keepdims=True)
    )
