"""What the models with one covariance shape for all outcomes have in common."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from distglm.engine.design_rows import HeldDesign
from distglm.engine.passes import fit_panels
from distglm.engine.plan import Plan
from distglm.engine.summaries import Summaries
from distglm.kernels.contrasts import Contrast, Null
from distglm.kernels.covariance_null import covariance_null
from distglm.kernels.generalised import fit_generalised
from distglm.kernels.solution import Solution
from distglm.kernels.structure import Shape
from distglm.model.error_models import ErrorModel

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


class SharedShape(ErrorModel):
    whiten: bool

    @property
    def shares_shape(self) -> bool:
        return True

    def null(self, fit: "Fit", contrast: Contrast) -> Callable[[Solution], Null]:
        return partial(covariance_null, contrast=contrast)

    @property
    def _estimator(self) -> str:
        return f"{'generalised' if self.whiten else 'ordinary'} least squares"

    def _fit(self, plan: Plan, design: HeldDesign, shape: Shape, spread: np.ndarray) -> Summaries:
        arguments = design.basis.noise, shape, spread, self.whiten
        return fit_panels("generalised fit", plan, design, self.effort, fit_generalised, *arguments)[0]


def variances(solution: Solution) -> dict[str, np.ndarray]:
    return {"variance": solution["variance"], "status": solution["status"]}
