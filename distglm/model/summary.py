"""`Fit.summary()`: R's table for one outcome, and an overview for many."""

from typing import TYPE_CHECKING

import numpy as np
import scipy.linalg

from distglm.kernels import contrasts
from distglm.kernels.solution import Solution
from distglm.kernels.status import Status
from distglm.model.hypothesis import Hypothesis
from distglm.model.inference import test_arrays

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
_LEGEND = "Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"


class Summary(str):
    """Text that shows itself without quotes at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def summarise(fit: "Fit") -> Summary:
    values = fit.gather("summarising", _values)
    body = (
        _one_outcome(fit, {name: each[0] for name, each in values.items()})
        if fit.specification.grid.size == 1
        else _overview(fit, values)
    )
    return Summary("\n".join([*_header(fit), "", *body]))


def _values(solution: Solution) -> dict[str, np.ndarray]:
    return {name: solution[name] for name in ("sigma", "r2", "n", "df", "status")}


def _header(fit: "Fit") -> list[str]:
    specification = fit.specification
    design, rows = specification.design, specification.rows
    formula, weights = design.formula, design.any_weights
    estimator = specification.estimator + (f", weights {weights}" if weights else "")
    lines = [
        f"Formula:   {fit.formula}",
        f"Estimator: {estimator}" + (", moderated" if "moderated" in fit.features else ""),
    ]
    causes = ", ".join(f"{name}: {count}" for name, count in rows.dropped_by.items())
    reason = "a missing predictor" + (" or a missing or zero weight" if design.weights else "")
    lines.append(
        f"Rows:      {rows.total}"
        + (f", of which {fit.n_dropped} dropped for {reason} ({causes})" if causes else "")
    )
    for name, levels in design.levels.items():
        shown = ", ".join(map(str, levels[:8])) + (f", ... ({len(levels)} levels)" if len(levels) > 8 else "")
        lines.append(f"Factor:    {name} ({shown})")
    if formula.absorbed:
        lines.append(f"Absorbed:  {formula.absorbed}")
    if formula.varying:
        lines.append(f"Varying:   {', '.join(formula.varying)} (by outcome)")
    if fit.rank < design.n_columns:
        lines.append(
            f"Rank:      {fit.rank} of {design.n_columns} columns; coefficients are the minimum-norm solution"
        )
    lines += [
        f"Absent:    {count} chunks of {name}, read as the store's fill value"
        for name, count in specification.absent_chunks.items()
    ]
    return lines


def _one_outcome(fit: "Fit", values: dict) -> list[str]:
    specification = fit.specification
    design, basis = specification.design, specification.basis
    n, df, r2, centred = values["n"], values["df"], values["r2"], basis.centring.active
    lines = ["Coefficients:", *_aligned(_coefficient_table(fit)), "---", _LEGEND, ""]
    if specification.errors:  # least squares' df and R squared say nothing about such a fit
        lines += [*_parameters(fit), f"Residual standard deviation: {_number(values['sigma'], 4)}"]
    else:
        label = "Robust residual scale" if specification.robust else "Residual standard error"
        lines.append(f"{label}: {_number(values['sigma'], 4)} on {df:.0f} degrees of freedom")
    if deleted := specification.rows.total - n:
        cause = "missingness or zero weight" if design.weights else "missingness"
        lines.append(f"  ({deleted} observations deleted due to {cause})")
    if df > 0 and not specification.errors:
        adjusted = 1 - (1 - r2) * (n - bool(centred or design.formula.absorbed)) / df
        lines.append(f"Multiple R-squared: {_number(r2, 4)},  Adjusted R-squared: {_number(adjusted, 4)}")
    if values["status"] != Status.OK:
        lines.append(f"Status: {_status_name(values['status'])}")
    elif basis.rank > centred:
        overall = test_arrays(fit, _all_but_the_mean(fit))
        stat, df_num, df, p = (overall[name][0] for name in ("stat", "df_num", "df", "p"))
        lines.append(
            f"F-statistic: {_number(stat, 4)} on {df_num:g} and {_number(df, 4)} DF,  p-value: {_p(p)}"
        )
    return lines


def _coefficient_table(fit: "Fit") -> list[list[str]]:
    """With a column of df, where they are not simply n - rank."""
    design, basis = fit.specification.design, fit.specification.basis
    coef, identity = fit.gather("summarising", _coefficients, basis), np.eye(design.n_columns)
    table = [["", "Estimate", "Std. Error", "df", "t value", "Pr(>|t|)", ""]]
    for k, (name, estimable) in enumerate(zip(design.names, basis.estimable(identity), strict=True)):
        stat = df = p = np.nan
        if estimable:
            result = test_arrays(
                fit, Hypothesis(name, "coefficient", identity[k : k + 1], np.zeros(1), joint=False)
            )
            stat, df, p = (result[key][0] for key in ("stat", "df", "p"))
        stars = next((mark for limit, mark in _STARS if p < limit), "")
        t = "NA" if np.isnan(stat) else f"{stat:.3f}"
        table.append(
            [name, _number(coef["coef"][0, k]), _number(coef["se"][0, k]), _number(df, 4), t, _p(p), stars]
        )
    return table if fit.features & {"clustered", "covariance"} else [row[:3] + row[4:] for row in table]


def _parameters(fit: "Fit") -> list[str]:
    """The numbers and short vectors among the covariance's parameters."""
    lines = []
    for name, parameter in fit.variance_components.squeeze().data_vars.items():
        if name != "status" and parameter.ndim <= 1 and 0 < parameter.size <= 12:
            labels = (
                [f"{label} = " for label in parameter[parameter.dims[0]].values] if parameter.ndim else [""]
            )
            shown = (
                label + _number(float(value), 4)
                for label, value in zip(labels, parameter.values.ravel(), strict=True)
            )
            lines.append(f"  {name}: {', '.join(shown)}")
    return ["Covariance parameters:", *lines] if lines else []


