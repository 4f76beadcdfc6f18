"""The [cluster] table of a job file."""

import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import dask.system
from dask.utils import parse_bytes, parse_timedelta
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, model_validator

from distglm.errors import DistGLMError, listing

BATCH_KINDS = ("slurm", "pbs", "sge", "lsf")

_EVERYWHERE = {"kind", "workers", "threads", "memory", "scratch"}
_BATCH = {"timeout", "dashboard", "queue", "account", "walltime", "restarts", "directives", "prologue"}
_BATCH |= {"env", "python", "logs", "interface", "host"}
_POD = {"dashboard", "namespace", "env", "secrets", "volumes", "service_account"}
_KEYS = {
    "threads": set(),
    "local": {"timeout", "dashboard"},
    "scheduler": {"timeout", "address", "scheduler_file", "tls_ca", "tls_cert", "tls_key"},
    "slurm": _BATCH,
    "pbs": _BATCH | {"resources"},
    "sge": _BATCH | {"resources", "parallel_environment"},
    "lsf": _BATCH,
    "kubernetes": {"timeout", "image", *_POD},
}
_PUBLIC = {"kind", "workers", "threads", "memory", "queue", "walltime", "image", "namespace"}
_PATHS = ("scratch", "scheduler_file", "tls_ca", "tls_cert", "tls_key", "logs")
_LEAST_MEMORY = 256 * 2**20


class ClusterError(DistGLMError):
    """The cluster could not be started or reached, or it stopped working. A later run may succeed."""


def seconds(duration: str | float) -> float:
    """Read a number of seconds, a length such as '90 min', or hours:minutes:seconds."""
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", str(duration)):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    return parse_timedelta(re.sub(r"min$", "m", str(duration)))


def _duration(value: Any) -> Any:
    try:
        if 0 < seconds(value) < math.inf:
            return value
    except (ValueError, KeyError, IndexError):
        pass
    raise ValueError(f"must be a length of time such as '90s', '30 min', '4h' or '04:00:00'; got {value!r}")


def _walltime(value: str) -> str:
    # Batch systems disagree on what a bare number means.
    if value.strip().isdigit() or seconds(_duration(value)) < 60:
        raise ValueError(f"must have a unit and be a minute or more, as in '4h' or '04:00:00'; got {value!r}")
    return value


def _memory(value: str) -> str:
    if parse_bytes(value) < _LEAST_MEMORY:
        raise ValueError(f"must be at least 256 MiB, with its unit, as in '8 GiB'; got {value!r}")
    return value


def _dashboard(value: str) -> str:
    if not (match := re.fullmatch(r"[^\s/]+:(\d+)", value)) or int(match[1]) > 65535:
        raise ValueError(f"must be a host and a port, as in '127.0.0.1:8787'; got {value!r}")
    return value


