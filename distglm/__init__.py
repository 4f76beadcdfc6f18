"""The general linear model for data too large for memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distglm.errors import DistGLMError, DistGLMWarning

__version__ = "0.1.0"

if TYPE_CHECKING:
    from distglm.formats.averaging import regions
    from distglm.formats.exporting import export
    from distglm.formats.ingestion import ingest
    from distglm.formats.joining import join
    from distglm.formats.tables import read_table
    from distglm.kernels.robust import Robust
    from distglm.model.correction import correct
    from distglm.model.fitted import Fit
    from distglm.model.fitting import fit
    from distglm.model.persistence import load, save
    from distglm.storage.reading import open

# Imported on first use, so that `distglm --help` does not wait for NumPy and Dask.
_HOMES = {
    "Fit": "model.fitted",
    "Robust": "kernels.robust",
    "correct": "model.correction",
    "export": "formats.exporting",
    "fit": "model.fitting",
    "ingest": "formats.ingestion",
    "join": "formats.joining",
    "load": "model.persistence",
    "open": "storage.reading",
    "read_table": "formats.tables",
    "regions": "formats.averaging",
    "save": "model.persistence",
}

__all__ = [
    "DistGLMError",
    "DistGLMWarning",
    "Fit",
    "Robust",
    "correct",
    "export",
    "fit",
    "ingest",
    "join",
    "load",
    "open",
    "read_table",
    "regions",
    "save",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distglm' has no attribute {name!r}")
    return getattr(import_module(f"distglm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
