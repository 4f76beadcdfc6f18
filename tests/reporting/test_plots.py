"""What the figures draw, against independent answers."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from matplotlib.backends.backend_agg import FigureCanvasAgg
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import distglm as dg
from distglm.geometry import Grayordinates, Surface, Volume, with_geometry
from distglm.reporting import brains, excerpt
from tests.support import cohort, frame_of, small_blocks


def result_of(stat, dims, coords=None):
    stat = np.asarray(stat, float)
    variables = {"stat": (dims, stat), "effect": (dims, stat / 2), "p": (dims, 2 * stats.norm.sf(abs(stat)))}
    return xr.Dataset(variables, coords, {"test": "t", "hypothesis": "x"})


def red_cells(colours):
    return np.argwhere(colours[..., 0] - colours[..., 2] > 0.2)


def volume_with_peak(affine, shape, at):
    volume = Volume(shape=shape, index=np.arange(np.prod(shape)), affine=np.array(affine, float))
    return with_geometry(result_of(np.where((volume.world() == at).all(axis=1), 6, 0.01), "voxel"), volume)


@pytest.mark.parametrize(
    ("affine", "shape"),
    [
        ([[2, 0, 0, -10], [0, 2, 0, -12], [0, 0, 2, -8], [0, 0, 0, 1]], (11, 13, 9)),
        ([[-2, 0, 0, 10], [0, 2, 0, -12], [0, 0, 2, -8], [0, 0, 0, 1]], (11, 13, 9)),
        ([[0, 0, -2, 10], [-2, 0, 0, 12], [0, 2, 0, -8], [0, 0, 0, 1]], (13, 9, 11)),
    ],
)
def test_slices_put_a_voxel_at_its_millimetres_however_it_is_stored(affine, shape):
    at = np.array([-6, 8, 4])
    figure = dg.plot.slices(volume_with_peak(affine, shape, at))
    for normal, axes in enumerate(figure.axes[:3]):
        image = axes.images[0]
        left, right, bottom, top = image.get_extent()
        up, across = (red_cells(image.get_array()).mean(axis=0) + 0.5) / image.get_array().shape[:2]
        drawn = left + across * (right - left), bottom + up * (top - bottom)
        assert_allclose(drawn, np.delete(at, normal), atol=0.2)
        assert image.origin == "lower" and not axes.xaxis_inverted()
        assert axes.get_title() == f"{'xyz'[normal]} = {at[normal]}"


def test_backgrounds_and_the_glass_brain(tmp_path, monkeypatch):
    result = volume_with_peak(np.diag([2, 2, 2, 1]), (9, 9, 9), (4, 6, 8))
    nib.Nifti1Image(np.indices((18, 18, 18))[0] + 1.0, np.eye(4)).to_filename(tmp_path / "ramp.nii")
    axial = dg.plot.slices(result, background=tmp_path / "ramp.nii").axes[2].images[0].get_array()
    assert (np.diff(axial[190, 50:200, 0]) > 0).all()
    assert any(axes.images for axes in dg.plot.glass_brain(result).axes)
    monkeypatch.setattr(brains, "find_spec", lambda name: None)
    with pytest.raises(dg.DistGLMError, match="pip install nilearn"):
        dg.plot.slices(result, background="mni")


def test_a_surface_hides_its_far_side():
    points = np.array([[-1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, -1, 0], [0, 0, -1]], float)
    faces = np.array([[pole, 2 + k, 2 + (k + 1) % 4] for pole in (0, 1) for k in range(4)])
    mesh = Surface(shape=(6,), index=np.arange(6), points=points, faces=faces)
    figure = dg.plot.stat_map(with_geometry(result_of([6, -6, 0, 0, 0, 0], "vertex"), mesh))
    pixels = np.asarray(rendered(figure))
    for axes, sign in zip(figure.axes, (1, -1), strict=False):  # from the left, then from the right
        x, y = axes.transData.transform((0.02, 0.02)).astype(int)
        red, _, blue, _ = pixels[-y, x].astype(int)
        assert sign * (red - blue) > 30


def rendered(figure):
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return canvas.buffer_rgba()


def drawn_peak(axes):
    mesh = axes.collections[0]
    ((row, column),) = red_cells(mesh.get_array())
    return mesh.get_coordinates()[row : row + 2, column : column + 2].mean(axis=(0, 1))


def test_latlon_is_north_up_across_the_date_line():
    stat = np.zeros((4, 3))
    stat[3, 0] = 6
    result = result_of(stat, ("lon", "lat"), {"lon": [160, 170, -180, -170], "lat": [10, 0, -10]})
    axes = dg.plot.stat_map(result).axes[0]
    assert_allclose(drawn_peak(axes), (190, 10))
    assert not axes.yaxis_inverted()


def test_a_lone_peak_among_a_million_outcomes_is_drawn():
    stat = np.random.default_rng(0).uniform(-0.1, 0.1, (500, 2000))
    stat[123, 1777] = 8
    result = result_of(stat, ("u", "v"))
    assert_allclose(drawn_peak(dg.plot.heatmap(result).axes[0]), (1777, 123), atol=2)
    for plot, peak in ((dg.plot.volcano, 4), (dg.plot.profile, 123 * 2000 + 1777)):
        x = np.concatenate([line.get_xdata() for line in plot(result).axes[0].lines])
        assert peak in x and x.size < 20_000


def test_every_kind_of_outcome_has_a_map():
    rng = np.random.default_rng(0)
    rows = Grayordinates(
        shape=(40,),
        index=np.arange(40),
        structures=("CIFTI_STRUCTURE_CORTEX_LEFT", "CIFTI_STRUCTURE_CORTEX_RIGHT"),
        structure=np.arange(40) // 20,
        element=np.arange(40) % 20,
        mesh_sizes={"CIFTI_STRUCTURE_CORTEX_LEFT": 20, "CIFTI_STRUCTURE_CORTEX_RIGHT": 20},
    )
    cifti = dg.plot.stat_map(with_geometry(result_of(rng.normal(size=40), "grayordinate"), rows))
    assert [label.get_text() for label in cifti.axes[0].get_xticklabels()] == ["cortex_left", "cortex_right"]
    stat = rng.normal(size=(5, 4, 3, 2))
    stat[4, 1, 2, 1] = 9
    planes = dg.plot.stat_map(result_of(stat, tuple("abcd")))
    assert [axes.get_title() for axes in planes.axes[:3]] == ["at c 2, d 1", "at b 1, d 1", "at a 4, d 1"]
    named = dg.plot.stat_map(result_of([1, 5], "gene", {"gene": ["$\\nonsense$", "b"]}))
    assert named.png().startswith(b"\x89PNG")


def test_histogram_and_qq_leave_out_untested_outcomes():
    result = xr.Dataset({"p": ("k", [0.5, np.nan, 0.001, 0.02])})
    heights = [bar.get_height() for bar in dg.plot.p_histogram(result).axes[0].patches]
    assert (heights[0], heights[10], sum(heights)) == (2, 1, 3)
    points = dg.plot.qq(result).axes[0].lines[-1].get_xydata()
    assert_allclose(points, -np.log10([[0.25, 0.001], [0.5, 0.02], [0.75, 0.5]]))


@pytest.mark.parametrize("alternative", ["two-sided", "less"])
def test_the_nulls_threshold_is_where_p_adj_crosses_alpha(alternative):
    data = cohort(30, (200,))
    result = dg.fit("I(-y) ~ age", data).permute("age", n=200, alternative=alternative)
    threshold, observed = (line.get_xdata()[0] for line in dg.plot.null(result).axes[0].lines)
    size = abs(result["stat"]) if alternative == "two-sided" else -result["stat"]
    assert observed == pytest.approx(float(size.max()))
    assert 0 < (size > threshold).sum() < size.size
    assert_array_equal(size > threshold, result["p_adj"] <= 0.05)


def test_an_outcome_is_drawn_as_partial_residuals():
    data = cohort(50, (3, 4), missing=0.1)
    fit = dg.fit("y ~ age + site", data.chunk(u=1), weights="w")
    result = fit.test("age")
    frame = frame_of(data, **{dim: int(at) for dim, at in result["p"].argmin(...).items()}).dropna()
    oracle = smf.wls("y ~ age + site", frame, weights=frame["w"]).fit()
    line = oracle.fittedvalues.mean() + oracle.params["age"] * (frame["age"] - frame["age"].mean())
    for same in (result, result.transpose("v", "u").isel(u=slice(None, None, -1))):
        points = dg.plot.outcome(fit, same).axes[0].collections[-1].get_offsets()
        assert_allclose(points, np.c_[frame["age"], line + oracle.resid])


def test_levels_are_drawn_at_their_means_and_points_carry_their_robust_weights():
    data = cohort(45)
    axes = dg.plot.outcome(dg.fit("y ~ site", data), {"u": 20}).axes[0]
    means = frame_of(data, u=2).groupby("site")["y"].mean()
    assert_allclose([segment[0, 1] for segment in axes.collections[0].get_segments()], means)
    assert [label.get_text() for label in axes.get_xticklabels()] == list(means.index)
    data["y"][7, 2] = 50
    fit = dg.fit("y ~ age", data, robust="bisquare")
    shades = dg.plot.outcome(fit, {"u": 20}).axes[0].collections[-1].get_array()
    assert shades[7] == 0
    assert_allclose(shades, fit.weights.sel(u=20))


def test_an_aliased_variable_gets_no_line_of_its_own():
    frame = frame_of(cohort(), u=0).assign(months=lambda f: 12 * f["age"])
    assert dg.plot.outcome(dg.fit("y ~ age + months", frame), against="age").axes[0].get_xlabel() == "fitted"


def test_the_design_and_its_correlations_leave_out_dropped_rows():
    frame = frame_of(cohort(), u=0)
    frame.loc[3, "age"] = np.nan
    fit, used = dg.fit("y ~ age + site", frame), frame.dropna()
    x = np.c_[used["age"], pd.get_dummies(used["site"], drop_first=True)].astype(float)
    assert_allclose(dg.plot.correlations(fit).axes[0].images[0].get_array(), np.corrcoef(x.T))
    assert_allclose(dg.plot.design(fit).axes[0].images[0].get_array()[:, 2:], x[:, 1:])


@pytest.mark.parametrize("robust", [None, "bisquare"])
def test_the_bad_observation_is_named_by_its_id(robust):
    data = cohort(40, (30,)).assign(id=("obs", [f"s{k}" for k in range(40)])).assign_attrs(subject_id="id")
    data["y"][17] += 6
    worst = dg.plot.outliers(dg.fit("y ~ age", data, robust=robust)).axes[1]
    assert worst.get_yticklabels()[0].get_text() == "s17"


@pytest.mark.parametrize("block", ["16 KiB", "64 MiB"])
def test_outlyingness_matches_a_plain_computation(block):
    data = cohort(50, (6,), missing=0.1)
    squares = []
    for u in range(6):
        frame = frame_of(data, u=u).dropna()
        oracle = smf.wls("y ~ age", frame, weights=frame["w"]).fit()
        squares.append(oracle.wresid**2 / oracle.scale)
    expected = np.sqrt(pd.concat(squares, axis=1).mean(axis=1)).sort_values(ascending=False)
    with small_blocks(block):
        drawn = dg.plot.outliers(dg.fit("y ~ age", data, weights="w")).axes[0].lines[0].get_ydata()
    assert_allclose(drawn, expected)


def test_a_sample_of_outcomes_is_bounded_and_spread(monkeypatch):
    monkeypatch.setattr(excerpt, "_SAMPLE_OUTCOMES", 64)
    sample = excerpt.sample_outcomes(dg.fit("y ~ age", cohort(10, (1600,))))
    assert_array_equal(np.bincount(sample // 100), np.full(16, 4))


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda fit: dg.plot.qq(fit), "variable 'p'"),
        (lambda fit: dg.plot.qq(fit.anova()), r"result.sel\(term='age'\)"),
        (lambda fit: dg.plot.stat_map(fit.test("age"), "efect"), "Did you mean 'effect'"),
        (lambda fit: dg.plot.slices(fit.test("age")), "in a volume"),
        (lambda fit: dg.plot.null(fit.test("age")), "null_max"),
        (lambda fit: dg.plot.outcome(fit), "many outcomes"),
        (lambda fit: dg.plot.outcome(fit, {"u": 5}), "no outcome at"),
        (lambda fit: dg.plot.outcome(fit, {"u": 0}), "masked"),
        (lambda fit: dg.plot.outcome(fit, {"u": 10}, against="agee"), "Did you mean 'age'"),
        (lambda fit: dg.plot.volcano(dg.correct(fit.test("age"), "fdr_bky"), alpha=0.1), "alpha = 0.05"),
    ],
)
def test_refusals(draw, cause):
    data = cohort()
    with pytest.raises(dg.DistGLMError, match=cause):
        draw(dg.fit("y ~ age + sex", data, mask=data["u"] > 0))


def test_a_joint_test_of_one_factor_is_drawn_against_it():
    fit = dg.fit("y ~ age + site", cohort())
    assert dg.plot.outcome(fit, fit.test("site[T.B], site[T.C]")).axes[0].get_xlabel() == "site"
