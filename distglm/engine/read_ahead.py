"""Overlap the wait for slow storage with a task's work."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from distglm.engine.plan import Reader

_AHEAD = 2
_SLOW = 1.5  # a read's wall time over its CPU time


def read_in_turn(readers: Sequence[Reader], rows: slice) -> Generator[np.ndarray, None, None]:
    """Each strip's values. Other threads read only once a read has had to wait: they would cool the cache."""
    remaining, slow = deque(readers), False
    while remaining and not slow:
        wall, cpu = time.perf_counter(), time.thread_time()
        held = [remaining.popleft().read(rows)]
        slow = time.perf_counter() - wall > _SLOW * (time.thread_time() - cpu) + 1e-3
        if not (slow and remaining):
            yield held.pop()  # so that it is freed before the next read
    if not held:
        return
    with ThreadPoolExecutor(_AHEAD) as pool:
        coming = deque(
            pool.submit(remaining.popleft().read, rows) for _ in range(min(_AHEAD, len(remaining)))
        )
        yield held.pop()
        while coming:
            held.append(coming.popleft().result())
            if remaining:
                coming.append(pool.submit(remaining.popleft().read, rows))
            yield held.pop()
