import shutil
import traceback

import pytest

import distglm as dg
from distglm.cli import main
from distglm.storage import files
from tests.publication.cases import OLD, Watched, which
from tests.support import cohort


def test_files_are_written_read_and_removed(place):
    file = files.child(files.child(place, "deep"), "file")
    assert files.read_bytes(file) is None
    for content in (b"first", b""):
        files.write_bytes(file, content)
        assert files.read_bytes(file) == content
    files.write_bytes(f"{place}2", b"beside")
    files.remove_tree(place)
    files.remove_tree(place)
    assert (files.read_bytes(file), files.read_bytes(f"{place}2")) == (None, b"beside")


def test_a_dead_writers_temporary_file_is_cleared(tmp_path, monkeypatch):
    dead, live = (tmp_path / f".file.{letter * 32}.tmp" for letter in "da")
    dead.touch(), live.touch()
    monkeypatch.setattr("distglm.storage.processes.has_exited", lambda name: name in dead.name)
    files.write_bytes(tmp_path / "file", b"")
    assert set(tmp_path.iterdir()) == {live, tmp_path / "file"}


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("sftp://ann:p@ss@host/a.zarr", "sftp://host/a.zarr"),
        ("s3://KEY:se/cr+et@bucket/a.zarr", "s3://bucket/a.zarr"),
        ("https://host:8443/a@b.zarr?X-Amz-Signature=1", "https://host:8443/a@b.zarr"),
        ("simplecache::https://token@host/a.zarr", "simplecache::https://host/a.zarr"),
        ("abfs://container@account/a.zarr?sig=1", "abfs://container@account/a.zarr"),
        ("/data/why?/a@b.zarr", "/data/why?/a@b.zarr"),
    ],
)
def test_public_addresses(given, public):
    assert files.public_address(given) == public


@pytest.mark.parametrize(
    ("inner", "expected"),
    [("s3://b/out/x", True), ("s3a://b/out/", True), ("s3://b/out2", False), ("b/out", False)],
)
def test_what_lies_within(inner, expected):
    assert files.is_within(inner, "s3://b/out") == expected


def test_credentials_reach_no_message_or_result(url, watch):
    password, token = "hunter" + "2", "t0k" + "en"
    source, options = f"watched://ann:{password}@host/data.zarr", {"client": {"token": token}}
    dg.save(cohort(12, (2,)), source, storage_options=options)
    dataset = dg.open(source, storage_options=options)
    dg.save(dg.fit("y ~ age", dataset), url, storage_options=options)
    shown = [repr(dataset.encoding), *(repr(file.getvalue()) for file in Watched.store.values())]

    def denied(verb, path):
        raise PermissionError(f"{path} is closed to {token}")

    watch(denied)
    for attempt in (
        dataset.compute,
        lambda: dg.open(source, storage_options=options),
        lambda: dg.save(OLD, source, storage_options=options),
    ):
        with pytest.raises(dg.DistGLMError, match=r"watched://host/data.zarr.*permission denied") as refusal:
            attempt()
        shown += traceback.format_exception(refusal.value)
    assert not [text for text in shown if password in text or token in text]


def test_a_missing_package_or_an_unknown_protocol_is_named(monkeypatch):
    with pytest.raises(dg.DistGLMError, match="Protocol not known"):
        dg.save(OLD, "nowhere://a/b.zarr")

    def absent(*_, **__):
        raise ImportError

    monkeypatch.setattr("fsspec.url_to_fs", absent)
    for attempt in (dg.open, lambda url: dg.save(OLD, url)):
        with pytest.raises(dg.DistGLMError, match=r"distglm\[s3\]"):
            attempt("s3://bucket/a.zarr")


def test_a_file_url_is_a_path_and_an_archive_can_be_read(tmp_path):
    dg.save(OLD, (tmp_path / "a.zarr").as_uri())
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.zarr")
    which(dg.open(f"zip://a.zarr::{archive}"), OLD)
    with pytest.raises(dg.DistGLMError, match="can only be read"):
        dg.save(OLD, f"zip://b.zarr::{archive}")


def test_commands_write_to_urls(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data, base = "watched://bucket/data.zarr", "watched://bucket"
    dg.save(cohort(20, (4,)), data)
    assert main(["fit", data, "y ~ age", "--test", "age", "--out", url]) == 0
    assert dg.load(url).p.compute().equals(dg.fit("y ~ age", data).test("age").p)
    assert main(["fit", data, "y ~ age", "--out", f"{data}/inside"]) == 2
    for command, out, written in [
        ("export", "maps", "maps/contrast-age_stats.csv"),
        ("report", "report.html", "report.html"),
    ]:
        arguments = [command, url, "--out", f"{base}/{out}"]
        assert [main(arguments), main(arguments)] == [0, 2]
        assert f"{base}/{written}" in capsys.readouterr().out
        assert b"effect" in files.read_bytes(f"{base}/{written}")
    assert main(["export", url, "--out", f"{base}/maps", "--overwrite"]) == 0
    assert not list(tmp_path.iterdir())
