"""PBS, SGE and LSF, through stand-ins for their commands that really start the workers."""

import os
import signal
import stat

import pytest

import distglm as dg
from distglm import DistGLMError
from distglm.jobs.clusters import ClusterError, ClusterSettings, connect
from tests.clusters.helpers import assert_right, until, write_cohort

# A job's id is its process group's. Like PBS, this starts it elsewhere, and without the environment.
SUBMIT = """#!/bin/bash
script=$(mktemp -p "$QUEUE"); cat "$@" > "$script"
set -m; cd /; env -i PATH="$PATH" NUMBA_CACHE_DIR="$NUMBA_CACHE_DIR" bash "$script" &> /dev/null < /dev/null &
cp "$script" "$QUEUE/$!.job"; echo "{answer}"
"""
CANCEL = '#!/bin/bash\nfor id; do [ -e "$QUEUE/$id.job" ] && kill -KILL -- "-$id"; touch "$QUEUE/$id.cancelled"; done\n'
LIST = """#!/bin/bash
echo JOBID; cd "$QUEUE"
for job in *.job; do grep -qs ') [^Z]' "/proc/${job%.job}/stat" && echo "${job%.job}.server R"; done; true
"""
SYSTEMS = {
    "pbs": ("qsub qdel qstat", "$!.server"),
    "sge": ("qsub qdel qstat", "Your job $! (distglm-worker) has been submitted"),
    "lsf": ("bsub bkill bjobs", "Job <$!> is submitted to queue <short>."),
}
HEADERS = {
    "pbs": "#PBS -q short|#PBS -A lab|#PBS -l select=1:ncpus=2:mem=2048MB|#PBS -l walltime=01:30:00",
    "sge": "#$ -q short|#$ -P lab|#$ -l mem_free=1024M|#$ -l h_rt=01:30:00|#$ -pe smp 2|#$ -S /bin/bash",
    "lsf": '#BSUB -q short|#BSUB -P "lab"|#BSUB -n 2|#BSUB -M 2147484|#BSUB -W 01:30',
}
pytestmark = pytest.mark.skipif(not os.path.isdir("/proc"), reason="the stand-ins need Linux")


@pytest.fixture
def queue(tmp_path, monkeypatch):
    for name in ("queue", "my study; $HOME"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "my study; $HOME")
    monkeypatch.setenv("QUEUE", str(tmp_path / "queue"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'queue'}:{os.environ['PATH']}")
    return tmp_path / "queue"


def install(queue, kind, /, **keys):
    names, answer = SYSTEMS[kind]
    for name, text in zip(names.split(), (SUBMIT.format(answer=answer), CANCEL, LIST), strict=True):
        (queue / name).write_text(text)
        (queue / name).chmod(0o755)
    return ClusterSettings(
        **{"kind": kind, "workers": 1, "memory": "2 GiB", "host": "127.0.0.1", "timeout": 120} | keys
    )


def ids(queue, suffix):
    return {int(path.stem) for path in queue.glob(f"*.{suffix}")}


@pytest.mark.parametrize("kind", SYSTEMS)
def test_a_worker_starts_from_the_job_script(queue, kind):
    keys = {
        "queue": "short",
        "account": "lab",
        "walltime": "90 min",
        "threads": 2,
        "env": {"TOKEN": "hu'sh $x"},
    }
    settings = install(queue, kind, **keys, **({"parallel_environment": "smp"} if kind == "sge" else {}))
    with connect(settings) as client:
        assert client.scheduler.address.startswith("tls://")
        assert client.submit(os.getenv, "TOKEN").result() == "hu'sh $x"
        [private] = queue.parent.glob("my*/distglm-*")
        assert {stat.S_IMODE(path.stat().st_mode) for path in (private, private / "key.pem")} == {
            0o700,
            0o600,
        }
        if kind == "pbs":
            write_cohort("cohort.zarr")
            assert_right(dg.fit("y ~ age", "cohort.zarr").test("age").effect)
    [script] = (path.read_text() for path in queue.glob("*.job"))
    assert set(HEADERS[kind].split("|")) <= set(script.splitlines())
    assert "TOKEN" not in script and "PRIVATE KEY" not in script
    assert ids(queue, "cancelled") == ids(queue, "job")
    assert not private.exists()


def test_jobs_that_die_at_once_end_the_run_with_their_log(queue):
    settings = install(queue, "pbs", workers=3, prologue=["echo no such module", "exit 1"])
    with pytest.raises(ClusterError, match=r"(?s)ended without a worker.*no such module"), connect(settings):
        pass


def test_restarts_are_limited(queue):
    with pytest.raises(ClusterError, match="used up"), connect(install(queue, "lsf", restarts=0)) as client:
        os.killpg(*ids(queue, "job"), signal.SIGKILL)
        until(lambda: ids(queue, "cancelled"))
        client.submit(abs, -1).result()


def test_a_successor_is_submitted_before_the_walltime_ends(queue, monkeypatch):
    monkeypatch.setattr("distglm.jobs.clusters.batch._SUCCESSION", 1e-4)
    with connect(install(queue, "pbs", restarts=1)):
        until(lambda: len(ids(queue, "job")) == 2)
        assert not ids(queue, "cancelled")
    assert ids(queue, "cancelled") == ids(queue, "job")


def test_a_refused_or_impossible_submission_is_reported(queue):
    settings = install(queue, "pbs")
    (queue / "qsub").write_text("#!/bin/sh\necho Unknown queue >&2; exit 1")
    with pytest.raises(ClusterError, match="Unknown queue"), connect(settings):
        pass
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DistGLMError, match="needs the command 'qsub'"):
        patch.setenv("PATH", "")
        connect(settings).__enter__()
