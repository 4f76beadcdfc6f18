"""Threads, local clusters and existing schedulers, all on loopback."""

import os
import socket

import dask
import psutil
import pytest
import threadpoolctl
from distributed import LocalCluster, Security

import distglm as dg
from distglm import DistGLMError, settings
from distglm.cli import main
from distglm.engine.graph import active_client, worker_threads
from distglm.jobs.clusters import ClusterError, ClusterSettings, connect, supervision
from tests.clusters.helpers import assert_right, simulated, write_cohort


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with threadpoolctl.threadpool_limits():  # workers in this process would limit its BLAS for good
        yield


def running(n_workers=1, protocol="tcp", **options):
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        processes=False,
        protocol=protocol,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        **options,
    )


def attach(**keys):
    return connect(ClusterSettings(kind="scheduler", **keys))


def slopes():
    return dg.fit("y ~ age", simulated().chunk(voxel=15)).test("age").effect


def test_threads_are_as_many_as_asked_for(tmp_path):
    with connect(ClusterSettings(threads=3, scratch="here")) as client:
        assert (client, worker_threads(), settings.scratch_folder()) == (None, 3, str(tmp_path / "here"))


def test_a_local_cluster_has_the_settings_stays_on_loopback_and_ends():
    with (
        dask.config.set({"distglm.block-size": "3 MiB"}),
        connect(ClusterSettings(kind="local", workers=1, threads=2, memory="2 GiB")) as client,
    ):
        assert active_client() is client
        [worker] = client.scheduler_info()["workers"].values()
        assert (worker["nthreads"], worker["memory_limit"]) == (2, 2**31)
        assert client.submit(settings.block_bytes).result() == 3 * 2**20
        pools = client.submit(threadpoolctl.threadpool_info).result()
        assert {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"} == {1}
        process = psutil.Process(client.submit(os.getpid).result())
        sockets = [*process.net_connections(), *psutil.Process().net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert active_client() is None
    assert not process.is_running()


def test_tls_by_address_and_by_scheduler_file(tmp_path):
    security, stranger = Security.temporary(), Security.temporary()
    for name, each in {"own": security, "other": stranger}.items():
        (tmp_path / f"{name}.crt").write_text(each.tls_client_cert)
        (tmp_path / f"{name}.key").write_text(each.tls_client_key)
    own = {"tls_ca": "own.crt", "tls_cert": "own.crt", "tls_key": "own.key"}
    with running(1, "tls", security=security, scheduler_kwargs={"scheduler_file": "s.json"}) as cluster:
        address = cluster.scheduler_address
        for where in ({"address": address.removeprefix("tls://")}, {"scheduler_file": "s.json"}):
            with attach(**where, **own):
                assert_right(slopes())
        assert len(cluster.scheduler.workers) == 1
        assert not any(name.startswith("distglm") for name in cluster.scheduler.worker_plugins)
        other = own | {"tls_cert": "other.crt", "tls_key": "other.key"}
        for keys, message in [
            ({"address": address}, "uses TLS"),
            ({"address": address.replace("tls", "tcp"), **own}, "doesn't begin with tls"),
            ({"address": address, **own, "tls_key": "absent.key"}, "Can't load"),
            ({"address": address, **other, "timeout": 1}, "Can't reach"),
        ]:
            with pytest.raises(DistGLMError, match=message), attach(**keys):
                pass


def test_a_daskjob_finds_its_scheduler_in_the_environment():
    pods = ClusterSettings(kind="kubernetes")
    with pytest.raises(DistGLMError, match="needs 'image'"), connect(pods):
        pass
    with (
        running() as cluster,
        dask.config.set(scheduler_address=cluster.scheduler_address),
        connect(pods) as client,
    ):
        assert client.scheduler.address == cluster.scheduler_address


def test_commands_reach_a_scheduler():
    write_cohort("cohort.zarr")
    with running() as cluster:
        fit = ["fit", "cohort.zarr", "y ~ age", "--test", "age", "--out", "age.zarr"]
        assert main([*fit, "--scheduler", cluster.scheduler_address]) == 0
        assert cluster.scheduler.n_tasks
    assert_right(dg.load("age.zarr").effect)


def test_waiting_for_a_scheduler_or_a_worker_ends(tmp_path):
    with socket.socket() as silent, running(0) as empty:
        silent.bind(("127.0.0.1", 0))
        for keys, message in [
            ({"address": f"127.0.0.1:{silent.getsockname()[1]}"}, "Can't reach"),
            ({"scheduler_file": "absent.json"}, "No scheduler's address"),
            ({"address": empty.scheduler_address}, "No worker started"),
        ]:
            with pytest.raises(ClusterError, match=message), attach(**keys, timeout=1):
                pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("loss", ["workers", "scheduler"])
def test_losing_the_cluster_ends_the_work(loss):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),  # for closing the remains
        running() as cluster,
        pytest.raises(ClusterError, match="lost"),
        attach(address=cluster.scheduler_address, timeout=2),
    ):
        cluster.sync(cluster.workers[0].close if loss == "workers" else cluster.scheduler.close)
        slopes()
    assert active_client() is None


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(supervision, "__version__", "0.0.1")
    with (
        running() as cluster,
        pytest.raises(ClusterError, match=f"has distglm {dg.__version__}, but this process has 0.0.1"),
        attach(address=cluster.scheduler_address),
    ):
        pass


def test_a_worker_without_the_scratch_folder_is_refused_unless_the_cluster_is_anothers(monkeypatch, caplog):
    monkeypatch.setattr(supervision.os, "W_OK", -1)  # access that no folder grants
    with running() as cluster, attach(address=cluster.scheduler_address) as client:
        assert client.submit(abs, -1).result() == 1
    assert "work that needs scratch space will be refused" in caplog.text
    with pytest.raises(ClusterError, match="scratch"), connect(ClusterSettings(kind="local", workers=1)):
        pass
