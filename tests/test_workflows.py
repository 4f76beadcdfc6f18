"""Analyses of an ingested store reach their exports and the report."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distglm as dg
from distglm.cli import main


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("visits"), np.random.default_rng(0)
    table = pd.DataFrame(
        {"id": np.repeat([f"s{k}" for k in range(15)], 2), "visit": ["first", "second"] * 15}
    )
    table = table.assign(site=np.repeat(list("ABC"), 10), path=table.id + table.visit + ".nii")
    for path, level in zip(table.path, np.repeat(rng.standard_normal(15), 2), strict=True):
        nibabel.save(
            nibabel.Nifti1Image(5 + level + rng.standard_normal((4, 4, 3)), np.eye(4)), folder / path
        )
    table.to_csv(folder / "table.csv", index=False)
    dg.ingest(folder / "table.csv", images="path", id="id", out=folder / "cohort.zarr")
    return folder / "cohort.zarr"


def test_residuals_carry_the_ids_and_visits(store):
    residuals = dg.fit("y ~ site + visit", store, cluster="id").residuals
    assert residuals["id"].values[2] == "s1"
    assert residuals["visit"].values[3] == "second"


def test_marginal_means_and_rank_statistics_are_exported_as_what_they_are(store, tmp_path):
    first = dg.open(store).pipe(lambda ds: ds.isel({ds.y.dims[0]: slice(0, None, 2)}))
    means = dg.fit("y ~ site", first).means("site")
    [image] = [path for path in dg.export(means, tmp_path / "means") if "site-B_stat-estimate" in path.name]
    assert_allclose(nibabel.load(image).get_fdata().ravel(), first.y[5:10].mean(axis=0), rtol=1e-6)
    [image] = [
        path
        for path in dg.export(dg.rank_test("y ~ site", first), tmp_path / "ranks")
        if "stat-H_" in path.name
    ]
    assert nibabel.load(image).header.get_intent()[0] == "none"


@pytest.mark.parametrize(
    ("model", "described"),
    [
        (["y ~ site + visit + (1 | id)"], "random"),
        (["y ~ site + visit", "--errors", "AR(1, by=id)"], "AR(1)"),
        (["y ~ site + visit", "--cluster", "id"], "CR2"),
    ],
)
def test_dependent_errors_from_commands_alone(store, tmp_path, model, described):
    results, table = str(tmp_path / "results.zarr"), str(tmp_path / "anova.zarr")
    assert main(["fit", str(store), *model, "--test", "site", "--correct", "fdr", "--out", results]) == 0
    assert main(["anova", results, "--type", "3", "--out", table]) == 0
    assert_allclose(dg.load(table).p.sel(term="site"), dg.load(results).p, rtol=1e-6)
    assert main(["export", results, "--out", str(tmp_path / "maps")]) == 0
    [image] = (tmp_path / "maps").glob("*stat-F_*")
    assert_allclose(nibabel.load(image).get_fdata().ravel(), dg.load(results).stat, rtol=1e-6)
    assert main(["report", results, "--out", str(tmp_path / "report.html")]) == 0
    assert described in (tmp_path / "report.html").read_text()
