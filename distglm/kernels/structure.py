"""Covariances of the form S (h1 Q1 + h2 Q2 + ...) S, with sparse components Q and a scale S for each group."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from distglm.kernels.skyline import Factor, Skyline


@dataclass(frozen=True)
class Structure:
    """The parameters are h, then the log scales of all groups but the first. Rows are in `order`."""

    order: np.ndarray
    skyline: Skyline
    components: list[sparse.csr_array]
    groups: np.ndarray

    @classmethod
    def of(
        cls, used: np.ndarray, components: Sequence[sparse.csr_array], groups: np.ndarray | None = None
    ) -> "Structure":
        """For matrices on the rows `used`, which are reordered if that brings the entries nearer the diagonal."""
        pattern = sparse.csr_array(sum(map(abs, components), sparse.eye_array(used.size)))
        orders = np.arange(used.size), reverse_cuthill_mckee(pattern, symmetric_mode=True)
        skyline, order = min(
            ((Skyline.of(pattern[order][:, order]), order) for order in orders), key=lambda pair: pair[0].size
        )
        groups = np.zeros(used.size, int) if groups is None else groups[order]
        return cls(used[order], skyline, [each[order][:, order] for each in components], groups)

    def at(self, parameters: np.ndarray, with_slopes: bool = True) -> "Shape | None":
        """None unless the covariance is positive definite."""
        weights, logs = np.split(parameters, [len(self.components)])
        scale = sparse.diags_array(np.exp(np.append(0, logs))[self.groups])
        slopes = [sparse.csr_array(scale @ each @ scale) for each in self.components]
        matrix = sparse.csr_array(sum(each * weight for weight, each in zip(weights, slopes, strict=True)))
        values = self.skyline.packed(matrix).toarray()[0]
        factor = self.skyline.factor(values, np.ones((1, self.order.size), bool))
        if factor is None:
            return None
        if not with_slopes:
            nothing = sparse.csr_array((0, self.order.size)), sparse.csr_array((0, values.size))
            return Shape(self.order, matrix, values, factor, *nothing)
        for group in range(1, logs.size + 1):
            half = sparse.diags_array(1.0 * (self.groups == group)) @ matrix
            slopes.append(half + half.T)
        traces = sparse.vstack([self.skyline.packed(each, 2) for each in slopes], "csr")
        return Shape(self.order, matrix, values, factor, sparse.vstack(slopes, "csr"), traces)


@dataclass(frozen=True)
class Shape:
    """One covariance V, as a matrix, as a skyline and factored.

    Attributes
    ----------
    slopes
        (n_parameters * n_obs, n_obs): its derivatives, stacked.
    traces
        Times a symmetric A in skyline form, this gives the trace of A times each derivative.
    """

    order: np.ndarray
    matrix: sparse.csr_array
    values: np.ndarray
    factor: Factor
    slopes: sparse.csr_array
    traces: sparse.csr_array

    @property
    def n_parameters(self) -> int:
        return self.traces.shape[0]

    def slope_sizes(self) -> np.ndarray:
        """Each derivative's sum of squares, with the rows at unit variance."""
        weights = 1 / self.matrix.diagonal()
        return (self.slopes.power(2) @ weights).reshape(self.n_parameters, -1) @ weights

    def slopes_times(self, columns: np.ndarray) -> np.ndarray:
        """(n_parameters, n_obs, ...), from (n_obs, ...)."""
        return (self.slopes @ columns.reshape(len(columns), -1)).reshape(self.n_parameters, *columns.shape)
