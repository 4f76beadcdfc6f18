"""Which rows a model can use."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from distglm.engine.design_rows import Columns
from distglm.errors import DistGLMError


def is_missing(values: np.ndarray) -> np.ndarray | None:
    """Which values are missing, or None if none is. Empty text is missing."""
    if values.dtype.kind == "f":
        missing = np.isnan(values) if values.size and np.isnan(values.max()) else None
    else:
        missing = pd.isna(values) | (values == "") if values.dtype.kind in "OUT" else None
    return missing if missing is not None and missing.any() else None


@dataclass(frozen=True)
class RowFilter:
    """Drops the rows with a missing predictor, or with a weight that is missing or zero."""

    weights: str | None

    def dropped(self, columns: Columns) -> dict[str, np.ndarray]:
        """The rows that each variable rules out."""
        out = {
            name: missing for name, values in columns.items() if (missing := is_missing(values)) is not None
        }
        if self.weights is not None:
            weights = columns[self.weights]
            if (bad := (weights < 0) | (weights == np.inf)).any():
                raise DistGLMError(
                    f"Weights must be finite and not negative, but {self.weights!r} holds {weights[bad][0]}."
                )
            if not (weights > 0).all():
                out[self.weights] = ~(weights > 0)
        return out

    def select(self, columns: Columns) -> tuple[Columns, np.ndarray | None]:
        """The rows that are used, and which they are (None: all)."""
        if not (dropped := self.dropped(columns)):
            return columns, None
        keep = ~np.logical_or.reduce(list(dropped.values()))
        return {name: values[keep] for name, values in columns.items()}, keep
