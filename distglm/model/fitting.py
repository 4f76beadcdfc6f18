"""`dg.fit`: check the request, then choose and run the estimator."""

import inspect
from dataclasses import replace
from typing import Any

import xarray as xr

from distglm.engine.least_squares import fit_least_squares
from distglm.engine.robust import calibration_rows, fit_robust
from distglm.engine.sandwich import fit_sandwich
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError, listing, unknown
from distglm.kernels.absorption import Absorption
from distglm.kernels.combining import about_the_mean
from distglm.kernels.rebasing import level_of
from distglm.kernels.robust import Robust
from distglm.kernels.sandwich import CLUSTERED, UNCLUSTERED, Sandwich
from distglm.kernels.solution import Solution
from distglm.model import error_models, grouping
from distglm.model.data import bind, with_varying
from distglm.model.error_models import ErrorModel
from distglm.model.fitted import Fit
from distglm.model.formula import parse
from distglm.model.growth.batch import dependence_in
from distglm.model.growth.roster import Ids, Roster, id_names
from distglm.model.origin import Origin, snapshot_of
from distglm.model.problem import make_problem
from distglm.model.specification import FEATURES, Specification
from distglm.model.survey import count_rows, learn_design, rows_fitted
from distglm.model.variables import Data, Variables


def fit(
    formula: str,
    data: Data,
    *,
    dim: str | None = None,
    mask: str | xr.DataArray | None = None,
    weights: str | None = None,
    robust: str | Robust | None = None,
    errors: str | ErrorModel | None = None,
    vcov: str | None = None,
    cluster: str | None = None,
    absorb: str | bool | None = None,
) -> Fit:
    """Fit one linear model to every outcome.

    It runs on the active Dask client, or else on threads.

    Parameters
    ----------
    formula
        Such as ``"gm ~ age + sex + site"``. A predictor that is shaped like the outcome differs by outcome.
    data
        A Dataset, a DataFrame, or the path or URL of a Zarr store. The outcome has the observation
        dimension and any others. NaN in an outcome drops that observation for that outcome alone.
    dim
        The observation dimension, where the predictors don't reveal it.
    mask
        The outcomes to fit: a variable's name or a boolean DataArray.
    weights
        Inverse variances: a variable's name, or an expression such as ``"1 / variance"``. They are one for
        each observation, or shaped like the outcome.
    robust
        ``"bisquare"``, ``"huber"`` or a `Robust`.
    errors
        A model of the errors' covariance, such as ``dg.AR(1)``. ``"independent"`` confirms that rows
        with the same subject id are to be taken as independent.
    vcov
        Sandwich errors: ``"HC0"`` to ``"HC3"``; with `cluster`, ``"CR1"`` or ``"CR2"`` (the default).
    cluster
        The name of a variable within whose groups the errors may be dependent.
    absorb
        The name of a factor to adjust for without estimating its levels. By default a factor of the formula
        with over 500 levels is absorbed; False prevents that.

    Examples
    --------
    >>> import pandas as pd
    >>> data = pd.DataFrame({"x": [0, 1, 2, 3], "y": [1.1, 2.9, 5.1, 6.9]})
    >>> float(fit("y ~ x", data).test("x").effect.round(2))
    1.96
    """
    return Model(**locals()).fit()


