"""The least-squares Solution of several sets of rows together, from the Solution of each.

For least squares, a set of rows is as good as any other with the same sums of products. A Solution implies a
short one: a factor R of Z'Z as its design, R @ coef as its outcome, and a residual that no design can reach.
Those stand-ins are stacked and solved like any rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from distglm.kernels import least_squares, orthogonal
from distglm.kernels.gaps import distinct
from distglm.kernels.jit import jit
from distglm.kernels.moments import Moments
from distglm.kernels.orthogonal import Factored
from distglm.kernels.rebasing import Link
from distglm.kernels.solution import Roots, Solution
from distglm.kernels.status import Status
from distglm.kernels.triangular import dot, pack, row, unpack
from distglm.kernels.varying import rescaled

_MATRIX_BYTES = 2**23  # of the patterns' matrices at a time
_FEWEST_PATTERNS = 32


@dataclass(frozen=True)
class Joint:
    """The joint basis: a link to each fit, its `level` and `noise` as in a Frame, and all the rows used.

    `own_designs` says that each outcome has a pattern to itself, and columns in units of its own.
    """

    links: Sequence[Link]
    level: float
    noise: float
    n_rows: int
    own_designs: bool


def combine(solutions: Sequence[Solution], joint: Joint) -> Solution:
    """Each Solution has the same outcomes, in the same order."""
    combinations, pattern = _patterns(solutions, joint)
    rank = joint.links[0].transfer.shape[1]
    step = max(_MATRIX_BYTES // (8 * rank**2 * len(solutions)), _FEWEST_PATTERNS)
    if len(combinations) <= step:
        return _combine(solutions, joint)
    groups = orthogonal.members_by_pattern(pattern // step)
    parts = [_combine([each.take(members) for each in solutions], joint) for _, members in groups]
    return Solution.concatenate(parts).in_order()


def _patterns(solutions: Sequence[Solution], joint: Joint) -> tuple[np.ndarray, np.ndarray]:
    """The combinations of the fits' patterns, and each outcome's."""
    patterns = np.stack([each.gram_roots.pattern for each in solutions], axis=1)
    if joint.own_designs:
        return np.pad(patterns, ((1, 0), (0, 0))), np.arange(1, len(patterns) + 1, dtype=np.int32)
    return distinct(patterns)


def _combine(solutions: Sequence[Solution], joint: Joint) -> Solution:
    combinations, pattern = _patterns(solutions, joint)
    shift = np.zeros(pattern.size)
    for each in solutions[::-1] if joint.level else ():
        shift = np.where(np.isfinite(each["rss"]), each["shift"], shift)
    parts = [_stand_in(each, link, shift) for each, link in zip(solutions, joint.links, strict=True)]
    parts = [
        replace(part, triangle=part.triangle[which], pattern=pattern)
        for part, which in zip(parts, combinations.T, strict=True)
    ]
    units = np.ones((1, parts[0].triangle.shape[2]))
    if joint.own_designs:
        lengths = np.sqrt(sum(np.square(part.triangle[1:]).sum(axis=1) for part in parts))
        units = 1 / np.where(lengths > 0, lengths, 1.0)
        for part in parts:
            part.triangle[1:] *= units[:, None]
    count = np.zeros(len(combinations), np.int64)
    count[pattern], count[0] = sum(each["n"] for each in solutions), joint.n_rows
    flipped = [np.ascontiguousarray(part.triangle.swapaxes(1, 2)) for part in parts]
    gram = pack(reduce(np.add, (each @ part.triangle for each, part in zip(flipped, parts, strict=True))))
    cross = reduce(
        np.add, (_times(each, pattern, part.rotated) for each, part in zip(flipped, parts, strict=True))
    )
    squares = reduce(np.add, (_squares(part.rotated) + part.rss for part in parts))
    squares[np.any([each["status"] == Status.INFINITE for each in solutions], axis=0)] = np.inf
    moments = Moments(gram, count, pattern, shift, cross, squares, joint.level * units[:, 0])
    equations = least_squares.solve_equations(moments)
    # A difference of sums would lose a little at every update. True residuals don't.
    rss = reduce(
        np.add, (p.rss + _squares(p.rotated - _times(p.triangle, pattern, equations.coef)) for p in parts)
    )
    factored, which = None, equations.doubtful
    if which.size:
        nothing = orthogonal.empty(1, np.zeros(which.size, np.int32), cross.shape[1])
        chosen = [Factored(p.triangle, p.pattern[which], p.rotated[which], p.rss[which]) for p in parts]
        factored = orthogonal.merge([nothing, *chosen])
    solution = least_squares.conclude(moments, replace(equations, rss=rss), factored, joint.noise)
    solution = rescaled(solution, units) if joint.own_designs else solution
    return about_the_mean(solution.with_values(index=solutions[0]["index"]), joint.level)


def _stand_in(solution: Solution, link: Link, shift: np.ndarray) -> Factored:
    """Rows in the joint basis, with `shift` taken from the outcomes. They are not triangular."""
    roots, usable = solution.gram_roots, np.isfinite(solution["rss"])
    factors, coef = gram_factors(roots), np.where(usable[:, None], solution["coef"], 0.0)
    if link.level:
        coef[:, 0] += np.where(usable, solution["shift"] - shift, 0.0) / link.level
    rotated = _times(factors, roots.pattern, coef)
    return Factored(factors @ link.transfer, roots.pattern, rotated, np.where(usable, solution["rss"], 0.0))


def gram_factors(roots: Roots) -> np.ndarray:
    """(n_patterns, rank, rank): an R with R'R = Z'Z for each pattern."""
    factors = np.zeros((len(roots.table), size := roots.null.shape[1], size))
    _invert(roots.table, factors)
    if not factors[0].any():  # no outcome with a result has all the rows, so this one only sets the scale
        factors[0] = np.eye(size)
    # A root has a leading row of zeros for each lost direction. With those directions there, it has an inverse.
    order = np.argsort(roots.null_pattern, kind="stable")
    deficient, first, owner = np.unique(roots.null_pattern[order], return_index=True, return_inverse=True)
    full, lost = unpack(roots.table[deficient]), (owner, np.arange(owner.size) - first[owner])
    spread = np.square(full).sum(axis=1)
    full[lost] = roots.null[order]
    inverse = np.linalg.inv(full.swapaxes(1, 2))
    inverse[lost] = 0.0
    # A column of zeros must stay one, since other rows may give it small units. Only then are both tiny.
    factors[deficient] = inverse * (spread * np.square(inverse).sum(axis=1) > 1e-45)[:, None]
    return factors


@jit
def _invert(table: np.ndarray, out: np.ndarray) -> None:
    """The transposed inverse of each root that has one."""
    size = out.shape[1]
    for j in range(len(table)):
        for i in range(size):
            entries = row(table[j], i)
            if entries[i] == 0:
                out[j] = 0.0
                break
            for k in range(i):
                out[j, k, i] = -dot(entries[k:i], out[j, k, k:]) / entries[i]
            out[j, i, i] = 1 / entries[i]


def about_the_mean(solution: Solution, level: float) -> Solution:
    """The same fit, shifted by each outcome's mean. A first shift is an observation, which must not be shared."""
    if not level:
        return solution
    shift, coef = np.where(np.isfinite(solution["rss"]), solution["mean"], 0.0), solution["coef"].copy()
    coef[:, 0] += (solution["shift"] - shift) / level
    return solution.with_values(shift=shift, coef=coef)


def _squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)


@jit
def _times(matrices: np.ndarray, pattern: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each outcome's vector, multiplied by its pattern's matrix."""
    out = np.empty((len(vectors), matrices.shape[1]))
    for j in range(len(vectors)):
        for a in range(matrices.shape[1]):
            out[j, a] = dot(matrices[pattern[j], a], vectors[j])
    return out
