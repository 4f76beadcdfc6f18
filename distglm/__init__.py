"""The general linear model for data too large for memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distglm.errors import DistGLMError, DistGLMWarning

__version__ = "0.1.0"

if TYPE_CHECKING:
    from distglm.findings import clusters, export
    from distglm.fmri import first_level
    from distglm.formats.averaging import regions
    from distglm.formats.ingestion import ingest
    from distglm.formats.joining import join
    from distglm.formats.tables import read_table
    from distglm.jobs.running import run
    from distglm.kernels.robust import Robust
    from distglm.model.analyses.ranks import rank_test
    from distglm.model.analyses.repeated import rm_anova
    from distglm.model.correction import correct
    from distglm.model.covariance.known import Covariance
    from distglm.model.covariance.pooled import ReML
    from distglm.model.covariance.serial import AR
    from distglm.model.fields.conjunction import conjunction
    from distglm.model.fitted import Fit
    from distglm.model.fitting import fit
    from distglm.model.merging import merge
    from distglm.model.mixed.variances import Variances
    from distglm.model.mixed.welch import Welch
    from distglm.model.persistence import load, save
    from distglm.model.planning import plan
    from distglm.reporting import plot
    from distglm.reporting.page import report
    from distglm.simulation import simulate_cohort
    from distglm.storage.reading import open

# Imported on first use, so that `distglm --help` does not wait for NumPy and Dask.
_HOMES = {
    "AR": "model.covariance.serial",
    "Covariance": "model.covariance.known",
    "Fit": "model.fitted",
    "ReML": "model.covariance.pooled",
    "Robust": "kernels.robust",
    "Variances": "model.mixed.variances",
    "Welch": "model.mixed.welch",
    "clusters": "findings",
    "conjunction": "model.fields.conjunction",
    "correct": "model.correction",
    "export": "findings",
    "first_level": "fmri",
    "fit": "model.fitting",
    "ingest": "formats.ingestion",
    "join": "formats.joining",
    "load": "model.persistence",
    "merge": "model.merging",
    "open": "storage.reading",
    "plan": "model.planning",
    "rank_test": "model.analyses.ranks",
    "read_table": "formats.tables",
    "regions": "formats.averaging",
    "report": "reporting.page",
    "rm_anova": "model.analyses.repeated",
    "run": "jobs.running",
    "save": "model.persistence",
    "simulate_cohort": "simulation",
}

__all__ = [
    "AR",
    "Covariance",
    "DistGLMError",
    "DistGLMWarning",
    "Fit",
    "ReML",
    "Robust",
    "Variances",
    "Welch",
    "clusters",
    "conjunction",
    "correct",
    "export",
    "first_level",
    "fit",
    "ingest",
    "join",
    "load",
    "merge",
    "open",
    "plan",
    "plot",
    "rank_test",
    "read_table",
    "regions",
    "report",
    "rm_anova",
    "run",
    "save",
    "simulate_cohort",
]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("distglm.reporting.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'distglm' has no attribute {name!r}")
    return getattr(import_module(f"distglm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
