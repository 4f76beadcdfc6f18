"""Exact adjusted p-values for a family of any size: a distributed sort by value, and the way back."""

import itertools
from operator import getitem
from typing import Any

import dask.array
import numpy as np
from dask.task_spec import TaskRef

from distglm import settings
from distglm.engine.graph import Graph
from distglm.errors import DistGLMError
from distglm.kernels import adjustment
from distglm.kernels.adjustment import METHODS

_SAMPLED = 1000  # from each block, to choose runs of about equal length
_MAX_BLOCKS = 96  # the exchange has two tasks for each pair of blocks


def block_size() -> int:
    """Sorting takes about four copies of a run."""
    return max(settings.block_bytes() // 32, 1)


def adjust_in_memory(p: np.ndarray, name: str, alpha: float) -> np.ndarray:
    n_tests = _survey(p)[0]
    if name == "bonferroni":
        return _bonferroni(p, n_tests)
    out, tested = np.full(p.shape, np.nan), ~np.isnan(p)
    adjusted = adjustment.adjust_run(p[tested].astype(float), METHODS[name], 0, n_tests)
    out[tested] = _finish(
        adjusted, name, [adjustment.first_stage_rejections(adjusted, alpha)], n_tests, alpha
    )
    return out


def adjust_chunked(p: dask.array.Array, name: str, alpha: float) -> dask.array.Array:
    """One pass now, to check and count the tests; the result is lazy."""
    size = max(block_size(), -(-p.size // _MAX_BLOCKS))
    if p.npartitions > _MAX_BLOCKS or np.prod(p.chunksize) > 2 * size:
        p = p.rechunk("auto", block_size_limit=2 * size * p.dtype.itemsize)
    positions = list(itertools.product(*map(range, p.numblocks)))
    blocks = [TaskRef((p.name, *position)) for position in positions]
    graph = Graph("counting tests")
    graph.include(p)
    surveys = graph.run([graph.work("count-tests", _survey, block) for block in blocks])
    n_tests = sum(count for count, _ in surveys)
    if name == "bonferroni" or n_tests == 0:
        return p.map_blocks(_bonferroni, n_tests, dtype=float, token="bonferroni")
    cuts = _cuts(surveys, -(-n_tests // size))

    graph, runs, method = Graph("adjusting"), range(cuts.size + 1), METHODS[name]
    graph.include(p)
    dealt = [graph.add("deal-by-value", _deal, block, cuts) for block in blocks]
    counts = graph.add("count-runs", np.array, [graph.add("count-dealt", _sizes, pieces) for pieces in dealt])
    local = [
        graph.add(
            "adjust-run",
            _adjust,
            [graph.add("piece", getitem, pieces, run) for pieces in dealt],
            name,
            counts,
            run,
        )
        for run in runs
    ]
    extremes = graph.add(
        "extremes", list, [graph.add("extreme", adjustment.extreme, values, method) for values in local]
    )
    carried = [graph.add("carry", adjustment.carry, local[run], method, extremes, run) for run in runs]
    rejected = (
        [graph.add("first-stage", adjustment.first_stage_rejections, values, alpha) for values in carried]
        if name == "fdr_bky"
        else ()
    )
    final = [graph.add("finish", _finish, values, name, rejected, n_tests, alpha) for values in carried]
    returned = {
        position: (
            _collect,
            blocks[k],
            cuts,
            [graph.add("share", _share, final[run], counts, k, run) for run in runs],
        )
        for k, position in enumerate(positions)
    }
    return graph.array("p_adj", returned, p.chunks)


def _survey(p: np.ndarray) -> tuple[int, np.ndarray]:
    tested = p[~np.isnan(p)]
    if tested.size and not (tested.min() >= 0 and tested.max() <= 1):
        raise DistGLMError(
            f"p-values must lie between 0 and 1, or be NaN; found {tested[(tested < 0) | (tested > 1)][0]}."
        )
    return tested.size, tested[:: tested.size // _SAMPLED + 1].astype(float)


def _cuts(surveys: list[tuple[int, np.ndarray]], n_runs: int) -> np.ndarray:
    sample = np.concatenate([values for _, values in surveys])
    weights = np.concatenate([np.full(values.size, count / max(values.size, 1)) for count, values in surveys])
    return np.unique(
        np.quantile(sample, np.arange(1, n_runs) / n_runs, weights=weights, method="inverted_cdf")
    )


def _bonferroni(p: np.ndarray, n_tests: int) -> np.ndarray:
    return np.minimum(p.astype(float) * n_tests, 1)


def _by_run(p: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order that groups a block by run, with NaN last, and where each run ends. Ties share a run."""
    run = np.zeros(p.size, np.uint8)
    for cut in (*cuts, 1.0):
        run += ~(p.ravel() <= cut)
    ends = np.cumsum(np.bincount(run, minlength=cuts.size + 1))
    return np.argsort(run, kind="stable"), ends[: cuts.size + 1]


def _deal(p: np.ndarray, cuts: np.ndarray) -> list[np.ndarray]:
    order, ends = _by_run(p, cuts)
    return [p.ravel()[members].astype(float, copy=False) for members in np.split(order, ends)[:-1]]


def _sizes(pieces: list[np.ndarray]) -> list[int]:
    return [piece.size for piece in pieces]


def _adjust(pieces: list[np.ndarray], name: str, counts: np.ndarray, run: int) -> np.ndarray:
    return adjustment.adjust_run(
        np.concatenate(pieces), METHODS[name], int(counts[:, :run].sum()), int(counts.sum())
    )


def _finish(adjusted: np.ndarray, name: str, rejected: Any, n_tests: int, alpha: float) -> np.ndarray:
    factor = adjustment.two_stage_factor(sum(rejected), n_tests, alpha) if name == "fdr_bky" else 1.0
    return np.minimum(np.minimum(adjusted, 1) * factor, 1)


def _share(adjusted: np.ndarray, counts: np.ndarray, block: int, run: int) -> np.ndarray:
    start = counts[:block, run].sum()
    return adjusted[start : start + counts[block, run]].copy()


def _collect(p: np.ndarray, cuts: np.ndarray, shares: list[np.ndarray]) -> np.ndarray:
    order, ends = _by_run(p, cuts)
    out = np.full(p.size, np.nan)
    out[order[: ends[-1]]] = np.concatenate(shares)
    return out.reshape(p.shape)
