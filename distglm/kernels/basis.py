"""A well-conditioned basis Z for the columns of a design X, and the rank decision.

Every estimator works on Z, whose Gram matrix is close to the identity, so that forming it loses no digits.
Designs are held transposed, (n_columns, n_obs), so that each column is contiguous.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from distglm.kernels.jit import leaf
from distglm.kernels.products import add_gram

_RANK_TOLERANCE = 1e-12  # of a column's own length, so that units never matter
_ESTIMABLE_TOLERANCE = 1e-8
_MILD_CONDITION = 30
_EPSILON = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Rows:
    """Some rows of the design in its basis.

    `z` is (rank, n_obs) and already multiplied by `scale`, the root of each row's weight. Rows that are
    not used have a scale of 0. If `centred`, the first row of `z` is `scale` times a constant.
    """

    z: np.ndarray
    scale: np.ndarray
    centred: bool

    def __getitem__(self, rows: slice) -> "Rows":
        return Rows(np.ascontiguousarray(self.z[:, rows]), self.scale[rows], self.centred)

    @cached_property
    def gram(self) -> np.ndarray:
        out = np.zeros(len(self.z) * (len(self.z) + 1) // 2)
        add_gram(self.z, None, out)
        return out

    @cached_property
    def by_row(self) -> np.ndarray:
        return np.ascontiguousarray(self.z.T)

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.scale))


@dataclass(frozen=True)
class Centring:
    """Replaces X by B = [1, X - means], where the columns marked in `constant` add up to 1.

    The first of those columns makes way for the 1. If none is marked, B is X.
    """

    constant: np.ndarray
    means: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, scale: np.ndarray, constant: np.ndarray) -> "Centring":
        weights = scale**2
        means = x @ weights / (weights.sum() or 1) if constant.any() else np.zeros(len(x))
        return cls(constant, means)

    @property
    def active(self) -> bool:
        return bool(self.constant.any())

    @cached_property
    def order(self) -> np.ndarray:
        first = np.argmax(self.constant)
        return np.array([first, *np.delete(np.arange(self.constant.size), first)])

    def apply(self, x: np.ndarray, scale: np.ndarray, units: np.ndarray | None = None) -> np.ndarray:
        """The weighted B, each column times its unit. It may reuse the memory of `x`."""
        if self.active:
            x = x[self.order] if self.order[0] else x
            x[0] = 1.0
        _shift_and_scale(x, self.offsets, np.ones(len(x)) if units is None else units, scale)
        return x

    def uncentred(self, contrast: np.ndarray) -> np.ndarray:
        """Contrasts of X's coefficients, in terms of those of [1, X]."""
        out = contrast[:, self.order]
        if self.active:
            out[:, 0] = contrast @ self.constant
        return out

    @cached_property
    def offsets(self) -> np.ndarray:
        """What was taken from each column of B."""
        return np.concatenate([[0.0], self.means[self.order[1:]]])


@leaf
def _shift_and_scale(x: np.ndarray, offsets: np.ndarray, units: np.ndarray, scale: np.ndarray) -> None:
    for k in range(len(x)):
        offset, unit = offsets[k], units[k]
        for i in range(scale.size):
            x[k, i] = (x[k, i] - offset) * (unit * scale[i])


def triangular_factor(columns: np.ndarray) -> np.ndarray:
    """A square upper-triangular R with R'R = B'B: by Cholesky where that is accurate, else by QR."""
    size = len(columns)
    gram = columns @ columns.T
    factor, failed = scipy.linalg.lapack.dpotrf(gram)
    if not failed and _condition(factor) < _MILD_CONDITION:
        return factor
    factor = np.linalg.qr(columns.T, mode="r")
    return np.vstack([factor, np.zeros((size - len(factor), size))])


def merge_factors(factors: list[np.ndarray]) -> np.ndarray:
    return np.asarray(np.linalg.qr(np.vstack(factors), mode="r"))


def _condition(factor: np.ndarray) -> float:
    singular = np.linalg.svd(factor / np.linalg.norm(factor, axis=0), compute_uv=False)
    return float(singular[0] / singular[-1]) if singular[-1] else np.inf