def _coefficients(solution: Solution, basis: contrasts.Basis) -> dict[str, np.ndarray]:
    return {
        "coef": contrasts.coefficients(solution, basis),
        "se": contrasts.coefficient_errors(solution, basis),
    }


def _all_but_the_mean(fit: "Fit") -> Hypothesis:
    """That the fitted values are constant: each kept column's coefficient, once the others are folded into it."""
    basis = fit.specification.basis
    centring = basis.centring
    order, size = centring.order, centring.order.size
    weights = np.eye(size)[order[basis.kept[centring.active :]]]
    weights -= np.outer(weights @ centring.constant, np.eye(size)[order[0]])
    if dropped := order[np.setdiff1d(np.arange(size), basis.kept)].tolist():
        weights[:, dropped] -= scipy.linalg.lstsq(basis.null[:, dropped], basis.null @ weights.T)[0].T
    return Hypothesis("all terms", "matrix", weights, np.zeros(len(weights)), joint=True)


def _overview(fit: "Fit", values: dict[str, np.ndarray]) -> list[str]:
    specification = fit.specification
    grid, status = specification.grid, values.pop("status")
    shape = " x ".join(f"{dim} {size}" for dim, size in grid.sizes.items())
    counts = ", ".join(
        f"{count} {_status_name(code)}" for code, count in enumerate(np.bincount(status)) if count
    )
    lines = [f"Outcomes:  {grid.size} ({shape}): {counts}"]
    if (good := status == Status.OK).any():
        coef = fit.coef.values.reshape(specification.design.n_columns, -1)
        rows = {
            **dict(zip(specification.design.names, coef, strict=True)),
            **{f"({name})": each for name, each in values.items()},
        }
        quantiles = {
            name: np.quantile(each[good].astype(float), [0, 0.25, 0.5, 0.75, 1])
            for name, each in rows.items()
        }
        table = [
            ["", "Min", "1Q", "Median", "3Q", "Max"],
            *([name, *(f"{v:.4g}" for v in each)] for name, each in quantiles.items()),
        ]
        lines += ["", "Over the outcomes that are ok:", *_aligned(table)]
    if "mean_weight" in fit.extras:
        weight = fit.mean_weight.to_series().dropna()
        lowest = ", ".join(f"{label} ({value:.2f})" for label, value in weight.nsmallest(5).items())
        lines += ["", f"Lowest mean robust weights (median {weight.median():.2f}): {lowest}"]
    return lines


def _status_name(code: int) -> str:
    return Status(code).name.lower().replace("_", " ")


def _number(value: float, digits: int = 5) -> str:
    if np.isnan(value):
        return "NA"
    if 10 ** (digits - 1) <= abs(value) < 1e10:
        return f"{value:.{int(digits > 4)}f}"
    return f"{value:.{digits}g}"


def _p(p: float) -> str:
    return "NA" if np.isnan(p) else "< 2e-16" if p < 2e-16 else f"{p:.3g}"


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    left = [k for k, heading in enumerate(table[0]) if not heading]
    return [
        "  ".join(
            cell.ljust(w) if k in left else cell.rjust(w)
            for k, (cell, w) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    ]
