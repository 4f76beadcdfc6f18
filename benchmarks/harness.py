"""Time two programs on the same work, and judge the ratio."""

import time
from collections.abc import Callable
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
