"""What was fitted: everything about a fit that all outcomes share."""

from dataclasses import dataclass

from distglm.kernels.basis import Basis
from distglm.kernels.robust import Robust
from distglm.model.design import Design
from distglm.model.grid import Grid
from distglm.model.survey import RowCounts


@dataclass(frozen=True)
class Specification:
    design: Design
    basis: Basis
    grid: Grid
    dim: str
    rows: RowCounts
    robust: Robust | None
    absent_chunks: dict[str, int]

    @property
    def estimator(self) -> str:
        if self.robust is not None:
            textbook = "" if self.robust.leverage else ", no leverage adjustment"
            return f"robust regression ({self.robust.psi}, tuning {self.robust.cutoff:g}{textbook})"
        return "weighted least squares" if self.design.weights else "ordinary least squares"
