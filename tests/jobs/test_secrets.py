"""Results say what made them, and neither they nor the logs show a credential."""

import logging
import traceback

import numpy as np
import pytest

import distglm as dg
from distglm import jobs
from distglm.cli import main
from distglm.jobs import stages
from tests.jobs.study import AGE, SHUFFLES

SECRET = "hunter2-0f3a"
OPTIONS = f'storage_options = {{ client = {{ anything = "{SECRET}" }} }}'


def test_the_record(study, capsys):
    job = study.job(
        AGE + SHUFFLES.replace("seed = 7\n", ""), data=OPTIONS, output=f'maps = "maps"\n{OPTIONS}'
    )
    assert main(["run", str(job)]) == 0
    record = study.record
    assert record["job"]["model"]["formula"] == "y ~ age + sex + site"
    assert record["job"]["tests"][0]["correct"]["method"] == "fdr" and record["job"]["tests"][1]["seed"] == 0
    assert (record["versions"]["distglm"], record["versions"]["numpy"]) == (dg.__version__, np.__version__)
    assert record["inputs"]["address"] == str(study.store) and record["inputs"]["data"]["rows"] == 60
    assert SECRET not in str(capsys.readouterr())
    assert not any(SECRET.encode() in path.read_bytes() for path in study.files())


@pytest.mark.parametrize(
    "job",
    [
        {"source": f"nosuch://me:{SECRET}@host/cohort.zarr"},
        {"out": f"nosuch://host/results.zarr?signature={SECRET}"},
        {"data": f'storage_options = "{SECRET}"'},
        {"data": f'storage_option = {{ secret = "{SECRET}" }}'},
        {"data": f"storage_options = {{ secret = {SECRET} }}"},
        {"output": f'report = "nosuch://me:{SECRET}@host/report.pdf"'},
        {"rest": f'[cluster]\nkind = "slurm"\nenv = ["{SECRET}"]'},
        {"rest": f'[cluster]\nkind = "local"\nprologue = ["export TOKEN={SECRET}"]'},
    ],
)
def test_refusals_show_no_credential(study, job):
    with pytest.raises(dg.DistGLMError) as refusal:
        study.run(**job)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize("kind", [ConnectionError, KeyError])
def test_other_libraries_errors_and_logs_show_no_credential(study, kind, monkeypatch, caplog):
    def failing(_):
        try:
            raise kind(f"bad token {SECRET}")
        except kind:
            logging.getLogger("elsewhere").exception("sending %s", SECRET)
            raise

    monkeypatch.setattr(stages.Stages, "run", failing)
    with pytest.raises((dg.DistGLMError, RuntimeError), match=r"bad token \*\*\*") as failure:
        study.run(data=OPTIONS)
    assert "sending ***" in caplog.text
    assert SECRET not in caplog.text + "".join(traceback.format_exception(failure.value))


def test_a_clusters_environment_and_script_are_hidden(study):
    cluster = '[cluster]\nkind = "slurm"\nworkers = 1\nmemory = "1 GiB"\n'
    job = jobs.load(
        study.job(rest=f'{cluster}env = {{ A = "first-secret" }}\nprologue = ["export B=\'{SECRET}\'"]')
    )
    assert job.secrets.removed(f"first-secret, {SECRET}") == "***, ***"
    assert SECRET not in repr(job)
