"""The speed of the models of the errors' covariance: python -m benchmarks.covariance [serial] [others]."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

import distglm as dg
from benchmarks.harness import compare, main, seconds, timed


def dataset(y: np.ndarray, **columns: np.ndarray) -> xr.Dataset:
    return xr.Dataset({"y": (("obs", "voxel"), y), **{name: ("obs", x) for name, x in columns.items()}})


def autoregression(
    rng: np.random.Generator, shape: tuple[int, ...], rho: float, dtype: type = float
) -> np.ndarray:
    """Stationary along the first axis."""
    out = rng.standard_normal(shape, dtype)
    for t in range(1, len(out)):
        out[t] = rho * out[t - 1] + (1 - rho**2) ** 0.5 * out[t]
    return out


def _run(count: int) -> tuple[str, xr.Dataset, np.ndarray]:
    rng = np.random.default_rng(0)
    x = autoregression(rng, (400, 29), 0.8)
    columns = {f"x{k}": column for k, column in enumerate(x.T)}
    data = dataset(autoregression(rng, (400, count), 0.3, np.float32), **columns)
    return "y ~ " + " + ".join(columns), data, np.column_stack([x, np.ones(400)])


def serial() -> Iterator[bool]:
    from nilearn.glm import compute_contrast
    from nilearn.glm.first_level import run_glm

    formula, data, x = _run(200_000)
    own = timed(lambda: dg.fit(formula, data, errors=dg.AR(1)).test("x0").stat.values, repeats=2)

    def nilearn(y: np.ndarray) -> np.ndarray:
        return compute_contrast(*run_glm(y, x, noise_model="ar1"), np.eye(30)[0], "t").stat()

    nilearn(data.y.values[:, :100])
    theirs = timed(lambda: nilearn(data.y.values), repeats=2, warm=False)
    # nilearn's autocorrelation is that of the raw residuals, so its t is somewhat too large.
    assert np.corrcoef(own.result, theirs.result)[0, 1] > 0.99
    print(f"serial             CPU: {seconds(own.cpu)}, nilearn {seconds(theirs.cpu)}")
    yield compare("serial", "nilearn", own.wall, theirs.wall, 3, "wall")


def others() -> Iterator[bool]:
    """CPU time for each outcome, without a target."""
    formula, data, _ = _run(10_000)
    data = data.assign(id=("obs", np.arange(400) // 4), visit=("obs", np.arange(400) % 4))
    few = data.isel(voxel=slice(500))
    gappy = few.assign(y=few.y.where(np.random.default_rng(0).random(few.y.shape) > 0.05))
    common = "AR(1)", "Covariance(ar=0.3)", "ReML(by=id)"
    cases = [(data, errors) for errors in (*common, "AR(2)", "AR(1, pooled=True)", "ReML(by=id, time=visit)")]
    for each, errors in (*cases, *((gappy, errors) for errors in common)):
        dg.fit(formula, each.isel(voxel=slice(20)), errors=errors).test("x0")
        cost = timed(
            lambda d=each, e=errors: dg.fit(formula, d, errors=e).test("x0"), 1, each.voxel.size, False
        )
        print(f"{errors}{', 5% NaN' if each is gappy else ''}: {seconds(cost.cpu)}", flush=True)
    yield from ()


if __name__ == "__main__":
    main(serial, others)
