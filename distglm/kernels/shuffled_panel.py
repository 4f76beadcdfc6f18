"""A permutation test on one panel of outcomes: choose the kernels, and feed them batches of shuffles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distglm.kernels import gaps, normal_scores, null_counts, robust, shuffled_fits, studentised
from distglm.kernels.basis import Rows
from distglm.kernels.contrasts import Contrast
from distglm.kernels.null_counts import NullCounts, lowest_tie
from distglm.kernels.partition import Partition
from distglm.kernels.screening import Screen
from distglm.kernels.shuffles import Shuffles
from distglm.kernels.status import Status

_BATCH_BYTES = 16 * 2**20  # of shuffled designs, or of their statistics
_SCREENED_COLUMNS, _EXACT_COLUMNS = 2048, 384  # of shuffled designs in one product


@dataclass(frozen=True)
class ShuffleTest:
    """All that a task needs besides its data. One-sided tests look at the upper tail.

    Attributes
    ----------
    errors, groups
        A key of `studentised.ESTIMATORS` and each row's variance group or cluster; None for pooled errors.
    as_z
        Whether statistics are turned into z, so that outcomes with different df compare.
    """

    partition: Partition
    shuffles: Shuffles
    smith: bool
    joint: bool
    two_sided: bool
    as_z: bool
    step_down: bool
    robust: robust.Robust | None
    errors: str | None
    groups: np.ndarray

    @property
    def tolerance(self) -> float:
        """For ties."""
        return max(1e-10, 100 * self.robust.tol if self.robust else 0)

    @property
    def pooled(self) -> bool:
        return self.robust is None and self.errors is None

    @property
    def rough_seconds(self) -> float:
        """For one shuffle of one value; only to size tasks."""
        width = len(self.partition.columns)
        if self.pooled:
            return 2e-11 * (1 + (self.partition.n_tested if self.smith else width)) * (5 if self.as_z else 1)
        return (2e-8 if self.robust else 1e-10) * (3 + width)

    def bars(self, observed: np.ndarray) -> np.ndarray:
        """What a shuffle must reach to count against each outcome."""
        return lowest_tie(np.abs(observed) if self.two_sided else observed, self.tolerance)

    def on_scale(self, stat: np.ndarray, df: np.ndarray | float) -> np.ndarray:
        convert = normal_scores.exact_scores if self.errors == "Welch" else normal_scores.scores
        return convert(stat, df, self.partition.n_tested, self.joint) if self.as_z else stat

    def batches(
        self, numbers: range, n_columns: int, most_columns: int, n_outcomes: int = 0
    ) -> Iterator[range]:
        fitting = _BATCH_BYTES // (8 * max(n_columns * self.shuffles.n_rows, n_outcomes))
        size = max(min(fitting, most_columns // n_columns), 1)
        return (numbers[start : start + size] for start in range(0, len(numbers), size))


class _Outcomes:
    """Outcomes that one kernel serves."""

    def __init__(self, test: ShuffleTest, residuals: np.ndarray) -> None:
        self.test, self.residuals = test, residuals
        residuals /= np.sqrt(np.einsum("ji,ji->j", residuals, residuals))[:, None]
        self.n_columns = len(test.partition.columns)

    def batch(self, numbers: range) -> np.ndarray:
        """(n_shuffles, n_outcomes), on the test's scale."""
        raise NotImplementedError

    @cached_property
    def observed(self) -> np.ndarray:
        return self.batch(range(1))[0]

    def count(
        self, numbers: range, keep: np.ndarray | None = None, places: np.ndarray | slice = slice(0)
    ) -> NullCounts:
        """The statistics themselves go to `keep[:, places]`, if that is given."""
        test, parts = self.test, list[NullCounts]()
        bars = test.bars(self.observed)
        ascending = np.argsort(bars if test.step_down else bars[:0])
        for batch in test.batches(numbers, self.n_columns, _EXACT_COLUMNS, bars.size):
            found = self.batch(batch)
            new = NullCounts(*null_counts.count(found, bars, test.two_sided, ascending, batch.start))
            parts = [null_counts.over_shuffles([*parts, new])]
            if keep is not None:
                keep[batch.start - numbers.start : batch.stop - numbers.start, places] = found
        return parts[0]


