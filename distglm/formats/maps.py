"""One statistic as a NIfTI, GIFTI or CIFTI image."""

from typing import Any

import nibabel as nib
import numpy as np
import xarray as xr

from distglm.formats.brain import STRUCTURE_KEY
from distglm.geometry import Grayordinates, Surface, Volume

Intent = tuple[str, tuple[float, ...]]

_INTENTS = {"z": "z score", "z_score": "z score", "mlog10p": "log10 p value", "effect": "estimate"}
_LONGEST_NIFTI1_SIDE = 32767


def intent_of(name: str, result: xr.Dataset) -> Intent:
    """NIfTI's name for a variable's distribution. A t or F is declared only if one df holds everywhere."""
    if is_p_value(name):
        return "p value", ()
    if name != "stat":
        return _INTENTS.get(name, "none"), ()
    kind, names = ("f test", ("df_num", "df")) if "df_num" in result else ("t test", ("df",))
    if "df" not in result or "symbol" in result["stat"].attrs:  # a statistic of another kind
        return "none", ()
    tested = result["stat"].notnull()
    dfs = [np.unique(result[df].broadcast_like(tested).values[tested.values]) for df in names]
    return (kind, tuple(float(df[0]) for df in dfs)) if all(df.size == 1 for df in dfs) else ("none", ())


def is_p_value(name: str) -> bool:
    return name == "p" or name.startswith("p_")


def as_image(
    values: np.ndarray, geometry: Volume | Surface | Grayordinates, name: str, intent: Intent
) -> Any:
    """An image with NaN outside the mask, where a 0 would read as a significant p."""
    whole = geometry.scatter(values.astype(float))
    if isinstance(geometry, Surface):
        return _gifti(whole.astype(np.float32), geometry, name, intent)
    # Small p-values underflow in single precision.
    whole = whole if intent[0] == "p value" else whole.astype(np.float32)
    if isinstance(geometry, Grayordinates):
        image: Any = nib.Cifti2Image(whole[None], (nib.cifti2.ScalarAxis([name]), _brain_models(geometry)))
        image.nifti_header.set_intent("ConnDenseScalar")
        return image
    kind = nib.Nifti1Image if max(geometry.shape) <= _LONGEST_NIFTI1_SIDE else nib.Nifti2Image
    image = kind(whole, geometry.affine)
    image.set_sform(geometry.affine, geometry.space)
    image.set_qform(geometry.affine, geometry.space)
    if not np.allclose(image.get_qform(), geometry.affine, atol=1e-3):  # a qform can't hold shears
        image.set_qform(None, 0)
    image.header.set_xyzt_units("mm")
    image.header.set_intent(*intent)
    return image


def mesh_image(geometry: Surface) -> Any:
    assert geometry.points is not None and geometry.faces is not None
    meta = {STRUCTURE_KEY: geometry.structure} if geometry.structure else {}
    points = nib.gifti.GiftiDataArray(geometry.points.astype(np.float32), "pointset", meta=meta)
    return nib.GiftiImage(
        darrays=[points, nib.gifti.GiftiDataArray(geometry.faces.astype(np.int32), "triangle")]
    )


def _gifti(values: np.ndarray, geometry: Surface, name: str, intent: Intent) -> Any:
    parameters = {f"intent_p{number}": repr(value) for number, value in enumerate(intent[1], 1)}
    array = nib.gifti.GiftiDataArray(values, intent[0], meta={"Name": name, **parameters})
    meta = nib.gifti.GiftiMetaData({STRUCTURE_KEY: geometry.structure} if geometry.structure else {})
    return nib.GiftiImage(darrays=[array], meta=meta)


def _brain_models(geometry: Grayordinates) -> Any:
    on_surface = geometry.on_surface
    voxels = np.full((on_surface.size, 3), -1)
    if geometry.volume_shape:
        voxels[~on_surface] = np.column_stack(
            np.unravel_index(geometry.element[~on_surface], geometry.volume_shape)
        )
    return nib.cifti2.BrainModelAxis(
        np.array(geometry.structures)[geometry.structure],
        voxels,
        np.where(on_surface, geometry.element, -1),
        geometry.affine,
        geometry.volume_shape,
        dict(geometry.mesh_sizes),
    )
