"""From a model's data and design to what the engine works on."""

import numpy as np

from distglm import settings
from distglm.engine.design_rows import HeldDesign, design_rows
from distglm.engine.graph import one_blas_thread
from distglm.engine.passes import Problem
from distglm.errors import DistGLMError
from distglm.kernels import absorption, varying
from distglm.kernels.basis import Basis
from distglm.model import grouping
from distglm.model.data import ModelData
from distglm.model.design import Design

_HELD_BLOCKS = 16  # how large a design may be, in blocks, when its rows can't be split


def make_problem(
    data: ModelData, design: Design, mask: np.ndarray | None, whole: bool, basis: Basis | None = None
) -> Problem:
    """The basis is found from the data, unless one is given. `whole` forbids splitting the design's rows."""
    formula, table = design.formula, data.table
    if not (formula.absorbed or formula.has_layers or whole):
        return Problem(data.outcome, mask, design_rows(table, design.build, design.constant, basis))
    needed, limit = 8 * table.n_obs * (design.n_columns + 4), _HELD_BLOCKS * settings.block_bytes()
    if needed > limit:
        raise DistGLMError(
            "Clusters, error models, absorbed factors and designs that differ by outcome need the whole design "
            f"in each task. It takes {needed / 2**20:.0f} MiB, and the limit is {_HELD_BLOCKS} times "
            f"distglm.block-size, {limit / 2**20:.0f} MiB."
        )
    own: absorption.Absorption | varying.Layers | None = None
    with one_blas_thread():
        x, scale = design.build(table.read(), table.n_obs)
        if formula.absorbed:
            own = absorption.Absorption(grouping.codes(table, formula.absorbed))
            x, found = own.design(x, scale)
        else:
            found = varying.basis_beside_layers(x, scale, design.constant, design.layers)
        basis = basis or found
        if formula.has_layers:
            own = varying.Layers(
                design.layers[basis.centring.order][basis.kept], formula.varying_weights is not None
            )
        return Problem(data.outcome, mask, HeldDesign(basis, basis.rows(x, scale)), own)
