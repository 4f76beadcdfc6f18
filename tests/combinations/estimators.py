"""Every estimator: how distglm is asked for it, and how it is computed plainly."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

import distglm as dg
from tests.combinations import plain
from tests.covariance.dense import ar_correlation


@dataclass(frozen=True, eq=False)
class Estimator:
    """`solve(sample)` fits one outcome; with `pooled`, `solve(samples)` fits them all."""

    solve: Callable
    options: dict = field(default_factory=dict)
    term: str = ""
    pooled: bool = False
    moderated: bool = False
    rtol: float = 1e-7

    @property
    def least_squares(self):
        return self.solve is plain.least_squares


def _together(sample):
    return 1.0 * np.equal.outer(sample["family"], sample["family"])


def _serial(sample, rho):
    return rho ** abs(np.subtract.outer(sample["visit"], sample["visit"])) * _together(sample)


def _intercepts(sample, ratio):
    return np.eye(sample.n) + ratio * _together(sample)


def _effects(sample, ratio):
    return np.eye(sample.n) + ratio * _together(sample) * np.outer(sample.root, sample.root)


def _groups(sample, ratio):
    return np.diag(np.where(sample["sex"] == "M", ratio, 1.0))


def _known(sample):
    return ar_correlation([0.4], sample["visit"], sample["family"])


def _robust(psi):
    options = {"robust": dg.Robust(psi, calibrate=False)}
    return Estimator(partial(plain.robust, psi=psi), options, rtol=2e-5)


def _sandwich(kind, **options):
    options |= {"vcov": kind} | ({"cluster": "family"} if kind.startswith("CR") else {})
    return Estimator(partial(plain.sandwich, kind=kind), options)


def _reml(shape, grid, errors=None, term="", pooled=False):
    solve = partial(plain.pooled_reml if pooled else plain.own_reml, shape=shape, grid=grid)
    return Estimator(solve, {"errors": errors}, term, pooled, rtol=1e-4)


_RHO, _RATIOS = np.tanh(np.linspace(-4, 4, 25)), np.geomspace(1e-4, 1e4, 17)
_RUNS = {"by": "family", "time": "visit"}

ESTIMATORS = {
    "OLS": Estimator(plain.least_squares),
    "moderated": Estimator(plain.least_squares, moderated=True),
    "absorbed": Estimator(plain.least_squares, {"absorb": "family"}),
    "own weights": Estimator(plain.least_squares, {"weights": "own_w"}),
    "own covariate": Estimator(plain.least_squares, term="own_x"),
    "bisquare": _robust("bisquare"),
    "Huber": _robust("huber"),
    **{kind: _sandwich(kind) for kind in ("HC0", "HC1", "HC2", "HC3", "CR1", "CR2")},
    "absorbed HC3": _sandwich("HC3", absorb="family"),
    "absorbed CR1": _sandwich("CR1", absorb="family"),
    "absorbed CR2": _sandwich("CR2", absorb="family"),
    "known AR": Estimator(partial(plain.known, shape=_known), {"errors": dg.Covariance(ar=0.4, **_RUNS)}),
    "known blocks": Estimator(
        partial(plain.known, shape=lambda sample: _intercepts(sample, 1) / 2),
        {"errors": dg.Covariance(correlation=0.5, by="family")},
    ),
    "unwhitened": Estimator(
        partial(plain.unwhitened, shape=_known), {"errors": dg.Covariance(ar=0.4, **_RUNS, whiten=False)}
    ),
    "ReML blocks": _reml(_intercepts, np.append(-0.16, _RATIOS), dg.ReML(by="family"), pooled=True),
    "ReML groups": _reml(_groups, _RATIOS, dg.ReML(groups="sex"), pooled=True),
    "AR": _reml(_serial, _RHO, dg.AR(1, **_RUNS)),
    "pooled AR": _reml(_serial, _RHO, dg.AR(1, **_RUNS, pooled=True), pooled=True),
    "random intercept": _reml(_effects, np.append(0, _RATIOS), term="(1 | family)"),
    "Welch": _reml(_groups, _RATIOS, dg.Welch("sex")),
    "random variances": Estimator(plain.random_variances, {"errors": dg.Variances("known")}, rtol=1e-5),
    "fixed variances": Estimator(plain.fixed_variances, {"errors": dg.Variances("known", between=False)}),
}
ESTIMATORS["moderated unwhitened"] = replace(ESTIMATORS["unwhitened"], moderated=True)
