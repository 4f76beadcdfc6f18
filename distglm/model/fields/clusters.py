"""The table of a result's clusters and peaks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.errors import DistGLMError
from distglm.geometry import TEST_DIMS, WORLD, Geometry, Masked, Surface, Volume, places
from distglm.kernels.neighbours import Neighbours, vertex_areas
from distglm.kernels.peaks import by_size, find_peaks, pieces_of
from distglm.model.fields.adjacency import geometry_along, neighbours_of

FORMING_P = 0.001
_ALPHA = 0.05
_OF_CLUSTER = ("cluster_resels", "p_cluster", "p_cluster_fdr")
_OF_PEAK = ("stat", "z", "z_score", "effect", "tfce", "p", "p_perm", "p_adj", "p_peak_fdr")
_NAMED_REGIONS = 3


def clusters(
    result: xr.Dataset,
    atlas: Mapping[str, np.ndarray] | None = None,
    *,
    threshold: float | None = None,
    alpha: float | None = None,
    min_size: int = 1,
    peaks: int = 3,
    min_distance: float = 8.0,
    connectivity: int | None = None,
    adjacency: Any = None,
    wrap: Any = None,
) -> pd.DataFrame:
    """`distglm.findings.clusters`, for an atlas that is already each region's flat positions, by name."""
    dims = outcome_dims(result)
    _check(result, threshold, alpha, min_size, peaks, min_distance)
    if "cluster" not in result.data_vars and threshold is None:
        threshold, alpha = (None, alpha or _ALPHA) if "p_adj" in result else (FORMING_P, None)
    options = {"connectivity": connectivity, "adjacency": adjacency, "wrap": wrap}
    touching = {name: value for name, value in options.items() if value is not None}
    request = _Request(dims, threshold, alpha, min_size, peaks, min_distance, touching, atlas)
    result = result.compute()
    apart = [dim for dim in result["p"].dims if dim not in dims]
    tables = []
    for position in np.ndindex(*(result.sizes[dim] for dim in apart)):
        part = result.isel(dict(zip(apart, position, strict=True)))
        tables.append(pd.DataFrame({dim: part[dim].item() for dim in apart} | _columns(part, request)))
    table = pd.concat(tables, ignore_index=True)
    table.attrs["description"] = _description(result, request)
    return table


def outcome_dims(result: xr.Dataset) -> tuple[str, ...]:
    if not isinstance(result, xr.Dataset) or "p" not in result.data_vars:
        raise DistGLMError("Clusters need a Dataset with a variable 'p', such as fit.test(...) returns.")
    return tuple(str(dim) for dim in result["p"].dims if dim not in TEST_DIMS)


def signs_of(result: xr.Dataset, stat: np.ndarray) -> np.ndarray:
    """-1 where a t statistic is negative, else 1."""
    return np.ones(stat.shape) if "df_num" in result else np.where(stat < 0, -1.0, 1.0)


@dataclass(frozen=True)
class _Request:
    dims: tuple[str, ...]
    threshold: float | None
    alpha: float | None
    min_size: int
    peaks: int
    min_distance: float
    touching: Mapping[str, Any]
    atlas: Mapping[str, np.ndarray] | None


def _check(
    result: xr.Dataset,
    threshold: float | None,
    alpha: float | None,
    min_size: int,
    peaks: int,
    distance: float,
) -> None:
    for name, value in (("threshold", threshold), ("alpha", alpha)):
        if value is not None and not 0 < value < 1:
            raise DistGLMError(f"{name} is a p-value, between 0 and 1; got {value}.")
    if not (min_size >= 1 and peaks >= 1 and distance >= 0):
        raise DistGLMError("min_size and peaks must be at least 1, and min_distance at least 0.")
    if alpha is not None and "p_adj" not in result:
        raise DistGLMError(
            "alpha applies to corrected p-values, and the result has none. Correct it, or use threshold."
        )
    formed = result.attrs.get("cluster_threshold")
    if "cluster" in result.data_vars and threshold not in (None, formed):
        raise DistGLMError(
            f"This result's clusters were formed and tested at p < {formed}. "
            "For another threshold, run the analysis again."
        )


