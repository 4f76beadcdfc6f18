"""A projection, not a measurement, of 100,000 x 1,000,000 on 100 and 1,000 workers of one thread each.

It measures what one machine can: a task's cost on simulated columns of that height, the real graph's size,
the scheduler's cost for each task, and the client's share. Storage and network speeds are assumptions.
"""

import math
import pickle
import time

import dask
import numpy as np
import xarray as xr
from distributed import Client

import distglm as dg
from benchmarks.harness import timed
from benchmarks.scale import FORMULA, NAMES, cohort, declared, first_graph, stored, two_workers

N_OBS, N_OUTCOMES, CHUNKS = 100_000, 1_000_000, (100_000, 50)
SHUFFLES = 5000
STORAGE_PER_WORKER, STORAGE_IN_ALL, LINK = 200e6, 50e9, 1e9  # bytes a second, assumed


def cpu_per_outcome() -> dict[str, float]:
    """The difference between two sizes, which leaves out what is done once."""
    found = []
    for n_outcomes in (500, 1500):
        with stored((N_OBS, n_outcomes), CHUNKS) as path, dask.config.set(scheduler="synchronous"):
            fit = dg.fit(FORMULA, path)
            runs = (
                lambda path=path: dg.fit(FORMULA, path),
                lambda path=path: dg.fit(FORMULA, path, robust="bisquare"),
                lambda fit=fit: fit.permute("x0", 20),
                lambda fit=fit: fit.permute("x0", 60),
            )
            found.append([timed(run, repeats=1, warm=not found).cpu for run in runs])
    ols, robust, few, many = np.diff(found, axis=0)[0] / 1000
    return {"OLS": ols, "robust": robust, "permutation": few + (many - few) * (SHUFFLES - 20) / 40}


def scheduler_per_task(client: Client) -> float:
    """The CPU time of the process that holds the scheduler and the client, in a fit of many tiny tasks."""
    with stored((20, 400_000), (20, 200)) as path, dask.config.set({"distglm.block-size": 24_000}):
        data = dg.open(path)
        dg.fit(FORMULA, data)
        before, started = client.cluster.scheduler.n_tasks, time.process_time()
        dg.fit(FORMULA, data)
        return (time.process_time() - started) / (client.cluster.scheduler.n_tasks - before)


def client_seconds() -> float:
    """To test a million outcomes and correct them."""
    data: xr.Dataset = cohort((40, N_OUTCOMES), (40, 100_000)).compute()
    fit = dg.fit(FORMULA, data)
    return timed(lambda: dg.correct(fit.test(NAMES[0]), "fdr"), repeats=2).wall


def main() -> None:
    cpu, testing = cpu_per_outcome(), client_seconds()
    with two_workers("2 GB") as client:
        scheduling = scheduler_per_task(client)
    print(
        f"Measured: {scheduling * 1e3:.2f} ms of the scheduler for each task, {testing:.2f} s to test and correct"
    )
    print(
        "Analysis     CPU/outcome  Workers  Tasks   Client  Scheduler  Storage  Compute  Projected (seconds)"
    )
    with declared(CHUNKS) as path:
        for name, options in {"OLS": {}, "robust": {"robust": "bisquare"}, "permutation": {}}.items():
            started = time.perf_counter()
            graph = first_graph(path, options)
            sent = len(pickle.dumps(graph))
            building = time.perf_counter() - started
            forecast = dg.plan(FORMULA, path, **options)
            for workers in (100, 1000):
                tasks, reading, reads = len(graph), forecast.tasks, 1
                if name == "permutation":  # of a finished fit: a pass to observe, and one for each share
                    groups = dg.plan(FORMULA, path, shuffles=SHUFFLES, workers=workers).passes[-1].tasks
                    shares = math.ceil(4 * workers / groups)
                    tasks, reading, reads = groups * (3 * shares + 4), groups * shares, shares + 1
                client = building + (sent + forecast.summary_bytes) / LINK + testing
                storage = reads * forecast.bytes_read / min(workers * STORAGE_PER_WORKER, STORAGE_IN_ALL)
                compute = math.ceil(reading / workers) * cpu[name] * N_OUTCOMES / reading
                # A task waits for its data and then computes, while the scheduler works alongside.
                total = client + max(tasks * scheduling, storage + compute)
                print(
                    f"{name:<12} {cpu[name] * 1e3:8.2f} ms {workers:8} {tasks:6} {client:8.1f} "
                    f"{tasks * scheduling:10.1f} {storage:8.1f} {compute:8.1f} {total:10.0f}"
                )


if __name__ == "__main__":
    main()
