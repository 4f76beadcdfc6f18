"""`Fit.smoothness`: how smooth the errors are in space."""

from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import xarray as xr

from distglm.engine.bands import reduce_bands
from distglm.engine.lazy import per_observation
from distglm.kernels.coupling import Coupling, Sums, standardised
from distglm.kernels.resels import Region
from distglm.kernels.status import testable
from distglm.model.fields.spaces import Lattice, Mesh, space_of

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

SUPPORTED = ("weights", "robust", "clustered", "varying", "absorbed")

_measured: "WeakKeyDictionary[Fit, Measurement]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Measurement:
    """What one pass over the residuals found for the outcomes `inside`, which are the nodes of `space`."""

    inside: np.ndarray
    space: Lattice | Mesh
    coupling: Coupling

    @property
    def fwhm(self) -> np.ndarray:
        return self.space.fwhm(self.coupling.noise, self.coupling.df)

    @property
    def fwhm_in_cells(self) -> float:
        return self.space.fwhm_in_cells(self.coupling.noise, self.coupling.df)

    def regions(self, searched: np.ndarray) -> tuple[Region, Region]:
        """Some nodes, measured by the smoothness of the errors and by that of a test statistic."""
        coupling = self.coupling
        noise = self.space.region(coupling.noise, coupling.df, searched)
        if coupling.statistic is coupling.noise:
            return noise, noise
        return noise, self.space.region(coupling.statistic, coupling.df, searched)


def smoothness(fit: "Fit") -> xr.Dataset:
    """Estimate the errors' smoothness from the residuals. This reads the data once for each Fit.

    Returns
    -------
    xarray.Dataset
        `fwhm` on `axis`, with the attribute `units`: the width at half maximum of the Gaussian kernel that
        would make white noise as smooth. `resels` on `dimension`: the size of the fitted region in units of
        the FWHM, from its Euler characteristic (0) to its volume (3).
    """
    fit.require("smoothness", *SUPPORTED)
    measured = measure(fit)
    region = measured.regions(np.ones(measured.inside.size, bool))[0]
    return xr.Dataset(
        {
            "fwhm": ("axis", measured.fwhm, {"units": measured.space.units}),
            "resels": ("dimension", region.resels),
        },
        {"axis": np.array(measured.space.axes, object), "dimension": np.arange(4)},
        {"formula": fit.formula, "n_outcomes": measured.inside.size},
    )


def measure(fit: "Fit") -> Measurement:
    if fit not in _measured:
        specification = fit.specification
        inside = np.flatnonzero(testable(fit.status.values))
        space = space_of(specification.grid, inside)
        problem = fit.inputs()[1]
        residuals = per_observation(
            "standardised", problem, fit.summaries, standardised, specification.robust, problem.own
        )
        sums = reduce_bands("smoothness", residuals, inside, Sums.of, Sums.merge, space.edges)
        n = fit.n.values.reshape(-1)[inside].astype(float)
        df = np.minimum(fit.df.values.reshape(-1)[inside], n)
        _measured[fit] = Measurement(inside, space, Coupling.of(sums, space.edges, n, df))
    return _measured[fit]
