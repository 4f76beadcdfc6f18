"""Run trials, judge their error rates and print them as Markdown."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

LEVELS = np.array([0.05, 1e-3, 1e-4])
CONDITIONS = ("outliers", "skew", "unequal", "dependent", "missing")
TOLERANCE = 1.1  # the tests are approximations, which enough trials would always tell from the truth
_FALSE_ALARM = 1e-4  # for each cell, of which there are hundreds
_LEAST_EXPECTED = 10
_MOST_STRESSED = 5000

Trials = Callable[[np.random.Generator, int, int, str | None], tuple[np.ndarray, np.ndarray]]
"""(generator, true nulls, true effects, condition) to the errors made at each level, and the effects found."""


def below(p: np.ndarray) -> np.ndarray:
    """(n_tested, n_levels). Outcomes without a test don't count, but there must be few."""
    tested = p[np.isfinite(p)]
    assert tested.size >= 0.8 * p.size - 2, "too many outcomes have no test"
    return tested[:, None] <= LEVELS


@dataclass(frozen=True)
class Rates:
    errors: np.ndarray
    trials: int
    power: float

    @property
    def ratios(self) -> np.ndarray:
        return self.errors / self.trials / LEVELS[: self.errors.size]

    @property
    def liberal(self) -> np.ndarray:
        return self.errors > stats.binom.isf(
            _FALSE_ALARM, self.trials, TOLERANCE * LEVELS[: self.errors.size]
        )


@dataclass(frozen=True)
class Case:
    """A row of a table. It is not `judged` if it breaks the method's assumptions, or the method is a textbook's."""

    name: str
    trials: Trials
    count: int = 200_000
    conditions: tuple[str, ...] = ()
    judged: bool = True

    def measure(self, count: int, condition: str | None = None, seed: int = 0) -> Rates:
        rng = np.random.default_rng([seed, zlib.crc32(f"{self.name}, {condition}".encode())])
        errors, found = self.trials(rng, count, min(count // 5 + 1, _MOST_STRESSED), condition)
        return Rates(errors.sum(axis=0), len(errors), float(found.mean()) if found.size else np.nan)


def tabulate(cases: Sequence[Case], scale: float, seed: int) -> list[str]:
    """Print a table, and return the names of the liberal defaults. Liberal rates are in bold."""
    conditions = [name for name in CONDITIONS if any(name in case.conditions for case in cases)]
    n_levels = max(int((max(case.count for case in cases) * scale * LEVELS >= _LEAST_EXPECTED).sum()), 1)
    levels = [f"{level:.4f}".strip("0") for level in LEVELS[:n_levels]]
    _print_row(header := ["Case", "Trials", *levels, "Power", *map(str.capitalize, conditions)])
    print("|---" * len(header) + "|")
    liberal = []
    for case in cases:
        count = max(round(case.count * scale), 2)
        own, stressed = (
            case.measure(count, None, seed),
            max(min(count // 2, round(_MOST_STRESSED * scale)), 2),
        )
        others = {name: case.measure(stressed, name, seed) for name in case.conditions}
        # Values that are missing at random break no method's assumptions.
        if case.judged and (own.liberal.any() or ("missing" in others and others["missing"].liberal.any())):
            liberal.append(case.name)
        shown = [k == 0 or count * LEVELS[k] >= _LEAST_EXPECTED for k in range(n_levels)]
        _print_row(
            [
                case.name + " †" * (not case.judged),
                f"{count // 1000}k" if count % 1000 == 0 else str(count),
                *(_ratio(own, k) if shown[k] and k < own.errors.size else "" for k in range(n_levels)),
                _power(own),
                *(_both(others[name]) if name in others else "" for name in conditions),
            ]
        )
    return liberal


def _ratio(rates: Rates, level: int, digits: int = 2) -> str:
    text = f"{rates.ratios[level]:.{digits if rates.ratios[level] < 10 else 0}f}"
    return f"**{text}**" if rates.liberal[level] else text


def _power(rates: Rates) -> str:
    return "" if np.isnan(rates.power) else f"{rates.power:.0%}"


def _both(rates: Rates) -> str:
    return ", ".join(filter(None, [_ratio(rates, 0, 1), _power(rates)]))


def _print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |", flush=True)