class _Complete(_Outcomes):
    """Least squares without gaps."""

    def __init__(self, test: ShuffleTest, residuals: np.ndarray) -> None:
        super().__init__(test, residuals)
        self.n_columns = test.partition.n_tested if test.smith else self.n_columns - test.partition.n_still
        self.settings = test.partition.n_tested, test.partition.df, test.joint

    def designs(self, numbers: range) -> np.ndarray:
        return self.test.partition.shuffled(*self.test.shuffles.draw(numbers), self.test.smith, complete=True)

    def unscaled(self, numbers: range) -> np.ndarray:
        return shuffled_fits.complete_statistics(self.designs(numbers), self.residuals, *self.settings)

    def batch(self, numbers: range) -> np.ndarray:
        return self.test.on_scale(self.unscaled(numbers), self.test.partition.df)

    def count(
        self, numbers: range, keep: np.ndarray | None = None, places: np.ndarray | slice = slice(0)
    ) -> NullCounts:
        if keep is not None:
            return super().count(numbers, keep, places)
        test, parts = self.test, list[NullCounts]()
        bars = test.bars(self.unscaled(range(1))[0])
        screen = Screen(self.residuals, bars, *self.settings, test.two_sided)
        for batch in test.batches(numbers, self.n_columns, _SCREENED_COLUMNS):
            new = screen.count(self.designs(batch), batch.start, test.step_down)
            parts = [null_counts.over_shuffles([*parts, new])]
        maxima, steps = parts[0].maxima, parts[0].steps
        steps[:, 1] = test.bars(self.observed)[screen.order[np.searchsorted(screen.bars, steps[:, 1])]]
        steps[:, 2] = test.on_scale(steps[:, 2], test.partition.df)
        return replace(
            parts[0], maxima=np.where(maxima > -np.inf, test.on_scale(maxima, test.partition.df), maxima)
        )


class _Patterned(_Outcomes):
    """Least squares with gaps, or with studentised errors. A gap goes wherever its row is shuffled."""

    def __init__(self, test: ShuffleTest, residuals: np.ndarray) -> None:
        missing = np.isnan(residuals)
        table, pattern = gaps.distinct(gaps.bit_words(missing))
        order, seen = np.argsort(pattern), np.ones((len(table), missing.shape[1]), bool)
        seen[pattern] = ~missing
        self.place = np.argsort(order)
        self.patterns, self.bits = (pattern[order], seen), (table, gaps.bit_words(seen[0]))
        super().__init__(test, np.nan_to_num(residuals[order], copy=False))

    def batch(self, numbers: range) -> np.ndarray:
        test = self.test
        orders, signs = test.shuffles.draw(numbers)
        designs = test.partition.shuffled(orders, signs, test.smith, complete=False)
        common = designs, self.residuals, test.partition.n_tested, test.joint, *self.patterns
        if test.errors is None and not test.partition.levels.size:
            stat, df = shuffled_fits.gappy_statistics(*common, *self.bits)
        else:
            estimator, groups = studentised.ESTIMATORS[test.errors], test.groups[orders]
            absorbed = test.partition.levels, test.partition.scale
            stat, df = studentised.studentised_statistics(*common, estimator, groups, *absorbed)
        return test.on_scale(stat, df).take(self.place, axis=1)


class _Robust(_Outcomes):
    """Every shuffle is iterated to convergence."""

    def __init__(self, test: ShuffleTest, residuals: np.ndarray) -> None:
        self.test, self.residuals, self.n_columns = test, residuals, len(test.partition.columns)
        size = test.partition.n_tested
        weights = np.eye(size, self.n_columns, self.n_columns - size)
        self.contrast = Contrast(weights, np.zeros(size), np.zeros(size), test.partition.contrast.tolerance)

    def batch(self, numbers: range) -> np.ndarray:
        test, contrast = self.test, self.contrast
        assert test.robust is not None
        stat, df = np.empty((2, len(numbers), len(self.residuals)))
        for k, design in enumerate(test.partition.shuffled(*test.shuffles.draw(numbers), test.smith, False)):
            if not design.any(axis=1).all():
                stat[k], df[k] = np.nan, 1
                continue
            rows = Rows(design, np.ones(design.shape[1]), False)
            solution = robust.fit_panel(rows, self.residuals.T, test.partition.noise, test.robust)[0]
            with np.errstate(all="ignore"):
                if test.joint:
                    found = contrast.sums_of_squares(solution) / (len(contrast) * solution["variance"])
                else:
                    found = (contrast.effects(solution) / contrast.standard_errors(solution))[:, 0]
            stat[k] = np.where(contrast.status(solution) == Status.OK, found, np.nan)
            df[k] = np.maximum(solution["df"], 1)
        return test.on_scale(stat, df)


class Panel:
    """Outcomes (n_obs, n_outcomes), all of which can be tested, ready to be shuffled."""

    def __init__(self, test: ShuffleTest, y: np.ndarray) -> None:
        residuals, gappy = test.partition.null_residuals(y, test.robust)
        self.size, self.parts = gappy.size, list[tuple[np.ndarray | slice, _Outcomes]]()
        if test.pooled and 0 < gappy.sum() < gappy.size:
            for kind, which in ((_Complete, np.flatnonzero(~gappy)), (_Patterned, np.flatnonzero(gappy))):
                self.parts.append((which, kind(test, residuals[which])))
        else:
            only = _Robust if test.robust else _Complete if test.pooled and not gappy.any() else _Patterned
            self.parts.append((slice(None), only(test, residuals)))
        self.place = np.argsort(np.concatenate([np.arange(self.size)[which] for which, _ in self.parts]))

    def observed(self) -> np.ndarray:
        return np.concatenate([part.observed for _, part in self.parts])[self.place]

    def count(self, numbers: range, keep: np.ndarray | None = None) -> NullCounts:
        """Fill `keep`, (n_shuffles, n_outcomes), with the statistics themselves if it is given."""
        counts = [part.count(numbers, keep, which) for which, part in self.parts]
        return null_counts.over_outcomes(counts).take(self.place)
