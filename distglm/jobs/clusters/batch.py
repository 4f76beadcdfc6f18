"""Workers as jobs of SLURM, PBS, SGE or LSF. dask-jobqueue writes, submits and cancels them."""

import getpass
import logging
import math
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
from dask_jobqueue.lsf import LSFJob
from dask_jobqueue.pbs import PBSJob
from dask_jobqueue.sge import SGEJob
from dask_jobqueue.slurm import SLURMJob
from distributed import Scheduler, Security, SpecCluster

from distglm.errors import DistGLMError
from distglm.jobs.clusters.connection import LOOPBACK
from distglm.jobs.clusters.description import ClusterError, ClusterSettings, seconds

log = logging.getLogger(__name__)

_JOBS: dict[str, Any] = {"slurm": SLURMJob, "pbs": PBSJob, "sge": SGEJob, "lsf": LSFJob}
# Each prints a line that begins with the id for every unfinished job of the user named last.
_LISTINGS = {
    "slurm": ["squeue", "--noheader", "--all", "--format=%i", "--user"],
    "pbs": ["qstat", "-u"],
    "sge": ["qstat", "-u"],
    "lsf": ["bjobs", "-w", "-u"],
}
_COMMAND_SECONDS = 120
_LISTING_SECONDS = (2, 60)  # the first and the longest pause between two looks at the queue
_FALSE_STARTS = 3
# Shares of the walltime. A successor is submitted first, so that the retiring worker can hand it its results.
_SUCCESSION, _RETIREMENT = 0.7, 0.9
# Cancels the last ids that it was sent once its input closes, which happens even if the driver is killed.
_SWEEPER = """trap '' INT TERM HUP; folder=$1; shift
while read -r line; do ids=$line; done
[ -z "$ids" ] || "$@" $ids
rm -rf -- "$folder"
"""


@dataclass
class _Submitted:
    job: Any
    joined: float = 0  # when its worker first connected


