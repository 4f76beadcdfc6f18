"""A job whose data, checkpoints and outputs are all on an S3 server on loopback."""

import logging
import random
import re
import signal
import subprocess
import sys
import time

import pytest

import distglm as dg
from distglm.cli import main
from distglm.storage import remote
from distglm.storage.files import folder_at
from tests.jobs.study import AGE, SHUFFLES, Study, assert_equal
from tests.services.s3 import KEY, SECRET, endpoint, s3  # noqa: F401
from tests.services.unreliable import relay

FORMULA = "y ~ age + sex + site"
# Runs a job until its first shuffles are saved.
STALLING = """
import sys, time, distglm
from distglm.engine.checkpoint import Checkpoint
save = Checkpoint.save
Checkpoint.save = lambda self, counts: counts.maxima.size and (save(self, counts), time.sleep(600))
distglm.run(sys.argv[1])
"""


@pytest.fixture
def bucket(s3):  # noqa: F811
    return s3


@pytest.fixture
def study(bucket, tmp_path, caplog):
    caplog.set_level(logging.INFO, "distglm")
    study = Study(tmp_path)
    dg.save(study.data, f"{bucket}/cohort.zarr")
    return study


def job(study, bucket, tests=AGE, url=None, output="", **more):
    options = (
        f'storage_options = {{ endpoint_url = "{url or endpoint()}", key = "{KEY}", secret = "{SECRET}" }}'
    )
    places = {"source": f"{bucket}/cohort.zarr", "out": f"{bucket}/out/results.zarr"}
    return study.job(tests, data=options, output=f"{options}\n{output}", **places, **more)


def test_a_scheduled_job_with_credentials_in_its_file(study, bucket, monkeypatch, capsys):
    files = f'report = "{bucket}/out/report.html"\nmaps = "{bucket}/out/maps"'
    out = folder_at(f"{bucket}/out")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "not a URL")  # so that only the job's own options lead anywhere
        assert main(["run", str(job(study, bucket, output=files))]) == 0
    before = out.objects()
    assert out.names() == [".report.html.distglm-job.json", "maps", "report.html", "results.zarr"]
    assert not any(secret.encode() in out.get(key) for key in before for secret in (KEY, SECRET))
    assert SECRET not in str(capsys.readouterr())
    assert dg.run(study.file).action == "unchanged" and out.objects() == before

    assert dg.run(job(study, bucket, AGE.replace("age", "sex"), output=files)).action == "reused"
    assert [name for name in out.names("maps") if name.endswith(".nc")] == ["contrast-sex_statmap.nc"]
    expected = dg.correct(dg.fit(FORMULA, study.store).test("sex"), "fdr")
    assert_equal(dg.load(f"{bucket}/out/results.zarr"), expected)


def test_a_killed_job_resumes_from_checkpoints_in_the_bucket(study, bucket, caplog):
    work, file = (
        folder_at(f"{bucket}/work"),
        job(study, bucket, SHUFFLES, output=f'checkpoints = "{bucket}/work"'),
    )
    with subprocess.Popen([sys.executable, "-c", STALLING, file]) as process:
        while process.poll() is None and not any(re.search(r"/partial-\w+$", key) for key in work.objects()):
            time.sleep(0.5)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    dg.run(file)
    assert "Resuming after the fit" in caplog.text and "Resuming the shuffles" in caplog.text
    assert_equal(
        dg.load(f"{bucket}/out/results.zarr"), dg.fit(FORMULA, study.store).permute("sex", 200, seed=7)
    )
    assert not work.objects() and not study.litter()


def test_passing_errors_are_outlasted_and_lasting_ones_have_their_exit_codes(study, bucket, monkeypatch):
    rng, faults, lasting = random.Random(0), [], []

    def fault_for(method, path):
        if lasting or rng.random() < 0.02:
            faults.append(
                lasting[0] if lasting else rng.choice(["InternalError", "SlowDown", "drop", "lose"])
            )
            return faults[-1]
        return None

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with relay(endpoint(), fault_for) as url:
        assert main(["run", str(job(study, bucket, url=url))]) == 0 and len(faults) > 5
        monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
        for fault, code in {"AccessDenied": 2, "SlowDown": 75}.items():
            lasting[:] = [fault]
            assert main(["run", str(study.file), "--force"]) == code
    expected = dg.correct(dg.fit(FORMULA, study.store).test("age"), "fdr")
    assert_equal(dg.load(f"{bucket}/out/results.zarr"), expected)
