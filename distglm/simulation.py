"""A simulated imaging cohort with known effects, for the demo and the examples."""

import dask.array
import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

_SHAPE = (32, 40, 32)
_SUBJECTS_PER_CHUNK = 50
_AGE_SLOPE = -0.0012


def simulate_cohort(n_subjects: int = 300, seed: int = 0) -> xr.Dataset:
    """Grey matter `gm` that falls with age inside `true_effect`, with three sites and one corrupted scan.

    The images are lazy. The corrupted scan is that of ``attrs["bad_scan"]``.
    """
    rng = np.random.default_rng(seed)
    ids = np.array([f"sub-{number:04}" for number in range(1, n_subjects + 1)], object)
    age, site = rng.uniform(20, 80, n_subjects).round(1), rng.integers(3, size=n_subjects)
    noise = np.full(n_subjects, 0.05)
    noise[bad := rng.integers(n_subjects)] = 0.4
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in _SHAPE), indexing="ij"), axis=-1)
    brain = np.linalg.norm(grid, axis=-1) < 0.95
    affected = (
        np.linalg.norm(np.abs(grid[..., :1]) * [1, 0, 0] + grid * [0, 1, 1] - [0.45, -0.1, 0], axis=-1) < 0.25
    )
    blocks = [
        dask.array.from_delayed(
            dask.delayed(_scans)(affected, age[rows], site[rows], noise[rows], (seed, rows[0])),
            (rows.size, *_SHAPE),
            np.float32,
        )
        for rows in np.split(
            np.arange(n_subjects), range(_SUBJECTS_PER_CHUNK, n_subjects, _SUBJECTS_PER_CHUNK)
        )
    ]
    voxels = ("i", "j", "k")
    variables = {
        "gm": (("subject", *voxels), dask.array.concatenate(blocks).rechunk({1: 8})),
        "age": ("subject", age),
        "sex": ("subject", pd.Categorical.from_codes(rng.integers(2, size=n_subjects), ["F", "M"])),
        "site": ("subject", pd.Categorical.from_codes(site, ["A", "B", "C"])),
        "brain": (voxels, brain),
        "true_effect": (voxels, affected),
    }
    return xr.Dataset(
        variables,
        {"subject": ids},
        {"title": "Simulated cohort", "subject_id": "subject", "bad_scan": ids[bad]},
    )


def _scans(
    affected: np.ndarray, age: np.ndarray, site: np.ndarray, noise: np.ndarray, seed: tuple[int, int]
) -> np.ndarray:
    smooth = ndimage.gaussian_filter(
        np.random.default_rng(seed).standard_normal((age.size, *_SHAPE), np.float32),
        (0, 1, 1, 1),
        mode="wrap",
    )
    each = (slice(None), None, None, None)
    return (
        0.6
        + 0.02 * site[each]
        + _AGE_SLOPE * (age[each] - 50) * affected
        + noise[each] * smooth / smooth.std()
    ).astype(np.float32)
