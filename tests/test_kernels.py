"""The vectorised kernels against plain NumPy, at sizes on either side of a vector's and a block's edges."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import distglm as dg
from distglm.kernels import gaps, irls_lanes, serial_fit, triangular
from distglm.kernels.cluster_roots import adjust_clusters
from distglm.kernels.transposition import as_rows

SIZES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 30]


def ragged(n_obs, n_outcomes, seed=0):
    """From no gaps to half missing; some outcomes share theirs, and one lacks a whole site."""
    rng = np.random.default_rng(seed)
    y = rng.standard_t(3, (n_obs, n_outcomes))
    y[1:] += 0.5 * y[:-1]
    missing = rng.random(y.shape) < np.linspace(-0.1, 0.5, n_outcomes)
    missing[:, -3:] = missing[:, -1:]
    missing[:, 5:9] = missing[:, [10, 10, 11, 11]]
    site = np.arange(n_obs) * 3 // n_obs
    missing[:, 9] = site == 2
    columns = {"x": rng.standard_normal(n_obs), "site": site, "t": np.cumsum(rng.choice([1, 1, 1, 2], n_obs))}
    dims = ("obs", "voxel")
    return xr.Dataset(
        {"y": (dims, np.where(missing, np.nan, y)), **{k: ("obs", v) for k, v in columns.items()}}
    )


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("stride", [1, 2])
def test_roots_invert_and_touch_nothing_beyond_their_arrays(size, stride):
    x = np.random.default_rng(size).standard_normal((3 * size, size))
    gram = triangular.pack(x.T @ x)
    memory = np.full((2, stride * gram.size + 8), np.nan)
    root, out = memory[0, : stride * gram.size : stride], memory[1, : stride * size : stride]
    assert triangular.inverse_root(gram, root, np.empty(size))
    assert_allclose(triangular.unpack(root), np.linalg.inv(np.linalg.cholesky(x.T @ x)), atol=1e-12)
    triangular.solve_with_root(root, x[0], out)
    assert_allclose(out, np.linalg.solve(x.T @ x, x[0]), atol=1e-12)
    assert np.isfinite(memory).sum() == gram.size + size


@pytest.mark.parametrize("size", SIZES)
def test_each_pattern_gets_the_gram_matrix_of_its_rows(size):
    rng = np.random.default_rng(size)
    z, missing = rng.standard_normal((300, size)), rng.random((5, 300)) < np.linspace(0, 1, 5)[:, None]
    everything = gaps.bit_words(np.ones(300, bool))
    for subtract in (True, False):
        found = gaps.pattern_grams(
            z, triangular.pack(z.T @ z), gaps.bit_words(missing), everything, np.full(5, subtract)
        )
        assert_allclose(found, [triangular.pack(z[~each].T @ z[~each]) for each in missing], atol=1e-10)


@pytest.mark.parametrize(
    "rank, sizes",
    [
        (1, [1, 5, 2]),
        (5, [1, 2, 3, 4, 5] * 7),
        (6, [3, 120, 1, 49, 48, 7, 2, 2, 97]),
        (55, [9] * 19),
        (70, [80] * 3),
    ],
)
@pytest.mark.parametrize("outside", [1.0, 0.1, 1e-3, 0.0])
def test_clusters_are_adjusted_by_the_inverse_root(rank, sizes, outside):
    """The first column is `outside` times as large beyond the second cluster, whose leverage so nears 1."""
    starts, x = np.cumsum([0, *sizes]), np.random.default_rng(0).standard_normal((sum(sizes), rank))
    x[np.repeat(np.arange(len(sizes)), sizes) != 1, 0] *= outside
    q = np.ascontiguousarray(np.linalg.qr(x)[0])
    adjusted, alone = adjust_clusters(q, starts, True)
    for block, found in zip(np.split(q, starts[1:-1]), np.split(adjusted, starts[1:-1]), strict=True):
        rest, axes = np.linalg.eigh(np.eye(len(block)) - block @ block.T)
        roots = np.where(rest > 1e-9, rest, np.inf) ** -0.5
        assert_allclose(found, axes * roots @ axes.T @ block, rtol=1e-8, atol=1e-9)
    assert len(alone) == len(adjust_clusters(q, starts, False)[1]) == (outside == 0)


def test_the_networks_sort():
    rng = np.random.default_rng(0)
    for n in range(1, 100):
        values = rng.random((n, 50))
        expected = np.sort(values, axis=0)
        for pair in irls_lanes.sorting_network(n):
            values[pair] = np.sort(values[pair], axis=0)
        assert_array_equal(values, expected)


@pytest.mark.parametrize("n_obs", [9, 24, 99])
@pytest.mark.parametrize("options", [{}, {"psi": "huber"}, {"leverage": False}, {"max_iter": 12}])
def test_robust_fits_in_lanes_take_the_steps_of_one_at_a_time(n_obs, options, monkeypatch):
    data, settings = ragged(n_obs, 45), dg.Robust(calibrate=False, **options)
    data["w"] = ("obs", np.linspace(0, 2, n_obs))
    data["y"][2:, 0] = 1 + data.x[2:]  # the scale vanishes

    def results():
        fit = dg.fit("y ~ x + C(site)", data, weights="w", robust=settings)
        return fit.test("x").assign(sigma=fit.sigma)

    together = results()
    monkeypatch.setattr(irls_lanes, "advance", lambda z, *args: np.zeros((args[3].size, len(z) + 3)))
    xr.testing.assert_allclose(together, results(), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"by": "site"}, {"time": "t"}, {"pooled": True}])
def test_own_lag_terms_agree_with_the_filter(options, monkeypatch):
    def results():
        fit = dg.fit("y ~ x + C(site)", ragged(300, 30), errors=dg.AR(1, **options))
        return fit.test("x").assign(rho=fit.variance_components.rho)

    by_terms = results()
    monkeypatch.setattr(serial_fit, "MOST_LENGTHS", 0)
    xr.testing.assert_allclose(by_terms, results(), rtol=1e-6)


@pytest.mark.parametrize("whiten", [True, False])
def test_patterns_fitted_together_get_what_each_gets_alone(whiten):
    data, errors = ragged(40, 20), dg.Covariance(ar=0.4, whiten=whiten)
    alone = [dg.fit("y ~ x + C(site)", data.isel(voxel=[j]), errors=errors).test("x") for j in range(20)]
    together = dg.fit("y ~ x + C(site)", data, errors=errors).test("x")
    xr.testing.assert_allclose(together, xr.concat(alone, "voxel"), rtol=1e-9)


@pytest.mark.parametrize("order", "CF")
def test_outcomes_become_rows(order):
    y, which = np.arange(21_000, dtype=np.float32).reshape(70, 300).copy(order), np.arange(299, 5, -1)
    assert_array_equal(as_rows(y, which), y.T[which])
