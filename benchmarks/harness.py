"""Time two programs on the same work, and judge the ratio."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Timing:
    """Seconds for each unit of work, and what the last run returned."""

    wall: float
    cpu: float
    result: Any


def timed(run: Callable[[], Any], repeats: int = 3, units: int = 1, warm: bool = True) -> Timing:
    """The best of some runs, after one that warms the kernels and the page cache."""
    if warm:
        run()
    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        result = run()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return Timing(min(walls) / units, min(cpus) / units, result)


def seconds(value: float) -> str:
    return (
        f"{value:.2f} s"
        if value >= 0.1
        else f"{value * 1e3:.2f} ms"
        if value >= 1e-3
        else f"{value * 1e6:.1f} us"
    )


def judge(workload: str, what: str, met: bool) -> bool:
    print(f"{workload:<18} {what}  {'met' if met else 'MISSED'}", flush=True)
    return met


def compare(workload: str, peer: str, ours: float, theirs: float, target: float, clock: str) -> bool:
    """Whether we are at least `target` times as fast."""
    what = f"{clock}: {seconds(ours)}, {peer} {seconds(theirs)}: {theirs / ours:.2f}x (target {target:.3g}x)"
    return judge(workload, what, theirs / ours >= target)


def main(*workloads: Callable[[], Iterable[bool]]) -> None:
    """Run the workloads named on the command line, or all. Exit with 1 if a target is missed."""
    by_name = {workload.__name__: workload for workload in workloads}
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(by_name)}; default: all"
    )
    names = parser.parse_args().names
    if unknown := set(names) - set(by_name):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(by_name)}")
    verdicts = [met for name in names or by_name for met in by_name[name]()]
    sys.exit(not all(verdicts))
