"""Kill real runs with SIGKILL at seeded moments: python -m benchmarks.faults [--trials N] [--seed S].

A trial aims at one phase of a job on simulated data, and kills the driver or a worker a random time into it.

- After a driver's death, each output must be the whole old or the whole new one. A rerun must then not repeat a
  finished stage, must give the bytes of an undisturbed run, and must leave no checkpoint or scratch file.
- After a worker's death, the run itself must finish, with those same bytes.

The table counts each kill under the phase in which it landed. Processes are forked from a warm parent.
"""

import argparse
import asyncio
import hashlib
import logging
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import dask.threaded
import distributed
import numpy as np
import xarray as xr

import distglm as dg
from distglm import cli
from distglm.formats.exporting import tests_in

JOB = """
[data]
path = "cohort.zarr"
[model]
formula = "y ~ age + site"
{model}
[[tests]]
hypothesis = "age"
correct = "fdr"
[[tests]]
analysis = "permute"
hypothesis = "age"
n = {shuffles}
seed = 1
[output]
path = "out/results.zarr"
report = "out/report.html"
maps = {{ path = "out/maps", formats = "csv" }}
[settings]
scratch = "scratch"
block-size = "128 KiB"
[cluster]
{cluster}
"""
# Each phase, and the line of the log that begins it.
PHASES = {
    "start": r"distglm \S+, job",
    "fit": "Fitting",
    "update": "Updating",
    "tests": r"Running tests\[1\]",
    "permutation": r"Running tests\[2\]",
    "report": "Making",
    "writing": "Writing",
    "publishing": "Publishing",
    "done": "Finished",
}
KEPT = ("fit", "update", "tests", "permutation")
AIMS = [
    ("driver", "publishing"),
    ("worker", "fit"),
    ("driver", "permutation"),
    *(("driver", phase) for phase in ("start", "fit", "update", "tests", "report", "writing", "publishing")),
    *(("worker", phase) for phase in ("update", "permutation")),
]
PATIENCE = 300  # seconds, after which a run counts as hung


def fork(work: Callable[[], int | None]) -> int:
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    code = 1
    try:
        dask.threaded.default_pool = None  # its threads stayed behind
        code = work() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)


def kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


class Cluster:
    """A scheduler and two workers on loopback. A killed worker is replaced, as by a batch system."""

    def __init__(self, folder: Path) -> None:
        self.file, self._folder = str(folder / "scheduler.json"), str(folder / "workers")
        self.processes = [self._serve(distributed.Scheduler, dashboard=False)]
        self.processes += [self._worker(), self._worker()]

    def kill_worker(self, which: int) -> None:
        kill(self.processes.pop(1 + which))
        self.processes.append(self._worker())

    def _worker(self) -> int:
        return self._serve(distributed.Worker, nthreads=1, local_directory=self._folder)

    def _serve(self, kind: type, **options: object) -> int:
        async def serve() -> None:
            logging.disable()
            where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_file": self.file}
            async with kind(**where, **options) as server:
                await server.finished()

        return fork(lambda: asyncio.run(serve()))


class Run:
    """`distglm run` in a process of its own, whose log goes to a file."""

    def __init__(self, job: Path) -> None:
        self._log, self.code = job.with_suffix(".log"), None
        self._log.write_text("")

        def work() -> int:
            signal.alarm(PATIENCE)
            with self._log.open("a", buffering=1) as log, redirect_stderr(log), redirect_stdout(log):
                return cli.main(["run", str(job)])

        self.pid = fork(work)

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def phases(self) -> list[str]:
        """Those that have begun."""
        log = self.log
        return [phase for phase, line in PHASES.items() if re.search(f"Z INFO {line}", log)]

    def has_ended(self) -> bool:
        if self.code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        return self.code is not None

    def follow(self, until: str | None = None) -> dict[str, float]:
        """Wait for a phase or the end. Returns the seconds spent in each phase so far."""
        spent, last = defaultdict[str, float](float), time.monotonic()
        while not self.has_ended() and until not in (phases := self.phases):
            time.sleep(0.004)
            spent[phases[-1] if phases else "start"] += -last + (last := time.monotonic())
        return spent


def cohort(seed: int) -> xr.Dataset:
    rng, n = np.random.default_rng(seed), 50
    age, y = rng.uniform(20, 80, n), rng.standard_normal((n, 1200))
    y[:, :100] += 0.05 * age[:, None]
    y[rng.random(y.shape) < 0.002] = np.nan
    site = np.array(["A", "B", "C"], object)[np.arange(n) % 3]
    return xr.Dataset({"y": (("obs", "gene"), y), "age": ("obs", age), "site": ("obs", site)})


def fingerprints(out: Path) -> dict[str, str | None]:
    """Of each output's contents; None where there is none."""

    def of_store(store: Path) -> list[bytes]:
        arrays = [values for test in tests_in(store) for values in test.compute().data_vars.values()]
        return [each.values.tobytes() for each in (*arrays, dg.load(store, group="fit").coef)]

    readers = {
        "results.zarr": of_store,
        "report.html": lambda page: [re.sub(rb"\d{4}-\d\d-\d\d", b"", page.read_bytes())],  # but for its date
        "maps": lambda maps: [
            path.name.encode() + path.read_bytes() for path in sorted(maps.glob("contrast*"))
        ],
    }
    found: dict[str, str | None] = dict.fromkeys(readers)
    for name, read in readers.items():
        try:
            if (out / name).exists():
                found[name] = hashlib.sha256(b"".join(read(out / name))).hexdigest()
        except dg.DistGLMError as error:
            found[name] = f"unreadable: {error}"
    return found


