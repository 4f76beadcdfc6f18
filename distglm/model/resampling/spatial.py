"""The options of cluster and TFCE statistics."""

from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from distglm.errors import DistGLMError, unknown
from distglm.kernels.clusters import MASSES
from distglm.kernels.map_statistics import Clusters, Enhancement, MapStatistic
from distglm.kernels.shuffled_panel import ShuffleTest
from distglm.model.fields.adjacency import neighbours_of
from distglm.model.fields.clusters import FORMING_P
from distglm.model.grid import Grid

_NEIGHBOURS = ("connectivity", "adjacency", "wrap", "extent")
STATISTICS = {  # each with the options that it takes
    "stat": (),
    "cluster_size": ("cluster_threshold", *_NEIGHBOURS),
    "cluster_mass": ("cluster_threshold", "mass", *_NEIGHBOURS),
    "tfce": ("tfce_e", "tfce_h", *_NEIGHBOURS),
}


@dataclass(frozen=True)
class Spatial:
    """`permute`'s arguments of the same names."""

    statistic: str
    cluster_threshold: float | None
    mass: str | None
    tfce_e: float | None
    tfce_h: float | None
    connectivity: int | None
    adjacency: Any
    wrap: Any
    extent: str | None

    def __post_init__(self) -> None:
        if not isinstance(self.statistic, str) or self.statistic not in STATISTICS:
            raise unknown("statistic", self.statistic, STATISTICS)
        for field in fields(self)[1:]:
            if getattr(self, field.name) is not None and field.name not in STATISTICS[self.statistic]:
                users = " or ".join(
                    repr(name) for name, options in STATISTICS.items() if field.name in options
                )
                raise DistGLMError(
                    f"{field.name} applies to the statistic {users}, not to {self.statistic!r}."
                )
        if not (isinstance(self.forming_p, Real) and 0 < self.forming_p < 0.5):
            raise DistGLMError(
                f"cluster_threshold is a p-value between 0 and 0.5; got {self.cluster_threshold!r}."
            )
        if self.mass is not None and self.mass not in MASSES:
            raise unknown("mass", self.mass, MASSES)
        for power in (self.tfce_e, self.tfce_h):
            if power is not None and not (isinstance(power, Real) and 0 <= power <= 10):
                raise DistGLMError(f"tfce_e and tfce_h must lie between 0 and 10; got {power!r}.")

    @property
    def forming_p(self) -> float:
        return FORMING_P if self.cluster_threshold is None else self.cluster_threshold

    def build(
        self, grid: Grid, inside: np.ndarray, test: ShuffleTest, df: float
    ) -> tuple[MapStatistic | None, dict[str, Any]]:
        """The statistic over the outcomes `inside`, and the attributes that record it."""
        if self.statistic == "stat":
            return None, {}
        options = {name: getattr(self, name) for name in _NEIGHBOURS}
        neighbours = neighbours_of(grid.labels, grid.dims, grid.shape, inside, **options)
        kind = "adjacency" if self.adjacency is not None else "mesh" if neighbours.is_mesh else "grid"
        attrs: dict[str, Any] = {
            "connectivity": int(self.connectivity or (6 if kind == "grid" else 0)),
            "neighbours": kind,
            "extent": "count" if (neighbours.extent == 1).all() else "area",
        }
        if self.wrap is not None:
            attrs["wrap"] = np.asarray(self.wrap).tolist()
        if self.statistic == "tfce":
            e = float((1 if neighbours.is_mesh else 0.5) if self.tfce_e is None else self.tfce_e)
            h = float(2 if self.tfce_h is None else self.tfce_h)
            return Enhancement(neighbours, test.two_sided, e, h), {**attrs, "tfce_e": e, "tfce_h": h}
        height = _height(self.forming_p, test, df)
        mass = (self.mass or "excess") if self.statistic == "cluster_mass" else None
        attrs |= {
            "cluster_threshold": float(self.forming_p),
            "cluster_height": height,
            **({"mass": mass} if mass else {}),
        }
        return Clusters(neighbours, test.two_sided, height, mass), attrs


def _height(p: float, test: ShuffleTest, df: float) -> float:
    """The statistic, on the test's scale, that has this p-value."""
    tail, q = p / 2 if test.two_sided else p, test.partition.n_tested
    if test.as_z:
        return float(-special.ndtri(tail))
    if test.joint:
        return float((1 / special.betaincinv(df / 2, q / 2, tail) - 1) * df / q)
    return float(-special.stdtrit(df, tail))