def _description(result: xr.Dataset, request: _Request) -> str:
    formed = result.attrs.get("cluster_threshold") if "cluster" in result.data_vars else request.threshold
    if formed is None and request.alpha is not None:
        return f"Clusters of outcomes with corrected p <= {request.alpha:g}."
    kept = f", listed if any corrected p <= {request.alpha:g}" if request.alpha else ""
    return f"Clusters of outcomes with uncorrected p < {formed}{kept}."


def _columns(result: xr.Dataset, request: _Request) -> dict[str, Any]:
    dims, shape = request.dims, tuple(result.sizes[dim] for dim in request.dims)
    maps = {
        name: result[name].variable.set_dims(dict(zip(dims, shape, strict=True))).values.reshape(-1)
        for name in ("cluster", "mlog10p", *_OF_CLUSTER, *_OF_PEAK)
        if name in result.data_vars and set(result[name].dims) <= set(dims)
    }
    inside, labels, graph = _labelled(result, maps, shape, request)
    geometry = geometry_along(result, dims)
    maps = {name: values[inside] for name, values in maps.items()}
    if (
        "cluster" in maps
        and "p_adj" in maps
        and result.attrs.get("statistic") in ("cluster_size", "cluster_mass")
    ):
        maps.setdefault("p_cluster", maps["p_adj"])

    sizes = np.bincount(labels)
    listed = sizes >= request.min_size
    if request.alpha is not None:
        corrected = np.fmin(maps["p_adj"], maps.get("p_cluster", np.nan))
        listed &= np.bincount(labels, corrected <= request.alpha) > 0
    with np.errstate(divide="ignore"):
        heights = maps["mlog10p"] if "mlog10p" in maps else -np.log10(maps["p"])
    candidates = np.arange(inside.size) if graph is None else find_peaks(heights, labels, graph)
    candidates = candidates[listed[labels[candidates]]]
    candidates = candidates[np.lexsort((-heights[candidates], labels[candidates]))]
    place = _place(result, geometry, dims, shape, inside[candidates])
    world = np.column_stack([place[name] for name in WORLD]) if WORLD[0] in place else None
    chosen, ranks = _spaced(
        labels[candidates], world, 1 if graph is None else request.peaks, request.min_distance
    )
    nodes = candidates[chosen]
    numbers = labels[nodes]

    columns = {"cluster": numbers, "peak": ranks, "size": sizes[numbers]}
    if isinstance(geometry, Volume) and len(dims) == 1:
        columns["volume_mm3"] = sizes[numbers] * abs(np.linalg.det(geometry.affine[:3, :3])).round(9)
    if (
        isinstance(geometry, Surface)
        and len(dims) == 1
        and geometry.points is not None
        and geometry.faces is not None
    ):
        areas = vertex_areas(geometry.points, geometry.faces)[geometry.index[inside]]
        columns["area_mm2"] = np.bincount(labels, areas)[numbers]
    columns |= {name: maps[name][nodes] for name in (*_OF_CLUSTER, *_OF_PEAK) if name in maps}
    columns |= {name: values[chosen] for name, values in place.items() if name not in columns}
    if request.atlas is not None:
        columns |= _regions(request.atlas, int(np.prod(shape)), inside, labels, nodes)
    return columns


