"""The job files and the Snakemake pipeline in workflows/."""

import os
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose

import distglm as dg
from distglm.cli import main
from tests.services.needs import PATH, ROOT, require_modules


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "cohort.zarr"
    dg.save(dg.simulate_cohort(20), path)
    return path


def test_the_local_job_runs(cohort):
    assert main(["run", shutil.copy(ROOT / "workflows/local.toml", cohort.parent)]) == 0
    assert "site" in (cohort.parent / "local/report.html").read_text()


@pytest.mark.parametrize("name", ["slurm", "daskjob", "nightly"])
def test_the_other_jobs_suit_the_data(cohort, name):
    require_modules("dask_kubernetes")
    job = cohort.with_name(f"{name}.toml")
    job.write_text((ROOT / "workflows" / job.name).read_text().replace("s3://my-bucket/", ""))
    assert main(["run", "--check", str(job)]) == 0


def test_snakemake_does_what_is_needed_and_a_failure_keeps_the_results(tmp_path, monkeypatch):
    require_modules("snakemake")
    (tmp_path / "Ann's study; $HOME").mkdir()
    monkeypatch.chdir(tmp_path / "Ann's study; $HOME")
    rng = np.random.default_rng(0)
    ids, images = [f"s{k}" for k in range(12)], rng.normal(size=(12, 4, 4, 3))
    table = pd.DataFrame({"participant_id": ids, "age": rng.uniform(20, 80, 12), "sex": ["F", "M"] * 6})
    table.assign(path=[f"scan {name}.nii" for name in ids]).to_csv("participants.tsv", sep="\t", index=False)
    for name, image in zip(ids, images, strict=True):
        nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), f"scan {name}.nii")

    def snakemake(*options, **changes):
        config = yaml.safe_load((ROOT / "workflows/config.yaml").read_text()) | changes
        Path("config.yaml").write_text(yaml.safe_dump(config))
        command = [
            "snakemake",
            "-s",
            ROOT / "workflows/Snakefile",
            "--configfile",
            "config.yaml",
            "-c1",
            *options,
        ]
        done = subprocess.run(
            command, env=os.environ | {"PATH": PATH}, capture_output=True, text=True, timeout=300
        )
        return done.returncode, done.stdout + done.stderr

    code, log = snakemake()
    assert code == 0, log
    assert Path("derivatives/report.html").exists()
    assert not list(Path("derivatives").rglob(".snakemake*"))
    assert "Nothing to be done" in snakemake("--dry-run")[1]

    code, log = snakemake(formula="y ~ agee")
    assert code and "agee" in log and "rule ingest" not in log
    design = np.column_stack([np.ones(12), table.age, table.sex == "M"]).astype(float)
    expected = np.linalg.lstsq(design, images.reshape(12, -1))[0][1]
    assert_allclose(dg.load("derivatives/results.zarr").effect.values.ravel(), expected, rtol=1e-4)

    nibabel.save(nibabel.Nifti1Image(-images[3], np.eye(4)), "scan s3.nii")
    assert "rule ingest" in snakemake("--dry-run")[1]
