"""What all the figures share: their look, and ways to draw a million values as a few thousand."""

import io
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes

from distglm.reporting.tables import label_text

BLUE, RED, GREY, INK = "#2b6ca3", "#c0392b", "#a9b1ba", "#1f2933"
WIDE, HALF, THIRD = 9.6, 4.7, 3.15  # inches
_CELLS = 300


class Figure(matplotlib.figure.Figure):
    """Made without pyplot, so it needs no screen and no closing, and yet shows itself in a notebook."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=150, facecolor="white", metadata={"Software": None})
        return buffer.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": round(100 * self.get_figwidth())}


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def new_axes(width: float, height: float, xlabel: object = "", ylabel: object = "") -> tuple[Figure, Axes]:
    figure = new_figure(width, height)
    return figure, styled(figure.add_subplot(), xlabel, ylabel)


def styled(axes: Axes, xlabel: object = "", ylabel: object = "") -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(labelsize=8, color=GREY, labelcolor=INK)
    axes.set_xlabel(literal(xlabel, 60), fontsize=9, color=INK)
    axes.set_ylabel(literal(ylabel, 60), fontsize=9, color=INK)
    return axes


def literal(label: object, longest: int = 24) -> str:
    """A user's text, shortened in the middle. Matplotlib would read dollar signs as mathematics."""
    whole = label_text(label)
    if len(whole) > longest:
        whole = f"{whole[: longest // 2]}…{whole[-(longest // 2 - 1) :]}"
    return whole.replace("$", r"\$")


def name_ticks(axis: Any, labels: Any, most: int, **style: Any) -> None:
    """Label the positions 0, 1, ... of an axis, skipping some evenly if there are more than `most`."""
    at = range(0, len(labels), -(-len(labels) // most))
    axis.set_ticks(at, [literal(labels[k]) for k in at], **style)


def add_colorbar(figure: Figure, mappable: Any, axes: Any, label: str, **options: Any) -> None:
    bar: Any = figure.colorbar(mappable, ax=axes, **{"fraction": 0.04, "pad": 0.02, "aspect": 25, **options})
    bar.set_label(literal(label), fontsize=9, color=INK, rotation=90 if len(label) > 2 else 0)
    bar.ax.tick_params(labelsize=8, color=GREY, labelcolor=INK)
    bar.outline.set_visible(False)


def add_legend(axes: Axes, **options: Any) -> None:
    axes.legend(**{"fontsize": 8, "frameon": False, "handletextpad": 0.4, **options})


def distinct_points(x: np.ndarray, y: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
    """The positions of one point for each spot of the picture that the points `among` cover."""
    finite = np.isfinite(x) & np.isfinite(y)
    index = np.flatnonzero(among & finite)
    if index.size <= 5000:
        return index
    spots = np.zeros(index.size, np.intp)
    for values in (x, y):
        low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
        spots = spots * _CELLS + ((values[index] - low) * ((_CELLS - 1) / (high - low or 1))).astype(np.intp)
    owner = np.full(_CELLS**2, -1)
    owner[spots] = index
    return owner[owner >= 0]
