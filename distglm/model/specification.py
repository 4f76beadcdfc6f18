"""What was fitted: everything about a fit that all outcomes share."""

from dataclasses import dataclass

from distglm.kernels.basis import Basis
from distglm.kernels.robust import Robust
from distglm.model.design import Design
from distglm.model.grid import Grid
from distglm.model.survey import RowCounts

FEATURES = {
    "weights": "weights",
    "robust": "robust reweighting",
    "sandwich": "sandwich errors",
    "clustered": "clustered errors",
    "varying": "weights or covariates that differ by outcome",
    "absorbed": "an absorbed factor",
    "moderated": "moderated variances",
}


@dataclass(frozen=True)
class Specification:
    design: Design
    basis: Basis
    grid: Grid
    dim: str
    rows: RowCounts
    robust: Robust | None
    absent_chunks: dict[str, int]
    vcov: str | None = None
    cluster: str | None = None

    @property
    def features(self) -> frozenset[str]:
        present = {
            "weights": self.design.weights,
            "robust": self.robust,
            "clustered": self.cluster,
            "sandwich": self.vcov and not self.cluster,
        }
        return frozenset(name for name, value in present.items() if value)

    @property
    def estimator(self) -> str:
        if self.robust is not None:
            textbook = "" if self.robust.leverage else ", no leverage adjustment"
            return f"robust regression ({self.robust.psi}, tuning {self.robust.cutoff:g}{textbook})"
        return "weighted least squares" if self.design.weights else "ordinary least squares"
