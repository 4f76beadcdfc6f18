"""The rows of a model with nested random effects, whose covariance is V = I + Z L L' Z'.

Each innermost group is rotated so that Z lies in its first few rows. The other rows enter the likelihood
through a Gram matrix that L does not affect.
"""

from typing import NamedTuple

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.products import add_gram
from distglm.kernels.reml import runs
from distglm.kernels.triangular import add_scaled, dot, row


class Effects(NamedTuple):
    """Random effects, those of the innermost groups first.

    Attributes
    ----------
    z, codes
        (n_effects, n_obs): each effect's column, with a mean square of 1, and its groups.
    free
        (n_parameters, 2): the entries of the lower-triangular L that are estimated.
    order
        The used rows, sorted so that every group's are together.
    probes
        (n_probes, n_obs): arbitrary numbers.
    """

    z: np.ndarray
    codes: np.ndarray
    free: np.ndarray
    order: np.ndarray
    probes: np.ndarray


class Blocks(NamedTuple):
    """The observed rows of one pattern of gaps, rotated."""

    starts: np.ndarray  # of the innermost groups, among the observed rows
    kept: np.ndarray  # and among the rotated rows
    axes: np.ndarray  # (n_effects, n_observed): an orthonormal basis of Z in each innermost group
    ends: np.ndarray  # (n_effects, n_rotated): at a group's first row, where the group ends
    sizes: np.ndarray  # each effect's mean number of observations in a group
    z: np.ndarray  # (n_effects, n_rotated)
    values: np.ndarray  # (n_rotated, rank + 1): [Q r]
    rest: np.ndarray  # (rank + 1, n_observed): what Z does not span of them
    within: np.ndarray
    df: float
    tallest: int  # the most rotated rows in a group


@leaf
def _project(column: np.ndarray, axes: np.ndarray, low: int, high: int, count: int, out: np.ndarray) -> None:
    """Move a group's part along its first axes out of `column`, into `out`."""
    for a in range(count):
        out[a] = dot(axes[a, low:high], column[low:high])
        add_scaled(-out[a], axes[a, low:high], column[low:high])


@jit
def make_blocks(effects: Effects, observed: np.ndarray, q: np.ndarray, filler: np.ndarray) -> Blocks:
    n, n_effects, rank = observed.size, len(effects.z), len(q)
    starts = runs(effects.codes[0], observed)
    kept, axes, z = np.zeros(starts.size, np.intp), np.zeros((n_effects, n)), np.zeros((n_effects, n))
    column, again = np.empty(n), np.empty(n_effects)
    for g in range(starts.size - 1):
        low, high, count = starts[g], starts[g + 1], 0
        for e in range(n_effects):
            for i in range(low, high):
                column[i] = effects.z[e, observed[i]]
            before = dot(column[low:high], column[low:high])
            _project(column, axes, low, high, count, z[e, kept[g] :])
            _project(column, axes, low, high, count, again)  # twice, for orthogonality
            after = dot(column[low:high], column[low:high])
            if after > 1e-20 * before and count < high - low:
                z[e, kept[g] + count] = np.sqrt(after)
                add_scaled(1 / np.sqrt(after), column[low:high], axes[count, low:high])
                count += 1
        kept[g + 1] = kept[g] + count
    ends, sizes, tallest = np.zeros((n_effects, kept[-1] + 1), np.intp), np.zeros(n_effects), 0
    for e in range(n_effects):
        first = 0
        for g in range(1, starts.size):
            if (
                starts[g] == n
                or effects.codes[e, observed[starts[g]]] != effects.codes[e, observed[starts[g] - 1]]
            ):
                ends[e, first], tallest, first = kept[g], max(tallest, kept[g] - first), kept[g]
                sizes[e] += 1
        sizes[e] = n / sizes[e]
    rest, df = np.zeros((rank + 1, n)), float(n - rank)
    for k in range(rank):
        add_scaled(1.0, q[k, :n], rest[k])
        df += row(filler, k)[k]
    values, within = np.zeros((kept[-1], rank + 1)), np.zeros(filler.size)
    blocks = Blocks(starts, kept, axes, ends, sizes, z, values, rest, within, df, tallest)
    for k in range(rank):
        _rotate(blocks, k)
    return blocks


@leaf
def _rotate(blocks: Blocks, k: int) -> None:
    starts, kept, column, axes = blocks.starts, blocks.kept, blocks.rest[k], blocks.axes
    for g in range(starts.size - 1):
        for a in range(kept[g + 1] - kept[g]):
            along = 0.0
            for i in range(np.uint64(starts[g]), np.uint64(starts[g + 1])):
                along += axes[a, i] * column[i]
            for i in range(np.uint64(starts[g]), np.uint64(starts[g + 1])):
                column[i] -= along * axes[a, i]
            blocks.values[kept[g] + a, k] = along


@leaf
def set_outcome(blocks: Blocks, residuals: np.ndarray, observed: np.ndarray, filler: np.ndarray) -> None:
    for i in range(observed.size):
        blocks.rest[-1, i] = residuals[observed[i]]
    _rotate(blocks, len(blocks.rest) - 1)
    blocks.within[:] = 0.0
    add_scaled(1.0, filler, blocks.within)
    add_gram(blocks.rest, None, blocks.within)


@leaf
def _remove(basis: np.ndarray, column: np.ndarray) -> None:
    for k in range(len(basis)):
        add_scaled(-dot(column, basis[k]), basis[k, : column.size], column)


@jit
def first_unidentified(effects: Effects, observed: np.ndarray, q: np.ndarray) -> int:
    """The first parameter whose part of the residuals' covariance is a mix of the earlier ones'; else -1.

    The matrices are n by n, so they are compared by what they do to a few arbitrary vectors.
    """
    n, n_probes = observed.size, len(effects.probes)
    images = np.zeros((len(effects.free) + 1, n_probes * n))
    for t in range(n_probes):
        for i in range(n):
            images[0, t * n + i] = effects.probes[t, observed[i]]
        _remove(q, images[0, t * n : (t + 1) * n])
    for k in range(len(images)):
        image = images[k]
        if k:
            a, b = effects.free[k - 1, 0], effects.free[k - 1, 1]
            starts = runs(effects.codes[a], observed)
            for t in range(n_probes):
                for g in range(starts.size - 1):
                    on_a = on_b = 0.0
                    for i in range(starts[g], starts[g + 1]):
                        on_a += effects.z[a, observed[i]] * images[0, t * n + i]
                        on_b += effects.z[b, observed[i]] * images[0, t * n + i]
                    for i in range(starts[g], starts[g + 1]):
                        image[t * n + i] = on_b * effects.z[a, observed[i]] + on_a * effects.z[b, observed[i]]
                _remove(q, image[t * n : (t + 1) * n])
            _remove(images[:k], image)
        length = np.sqrt(dot(image, image))
        if not length > 1e-7:
            return max(k - 1, 0)
        for i in range(image.size):
            image[i] /= length
    return -1