class Model:
    """A checked request, before the outcome is read. It takes the arguments of `fit`, which has their defaults."""

    def __init__(self, formula: str, data: Data, **options: Any) -> None:
        arguments = inspect.signature(fit).bind(formula, data, **options)
        arguments.apply_defaults()
        dim, mask, weights, robust, errors, vcov, cluster, absorb = arguments.kwargs.values()
        for option, value in {"weights": weights, "cluster": cluster, "absorb": absorb or None}.items():
            if not isinstance(value, str | None):
                raise DistGLMError(f"{option} must be the name of a variable, not a {type(value).__name__}.")
        self.robust = robust if isinstance(robust, Robust) else Robust(str(robust)) if robust else None
        self.vcov, self.cluster = _checked_vcov(vcov, cluster), cluster

        variables = Variables(data)
        parsed = parse(
            formula, [name for name in variables.one_dimensional() if name not in (weights, cluster, absorb)]
        )
        parsed, weights = with_varying(parsed, variables, weights)
        self.errors = _error_model(errors, parsed.random)
        if absorb is None and not (robust or parsed.has_layers or self.errors):
            absorb = grouping.worth_absorbing(parsed, variables)
        parsed = parsed.absorbing(absorb) if isinstance(absorb, str) else parsed
        _refuse_combinations(
            robust=self.robust,
            sandwich=self.vcov,
            varying=parsed.has_layers,
            absorbed=parsed.absorbed,
            covariance=self.errors,
        )
        if weights and self.errors and not self.errors.takes_weights:
            raise DistGLMError("A fit can't combine weights and known variances, which set the weights.")
        self.data = bind(parsed, variables, dim, weights, cluster, self.errors)
        if isinstance(mask, str):
            mask = xr.DataArray(variables[mask])
        inside = None if mask is None else self.data.grid.mask(mask)

        # With few outcomes a plain fit costs no more than a check, and makes the same refusals.
        thorough = (
            self.data.grid.size > 8
            or self.data.table.n_obs < 100_000
            or bool(robust or self.vcov or absorb or self.errors)
        )
        self.design, self.rows = learn_design(parsed, self.data.table, weights, self.data.declared, thorough)
        self.problem = make_problem(self.data, self.design, inside, bool(cluster or self.errors))
        self.basis = self.problem.design.basis
        if self.basis.rank == 0:
            count_rows(self.data.table, weights)
            beside = f" beside the absorbed {parsed.absorbed!r}" if parsed.absorbed else ""
            raise DistGLMError(f"No column of the design varies{beside}: {listing(self.design.names)}.")
        self._independent = isinstance(errors, str) and errors == "independent"
        if not self._independent:
            groupings = self.errors.dependent_within(self.data) if self.errors else []
            groupings += [grouping.codes(self.data.table, cluster)] if cluster else []
            grouping.refuse_repeated_ids(self.data, self.design, groupings)
        if cluster is not None:
            grouping.check_clusters(self.data, self.design, cluster, self.vcov)

    def fit(self) -> Fit:
        data, design = self.data, self.design
        data.warn_of_absent_chunks()
        can_grow = not (self.robust or self.vcov or self.errors or design.formula.absorbed)
        origin = Origin.of(data, self.problem, snapshot_of(data) if can_grow else None)
        summaries, extras = self._estimate()
        rows = self.rows or rows_fitted(data.table, design.weights, summaries)
        specification = Specification(
            design,
            self.basis,
            data.grid,
            data.dim,
            rows,
            self.robust,
            data.absent_chunks,
            self.vcov,
            self.cluster,
            self.errors,
        )
        if can_grow:
            names = id_names(data)
            roster = Roster.of(data.table, names, Ids.read(data, names) if names else None, self._independent)
            dependence = dependence_in(design, data.table, self.basis)
            specification = replace(specification, roster=roster, dependence=dependence)
            # Saving does this to every part. Doing it now keeps a loaded fit identical to this one.
            level = level_of(self.basis)
            parts = [
                about_the_mean(part, level) if isinstance(part, Solution) else part
                for part in summaries.parts
            ]
            summaries = replace(summaries, parts=parts)
        return Fit(specification, summaries, extras, origin)

    def _estimate(self) -> tuple[Summaries, dict[str, xr.DataArray]]:
        if self.errors:
            return self.errors.estimate(self.data, self.problem)
        if self.robust:
            return self._robust()
        return self._sandwich() if self.vcov else (fit_least_squares(self.problem), {})

    def _robust(self) -> tuple[Summaries, dict[str, xr.DataArray]]:
        assert self.robust is not None and self.rows is not None
        summaries, mean_weight = fit_robust(self.problem, self.robust)
        sampled = calibration_rows(self.problem, summaries, self.rows.used)
        extras = {"calibration_rows": xr.DataArray(sampled, dims=("sampled_row", "basis"))}
        if mean_weight is not None:
            extras["mean_weight"] = xr.DataArray(
                mean_weight, self.data.observation_coords(), self.data.dim
            ).compute()
        return summaries, extras

    def _sandwich(self) -> tuple[Summaries, dict[str, xr.DataArray]]:
        own = self.problem.own
        clusters = None if self.cluster is None else grouping.codes(self.data.table, self.cluster)
        sandwich = Sandwich(str(self.vcov), clusters, own if isinstance(own, Absorption) else None)
        extras = grouping.cluster_extras(sandwich, self.problem.held) if self.vcov == "CR2" else {}
        return fit_sandwich(self.problem, sandwich), extras


def _error_model(errors: str | ErrorModel | None, random: tuple[str, ...]) -> ErrorModel | None:
    if not isinstance(errors, str | ErrorModel | None):
        raise DistGLMError(
            f"errors must be a model such as dg.AR(1), or 'independent'; got a {type(errors).__name__}."
        )
    if isinstance(errors, str):
        errors = None if errors == "independent" else error_models.from_text(errors)
    if random and errors:
        raise DistGLMError("A fit can't combine random effects in the formula with a model in errors=.")
    return error_models.named("RandomEffects").from_json({"terms": random}) if random else errors


def _checked_vcov(vcov: str | None, cluster: str | None) -> str | None:
    if vcov is None:
        return None if cluster is None else "CR2"
    if vcov not in (*UNCLUSTERED, *CLUSTERED):
        raise unknown("vcov", vcov, [*UNCLUSTERED, *CLUSTERED])
    if (vcov in CLUSTERED) != (cluster is not None):
        raise DistGLMError(
            f"vcov={vcov!r} doesn't go with cluster={cluster!r}: CR1 and CR2 need a cluster, and HC takes none."
        )
    return vcov


def _refuse_combinations(**features: object) -> None:
    present = [name for name, value in features.items() if value]
    if len(present) > 1 and present != ["sandwich", "absorbed"]:
        raise DistGLMError(f"A fit can't combine {' and '.join(FEATURES[name] for name in present)}.")
