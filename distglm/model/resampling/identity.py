"""What a checkpoint must match, in terms that don't depend on chunks, workers or machines."""

import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distglm.kernels.map_statistics import MapStatistic
from distglm.model.data import ModelData
from distglm.model.hypothesis import Hypothesis
from distglm.model.resampling.scheme import Scheme

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def digest(*arrays: np.ndarray) -> str:
    state = hashlib.sha256()
    for array in arrays:
        state.update(repr(array.shape).encode())
        state.update(array.tobytes())
    return state.hexdigest()


def identity(
    fit: "Fit",
    data: ModelData,
    hypothesis: Hypothesis,
    scheme: Scheme,
    inside: np.ndarray,
    statistic: MapStatistic | None,
) -> dict[str, Any]:
    """All but the outcomes' values and the settings that a result records."""
    shuffles, columns = scheme.shuffles, data.table.read()
    predictors = [
        pd.util.hash_array(values.astype(float if values.dtype.kind in "biuf" else object))
        for _, values in sorted(columns.items())
    ]
    graph = [] if statistic is None else [statistic.neighbours.indptr, statistic.neighbours.indices]
    extents = [] if statistic is None else [statistic.neighbours.extent.astype(np.float32)]
    design = fit.specification.design
    return {
        "model": repr((design.names, design.weights, design.formula.absorbed, fit.specification.robust)),
        "hypothesis": digest(hypothesis.weights.round(12) + 0.0, hypothesis.target + 0.0),
        "predictors": digest(*predictors, scheme.partition.used),
        "arrangements": digest(shuffles.members, shuffles.layout, shuffles.flipped, scheme.groups),
        "outcomes tested": digest(inside),
        "adjacency": digest(*graph, *extents),
    }
