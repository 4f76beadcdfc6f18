"""Appending to an ingested store on an S3 server on loopback."""

import numpy as np

import distglm as dg
from distglm.storage.identity import compare, snapshot
from tests.formats.conftest import study  # noqa: F401
from tests.services.s3 import endpoint, s3  # noqa: F401


def test_an_append_is_whole_and_is_known_as_one(study, s3):  # noqa: F811
    url, frame = f"{s3}/cohort.zarr", study.frame[["path"]]
    dg.ingest(study.table(frame[:5]), url, images="path")
    before = snapshot(url, ["y"], "observation")
    grown = dg.ingest(study.table(frame), url, append=True, skip_existing=True)
    np.testing.assert_array_equal(grown.y, study.images[:, 1:].reshape(8, -1))
    assert compare(before, url).kind == "appended"
