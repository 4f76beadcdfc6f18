"""Permutation and TFCE against other programs, on simulated data, in CPU seconds for each shuffle.

python -m benchmarks.permutation [permute] [tfce] [mrtrix] [others]. A peer that is not installed is skipped.
"""

import importlib.util
import resource
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import xarray as xr
from numpy.testing import assert_allclose
from scipy import ndimage, stats
from threadpoolctl import threadpool_limits

import distglm as dg
from benchmarks.fitting import problem
from benchmarks.harness import Timing, compare, main, seconds, timed

VOXELS, BOX = 235_375, (91, 109, 91)


def installed(peer: str, found: object) -> bool:
    if not found:
        print(f"skipped: {peer} is not installed")
    return bool(found)


def shuffled(
    formula: str, dataset: xr.Dataset, h: str, n: int, model: dict | None = None, **options
) -> Timing:
    """From the formula to the result, so the fit and the set-up count too."""
    dg.fit(formula, dataset, dim="obs", **model or {}).permute(h, 2, **options)
    return timed(
        lambda: dg.fit(formula, dataset, dim="obs", **model or {}).permute(h, n, **options),
        repeats=1,
        units=n,
        warm=False,
    )


def permute() -> Iterator[bool]:
    if not installed("nilearn", importlib.util.find_spec("nilearn")):
        return
    from nilearn.mass_univariate import permuted_ols

    y = np.random.default_rng(1).standard_normal((500, 20_000), dtype=np.float32)
    formula, dataset, x = problem(y, 11)

    def nilearn(tested: np.ndarray, confounds: np.ndarray | None, n: int = 150) -> Timing:
        with threadpool_limits(1):
            return timed(
                lambda: permuted_ols(tested, y, confounds, n_perm=n, random_state=0, verbose=0),
                repeats=1,
                units=n,
                warm=False,
            )

    slope = nilearn(x[:, 1:2], x[:, 2:])
    for name, own, theirs, target in (
        ("permute", shuffled(formula, dataset, "x0", 2000), slope, 7),
        ("permute (Smith)", shuffled(formula, dataset, "x0", 5000, method="smith"), slope, 50),
        ("permute (flips)", shuffled("y ~ 1", dataset, "Intercept", 5000), nilearn(x[:, :1], None), 50),
    ):
        assert_allclose(own.result.stat, theirs.result["t"][0], atol=1e-3)
        assert stats.ks_2samp(own.result.null_max, theirs.result["h0_max_t"][0]).pvalue > 0.001
        yield compare(name, "nilearn", own.cpu, theirs.cpu, target, "CPU per shuffle")


def brain() -> tuple[str, xr.Dataset, np.ndarray, np.ndarray]:
    """100 smooth images within an ellipsoid, their design and their mask."""
    from distglm.geometry import Volume, with_geometry

    radius = sum(axis**2 for axis in np.meshgrid(*(np.linspace(-1, 1, size) for size in BOX), indexing="ij"))
    index = np.sort(np.argsort(radius, axis=None, kind="stable")[:VOXELS])
    rng = np.random.default_rng(1)
    y = np.array(
        [ndimage.gaussian_filter(rng.standard_normal(BOX, np.float32), 1.5).flat[index] for _ in range(100)]
    )
    formula, dataset, x = problem(y, 5)
    mask = np.zeros(BOX, bool)
    mask.flat[index] = True
    return formula, with_geometry(dataset, Volume(index=index, shape=BOX, affine=np.eye(4))), x, mask


def tfce() -> Iterator[bool]:
    if not installed("tfce", importlib.util.find_spec("tfce")):
        return
    import tfce as peer

    formula, dataset, _, mask = brain()
    for alternative, connectivity in (("greater", 6), ("two-sided", 6), ("two-sided", 26)):
        options = {"statistic": "tfce", "alternative": alternative, "connectivity": connectivity}
        own, volume = shuffled(formula, dataset, "x0", 280, **options), np.zeros(BOX, np.float32)
        volume[mask] = own.result.stat if alternative == "two-sided" else own.result.stat.clip(0)
        both = alternative == "two-sided"
        theirs = timed(lambda v=volume, c=connectivity, b=both: peer.tfce(v, connectivity=c, two_sided=b))
        assert_allclose(own.result.tfce, theirs.result[mask], rtol=1e-4, atol=1e-4)
        yield compare(
            f"tfce ({1 + both}-sided, {connectivity})",
            "tfce's map alone",
            own.cpu,
            theirs.cpu,
            2,
            "CPU per shuffle",
        )


def mrtrix(n: int = 12) -> Iterator[bool]:
    """Its time for a shuffle is the difference between two runs, which leaves out reading the files."""
    if not installed("MRtrix", shutil.which("mrclusterstats")):
        return
    formula, dataset, x, mask = brain()
    own = shuffled(formula, dataset, "x0", 280, statistic="tfce", alternative="greater")
    with tempfile.TemporaryDirectory() as name:
        folder, volume = Path(name), np.zeros(BOX, np.float32)
        for k, values in enumerate(dataset.y.values):
            volume[mask] = values
            nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / f"{k}.nii")
        nibabel.save(nibabel.Nifti1Image(mask.astype(np.uint8), np.eye(4)), folder / "mask.nii")
        (folder / "files").write_text("".join(f"{k}.nii\n" for k in range(len(x))))
        np.savetxt(folder / "design", x)
        np.savetxt(folder / "contrast", np.eye(1, 5, 1))

        def run(n_shuffles: int) -> float:
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            command = (
                f"mrclusterstats files design contrast mask.nii out_ -nshuffles {n_shuffles} -quiet -force"
            )
            subprocess.run(command.split(), cwd=folder, check=True)
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

        theirs = (run(n + 2) - run(2)) / n
        subprocess.run(["mrconvert", "-quiet", "out_tvalue.mif", "t.nii"], cwd=folder, check=True)
        assert_allclose(own.result.stat, nibabel.load(folder / "t.nii").get_fdata()[mask], atol=1e-4)
    yield compare("tfce (1-sided, 6)", "MRtrix", own.cpu, theirs, 25, "CPU per shuffle")


def others() -> Iterator[bool]:
    """The `permute` workload in its slower forms, reported without a target."""
    rng = np.random.default_rng(1)
    y = rng.standard_normal((500, 20_000), dtype=np.float32)
    formula, dataset, _ = problem(y, 11)
    dataset["family"], dataset["group"] = ("obs", np.arange(500) // 4), dataset.x0 > 0
    gappy = dataset.assign(y=dataset.y.where(rng.random(y.shape) > 0.05))
    for name, data, n, model, options in (
        ("step-down", dataset, 500, None, {"step_down": True}),
        ("5% missing", gappy, 100, None, {}),
        ("variance groups", dataset, 100, None, {"variance_groups": "group"}),
        ("wild bootstrap", dataset, 100, None, {"method": "wild", "blocks": "family"}),
        ("robust", dataset, 8, {"robust": dg.Robust(calibrate=False)}, {}),
    ):
        print(
            f"{name:<18} CPU per shuffle: {seconds(shuffled(formula, data, 'x0', n, model, **options).cpu)}"
        )
    yield from ()


if __name__ == "__main__":
    main(permute, tfce, mrtrix, others)
