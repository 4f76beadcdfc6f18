import json
import shutil

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

import distglm as dg
from tests.support import assert_same, cohort

FORMULA = "y ~ poly(age, 2) + C(site, contr.sum) * sex"


@pytest.fixture
def path(tmp_path):
    dg.save(cohort(40, (30,), missing=0.05).chunk(obs=20, u=10), tmp_path / "data.zarr")
    return tmp_path / "data.zarr"


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "lost": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "corrupt": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("chunk", ["y/c/1/2", "age/c/0", "site/c/0", "u/c/0"])
def test_damage_is_an_error_naming_the_chunk(path, damage, chunk):
    DAMAGE[damage](path / chunk)
    with pytest.raises(dg.DistGLMError, match=chunk):
        dg.fit(FORMULA, path)


def test_a_lost_array_or_a_newer_format_is_an_error(path):
    shutil.rmtree(path / "age")
    with pytest.raises(dg.DistGLMError, match="lost the array 'age'"):
        dg.open(path)
    zarr.open_group(path / "_distglm").attrs["format"] = 99
    with pytest.raises(dg.DistGLMError, match="format version 99"):
        dg.open(path)


def test_chunks_of_nothing_but_nan_are_stored(tmp_path):
    ds = cohort(10, (4,))
    ds["y"][:, :2] = np.nan
    dg.save(ds.chunk(u=2), tmp_path / "ours.zarr")
    xr.testing.assert_identical(dg.load(tmp_path / "ours.zarr").compute(), ds)
    # xarray's copy omits that chunk, and must not pass for a damaged store of ours.
    xr.open_zarr(tmp_path / "ours.zarr", consolidated=False).to_zarr(
        tmp_path / "copy.zarr", consolidated=False
    )
    assert dg.open(tmp_path / "copy.zarr").y.compute().equals(ds.y)


@pytest.mark.parametrize(
    ("version", "encoding"),
    [
        (3, {"compressors": ZstdCodec()}),
        (3, {"compressors": GzipCodec()}),
        (3, {"compressors": None}),
        (3, {"compressors": BloscCodec(), "shards": (20, 12)}),
        (2, {}),
        (2, {"order": "F"}),
        (
            3,
            {
                "dtype": "int16",
                "scale_factor": 0.01,
                "add_offset": 2.0,
                "_FillValue": -999,
                "fill_value": -999,
            },
        ),
    ],
)
def test_other_programs_stores_follow_their_fill_value(tmp_path, version, encoding):
    ds, path = cohort(40, (12,))[["y", "age"]].drop_vars("u"), tmp_path / "theirs.zarr"
    if "order" in encoding:
        ds.drop_vars("y").to_zarr(path, zarr_format=2, consolidated=False)
        attributes = {"_ARRAY_DIMENSIONS": ["obs", "u"]}
        zarr.open_group(path).create_array(
            "y", data=ds.y.values, chunks=(10, 5), order="F", fill_value=np.nan, attributes=attributes
        )
    else:
        ds.to_zarr(
            path, zarr_format=version, consolidated=False, encoding={"y": {"chunks": (10, 4), **encoding}}
        )
    (path / ("y/c/1/0" if version == 3 else "y/1.0")).unlink()
    with pytest.warns(dg.DistGLMWarning, match="1 chunks of 'y' are absent"):
        fit = dg.fit("y ~ age", path)
    assert fit.n.min() < 40
    assert "Absent:    1 chunks of y" in fit.summary()
    assert_same(fit.coef, dg.fit("y ~ age", xr.open_zarr(path, consolidated=False).compute()).coef)


def test_zero_is_a_value_in_a_version_2_store(tmp_path):
    attributes = {"_ARRAY_DIMENSIONS": ["obs"]}
    zarr.open_group(tmp_path, zarr_format=2).create_array(
        "y", data=np.array([0.0, 3, 0, 5]), fill_value=0, attributes=attributes
    )
    assert dg.fit("y ~ 1", tmp_path).n == 4


def test_nothing_is_replaced_unasked(path, tmp_path):
    other = cohort(5, (2,))
    with pytest.raises(dg.DistGLMError, match="already exists"):
        dg.save(other, path)
    with pytest.raises(dg.DistGLMError, match="not a Zarr store"):
        dg.save(other, tmp_path, overwrite=True)
    doubled = dg.open(path).y.compute() * 2
    dg.save(dg.open(path).y * 2, path, overwrite=True)
    assert dg.open(path).y.equals(doubled)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_save_leaves_the_old_store_and_nothing_else(path, tmp_path):
    def fail(block):
        raise OSError("No space left on device")

    ds = dg.open(path)
    before = ds.compute()
    failing = ds.assign(y=(ds.y.dims, ds.y.data.map_blocks(fail, meta=np.empty((0, 0)))))
    for target in (path, tmp_path / "new.zarr"):
        with pytest.raises(dg.DistGLMError, match="No space left"):
            dg.save(failing, target, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    xr.testing.assert_identical(dg.open(path).compute(), before)


@pytest.mark.parametrize("options", [{}, {"weights": "w", "robust": dg.Robust("huber", calibrate=False)}])
def test_a_fit_and_its_tests_survive_saving(path, tmp_path, options):
    fit = dg.fit(FORMULA, path, mask=dg.open(path).u > 20, **options)
    result = dg.correct(fit.test("site"), "holm")
    dg.save(fit, tmp_path / "fit.zarr")
    dg.save(result, tmp_path / "site.zarr")
    loaded = dg.load(tmp_path / "fit.zarr")
    xr.testing.assert_identical(
        dg.correct(loaded.test("site"), "holm"), dg.load(tmp_path / "site.zarr").compute()
    )
    xr.testing.assert_identical(loaded.residuals.compute(), fit.residuals.compute())
    assert loaded.summary() == fit.summary()
    assert json.loads((tmp_path / "fit.zarr" / "zarr.json").read_text())["attributes"]["distglm_format"] == 1


def test_a_loaded_fit_checks_known_variances_too(tmp_path):
    ds = cohort(30, (3,)).assign(variance=lambda ds: abs(ds.y) + 0.1)
    ds["variance"][0, 0] = np.nan
    dg.save(dg.fit("y ~ age", ds, errors=dg.Variances("variance")), tmp_path / "fit.zarr")
    assert dg.load(tmp_path / "fit.zarr", data=ds).residuals.notnull().any()
    with pytest.raises(dg.DistGLMError, match="not those that were fitted"):
        dg.load(tmp_path / "fit.zarr", data=ds.assign(variance=ds.variance * 2)).residuals.compute()


@pytest.mark.parametrize(("name", "position"), [("y", (3, 4)), ("age", 3)])
def test_a_loaded_fit_checks_its_source(path, tmp_path, name, position):
    fit = dg.fit(FORMULA, path)
    dg.save(fit, tmp_path / "fit.zarr")
    shutil.copytree(path, tmp_path / "moved.zarr")
    zarr.open_array(path / name)[position] = 55.0
    with pytest.raises(dg.DistGLMError, match="have changed"):
        dg.load(tmp_path / "fit.zarr").residuals.compute()
    shutil.rmtree(path)
    assert dg.load(tmp_path / "fit.zarr").test("sex").identical(fit.test("sex"))
    assert dg.load(tmp_path / "fit.zarr", data=tmp_path / "moved.zarr").fitted.notnull().any()
