"""The fit of several sets of rows, from each one's summaries."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from distglm.engine.combining import combine_summaries
from distglm.engine.graph import one_blas_thread
from distglm.engine.summaries import Summaries, loaded
from distglm.errors import DistGLMError
from distglm.kernels.combining import Joint, gram_factors
from distglm.kernels.rebasing import Frame, joint_basis, level_of
from distglm.kernels.solution import Solution
from distglm.model.design import Design
from distglm.model.growth.recoding import recoding
from distglm.model.growth.roster import Roster
from distglm.model.specification import Specification
from distglm.model.survey import RowCounts

_FEWEST_VALUES, _FEWEST_COUNTED_ROWS = 10, 30


@dataclass(frozen=True)
class Census:
    """The outcomes that some summaries hold, their size, and totals by which their rows can be recognised."""

    index: np.ndarray
    n_bytes: int
    totals: list[float]
    distinctive: bool

    @classmethod
    def of(cls, summaries: Summaries, rows: RowCounts) -> "Census":
        indexes, sizes, sums, whole = zip(*summaries.map("listing outcomes", _count), strict=True)
        index, totals = np.sort(np.concatenate(indexes)), np.sum(sums, axis=0)
        # Small counts agree by chance, and the totals of a value or two would give them away.
        by_chance = all(whole) and (
            rows.used < _FEWEST_COUNTED_ROWS or np.isclose(totals[2], totals[3], 1e-12, 0)
        )
        distinctive = totals[0] >= _FEWEST_VALUES and not by_chance
        return cls(index, sum(sizes), totals.tolist(), bool(distinctive))


def _count(solution: Solution) -> tuple[np.ndarray, int, list[float], bool]:
    usable = np.isfinite(solution["rss"])
    n, mean, tss, rss = (solution[name][usable] for name in ("n", "mean", "tss", "rss"))
    whole = bool(np.allclose(n * mean, np.round(n * mean), 0, 1e-6))
    return solution["index"], solution.nbytes, [n.sum(), n @ np.abs(mean), tss.sum(), rss.sum()], whole


@dataclass(frozen=True)
class Share:
    """One set of rows, fitted in a basis of its own. Its columns times `recoding` are the joint design's."""

    summaries: Summaries
    frame: Frame
    recoding: np.ndarray
    rows: RowCounts
    roster: Roster
    census: Census

    @classmethod
    def of(
        cls,
        own: Specification,
        summaries: Summaries,
        census: Census,
        joint: Design,
        constants: Mapping[str, Any],
    ) -> "Share":
        assert own.dependence is not None and own.roster is not None
        with one_blas_thread():
            frame, mix = Frame.of(own.basis, own.dependence), recoding(own.design, joint, constants)
        return cls(summaries, frame, mix, own.rows, own.roster, census)

    @property
    def batches(self) -> Sequence[Sequence[float]]:
        return self.roster.batches or ([self.census.totals] if self.census.distinctive else [])

    def repeats(self, other: "Share") -> bool:
        """Whether both hold one set of rows, as far as can be told without ids."""
        if self.roster.names and other.roster.names:
            return False
        return any(np.allclose(*pair, 1e-10, 0) for pair in itertools.product(self.batches, other.batches))


def combined(
    first: Specification, design: Design, shares: Sequence[Share]
) -> tuple[Specification, Summaries]:
    """The fit of all the shares' rows, at the outcomes that every one has. The rest is taken from `first`."""
    index = reduce(np.intersect1d, [share.census.index for share in shares])
    if not index.size:
        raise DistGLMError("The fits' masks have no outcome in common.")
    with one_blas_thread():
        factors = [
            gram_factors(loaded(share.summaries.parts[0]).gram_roots.take(slice(0)))[0] for share in shares
        ]
        basis, dependence, links = joint_basis(
            [share.frame for share in shares], [share.recoding for share in shares], factors, design.constant
        )
    rows = total_rows([share.rows for share in shares])
    joint = Joint(links, level_of(basis), basis.noise, rows.used, design.formula.has_layers)
    n_bytes = sum(share.census.n_bytes for share in shares)
    summaries = combine_summaries([share.summaries for share in shares], joint, index, n_bytes)
    batches = [batch for share in shares if not share.roster.sums for batch in share.batches]
    roster = Roster.union([share.roster for share in shares], batches)
    specification = replace(
        first, design=design, basis=basis, rows=rows, dependence=dependence, roster=roster
    )
    return specification, summaries


def total_rows(counts: Sequence[RowCounts]) -> RowCounts:
    return RowCounts(
        sum(each.total for each in counts),
        sum(each.used for each in counts),
        total_counts([each.dropped_by for each in counts]),
        sum(each.log_weights for each in counts),
    )


def total_counts(counts: Sequence[Mapping[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def joint_means(means: Sequence[Mapping[str, float]], counts: Sequence[RowCounts]) -> dict[str, float]:
    """Of the variables whose mean is known in every set of rows."""
    used = [each.used for each in counts]
    return {
        name: float(np.average([each[name] for each in means], weights=used))
        for name in means[0]
        if all(name in each for each in means)
    }
