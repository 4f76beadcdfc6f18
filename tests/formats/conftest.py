from dataclasses import dataclass
from pathlib import Path

import dask.config
import nibabel as nib
import numpy as np
import pandas as pd
import pytest

AFFINE = np.array([[-2.0, 0, 0, 10], [0, 3, 0, -12], [0, 0, 4, -8], [0, 0, 0, 1]])
SHAPE = (9, 8, 7)


def save_volume(path, values, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(values, affine).to_filename(path)
    return path


def brain_models(vertices=(0, 2, 3, 5), with_voxels=True):
    cortex = nib.cifti2.BrainModelAxis.from_surface(list(vertices), 6, "cortex_left")
    thalamus = np.zeros((3, 4, 2), bool)
    thalamus[1, 1:, 1] = True
    voxels = nib.cifti2.BrainModelAxis.from_mask(thalamus, "thalamus_left", AFFINE)
    return cortex + voxels if with_voxels else cortex


@dataclass
class Study:
    folder: Path
    frame: pd.DataFrame
    images: np.ndarray

    @property
    def out(self):
        return self.folder / "cohort.zarr"

    def table(self, frame=None):
        (self.frame if frame is None else frame).to_csv(self.folder / "people.tsv", sep="\t", index=False)
        return self.folder / "people.tsv"

    def image(self, row):
        return self.folder / self.frame["path"][row]


@pytest.fixture
def study(tmp_path):
    """Eight simulated subjects, whose images are zero in the first slice."""
    rng = np.random.default_rng(0)
    images = rng.normal(size=(8, *SHAPE)).astype(np.float32)
    images[:, 0] = 0
    ids = [f"{number:03}" for number in range(7, 15)]
    frame = pd.DataFrame({"participant_id": ids, "age": rng.integers(40, 120, 8) / 2, "sex": list("FM") * 4})
    frame["path"] = [f"sub-{id}/gm.nii.gz" for id in ids]
    for path, image in zip(frame["path"], images, strict=True):
        save_volume(tmp_path / path, image)
    return Study(tmp_path, frame, images)


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small data take many blocks, pieces, tiles and chunks."""
    monkeypatch.setattr("distglm.formats.cells._BLOCK_CELLS", 100)
    sizes = {"_PANEL_BYTES": 1000, "_NARROWEST": 100, "SHARD_BYTES": 1000, "_SHORT_ARRAY_BYTES": 100}
    for name, size in {**sizes, "_SMALLEST_CHUNK_BYTES": 50}.items():
        monkeypatch.setattr(f"distglm.storage.growable.{name}", size)
    with dask.config.set({"distglm.block-size": "16 KiB"}):
        yield
