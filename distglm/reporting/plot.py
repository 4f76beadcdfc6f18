"""Figures of fits and results. Each function returns a Matplotlib figure: show it, or call its `savefig`."""

from distglm.reporting.brains import glass_brain, slices, surface
from distglm.reporting.designs import correlations, design
from distglm.reporting.evidence import null, p_histogram, qq, volcano
from distglm.reporting.maps import heatmap, latlon, profile, stat_map
from distglm.reporting.observations import outcome
from distglm.reporting.outlying import outliers

__all__ = [
    "correlations",
    "design",
    "glass_brain",
    "heatmap",
    "latlon",
    "null",
    "outcome",
    "outliers",
    "p_histogram",
    "profile",
    "qq",
    "slices",
    "stat_map",
    "surface",
    "volcano",
]
