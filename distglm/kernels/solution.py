"""What a fit keeps of each outcome."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distglm.kernels.status import testable


@dataclass(frozen=True)
class Roots:
    """Covariance shapes K'K in the basis, shared by outcomes. The first is that of an outcome without gaps.

    Attributes
    ----------
    table
        (n_patterns, packed): the lower-triangular K.
    pattern
        (n_outcomes,): each outcome's row of the table.
    null, null_pattern
        (n_lost, rank) and (n_lost,): unit directions that a pattern's rows say nothing about.
    """

    table: np.ndarray
    pattern: np.ndarray
    null: np.ndarray
    null_pattern: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Roots":
        needed = np.zeros(len(self.table), bool)
        needed[0] = needed[self.pattern[which]] = True
        number = (np.cumsum(needed) - 1).astype(np.int32)
        lost = needed[self.null_pattern]
        return Roots(
            self.table[needed], number[self.pattern[which]], self.null[lost], number[self.null_pattern[lost]]
        )

    @staticmethod
    def concatenate(parts: Sequence["Roots"]) -> "Roots":
        offsets = np.cumsum([0, *(len(part.table) - 1 for part in parts)], dtype=np.int32)
        # Only a part that uses the shared root is sure to have solved it accurately.
        lead = next((part for part in parts if (part.pattern == 0).any()), parts[0])
        patterns, nulls, owners = [], [], []
        for part, offset in zip(parts, offsets, strict=False):
            new = (part.null_pattern > 0) | (part is lead)
            patterns.append(part.pattern + offset * (part.pattern > 0))
            nulls.append(part.null[new])
            owners.append((part.null_pattern + offset * (part.null_pattern > 0))[new])
        table = np.concatenate([lead.table[:1], *(part.table[1:] for part in parts)])
        return Roots(table, np.concatenate(patterns), np.concatenate(nulls), np.concatenate(owners))

    def own(self, table: np.ndarray) -> "Roots":
        """With a root of its own for each outcome, which keeps its lost directions."""
        order = np.argsort(self.null_pattern, kind="stable")
        counts = np.bincount(self.null_pattern, minlength=len(self.table))
        lost = counts[self.pattern]
        first = (np.cumsum(counts) - counts)[self.pattern]
        rows = order[np.repeat(first - (np.cumsum(lost) - lost), lost) + np.arange(lost.sum())]
        pattern = np.arange(1, len(table) + 1, dtype=np.int32)
        return Roots(
            np.concatenate([self.table[:1], table]), pattern, self.null[rows], np.repeat(pattern, lost)
        )


@dataclass(frozen=True)
class Solution:
    """Per-outcome summaries, from which every contrast follows.

    `values` holds arrays with one row for each outcome. Every estimator gives at least:

    index
        The outcome's position in the flattened grid.
    coef, shift
        The fitted values are Z @ coef + shift.
    variance
        The covariance of `coef` is this times K'K, with K from ``roots["cov"]``.
    sigma, r2, n, df, status
        As on a `Fit`.
    rss, tss, mean
        Those of the least-squares fit, whose roots are ``roots["gram"]`` if the estimator has others.
    """

    values: Mapping[str, np.ndarray]
    roots: Mapping[str, Roots]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    def __len__(self) -> int:
        return len(self.values["status"])

    @property
    def gram_roots(self) -> Roots:
        """The roots of (Z'Z)^-1."""
        return self.roots.get("gram", self.roots["cov"])

    def testable_by_pattern(self) -> np.ndarray:
        """The outcomes that have residuals to work on, grouped so that those with the same gaps share a set-up."""
        which = np.flatnonzero(testable(self["status"]))
        return which[np.argsort(self.gram_roots.pattern[which], kind="stable")]

    def with_values(self, **values: np.ndarray) -> "Solution":
        return replace(self, values={**self.values, **values})

    def with_covariance(self, table: np.ndarray) -> "Solution":
        """With a covariance root for each outcome in place of least squares'."""
        return replace(self, roots={"cov": self.gram_roots.own(table), "gram": self.gram_roots})

    def take(self, which: np.ndarray | slice) -> "Solution":
        values = {name: array[which] for name, array in self.values.items()}
        return Solution(values, {name: roots.take(which) for name, roots in self.roots.items()})

    def in_order(self) -> "Solution":
        index = self["index"]
        return self if (index[1:] > index[:-1]).all() else self.take(np.argsort(index))

    @staticmethod
    def concatenate(parts: Sequence["Solution"]) -> "Solution":
        if len(parts) == 1:
            return parts[0]
        values = {name: np.concatenate([part[name] for part in parts]) for name in parts[0].values}
        roots = {name: Roots.concatenate([part.roots[name] for part in parts]) for name in parts[0].roots}
        return Solution(values, roots)

    def to_arrays(self) -> dict[str, np.ndarray]:
        nested = {
            f"{name}.{field}": array
            for name, roots in self.roots.items()
            for field, array in vars(roots).items()
        }
        return {**self.values, **nested}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Solution":
        fields: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            name, _, field = key.rpartition(".")
            fields.setdefault(name, {})[field] = array
        values = fields.pop("")
        return cls(values, {name: Roots(**parts) for name, parts in fields.items()})

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.to_arrays().values())