def _labelled(
    result: xr.Dataset, maps: Mapping[str, np.ndarray], shape: tuple[int, ...], request: _Request
) -> tuple[np.ndarray, np.ndarray, Neighbours | None]:
    """The outcomes in clusters, their clusters' numbers and their graph, if that is known."""
    if "cluster" not in maps:
        inside = np.flatnonzero(
            maps["p"] < request.threshold if request.threshold else maps["p_adj"] <= request.alpha
        )
        graph = _graph(result, shape, inside, request)
        signs = signs_of(result, maps["stat"][inside]) if "stat" in maps else np.ones(inside.size)
        pieces = pieces_of(signs, graph)
        sizes, masses = (np.bincount(pieces, graph.extent * each) for each in (1, 2 - maps["p"][inside]))
        return inside, by_size(sizes, masses)[pieces], graph

    inside = np.flatnonzero(maps["cluster"] > 0)
    labels = maps["cluster"][inside].astype(np.int32)
    try:
        graph = _graph(result, shape, inside, request)
    except DistGLMError:
        if request.touching:
            raise
        return inside, labels, None  # results don't keep an adjacency, but each cluster's summit needs none
    pieces = pieces_of(np.ones(inside.size), graph)
    connected = np.unique(labels.astype(np.int64) * (inside.size + 1) + pieces).size == np.unique(labels).size
    return inside, labels, graph if connected else None


def _graph(result: xr.Dataset, shape: tuple[int, ...], inside: np.ndarray, request: _Request) -> Neighbours:
    """By the analysis's own neighbours, unless others are asked for."""
    recorded = {}
    if "adjacency" not in request.touching:
        if result.attrs.get("neighbours") == "adjacency":
            raise DistGLMError("This result's neighbours came from an adjacency. Pass the same one.")
        recorded = {
            "connectivity": result.attrs.get("connectivity") or None,
            "wrap": result.attrs.get("wrap"),
        }
    return neighbours_of(result, request.dims, shape, inside, **(recorded | dict(request.touching)))


def _place(
    result: xr.Dataset,
    geometry: Geometry | None,
    dims: tuple[str, ...],
    shape: tuple[int, ...],
    flat: np.ndarray,
) -> dict[str, np.ndarray]:
    place: dict[str, np.ndarray] = {}
    for dim, position in zip(dims, np.unravel_index(flat, shape), strict=True):
        if isinstance(geometry, Masked) and dim == geometry.dim:
            place |= {name: values[position] for name, values in places(geometry).items()}
        place[dim] = result[dim].values[position]
    return place


def _spaced(
    labels: np.ndarray, world: np.ndarray | None, limit: int, distance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of peaks sorted by cluster and falling height, those to list and their ranks in their clusters."""
    chosen: list[int] = []
    ranks: list[int] = []
    for rest in np.split(np.arange(labels.size), np.flatnonzero(np.diff(labels)) + 1):
        rank = 0
        while rest.size and rank < limit:
            peak, rest, rank = rest[0], rest[1:], rank + 1
            chosen.append(peak)
            ranks.append(rank)
            if world is not None and rest.size:
                rest = rest[~(np.linalg.norm(world[rest] - world[peak], axis=1) < distance)]
    return np.array(chosen, int), np.array(ranks, int)


def _regions(
    atlas: Mapping[str, np.ndarray], size: int, inside: np.ndarray, labels: np.ndarray, nodes: np.ndarray
) -> dict[str, Any]:
    names, codes = ["", *atlas], np.zeros(size, np.int64)
    for code, cells in enumerate(atlas.values(), 1):
        codes[cells] = code
    codes, sizes = codes[inside], np.bincount(labels)
    pairs, counts = np.unique(labels.astype(np.int64) * len(names) + codes, return_counts=True)
    shares: dict[int, list[str]] = {}
    for k in np.argsort(-counts, kind="stable"):
        number, code = divmod(int(pairs[k]), len(names))
        if code:
            shares.setdefault(number, []).append(f"{names[code]} ({counts[k] / sizes[number]:.0%})")
    return {
        "region": np.array([names[code] for code in codes[nodes]], object),
        "cluster_regions": np.array(
            ["; ".join(shares.get(k, [])[:_NAMED_REGIONS]) for k in labels[nodes]], object
        ),
    }
