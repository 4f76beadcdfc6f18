"""Build a Dask graph of named tasks and run it on the active scheduler, with progress."""

import itertools
import sys
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import dask.array
import dask.base
import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import DataNode, List, Task, TaskRef
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from distglm import settings
from distglm.settings import active_client

_FAN_IN = 4
_RETRIES = 2  # on a cluster, where a node may lose its storage for a moment
_PROGRESS_STEPS = 100
_PROGRESS_DELAY = 1.0  # seconds: short work shows nothing


class Graph:
    """The tasks of one pass. `add` returns a reference to use as an argument of later tasks."""

    def __init__(self, phase: str) -> None:
        self.phase = phase
        self.tasks: dict[Any, Any] = {}
        self._token = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._work: list[TaskRef] = []
        self._shared: dict[int, TaskRef] = {}
        self._included: set[str] = set()

    def add(self, name: str, function: Callable[..., Any], *args: Any) -> TaskRef:
        """Add a task. An argument may be a reference or a list of references."""
        return self._put((f"{name}-{self._token}", next(self._numbers)), function, *args)

    def _put(self, key: Any, function: Callable[..., Any], *args: Any) -> TaskRef:
        self.tasks[key] = Task(key, function, *(List(*a) if isinstance(a, list) else a for a in args))
        return TaskRef(key)

    def work(self, name: str, function: Callable[..., Any], *args: Any) -> TaskRef:
        """Add a task that counts towards the progress bar."""
        self._work.append(self.add(name, function, *args))
        return self._work[-1]

    def share(self, name: str, value: Any) -> TaskRef:
        """Hold a constant once, however many tasks use it."""
        if id(value) not in self._shared:
            key = (f"{name}-{self._token}", next(self._numbers))
            self.tasks[key] = DataNode(key, value)
            self._shared[id(value)] = TaskRef(key)
        return self._shared[id(value)]

    def include(self, array: dask.array.Array) -> None:
        """Make the blocks of a Dask array available as `TaskRef((array.name, *index))`."""
        if array.name not in self._included:
            self._included.add(array.name)
            self.tasks.update(dask.optimize(array)[0].__dask_graph__())

    def reduce(self, name: str, merge: Callable[[list[Any]], Any], items: Sequence[TaskRef]) -> TaskRef:
        """Merge neighbours in a fixed tree, so that the result never depends on the order of completion."""
        level = list(items)
        while len(level) > 1:
            groups = [level[start : start + _FAN_IN] for start in range(0, len(level), _FAN_IN)]
            level = [self.add(name, merge, group) if len(group) > 1 else group[0] for group in groups]
        return level[0]

    def array(
        self, name: str, blocks: Mapping[tuple[int, ...], tuple], chunks: Any, keep_alive: Any = None
    ) -> dask.array.Array:
        """A lazy float array with a (function, *args) for each block. `keep_alive` lasts while it is used."""
        name = f"{name}-{self._token}"
        for position, call in blocks.items():
            self._put((name, *position), *call)
        tasks = {**self.tasks, f"keep-{self._token}": DataNode(None, keep_alive)}
        return dask.array.Array(tasks, name, chunks, dtype=float)

    def run(self, results: Sequence[TaskRef]) -> list[Any]:
        keys = [result.key for result in results]
        client = active_client()
        sampled = self._work[:: -(-len(self._work) // _PROGRESS_STEPS) or 1]
        wanted = settings.show_progress() and len(sampled) > 1
        bar: Any
        bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with (
            tqdm(desc=self.phase, total=len(sampled), delay=_PROGRESS_DELAY, bar_format=bar_format)
            if wanted
            else nullcontext() as bar
        ):
            if client is not None:
                return self._run_on(client, keys, sampled if wanted else [], bar)
            watched = {ref.key for ref in sampled}
            ticks = (
                Callback(posttask=lambda key, *_: key in watched and bar.update())
                if wanted
                else nullcontext()
            )
            alone = len(self._work) <= 1 and not self._included
            get = dask.base.get_scheduler() or (dask.local.get_sync if alone else dask.threaded.get)
            with one_blas_thread(), ticks:
                return list(get(self.tasks, keys))

    def _run_on(self, client: Any, keys: list[Any], watched: list[TaskRef], bar: Any) -> list[Any]:
        import distributed

        # Markers report progress without pinning the results of the work in memory.
        markers = [self.add("progress", _nothing, ref).key for ref in watched]
        with distributed.span(f"distglm: {self.phase}"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # the design, which is sent once
            futures = client.get(self.tasks, keys + markers, sync=False, retries=_RETRIES)
        results, ticks = {}, set(markers)
        try:
            # Taking results as they come frees the workers of them, and shows a failure at once.
            for batch in distributed.as_completed(futures).batches():
                for future, value in zip(batch, client.gather(batch), strict=True):
                    results[future.key] = value
                    future.release()
                    if future.key in ticks:
                        bar.update()
        finally:
            for future in futures:
                future.release()
        return [results[key] for key in keys]


def _nothing(_: Any) -> None:
    return None


def worker_threads() -> int:
    client = active_client()
    if client is None:
        return dask.config.get("num_workers", None) or dask.system.CPU_COUNT
    return max(sum(client.nthreads().values()), 1)


@cache
def _thread_pools(with_scipy: bool) -> ThreadpoolController:
    """SciPy's own BLAS is found only once it has been loaded."""
    return ThreadpoolController()


def one_blas_thread() -> Any:
    """Dask supplies the parallelism; BLAS threads inside its tasks would only compete with it."""
    return _thread_pools("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")
