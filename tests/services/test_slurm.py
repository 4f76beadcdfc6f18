"""Jobs through a real one-node SLURM, in a network namespace of its own."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import distglm as dg
from tests.clusters.helpers import assert_right, until, write_cohort
from tests.services.needs import PATH, ROOT, unavailable

JOB = """
data.path = "cohort.zarr"
model.formula = "y ~ age"
tests = [{hypothesis = "age", correct = "fdr"}]
output.path = "results.zarr"
[cluster]
kind = "slurm"
memory = "2 GiB"
"""
# Fits once its only worker's job has been cancelled in the middle of a task, and then waits to be killed.
SURVIVOR = """
import os, pathlib, subprocess, time
import distglm as dg
from distglm.jobs.clusters import ClusterSettings, connect

def cancel_own_job_once():
    if not os.path.exists("cancelled"):
        pathlib.Path("cancelled").write_text(os.environ["SLURM_JOB_ID"])
        subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]])
        time.sleep(60)
    return os.environ["SLURM_JOB_ID"]

with connect(ClusterSettings(kind="slurm", workers=1, memory="2 GiB", timeout=120)) as client:
    job = client.submit(cancel_own_job_once).result()
    dg.save(dg.fit("y ~ age", "cohort.zarr").test("age"), "results.zarr")
    print(job, client.submit(os.getpid).result(), client.scheduler.address, flush=True)
    time.sleep(300)
"""


class Slurm:
    """Runs commands in the namespace."""

    def __init__(self, pid, env):
        self.enter, self.env, self.started = ["nsenter", f"--target={pid}", "--net", "--uts"], env, []

    def start(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.started.append(subprocess.Popen([*self.enter, *command], env=self.env, **pipes))
        return self.started[-1]

    def __call__(self, *command):
        return self.start(*command).communicate(timeout=60)[0]

    def jobs(self):
        return self("squeue", "--noheader", "--all", "--format=%i").split()


@pytest.fixture(scope="module")
def _daemons():
    commands = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip", "ss")
    if absent := [name for name in commands if not shutil.which(name, path=PATH)]:
        unavailable(f"needs the commands {', '.join(absent)}; .ci/run installs them")
    if os.geteuid():
        unavailable("needs root, for a network namespace")
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:  # short, for a socket
        env = os.environ | {"PATH": PATH, "SLURM_CONF": f"{folder}/slurm.conf"}
        command = ["unshare", "--net", "--uts", "bash", ROOT / "tests/services/slurm.sh"]
        with subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log
        ) as node:
            until(lambda: Path(folder, "started").exists() or node.poll() is not None)
            assert node.poll() is None, Path(log.name).read_text()
            slurm = Slurm(node.pid, env)
            until(lambda: "idle" in slurm("sinfo", "--partition=open"))
            yield slurm


@pytest.fixture
def slurm(_daemons, tmp_path, monkeypatch):
    (tmp_path / "my study").mkdir()
    monkeypatch.chdir(tmp_path / "my study")
    write_cohort("cohort.zarr")
    yield _daemons
    for process in _daemons.started:
        process.kill()
    _daemons("scancel", *_daemons.jobs())
    until(lambda: not _daemons.jobs())


def test_the_deployed_script_runs_a_job(slurm):
    Path("a job.toml").write_text(JOB + "workers = 1\ntimeout = 120")
    job = slurm("sbatch", "--parsable", ROOT / "deploy/slurm.sbatch", "a job.toml").strip()
    until(lambda: not slurm.jobs(), 240)
    log = Path(f"distglm-{job}.log").read_text()
    assert "ExitCode=0:0" in slurm("scontrol", "show", "job", job), log
    assert "Submitted worker-0" in log
    assert_right(dg.load("results.zarr").effect)
    assert not [path for path in Path().glob("distglm-*") if path.is_dir()]


def test_a_cancelled_worker_is_replaced_and_a_killed_driver_leaves_none(slurm):
    driver = slurm.start(sys.executable, "-c", SURVIVOR)
    job, pid, address = (driver.stdout.readline() or pytest.fail(driver.stderr.read())).split()
    assert job != Path("cancelled").read_text()
    assert_right(dg.load("results.zarr").effect)

    assert address.startswith("tls://10.77.0.1:")
    # Beyond loopback, only the scheduler, the worker and its nanny listen, and not for HTTP.
    listening = re.findall(r"LISTEN +\d+ +\d+ +(\S+):(\d+) .*python", slurm("ss", "-4ltnp"))
    open_ports = [port for host, port in listening if host != "127.0.0.1"]
    assert (len(open_ports), len(listening)) == (3, 5)

    worker = psutil.Process(int(pid))
    driver.kill()
    until(lambda: not slurm.jobs() and not worker.is_running() and not list(Path().glob("distglm-*")))


def test_a_job_without_workers_ends_with_a_message(slurm):
    Path("job.toml").write_text(JOB + 'workers = 2\nqueue = "closed"\ntimeout = 1')
    driver = slurm.start("distglm", "run", "job.toml")
    errors = driver.communicate(timeout=120)[1]
    assert re.search(r"No worker started .* Jobs \d+, \d+ were still queued", errors)
    assert "Traceback" not in errors
    assert (driver.returncode, slurm.jobs()) == (69, [])
    assert not Path("results.zarr").exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_driver_leaves_no_job_queued(slurm, stop):
    Path("job.toml").write_text(JOB + 'workers = 2\nqueue = "closed"')
    driver = slurm.start("distglm", "run", "job.toml")
    assert any("Submitted worker-1" in line for line in driver.stderr)
    assert len(slurm.jobs()) == 2
    driver.send_signal(stop)
    assert driver.wait(60) == {signal.SIGTERM: 143, signal.SIGKILL: -9}[stop]
    until(lambda: not slurm.jobs(), 20)
