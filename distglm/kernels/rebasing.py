"""One basis for the rows of several fits, found from their own bases without any of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from distglm.kernels.basis import Basis, Centring, merge_factors

_EPSILON = float(np.finfo(float).eps)
_MOST_NOISE = 1e-8  # beyond this, real residuals would be taken for rounding errors
_NEGLIGIBLE = 1e-12  # of a centred column's length


@dataclass(frozen=True)
class Frame:
    """How a fit's centred design B follows from its basis: B = Z @ loadings.

    `level` is the value of Z's first column if that is constant, else 0. `noise` is as in a Basis.
    """

    centring: Centring
    loadings: np.ndarray
    level: float
    noise: float

    @classmethod
    def of(cls, basis: Basis, dependence: np.ndarray) -> "Frame":
        """`dependence` is as from `dependence_of`."""
        kept = scipy.linalg.lapack.dtrtri(basis.transform)[0]
        loadings = np.empty((basis.rank, basis.null.shape[1]))
        loadings[:, basis.kept], loadings[:, _dropped(basis)] = kept, kept @ dependence
        return cls(basis.centring, loadings, level_of(basis), basis.noise)

    def columns(self, recoding: np.ndarray, centring: Centring) -> np.ndarray:
        """The loadings of another design, X @ recoding, after its own `centring`."""
        own, mix = self.centring, recoding[self.centring.order][:, centring.order]
        if own.active:
            mix[1:] -= np.outer(own.constant[own.order[1:]], mix[0])
            mix[0] += own.offsets @ mix - centring.offsets
        if centring.active:
            mix[:, 0] = np.eye(len(mix))[0]
        return self.loadings @ mix

    def without_vanishing(self, recoding: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """With zeros for the columns that cancel in these rows, lest their rounding errors pass for data."""
        own, joint = (
            np.linalg.norm(factor @ self.columns(each, Centring(*np.zeros((2, each.shape[1])))), axis=0)
            for each in (np.eye(len(recoding)), recoding)
        )
        return recoding * (joint > _NEGLIGIBLE * (own @ np.abs(recoding)))


@dataclass(frozen=True)
class Link:
    """On one fit's rows, the joint basis is its own times `transfer`. `level` is its Frame's."""

    transfer: np.ndarray
    level: float


def level_of(basis: Basis) -> float:
    return float(basis.transform[0, 0]) if basis.centring.active else 0.0


def dependence_of(basis: Basis, factor: np.ndarray) -> np.ndarray:
    """(rank, n_dropped): B's dropped columns in terms of the kept ones, from B's triangular factor.

    `Basis.null` says the same of the uncentred columns, where large means cost digits.
    """
    q, triangle = np.linalg.qr(factor[:, basis.kept])
    return scipy.linalg.solve_triangular(triangle, q.T @ factor[:, _dropped(basis)])


def _dropped(basis: Basis) -> np.ndarray:
    return np.setdiff1d(np.arange(basis.null.shape[1]), basis.kept)


def principal_frame(
    centring: Centring, factor: np.ndarray, apart: np.ndarray
) -> tuple[Frame, np.ndarray, float]:
    """A Frame for B = [1, X - means], the W for which Z = B @ W, and the relative rounding error of that Z.

    A few rows are often nearly collinear by chance. Principal directions, unlike a triangular transform,
    then still give B back to rounding error, and need no decision on the rank. The columns marked `apart`
    are 0 in the triangular `factor` of B, and end Z as they are.
    """
    lengths = np.linalg.norm(factor[:, 1:], axis=0)
    empty = np.r_[False, lengths == 0]
    lengths[empty[1:]] = 1.0
    _, sizes, directions = np.linalg.svd(factor[1:, 1:] / lengths)
    directions, sizes = directions[sizes > _NEGLIGIBLE], sizes[sizes > _NEGLIGIBLE]
    first = factor[0] * np.sign(factor[0, 0])
    loadings = np.vstack([first, np.pad(sizes[:, None] * directions * lengths, ((0, 0), (1, 0)))])
    transform = scipy.linalg.block_diag(1 / first[0], (directions / lengths).T / sizes)
    transform[0, 1:] = -(first[1:] @ transform[1:, 1:]) / first[0]
    loadings[:, empty], transform[empty], own = 0.0, 0.0, np.eye(apart.size)[apart]
    frame = Frame(centring, np.vstack([loadings, own]), 1 / first[0], 8 * _EPSILON)
    return frame, np.hstack([transform, own.T]), min(_EPSILON / sizes.min(initial=1.0), _MOST_NOISE)


def joint_basis(
    frames: Sequence[Frame],
    recodings: Sequence[np.ndarray],
    factors: Sequence[np.ndarray],
    constant: np.ndarray,
) -> tuple[Basis, np.ndarray, list[Link]]:
    """The basis of the design that is X @ recoding on each fit's rows, its dependence, and the fits' links.

    Each of `factors` has the Gram matrix of its fit's Z. `constant` is as in a Centring.
    """
    size = constant.size
    recodings = [
        frame.without_vanishing(*pair) for frame, *pair in zip(frames, recodings, factors, strict=True)
    ]
    centring = Centring(constant, np.zeros(size))
    # The first round finds the means, and the second any digits that they lost.
    for _ in range(3 if centring.active else 1):
        used = centring
        columns = [frame.columns(each, used) for frame, each in zip(frames, recodings, strict=True)]
        stacked = [factor @ each for factor, each in zip(factors, columns, strict=True)]
        factor = merge_factors([*stacked, np.zeros((max(size - sum(map(len, stacked)), 0), size))])
        if centring.active:
            centring = Centring(constant, (used.offsets + factor[0] / factor[0, 0])[np.argsort(used.order)])
    basis = Basis.of(used, factor)
    links = [
        Link(each[:, basis.kept] @ basis.transform, frame.level)
        for each, frame in zip(columns, frames, strict=True)
    ]
    # A fit's rounding errors count as far as its rows do.
    inherited = [
        frame.noise * min(float(np.linalg.norm(own @ link.transfer)), 1.0)
        for frame, own, link in zip(frames, factors, links, strict=True)
    ]
    noise = max(basis.noise, 8 * _EPSILON, *inherited)
    basis = Basis(used, basis.kept, basis.transform, basis.null, noise)
    return basis, dependence_of(basis, factor), links