class BatchQueue:
    """A scheduler in this process, open only to holders of a temporary key, and a batch job for each worker."""

    def __init__(self, settings: ClusterSettings, private: Path) -> None:
        self._settings, self._private = settings, private
        self._logs = Path(settings.logs) / private.name if settings.logs else private
        self._interface = settings.interface or dask.config.get(f"jobqueue.{settings.kind}.interface", None)
        if settings.host:
            self._interface = None
        self._jobs: dict[str, _Submitted] = {}
        self._submissions = self._false_starts = 0
        self._next_listing, self._pause = 0.0, float(_LISTING_SECONDS[0])
        self._trouble = ""

    @contextmanager
    def running(self) -> Iterator[SpecCluster]:
        """Start the scheduler and submit the jobs; afterwards cancel them all."""
        settings, job_class = self._settings, _JOBS[self._settings.kind]
        for command in (job_class.submit_command, job_class.cancel_command):
            if shutil.which(command) is None:
                raise DistGLMError(
                    f"A cluster of kind {settings.kind!r} needs the command {command!r} on the PATH."
                )
        security = Security.temporary()
        options = {
            "protocol": "tls",
            "security": security,
            "host": settings.host,
            "interface": self._interface,
        }
        options |= {"port": 0, "dashboard": True, "dashboard_address": settings.dashboard or LOOPBACK}
        try:
            self._write_private_files(security)
            scheduler = {"cls": Scheduler, "options": options}
            self._cluster = SpecCluster(scheduler=scheduler, security=security, silence_logs=logging.ERROR)
        except (OSError, RuntimeError) as error:
            raise ClusterError(f"Can't start a scheduler for the {settings.kind} jobs: {error}") from error
        sweep = ["sh", "-c", _SWEEPER, "sh", str(self._private), job_class.cancel_command]
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with (
            self._cluster,
            subprocess.Popen(
                sweep, stdin=subprocess.PIPE, text=True, start_new_session=True, **quiet
            ) as sweeper,
        ):
            self._sweeper = sweeper
            self._fill()
            yield self._cluster

    def _write_private_files(self, security: Security) -> None:
        """Job scripts can be readable by others, so they only name these files."""
        env = [f"export {name}={shlex.quote(value)}" for name, value in self._settings.env.items()]
        site = dask.config.get(f"jobqueue.{self._settings.kind}.job-script-prologue", None) or []
        setup = "\n".join([f"cd {shlex.quote(str(Path.cwd()))}", *site, *env, *self._settings.prologue, ""])
        tls = security.get_tls_config_for_role("worker")
        files = {"cert.pem": tls["cert"], "key.pem": tls["key"], "setup.sh": setup}
        for name, text in files.items():
            (self._private / name).touch(mode=0o600)
            (self._private / name).write_text(text)
        self._logs.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _job(self, name: str) -> Any:
        settings = self._settings
        cert, key, setup = (str(self._private / file) for file in ("cert.pem", "key.pem", "setup.sh"))
        arguments = ["--protocol", "tls", "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
        arguments += ["--no-dashboard", "--dashboard-address", LOOPBACK]
        arguments += ["--lifetime", f"{_RETIREMENT * seconds(settings.walltime):.0f}s"]
        return _JOBS[settings.kind](
            self._cluster.scheduler_address,
            name=name,
            job_name="distglm-worker",
            cores=settings.threads,
            processes=1,
            memory=settings.memory,
            queue=settings.queue,
            interface=self._interface or "",
            python=shlex.quote(settings.python or sys.executable),
            worker_extra_args=[shlex.quote(argument) for argument in arguments],
            job_script_prologue=[
                f"exec >> {shlex.quote(str(self._logs / name))}.log 2>&1",
                f"test -r {shlex.quote(setup)} || exit 1",
                f". {shlex.quote(setup)}",
            ],
            **_dialect(settings),
        )

    def _is_short(self) -> bool:
        """Whether too few jobs have time left."""
        old = time.monotonic() - _SUCCESSION * seconds(self._settings.walltime)
        fresh = [entry for entry in self._jobs.values() if not entry.joined or entry.joined > old]
        return len(fresh) < self._settings.n_workers

    def _may_submit(self) -> bool:
        return self._submissions < self._settings.n_workers * (1 + self._settings.restarts)

    def _fill(self) -> None:
        while self._is_short() and self._may_submit():
            name = f"worker-{self._submissions}"
            job = self._job(name)
            try:
                self._cluster.sync(job.start, callback_timeout=_COMMAND_SECONDS)
            except (RuntimeError, ValueError, OSError) as error:
                self._trouble = f"{job.submit_command} refused a worker's job: {' '.join(str(error).split())}"
                if not self._submissions:
                    raise ClusterError(self._trouble) from error
                log.warning("%s", self._trouble)  # as at a limit on queued jobs; it is tried again later
                return
            self._submissions += 1
            self._jobs[name] = _Submitted(job)
            self._tell_sweeper()
            log.info("Submitted %s as job %s", name, job.job_id)

    def _tell_sweeper(self) -> None:
        print(*(entry.job.job_id for entry in self._jobs.values()), file=self._sweeper.stdin, flush=True)

    def maintain(self, connected: set[str]) -> None:
        """Replace the jobs that have ended, given the names of the workers now connected."""
        for name in connected & self._jobs.keys():
            if not self._jobs[name].joined:
                self._jobs[name].joined, self._false_starts = time.monotonic(), 0
        absent = self._jobs.keys() - connected
        if not absent and not self._is_short():
            self._pause = _LISTING_SECONDS[0]
            self._next_listing = 0
        elif time.monotonic() >= self._next_listing:
            for name in sorted(self._ended(absent)):
                self._forget(name)
            if not connected and self._false_starts >= max(_FALSE_STARTS, self._settings.n_workers):
                raise ClusterError(
                    f"{self._false_starts} jobs in a row ended without a worker. {self._trouble}"
                )
            self._fill()
            if not self._jobs and not self._may_submit():
                raise ClusterError(
                    f"All workers were lost, and their {self._settings.restarts} `restarts` are used up. "
                    f"If they ran out of time, raise `walltime`. {self._trouble}"
                )
            self._next_listing = time.monotonic() + self._pause
            self._pause = min(1.3 * self._pause, _LISTING_SECONDS[1])

    def _ended(self, absent: set[str]) -> set[str]:
        """A worker can be absent while its job waits, or while it restarts inside its job."""
        command = [*_LISTINGS[self._settings.kind], getpass.getuser()]
        try:
            listed = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            listed = None
        if listed is None or (listed.returncode and "No unfinished job" not in listed.stderr):
            return {name for name in absent if self._jobs[name].joined}
        unfinished = set(re.findall(r"^\s*(\d+)", listed.stdout, re.MULTILINE))
        return {name for name in absent if self._jobs[name].job.job_id not in unfinished}

    def _forget(self, name: str) -> None:
        entry = self._jobs[name]
        self._cluster.sync(entry.job.close, callback_timeout=_COMMAND_SECONDS)
        del self._jobs[name]
        self._tell_sweeper()
        self._false_starts += not entry.joined
        self._trouble = self._log_tail(name) or (
            f"Job {entry.job.job_id} left no log: it was cancelled, or its node can't write to {self._logs.parent}. "
            "`scratch` and `logs` must be folders that all nodes share."
        )
        log.warning("Job %s (%s) has ended", entry.job.job_id, name)

    def _log_tail(self, name: str) -> str:
        path = self._logs / f"{name}.log"
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        return "\n  ".join([f"The log of {name} ends:", *lines[-8:]]) if lines else ""

    def advice(self) -> str:
        """What is known about why there are no workers."""
        started = next(filter(None, map(self._log_tail, self._jobs)), "")
        waiting = ", ".join(entry.job.job_id for entry in self._jobs.values())
        queued = f"Jobs {waiting} were still queued: ask for less, or raise `timeout`. " if waiting else ""
        return started or f"{queued}{self._trouble}".strip()


def _dialect(settings: ClusterSettings) -> dict[str, Any]:
    """The options of dask-jobqueue that differ between batch systems."""
    hours, minutes = divmod(math.ceil(seconds(settings.walltime) / 60), 60)
    options: dict[str, Any] = {"walltime": f"{hours:02}:{minutes:02}:00"}
    # The script opens its own log, since these systems can't all take a path with spaces.
    directives = ["-o /dev/null", "-e /dev/null"]
    options["account" if settings.kind in ("slurm", "pbs") else "project"] = settings.account
    if settings.kind == "lsf":
        options["walltime"] = f"{hours:02}:{minutes:02}"
    elif settings.kind == "pbs":
        options["resource_spec"] = settings.resources
    elif settings.kind == "sge":
        per_slot = math.ceil((settings.memory_bytes or 0) / settings.threads / 2**20)
        site = dask.config.get("jobqueue.sge.resource-spec", None)
        options["resource_spec"] = settings.resources or site or f"mem_free={per_slot}M"
        directives.append("-S /bin/bash")  # SGE may ignore the first line and use csh
        if settings.parallel_environment:
            directives.append(f"-pe {settings.parallel_environment} {settings.threads}")
    site = dask.config.get(f"jobqueue.{settings.kind}.job-extra-directives", None) or []
    return options | {"job_extra_directives": [*directives, *site, *settings.directives]}
