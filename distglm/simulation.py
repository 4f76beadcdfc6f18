"""A simulated imaging cohort with known effects, for the demo and the examples."""

import dask.array
import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

from distglm.geometry import Volume, transform, with_geometry

_SHAPE = (37, 45, 35)
_AFFINE = np.array([[4.0, 0, 0, -72], [0, 4, 0, -104], [0, 0, 4, -56], [0, 0, 0, 1]])
_CHUNKS = (50, 6000)
_AGE_SLOPE = -0.0012
# Ellipsoids, as a centre and radii in millimetres, mirrored between the hemispheres.
_LOBES = (((22, -16, 24), (42, 84, 50)), ((40, -18, -8), (26, 52, 26)), ((18, -62, -30), (32, 28, 22)))
_VENTRICLE = ((10, -14, 18), (7, 30, 9))
_AFFECTED = (((38, -22, -8), (15, 22, 13)), ((26, 36, 28), (13, 15, 13)))


def simulate_cohort(n_subjects: int = 300, seed: int = 0) -> xr.Dataset:
    """Grey matter `gm` that falls with age inside `true_effect`, with three sites and one corrupted scan.

    The images are lazy, on 4 mm voxels of a made-up brain; the mask `brain` leaves out its ventricles. The
    corrupted scan is that of ``attrs["bad_scan"]``.
    """
    rng = np.random.default_rng(seed)
    ids = np.array([f"sub-{number:04}" for number in range(1, n_subjects + 1)], object)
    age, site = rng.uniform(20, 80, n_subjects).round(1), rng.integers(3, size=n_subjects)
    noise = np.full(n_subjects, 0.05)
    noise[bad := rng.integers(n_subjects)] = 0.4
    head = _inside(*_LOBES)
    volume = Volume(shape=_SHAPE, index=np.flatnonzero(head), affine=_AFFINE)
    brain, mean = volume.gather(~_inside(_VENTRICLE)), volume.gather(_grey_matter(head))
    affected = volume.gather(_inside(*_AFFECTED)) & brain
    blocks = [
        dask.array.from_delayed(
            dask.delayed(_scans)(
                volume.index, mean, affected, age[rows], site[rows], noise[rows], (seed, rows[0])
            ),
            (rows.size, mean.size),
            np.float32,
        )
        for rows in np.split(np.arange(n_subjects), range(_CHUNKS[0], n_subjects, _CHUNKS[0]))
    ]
    variables = {
        "gm": (("subject", "voxel"), dask.array.concatenate(blocks).rechunk({1: _CHUNKS[1]})),
        "age": ("subject", age),
        "sex": ("subject", pd.Categorical.from_codes(rng.integers(2, size=n_subjects), ["F", "M"])),
        "site": ("subject", pd.Categorical.from_codes(site, ["A", "B", "C"])),
        "brain": ("voxel", brain),
        "true_effect": ("voxel", affected),
    }
    attrs = {"title": "Simulated cohort", "subject_id": "subject", "bad_scan": ids[bad]}
    return with_geometry(xr.Dataset(variables, {"subject": ids}, attrs), volume)


def _inside(*ellipsoids: tuple[tuple[int, ...], tuple[int, ...]]) -> np.ndarray:
    world = transform(_AFFINE, np.moveaxis(np.indices(_SHAPE), 0, -1))
    world[..., 0] = np.abs(world[..., 0])
    return np.any(
        [np.linalg.norm((world - centre) / radii, axis=-1) < 1 for centre, radii in ellipsoids], axis=0
    )


def _grey_matter(head: np.ndarray) -> np.ndarray:
    """Dense in a rim of uneven depth, like a folded cortex. Every cohort shares it."""
    folds = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(_SHAPE), 1)
    depth = ndimage.distance_transform_edt(head) + folds / folds.std()
    return 0.35 + 0.4 / (1 + np.exp(1.5 * (depth - 3)))


def _scans(
    index: np.ndarray,
    mean: np.ndarray,
    affected: np.ndarray,
    age: np.ndarray,
    site: np.ndarray,
    noise: np.ndarray,
    seed: tuple[int, int],
) -> np.ndarray:
    white = np.random.default_rng(seed).standard_normal((age.size, *_SHAPE), np.float32)
    smooth = ndimage.gaussian_filter(white, (0, 1, 1, 1), mode="wrap").reshape(age.size, -1)[:, index]
    signal = mean + 0.02 * site[:, None] + _AGE_SLOPE * (age[:, None] - 50) * affected
    return (signal + noise[:, None] * smooth / smooth.std()).astype(np.float32)
