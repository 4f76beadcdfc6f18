"""What was fitted: everything about a fit that all outcomes share."""

from dataclasses import dataclass

import numpy as np

from distglm.kernels.basis import Basis
from distglm.kernels.robust import Robust
from distglm.model.design import Design
from distglm.model.error_models import ErrorModel
from distglm.model.grid import Grid
from distglm.model.growth.roster import Roster
from distglm.model.survey import RowCounts

FEATURES = {
    "weights": "weights",
    "robust": "robust reweighting",
    "sandwich": "sandwich errors",
    "clustered": "clustered errors",
    "varying": "weights or covariates that differ by outcome",
    "absorbed": "an absorbed factor",
    "covariance": "a model of the errors' covariance",
    "moderated": "moderated variances",
}


@dataclass(frozen=True)
class Specification:
    """Only a fit that can take more rows has a `roster`, and a `dependence` as in `kernels.rebasing`."""

    design: Design
    basis: Basis
    grid: Grid
    dim: str
    rows: RowCounts
    robust: Robust | None
    absent_chunks: dict[str, int]
    vcov: str | None = None
    cluster: str | None = None
    errors: ErrorModel | None = None
    roster: Roster | None = None
    dependence: np.ndarray | None = None

    @property
    def features(self) -> frozenset[str]:
        present = {
            "weights": self.design.weights,
            "robust": self.robust,
            "clustered": self.cluster,
            "sandwich": self.vcov and not self.cluster,
            "covariance": self.errors,
            "varying": self.design.formula.has_layers,
            "absorbed": self.design.formula.absorbed,
        }
        return frozenset(name for name, value in present.items() if value)

    @property
    def estimator(self) -> str:
        if self.errors is not None:
            return self.errors.description
        if self.robust is not None:
            textbook = "" if self.robust.leverage else ", no leverage adjustment"
            return f"robust regression ({self.robust.psi}, tuning {self.robust.cutoff:g}{textbook})"
        weighted = self.design.any_weights
        clustered = f" clustered by {self.cluster}" if self.cluster else ""
        errors = f" with {self.vcov} errors{clustered}" if self.vcov else ""
        return f"{'weighted' if weighted else 'ordinary'} least squares{errors}"