@dataclass
class Scenario:
    """A job's first run, its run after the data have changed, or its run after they have grown."""

    kind: str
    folder: Path
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.out, store = self.folder / "out", self.folder / "cohort.zarr"
        self.out.mkdir(parents=True)
        layout = {
            "consolidated": False,
            "encoding": {"y": {"chunks": (40 if self.kind == "grown" else 50, 100)}},
        }
        cohort(0).isel(obs=slice(40 if self.kind == "grown" else 50)).to_zarr(store, **layout)
        if self.kind != "first":
            dg.run(self.job())
        if self.kind == "grown":
            cohort(0).isel(obs=slice(40, None)).to_zarr(store, append_dim="obs", consolidated=False)
        if self.kind == "changed":
            cohort(1).to_zarr(store, mode="w", **layout)
        shutil.copytree(self.out, self.folder / "before")
        self.old = fingerprints(self.out)
        action = dg.run(self.job()).action
        self.new = fingerprints(self.out)
        assert action == ("updated" if self.kind == "grown" else "fitted")
        assert all(self.old[name] != self.new[name] for name in self.new)

    def job(self, cluster: Cluster | None = None) -> Path:
        model, shuffles = ('vcov = "HC3"', 300) if self.kind == "changed" else ("", 3000)
        where = f'kind = "scheduler"\nscheduler_file = "{cluster.file}"' if cluster else ""
        (self.folder / "job.toml").write_text(JOB.format(model=model, shuffles=shuffles, cluster=where))
        return self.folder / "job.toml"

    def start(self, cluster: Cluster | None) -> Run:
        shutil.rmtree(self.out)
        shutil.copytree(self.folder / "before", self.out)
        return Run(self.job(cluster))

    def length_of(self, phase: str, cluster: Cluster | None) -> float:
        if (where := "cluster" if cluster else "threads") not in self.seconds:
            self.seconds[where] = (run := self.start(cluster)).follow()
            assert not list(self.faults_after(run)), run.log
        return self.seconds[where][phase]

    def faults_after(self, run: Run) -> Iterator[str]:
        """Of a run that was left to finish."""
        run.follow()
        if run.code != 0:
            yield f"exit code {run.code}"
        yield from (
            f"{name} is wrong" for name, found in fingerprints(self.out).items() if found != self.new[name]
        )
        hidden = [*self.out.glob(".*"), *(self.folder / "scratch").iterdir()]
        yield from (f"{path.name} is left" for path in hidden if not path.name.endswith("distglm-job.json"))


def trial(seed: int, scenarios: dict[str, Scenario], cluster: Cluster) -> tuple[str, Counter, list[str]]:
    """The phase in which the kill landed, what followed, and any faults."""
    rng, (victim, phase) = random.Random(seed), AIMS[seed % len(AIMS)]
    kinds = {"update": ["grown"], "fit": ["first", "changed"]}.get(phase, list(scenarios))
    scenario = scenarios[rng.choice(kinds)]
    where = cluster if victim == "worker" or rng.random() < 0.25 else None
    delay = rng.random() * scenario.length_of(phase, where)
    while True:
        run = scenario.start(where)
        run.follow(until=phase)
        time.sleep(delay)
        if not run.has_ended() and "done" not in (begun := run.phases):
            break
        if run.code:
            return phase, Counter(), [f"exit code {run.code} without a kill", run.log]
        run.follow()
        delay /= 2  # it was quicker this time
    counts, faults = Counter([victim]), []
    if victim == "worker":
        cluster.kill_worker(rng.randrange(2))
    else:
        kill(run.pid)
        begun, left = run.phases, fingerprints(scenario.out)
        faults += [
            f"{name} is partial"
            for name in left
            if left[name] not in (scenario.old[name], scenario.new[name])
        ]
        counts["new" if left["results.zarr"] == scenario.new["results.zarr"] else "old"] += 1
        (run := Run(scenario.job(where))).follow()
        faults += [f"{each} was repeated" for each in begun[:-1] if each in KEPT and each in run.phases]
        counts["resumed"] += bool(re.search("Resuming|Reusing|Nothing to do", run.log))
    faults += scenario.faults_after(run)
    return (
        [each for each in ("start", *begun) if each != "done"][-1],
        counts,
        [*faults, run.log] if faults else [],
    )


@contextmanager
def laboratory() -> Iterator[tuple[dict[str, Scenario], Cluster]]:
    with tempfile.TemporaryDirectory(prefix="distglm-faults-") as folder:
        scenarios = {kind: Scenario(kind, Path(folder, kind)) for kind in ("first", "changed", "grown")}
        cluster = Cluster(Path(folder))
        try:
            yield scenarios, cluster
        finally:
            for pid in cluster.processes:
                kill(pid)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial; the others count on from it")
    args, table = parser.parse_args(), defaultdict[str, Counter](Counter)
    with laboratory() as (scenarios, cluster):
        for seed in range(args.seed, args.seed + args.trials):
            phase, counts, faults = trial(seed, scenarios, cluster)
            for row in (phase, "all"):
                table[row].update(counts, kills=1, faulty=bool(faults))
            if faults:
                print(f"Trial {seed}, killed in {phase}:", *faults, sep="\n", flush=True)
    columns = ("kills", "driver", "worker", "old", "new", "resumed", "faulty")
    print(f"{'phase':<12}", *(f"{name:>8}" for name in columns))
    for row in (row for row in (*PHASES, "all") if row in table):
        print(f"{row:<12}", *(f"{table[row][name]:>8}" for name in columns))
    print(
        "old, new: the results that a dead driver left. resumed: reruns that built on its finished stages or shuffles."
    )
    sys.exit(bool(table["all"]["faulty"]))


if __name__ == "__main__":
    main()
