"""What `ingest` is told about the data."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from distglm.errors import DistGLMError
from distglm.formats.tables import Reading


@dataclass(frozen=True)
class Options:
    """The fields are the parameters of `ingest`."""

    images: str | None = None
    id: str | None = None
    visit: tuple[str, ...] = ()
    mask: str | os.PathLike | None = None
    mesh: str | os.PathLike | None = None
    zeros: str | None = None
    name: str | None = None
    also: Mapping[str, str] = field(default_factory=dict)
    in_order: bool = False
    variable: str | None = None
    dim: str | None = None
    outcomes: tuple[str, ...] = ()
    reading: Reading = field(default_factory=Reading)
    skip_existing: bool = False
    allow_missing: bool = False

    def __post_init__(self) -> None:
        names = [*([] if self.name is None else [self.name]), *self.also]
        if self.name in self.also or not all(name.strip("._") and "/" not in name for name in names):
            raise DistGLMError("The variables need different names, without '/'.")

    @property
    def outcome(self) -> str:
        return self.name or "y"
