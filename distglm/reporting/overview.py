"""What a fit's summaries say about it: the model, what was dropped and why, and the coefficients."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from distglm.errors import DistGLMError
from distglm.kernels import contrasts
from distglm.kernels.basis import Basis
from distglm.kernels.solution import Solution
from distglm.kernels.status import TESTABLE, Status
from distglm.model.fitted import Fit
from distglm.reporting.tables import Table, counted, text

_REASONS = {
    Status.MASKED: "outside the mask",
    Status.NO_DATA: "no observed values",
    Status.INFINITE: "an infinite or undefined value",
    Status.NO_RESIDUAL_DF: "too few observations for the model",
    Status.CONSTANT: "the same value in every observation",
    Status.EXACT_FIT: "an exact fit, with no residual variance",
    Status.NOT_ESTIMABLE: "missing values that leave the hypothesis not estimable",
    Status.ZERO_SCALE: "an error scale of zero",
    Status.NOT_CONVERGED: "a fit that did not converge",
}
_MOST_COEFFICIENTS = 40
_QUANTILE_OUTCOMES = 100_000
_QUANTILES = {"5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95}


@dataclass(frozen=True)
class Overview:
    """`n` and `df` have a value for each testable outcome."""

    fit: Fit
    statuses: np.ndarray
    n: np.ndarray
    df: np.ndarray

    @classmethod
    def of(cls, fit: Fit) -> "Overview":
        values = fit.gather("summarising", _counts)
        testable = np.isin(values["status"], TESTABLE)
        return cls(
            fit,
            np.bincount(values["status"], minlength=len(Status)),
            values["n"][testable],
            values["df"][testable],
        )

    @property
    def n_incomplete(self) -> int:
        return int((self.n < self.fit.specification.rows.used).sum())

    @property
    def n_used(self) -> int:
        """A lone outcome's missing values drop rows just as a predictor's do."""
        specification = self.fit.specification
        return int(self.n[0]) if specification.grid.size == self.n.size == 1 else specification.rows.used

    def facts(self) -> list[tuple[str, str]]:
        specification = self.fit.specification
        design, grid, rows = specification.design, specification.grid, specification.rows
        facts = [("Estimator", specification.estimator)]
        optional = {
            "Variances": "moderated by empirical Bayes" if "moderated" in self.fit.features else None,
            "Weights": design.any_weights,
            "Absorbed": design.formula.absorbed,
            "By outcome": ", ".join(filter(None, [*design.formula.varying, design.formula.varying_weights])),
        }
        facts += [(name, value) for name, value in optional.items() if value]
        facts.append(
            ("Observations", f"{self.n_used:,}" + (f" of {rows.total:,}" if self.n_used < rows.total else ""))
        )
        if grid.dims:
            shape = " \u00d7 ".join(f"{dim} {size:,}" for dim, size in grid.sizes.items())
            facts.append(
                (
                    "Outcomes",
                    f"{grid.size:,} ({shape if len(grid.dims) > 1 else grid.dims[0]}), "
                    f"of which {self.n.size:,} have a result",
                )
            )
        aliased = (
            "; the coefficients are the minimum-norm solution" if self.fit.rank < design.n_columns else ""
        )
        facts.append(("Design", f"{counted(design.n_columns, 'column')} of rank {self.fit.rank}{aliased}"))
        if self.df.size:
            facts.append(
                ("Posterior df" if "moderated" in self.fit.features else "Residual df", span_text(self.df))
            )
        if grid.size == 1:
            scale = "Robust scale" if specification.robust else "Residual SD"
            facts += [(scale, text(self.fit.sigma.item())), ("R²", text(self.fit.r2.item()))]
        for name, levels in design.levels.items():
            more = f", … ({len(levels):,} levels)" if len(levels) > 8 else ""
            facts.append((f"Factor {name}", ", ".join(map(str, levels[:8])) + more))
        return facts

    def dropped(self) -> list[tuple[str, str]]:
        """How much was dropped, and why."""
        specification = self.fit.specification
        rows, weights = specification.rows, specification.design.weights
        lines = [
            (counted(count, "observation"), f"{name} is missing{' or zero' if name == weights else ''}")
            for name, count in rows.dropped_by.items()
        ]
        if len(lines) > 1:
            lines.append((counted(self.fit.n_dropped, "observation"), "in all, each counted once"))
        if self.n_incomplete and specification.grid.size == 1:
            lines.append((counted(rows.used - int(self.n[0]), "observation"), "the outcome is missing"))
        elif self.n_incomplete:
            why = f"missing values, dropped for that outcome alone; the fewest left is {self.n.min():,}"
            lines.append((f"part of {counted(self.n_incomplete, 'outcome')}", why))
        lines += [
            (counted(int(count), "outcome"), reason(code))
            for code, count in enumerate(self.statuses)
            if count and code not in TESTABLE
        ]
        lines += [
            (counted(count, "chunk"), f"absent from {name} in the store, and read as its fill value")
            for name, count in specification.absent_chunks.items()
        ]
        return lines

    def coefficients(self) -> Table | None:
        """Estimates and tests for one outcome; quantiles for many."""
        fit, specification = self.fit, self.fit.specification
        names = specification.design.names[:_MOST_COEFFICIENTS]
        cut = f" The first {len(names)} coefficients." if len(names) < specification.design.n_columns else ""
        if specification.grid.size == 1:
            return Table.of(_tests_of(fit, names), cut.strip())
        step = -(-self.n.size // _QUANTILE_OUTCOMES) or 1
        values = np.vstack(fit.summaries.map("summarising", _estimates, specification.basis, step))
        if not len(values):
            return None
        frame = pd.DataFrame(
            np.quantile(values, list(_QUANTILES.values()), axis=0).T, columns=list(_QUANTILES)
        )
        frame.insert(0, "", [*names, "(sigma)", "(R²)"])
        return Table.of(
            frame,
            f"Quantiles over {'a sample of ' if step > 1 else ''}{counted(len(values), 'outcome')}.{cut}",
        )


def reason(code: int) -> str:
    return _REASONS[Status(code)]


def span_text(values: np.ndarray) -> str:
    low, high = text(float(values.min())), text(float(values.max()))
    return low if low == high else f"{low} to {high}"


def _counts(solution: Solution) -> dict[str, np.ndarray]:
    return {name: solution[name] for name in ("status", "n", "df")}


def _estimates(solution: Solution, basis: Basis, step: int) -> np.ndarray:
    some = solution.take(np.flatnonzero(solution["status"] == Status.OK)[::step])
    if not len(some):
        return np.empty((0, min(basis.null.shape[1], _MOST_COEFFICIENTS) + 2))
    return np.column_stack(
        [contrasts.coefficients(some, basis)[:, :_MOST_COEFFICIENTS], some["sigma"], some["r2"]]
    )


def _tests_of(fit: Fit, names: list[str]) -> pd.DataFrame:
    rows, estimates = [], fit.coef.values.ravel()
    for k, name in enumerate(names):
        row = {"": name, "estimate": estimates[k]}
        with suppress(DistGLMError):  # not estimable
            test = fit.test(np.eye(1, estimates.size, k)[0])
            row |= {
                "t" if key == "stat" else key: test[key].item()
                for key in ("se", "ci_low", "ci_high", "stat", "df", "p")
            }
        rows.append(row)
    return pd.DataFrame(rows)