@dataclass(frozen=True)
class Basis:
    """Z = B[:, kept] @ transform.

    Attributes
    ----------
    null
        (n_columns - rank, n_columns): combinations of X's columns that vanish.
    noise
        The relative rounding error of Z.
    """

    centring: Centring
    kept: np.ndarray
    transform: np.ndarray
    null: np.ndarray
    noise: float

    @classmethod
    def of(
        cls,
        centring: Centring,
        factor: np.ndarray,
        orthonormal: bool = True,
        lengths: np.ndarray | None = None,
    ) -> "Basis":
        """From the triangular factor of B. Unless `orthonormal`, a mild design is only rescaled.

        `lengths` are those of X's columns, if more than `centring` has been taken out of them.
        """
        # Rank is judged before centring, which would magnify the rounding errors of the data.
        if lengths is None:
            lengths = np.linalg.norm(factor + np.outer(factor[:, 0], centring.offsets), axis=0)
        kept = _independent_columns(factor, lengths)
        dropped = np.setdiff1d(np.arange(len(factor)), kept)
        if kept.size == 0:
            return cls(centring, kept, np.empty((0, 0)), np.eye(len(factor)), _EPSILON)
        q, triangle = np.linalg.qr(factor[:, kept])
        signs = np.sign(np.diag(triangle))
        q, triangle = q * signs, triangle * signs[:, None]
        inverse = scipy.linalg.lapack.dtrtri(triangle)[0]
        condition = _condition(triangle)

        null = np.zeros((dropped.size, len(factor)))
        null[:, kept] = -(inverse @ (q.T @ factor[:, dropped])).T
        null[np.arange(dropped.size), dropped] = 1.0
        null[:, 0] -= null @ centring.offsets
        null = _without_noise(_in_design_columns(null, centring), lengths[np.argsort(centring.order)])

        if not orthonormal and condition < _MILD_CONDITION:
            inverse = np.diag(1 / np.linalg.norm(triangle, axis=0))
        return cls(centring, kept, inverse, null, _EPSILON * condition)

    @property
    def rank(self) -> int:
        return self.kept.size

    @cached_property
    def _units(self) -> np.ndarray | None:
        """The factor for each column of B, if the transform only rescales."""
        units = np.ones(self.null.shape[1])
        units[self.kept] = np.diag(self.transform)
        return None if np.triu(self.transform, 1).any() else units

    def rows(self, x: np.ndarray, scale: np.ndarray) -> Rows:
        """Rows of X in this basis. It may reuse the memory of `x`."""
        columns = self.centring.apply(x, scale, self._units)
        if self.rank < len(columns):
            columns = columns[self.kept]
        return Rows(
            self.transform.T @ columns if self._units is None else columns, scale, self.centring.active
        )

    def contrast(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Weights on X's coefficients as weights on Z's, and the weight they put on a shift of the outcome."""
        uncentred = self.centring.uncentred(weights)
        on_shift = weights @ self.centring.constant
        centred = uncentred - np.outer(on_shift, self.centring.offsets)
        return np.ascontiguousarray(centred[:, self.kept] @ self.transform), on_shift

    def estimable(self, weights: np.ndarray) -> np.ndarray:
        """Whether each row of weights has the same value for every least-squares solution."""
        size = np.abs(weights) @ np.abs(self.null.T)
        return (np.abs(weights @ self.null.T) <= _ESTIMABLE_TOLERANCE * size).all(axis=1)


def _independent_columns(factor: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The columns that the earlier ones don't explain."""
    if (np.abs(np.diag(factor)) > 1e4 * _RANK_TOLERANCE * lengths).all():
        return np.arange(len(factor))
    kept: list[int] = []
    spanned = np.empty((0, len(factor)))
    to_columns = np.zeros_like(factor)  # the inverse of the kept columns' triangular factor
    for j, column in enumerate(factor.T):
        along = spanned @ column
        rest = column - along @ spanned
        rest -= (spanned @ rest) @ spanned
        size, rank = np.linalg.norm(rest), len(kept)
        mix = to_columns[:rank, :rank] @ along
        # A small difference of large columns carries their rounding errors.
        if size > max(_RANK_TOLERANCE * lengths[j], 4 * _EPSILON * (np.abs(mix) @ lengths[kept])):
            to_columns[:rank, rank], to_columns[rank, rank] = -mix / size, 1 / size
            kept.append(j)
            spanned = np.vstack([spanned, rest / size])
    return np.array(kept, dtype=int)


def _in_design_columns(combinations: np.ndarray, centring: Centring) -> np.ndarray:
    """Combinations of the columns of [1, X] as combinations of those of X."""
    out = combinations[:, np.argsort(centring.order)]
    if centring.active:
        out[:, centring.order[0]] = 0.0
        out += np.outer(combinations[:, 0], centring.constant)
    return out


def _without_noise(null: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Zero the rounding errors, which would tie a column in small units to dependencies it has no part in."""
    share = np.abs(null) * lengths
    return np.where(share < 1e-11 * share.max(axis=1, keepdims=True), 0.0, null)
