"""The arguments of `permute`, checked as far as they can be without a fit."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from distglm.errors import DistGLMError, unknown
from distglm.model.resampling.spatial import Spatial

METHODS = ("freedman-lane", "smith", "wild")
SHUFFLES = ("permute", "flip", "both")
_SCHEME = ("method", "shuffle", "blocks", "exchange", "variance_groups")
_FEWEST_FOR_A_TAIL = 500


@dataclass(frozen=True)
class Request:
    """`permute`'s arguments. `scheme` has those of `choose_scheme`."""

    h: Any
    alternative: str
    n: int
    seed: int
    step_down: bool
    pareto: bool
    checkpoint: str | os.PathLike | None
    storage_options: dict[str, Any] | None
    scheme: Mapping[str, Any]
    spatial: Spatial

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request":
        """From all of `permute`'s arguments, by name."""
        spatial = Spatial(*(arguments[field.name] for field in fields(Spatial)))
        own = {
            name: arguments[name]
            for name in (
                "h",
                "alternative",
                "n",
                "seed",
                "step_down",
                "pareto",
                "checkpoint",
                "storage_options",
            )
        }
        return cls(**own, scheme={name: arguments[name] for name in _SCHEME}, spatial=spatial)

    def __post_init__(self) -> None:
        for name, choices in (("method", METHODS), ("shuffle", SHUFFLES)):
            if self.scheme[name] is not None and self.scheme[name] not in choices:
                raise unknown(name, self.scheme[name], choices)
        for name, least in (("n", 2), ("seed", 0)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) < 2**63:
                raise DistGLMError(f"{name} must be a whole number, at least {least}; got {value!r}.")
        if self.step_down and (self.pareto or self.spatial.statistic != "stat"):
            raise DistGLMError("step_down applies to statistic='stat', without a Pareto tail.")
        if self.pareto and self.n < _FEWEST_FOR_A_TAIL:
            raise DistGLMError(f"A Pareto tail needs n of at least {_FEWEST_FOR_A_TAIL}; got {self.n}.")
        if self.checkpoint is not None and not isinstance(self.checkpoint, str | os.PathLike):
            raise DistGLMError("The checkpoint must be the path or URL of a file.")
