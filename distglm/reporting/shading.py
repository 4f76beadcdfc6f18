"""How maps are coloured: every outcome is shown, the significant ones in full and the others faded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from distglm.errors import DistGLMError
from distglm.reporting.canvas import INK, Figure, add_colorbar, literal
from distglm.reporting.family import Family
from distglm.reporting.tables import place_text

_FADED = 0.45


@dataclass(frozen=True)
class Layer:
    """One variable on some of the outcomes' dimensions. The others are held at the peak, as `held` says."""

    values: np.ndarray
    significant: np.ndarray
    peak: tuple[int, ...]
    held: str
    label: str
    scale: ScalarMappable

    @classmethod
    def of(cls, family: Family, variable: str | None, dims: tuple[Any, ...]) -> "Layer":
        name = variable or default_variable(family)
        everywhere = (family.strength if name == "mlog10p" else family[name]).astype(float)
        peak = dict(zip(family.dims, map(int, np.unravel_index(family.peak, family.shape)), strict=True))
        if not set(dims) <= set(peak):
            raise DistGLMError(f"This map needs the dimensions {dims}, but the result has {family.dims}.")
        cut = tuple(slice(None) if dim in dims else at for dim, at in peak.items())
        kept = [dim for dim in family.dims if dim in dims]
        values, significant = (
            each.reshape(family.shape)[cut].transpose([kept.index(dim) for dim in dims])
            for each in (everywhere, family.significant)
        )
        places = family.where(np.array([family.peak]))
        held = place_text(places[[dim for dim in family.dims if dim not in dims and dim in places]])
        return cls(
            values,
            significant,
            tuple(peak[dim] for dim in dims),
            held,
            family.label(name),
            _scale(everywhere, name, family),
        )

    def colours(self, values: np.ndarray, significant: np.ndarray, under: Any = 0.93) -> np.ndarray:
        """RGB of some of the values, laid over the grey level `under`."""
        own = self.scale.to_rgba(values.ravel())[:, :3].reshape(*values.shape, 3)
        relative = np.abs(values) / max(abs(limit) for limit in self.scale.get_clim())
        faded = _FADED * np.clip(2 * relative, 0, 1) if np.ndim(under) else _FADED
        opacity = np.where(np.isnan(values), 0, np.where(significant, 1, faded))[..., None]
        return opacity * own + (1 - opacity) * np.asarray(under)[..., None]

    def finish(self, figure: Figure, axes: Any) -> Figure:
        add_colorbar(figure, self.scale, axes, self.label, shrink=0.85)
        if self.held:
            figure.suptitle(literal(f"at {self.held}", 100), fontsize=9, color=INK)
        return figure


def default_variable(family: Family) -> str:
    """A rank sum is not centred on zero, so it would not show an effect's direction."""
    ranks = family.label("stat") in ("U", "V")
    names = ("z", "z_score") if ranks else ("stat", "effect")
    return next((name for name in names if name in family.result.data_vars), "mlog10p")


def _scale(values: np.ndarray, name: str, family: Family) -> ScalarMappable:
    finite = values[np.isfinite(values)]
    limit = float(np.abs(finite).max(initial=0)) or 1.0
    if (finite < 0).any() or family.label(name) in ("effect", "t", "z", "z_score", "rho"):
        return ScalarMappable(Normalize(-limit, limit), "RdBu_r")
    return ScalarMappable(Normalize(0, limit), "YlOrRd")


def outline(axes: Axes, inside: np.ndarray, x_edges: np.ndarray, y_edges: np.ndarray) -> None:
    """Trace the borders of the true cells of a (y, x) array, unless they are so many as to hide the map."""
    padded = np.pad(inside, 1)
    rows, columns = np.nonzero(padded[1:-1, 1:] != padded[1:-1, :-1])
    across_rows, across_columns = np.nonzero(padded[1:, 1:-1] != padded[:-1, 1:-1])
    if rows.size + across_rows.size > 20_000:
        return
    x = np.r_[
        np.c_[x_edges[columns], x_edges[columns]], np.c_[x_edges[across_columns], x_edges[across_columns + 1]]
    ]
    y = np.r_[np.c_[y_edges[rows], y_edges[rows + 1]], np.c_[y_edges[across_rows], y_edges[across_rows]]]
    gaps = np.full(len(x), np.nan)
    axes.plot(
        np.c_[x, gaps].ravel(), np.c_[y, gaps].ravel(), color=INK, linewidth=0.5, scalex=False, scaley=False
    )
