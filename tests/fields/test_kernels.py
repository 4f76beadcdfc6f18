"""Neighbours, clusters and TFCE against their definitions."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import ndimage, sparse

from distglm import DistGLMError
from distglm.geometry import Grayordinates, Surface, Volume, with_geometry
from distglm.kernels.clusters import cluster_maxima, label_clusters
from distglm.kernels.peaks import by_size, find_peaks, pieces_of
from distglm.kernels.tfce import tfce, tfce_maximum
from distglm.model.fields.adjacency import neighbours_of


def graph_of(shape, labels=None, dims=None, inside=None, **options):
    inside = np.arange(np.prod(shape)) if inside is None else inside
    return neighbours_of(
        xr.Dataset() if labels is None else labels, dims or "abc"[: len(shape)], shape, inside, **options
    )


def dense(graph):
    return sparse.csr_array(
        (np.ones(graph.indices.size), graph.indices, graph.indptr), (graph.size,) * 2
    ).toarray()


def tfce_by_definition(volume, structure, e, h):
    heights = np.unique(np.append(volume[volume > 0], 0)).astype(float)
    scores = np.zeros(volume.shape)
    for low, high in pairwise(heights):
        labels, _ = ndimage.label(volume >= high, structure)
        scores += (
            (labels > 0)
            * np.bincount(labels.ravel())[labels] ** e
            * (high ** (h + 1) - low ** (h + 1))
            / (h + 1)
        )
    return scores


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("connectivity", "reach", "e", "h"), [(6, 1, 0.5, 2), (18, 2, 1, 2), (26, 3, 0.66, 1.5)]
)
@pytest.mark.parametrize("decimals", [1, 9])
def test_tfce_and_clusters_match_their_definitions(dtype, connectivity, reach, e, h, decimals):
    rng = np.random.default_rng(connectivity)
    volume = rng.normal(size=(7, 8, 9)).round(decimals).astype(dtype)
    mask = rng.random(volume.shape) < 0.8
    volume[~mask | (rng.random(volume.shape) < 0.05)] = np.nan
    structure = ndimage.generate_binary_structure(3, reach)
    graph = graph_of(volume.shape, inside=np.flatnonzero(mask), connectivity=connectivity)
    up, down = (tfce_by_definition(sign * volume, structure, e, h)[mask] for sign in (1, -1))
    for two_sided, expected in [(False, up), (True, up - down)]:
        np.testing.assert_allclose(tfce(volume[mask], graph, e, h, two_sided), expected, rtol=1e-11)
        assert tfce_maximum(volume[mask], graph, e, h, two_sided) == pytest.approx(abs(expected).max(), 1e-12)

    found = []
    for sign in (1, -1):
        labels, count = ndimage.label(sign * volume > 1.25, structure)
        found += [
            ((labels == k).sum(), abs(volume[labels == k]).sum(dtype=float)) for k in range(1, count + 1)
        ]
    sizes, sums = np.array(sorted(found, reverse=True)).T
    labels, *ours = label_clusters(volume[mask], graph, 1.25, True, "sum")
    np.testing.assert_allclose(ours, [sizes, sums])
    np.testing.assert_array_equal(np.bincount(labels)[1:], sizes)
    assert cluster_maxima(volume[mask], graph, 1.25, True) == pytest.approx(
        (sizes[0], max(sums - 1.25 * sizes))
    )


def test_a_plateau_of_height_3_and_length_4_scores_18():
    values = np.array([0.0, 3, 3, 3, 3, 0])
    np.testing.assert_allclose(tfce(values, graph_of((6,)), 0.5, 2, True), [0, 18, 18, 18, 18, 0])


def test_touching_blobs_of_opposite_sign_stay_apart_and_mirror():
    values, graph = np.array([0.0, 5, 5, 5, -5, -5, 0]), graph_of((7,))
    for sign in (1, -1):
        assert label_clusters(sign * values, graph, 3, True)[0].tolist() == [0, 1, 1, 1, 2, 2, 0]
    np.testing.assert_array_equal(tfce(-values, graph, 0.5, 2, True), -tfce(values, graph, 0.5, 2, True))


def test_empty_and_infinite_maps():
    graph = graph_of((4,))
    assert tfce_maximum(np.zeros(4, np.float32), graph, 0.5, 2, True) == 0
    assert cluster_maxima(np.full(4, np.nan), graph, 1, True) == (0, 0)
    np.testing.assert_allclose(
        tfce(np.array([np.inf, np.inf, 3, 3]), graph, 0.5, 2, True), [np.inf, np.inf, 18, 18]
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_table_numbers_clusters_as_the_permutation_test_does(seed):
    values, graph = np.random.default_rng(seed).choice([-2.0, -1, 1, 2], 144), graph_of((12, 12))
    pieces = pieces_of(np.sign(values), graph)
    numbers = by_size(np.bincount(pieces), np.bincount(pieces, abs(values)))
    np.testing.assert_array_equal(numbers[pieces], label_clusters(values, graph, 0, True)[0])


def test_a_shoulder_is_no_peak_and_a_plateau_is_one():
    heights = np.array([2.0, 2, 3, 1, 4, 4, 1])
    assert find_peaks(heights, np.ones(7, np.int32), graph_of((7,))).tolist() == [2, 4]


def test_a_masked_volume_in_any_order_has_its_grids_neighbours():
    index = np.random.default_rng(0).permutation(60)[:40]
    labels = with_geometry(xr.Dataset(), Volume(shape=(3, 4, 5), index=index, affine=np.eye(4)))
    ours = graph_of((40,), labels, ["voxel"], np.arange(5, 40), connectivity=18)
    np.testing.assert_array_equal(
        dense(ours), dense(graph_of((3, 4, 5), connectivity=18))[np.ix_(index[5:], index[5:])]
    )


def test_longitude_wraps_only_round_the_globe():
    def ends_touch(longitude, **options):
        labels = xr.Dataset(coords={"lat": [0.0, 10], "lon": longitude})
        return dense(graph_of((2, 4), labels, ["lat", "lon"], **options))[0, 3]

    assert ends_touch([180, 270, 0, 90]) and ends_touch([0, 10, 20, 30], wrap=True)
    assert not ends_touch([0, 10, 20, 30]) and not ends_touch([0, 90, 180, 270], wrap=False)


def test_meshes_are_measured_by_area_or_count():
    points = np.array([[0.0, 0, 0], [3, 0, 0], [0, 2, 0], [3, 2, 0]])
    mesh = Surface(
        shape=(4,), index=np.array([0, 1, 3]), points=points, faces=np.array([[0, 1, 2], [1, 3, 2]])
    )
    labels = with_geometry(xr.Dataset(), mesh)
    graph = graph_of((3,), labels, ["vertex"])
    assert graph.is_mesh and graph.extent.tolist() == [1, 2, 1]
    assert dense(graph).tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    assert tfce_maximum(np.full(3, 3.0), graph, 1, 2, False) == pytest.approx(36)
    assert graph_of((3,), labels, ["vertex"], extent="count").extent.tolist() == [1, 1, 1]


def test_grayordinates_touch_within_their_structure():
    geometry = Grayordinates(
        shape=(6,),
        index=np.arange(6),
        structures=("CORTEX", "A", "B"),
        structure=np.array([0, 0, 0, 1, 1, 2]),
        element=np.array([0, 1, 3, 0, 1, 2]),
        mesh_sizes={"CORTEX": 4},
        volume_shape=(1, 1, 3),
        affine=np.eye(4),
    )
    labels = with_geometry(xr.Dataset(), geometry)
    with pytest.raises(DistGLMError, match="CORTEX"):
        graph_of((6,), labels, ["grayordinate"])
    graph = graph_of((6,), labels, ["grayordinate"], adjacency={"CORTEX": np.array([[0, 1, 2], [1, 3, 2]])})
    assert np.argwhere(np.triu(dense(graph))).tolist() == [[0, 1], [1, 2], [3, 4]]


def test_every_spelling_of_channels_by_time_agrees():
    names = ["Fz", "Cz", "Pz"]
    labels, dims = xr.Dataset(coords={"channel": names}), ["channel", "time"]
    touching = np.array([[1, 0, 1], [0, 1, 0], [1, 0, 1]])
    expected = np.kron(touching - np.eye(3), np.eye(4)) + np.kron(np.eye(3), np.eye(4, k=1) + np.eye(4, k=-1))
    reordered = pd.DataFrame(touching, names, names).iloc[[1, 0, 2], [2, 1, 0]]
    for adjacency in (
        touching,
        {"channel": sparse.triu(touching)},
        {"channel": reordered},
        sparse.csr_array(expected),
    ):
        np.testing.assert_array_equal(dense(graph_of((3, 4), labels, dims, adjacency=adjacency)), expected)


@pytest.mark.parametrize(
    ("coordinate", "options", "message"),
    [
        (["TP53", "BRCA1", "APOE"], {}, "holds names"),
        ([7157, 348, 672], {}, "not in order"),
        ([1, 2, 3], {"connectivity": 7}, "one of"),
        ([1, 2, 3], {"adjacency": np.eye(4)}, "3 by 3"),
        ([1, 2, 3], {"adjacency": {"gen": np.eye(3)}}, "Did you mean 'gene'"),
        ([1, 2, 3], {"extent": "area"}, "have areas"),
    ],
)
def test_unknown_neighbours_are_refused(coordinate, options, message):
    with pytest.raises(DistGLMError, match=message):
        graph_of((3,), xr.Dataset(coords={"gene": coordinate}), ["gene"], **options)