Word = Annotated[str, Field(pattern=r"^[\w@][\w.,@+/:-]*$")]
Line = Annotated[str, Field(pattern=r"^[^\r\n]+$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class ClusterSettings(BaseModel):
    """Where a job runs. docs/deployment.md describes the keys.

    `workers`, `threads` and `memory` (the last two for each worker) mean the same for every kind. Where
    distglm doesn't start the workers, they only describe them.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, hide_input_in_errors=True)

    kind: Literal["threads", "local", "scheduler", "slurm", "pbs", "sge", "lsf", "kubernetes"] = "threads"
    workers: PositiveInt | None = None
    threads: PositiveInt = 1
    memory: Annotated[str, AfterValidator(_memory)] | None = None
    scratch: Line | None = None
    timeout: Annotated[str | float, AfterValidator(_duration)] | None = None
    dashboard: Annotated[str, AfterValidator(_dashboard)] | None = None

    address: Line | None = None
    scheduler_file: Line | None = None
    tls_ca: Line | None = None
    tls_cert: Line | None = None
    tls_key: Line | None = Field(default=None, repr=False)

    queue: Word | None = None
    account: Word | None = None
    walltime: Annotated[str, AfterValidator(_walltime)] = "1h"
    restarts: int = Field(default=20, ge=0)
    resources: Line | None = None
    parallel_environment: Word | None = None
    directives: list[Line] = []
    prologue: list[str] = Field(default=[], repr=False)
    env: dict[Variable, str] = Field(default={}, repr=False)
    python: Line | None = None
    logs: Line | None = None
    interface: Word | None = None
    host: Word | None = None

    image: Word | None = None
    namespace: Word | None = None
    secrets: list[Word] = []
    volumes: dict[Word, Annotated[str, Field(pattern="^/")]] = {}
    service_account: Word | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        if stray := sorted(given - _EVERYWHERE - _KEYS[self.kind]):
            kinds = [kind for kind, keys in _KEYS.items() if stray[0] in keys]
            raise ValueError(f"{stray[0]!r} doesn't apply to kind {self.kind!r}, only to {listing(kinds)}")
        if self.kind == "kubernetes" and not self.image and (stray := sorted(given & _POD)):
            raise ValueError(f"{stray[0]!r} describes new pods, so it needs 'image'")
        if (self.kind in BATCH_KINDS or self.image) and not (self.workers and self.memory):
            raise ValueError(f"kind {self.kind!r} needs 'workers', and 'memory' for each of them")
        for pair in ({"address", "scheduler_file"}, {"interface", "host"}):
            if pair <= given:
                raise ValueError(f"give only one of {listing(sorted(pair))}")
        if given & {"tls_ca", "tls_cert", "tls_key"} and not (self.tls_ca and self.tls_cert):
            raise ValueError(
                "TLS needs 'tls_ca' and 'tls_cert', and 'tls_key' unless the latter holds the key"
            )
        if self.image and self.dashboard not in (None, "0.0.0.0:8787"):
            raise ValueError("a scheduler's pod has no dashboard, or else has it at '0.0.0.0:8787'")
        if self.kind == "sge" and self.threads > 1 and not self.parallel_environment:
            raise ValueError("SGE grants several threads only in a 'parallel_environment' (see qconf -spl)")
        return self

    @property
    def n_workers(self) -> int:
        """`workers`, or else as many as fill this machine's cores."""
        return self.workers or max(dask.system.CPU_COUNT // self.threads, 1)

    @property
    def memory_bytes(self) -> int | None:
        """`memory` as a number."""
        return parse_bytes(self.memory) if self.memory else None

    @property
    def patience(self) -> float:
        """The seconds that a job may be without workers. Batch queues are often hours long."""
        return seconds(self.timeout or ("12h" if self.kind in BATCH_KINDS else "10 min"))

    def public(self) -> dict[str, Any]:
        """What results may record: nothing that could hold a credential."""
        keys = _PUBLIC & (_EVERYWHERE | _KEYS[self.kind])
        return self.model_dump(include=keys, exclude_none=True)

    def relative_to(self, folder: str | Path) -> Self:
        """A copy whose relative paths start from `folder`, such as the job file's."""
        paths = {key: Path(value).expanduser() for key in _PATHS if (value := getattr(self, key))}
        return self.model_copy(
            update={key: str(Path(folder, path).absolute()) for key, path in paths.items()}
        )

    def require_packages(self) -> None:
        """Refuse a kind whose optional packages aren't installed. `connect` does this first."""
        if self.kind in BATCH_KINDS:
            extra, modules = "hpc", ["dask_jobqueue", "cryptography"]
        else:
            extra, modules = "kubernetes", ["dask_kubernetes"] if self.image else []
        if missing := [module for module in modules if find_spec(module) is None]:
            raise DistGLMError(
                f"A cluster of kind {self.kind!r} needs {listing(missing)}. Install distglm with its "
                f"{extra!r} extra: pip install '.[{extra}]' in its source folder."
            )
