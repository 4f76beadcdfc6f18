"""Models of the errors' covariance, on simulated data: their speed, and how often they reject a true null.

``python -m benchmarks.covariance NAME ...`` runs some of the workloads.
"""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from scipy.signal import lfilter

import distglm as dg
from benchmarks.harness import compare, judge, main, seconds, timed

LEVELS = np.array([0.05, 0.001])
Case = tuple[str, xr.Dataset, str]
"""A formula, its data and a true null hypothesis."""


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


def unequal_groups(rng: np.random.Generator, units: int, count: int) -> Case:
    """The smaller group has a third of the subjects of the larger, and nine times the variance."""
    group = np.repeat([1, 0], [units, 3 * units])
    return "y ~ g", dataset(rng.standard_normal((group.size, count)) * (1 + 2 * group)[:, None], g=group), "g"


def correlated_visits(rng: np.random.Generator, units: int, count: int) -> Case:
    """Two groups of subjects with three visits that correlate by 0.6."""
    subject, visit = np.divmod(np.arange(6 * units), 3)
    shared = rng.standard_normal((2 * units, count))[subject]
    y = 0.6**0.5 * shared + 0.4**0.5 * rng.standard_normal(shared.shape)
    return "y ~ g + C(visit)", dataset(y, g=subject % 2, id=subject, visit=visit), "g"


def serial_visits(rng: np.random.Generator, units: int, count: int) -> Case:
    """Two groups of subjects with four visits, and AR(1) noise of 0.6."""
    visit, subject = np.divmod(np.arange(8 * units), 2 * units)
    y = autoregression(rng, (4, 2 * units, count), 0.6).reshape(-1, count)
    return "y ~ g + visit", dataset(y, g=subject % 2, id=subject, visit=visit), "g"


def scans(rng: np.random.Generator, units: int, count: int) -> Case:
    """One run of 4 * units scans with AR(1) noise of 0.4, blocks of ten scans, and a drift."""
    t = np.arange(4 * units)
    task = lfilter([0.2, 0.5, 0.3], 1, t // 10 % 2)
    return "y ~ task + t", dataset(autoregression(rng, (t.size, count), 0.4), task=task, t=t), "task"


def rejections(case: Case, errors: str) -> np.ndarray:
    """The rates at `LEVELS`, over the nominal ones. Every outcome must have a result."""
    formula, data, hypothesis = case
    p = dg.fit(formula, data, errors=errors).test(hypothesis).p.values
    assert np.isfinite(p).all()
    return (p[:, None] < LEVELS).mean(axis=0) / LEVELS


def _calibration(simulate, *models: str) -> Iterator[bool]:
    for units in (30, 15, 8):
        case = simulate(np.random.default_rng(units), units, 100_000)
        for errors in ("independent", *models):
            ratios = rejections(case, errors)
            what = f"{units} units, {errors}: {ratios[0]:.2f} at .05, {ratios[1]:.2f} at .001"
            if units >= 30 and errors != "independent":
                yield judge(simulate.__name__, what, bool((np.abs(ratios - 1) <= 0.3).all()))
            else:
                print(f"{simulate.__name__:<18} {what}", flush=True)


def null_groups() -> Iterator[bool]:
    yield from _calibration(unequal_groups, "ReML(groups=g)", "ReML(groups=g, whiten=False)")


def null_visits() -> Iterator[bool]:
    yield from _calibration(correlated_visits, "ReML(by=id)", "ReML(by=id, time=visit)")


def null_serial() -> Iterator[bool]:
    yield from _calibration(serial_visits, "AR(1, by=id)", "AR(1, by=id, pooled=True)")
    yield from _calibration(scans, "AR(1)", "AR(2)", "AR(1, pooled=True)", "ReML(structure=serial)")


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
    main(serial, others, null_groups, null_visits, null_serial)
