import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from distglm import DistGLMError, DistGLMWarning
from distglm.formats.ingestion import ingest

WRITERS = {
    "genes.csv": lambda frame, path: frame.to_csv(path, index=False),
    "genes.txt": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", na_rep="NA"),
    "genes.parquet": lambda frame, path: frame.to_parquet(path),
    "genes.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.fixture
def genes(study):
    values = np.random.default_rng(2).integers(0, 40, (8, 300)) / 4
    values[:, 5], values[2, 7] = 0, np.nan
    return pd.DataFrame(values, study.frame["participant_id"], [f"g{number}" for number in range(300)])


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize("genes_in_rows", [False, True])
def test_samples_by_genes_either_way_round(study, genes, small_blocks, file, genes_in_rows):
    matrix = genes.T if genes_in_rows else genes
    WRITERS[file](matrix.rename_axis("name").reset_index(), study.folder / file)
    with pytest.warns(DistGLMWarning, match="Left out 1 .*'009'"):
        dataset = ingest(study.table(study.frame.drop(2)[::-1]), study.out, images=file)
    ids = dataset["participant_id"].values
    assert_array_equal(dataset["y"], genes.loc[ids])
    assert_array_equal(dataset["age"], study.frame.set_index("participant_id")["age"][ids])
    assert len(ids) == 7 and list(dataset["feature"].values) == list(genes)


def test_text_in_a_matrix_is_named(study, genes):
    genes = genes.astype(object)
    genes.loc["010", "g17"] = "low"
    genes.to_csv(study.folder / "genes.csv")
    with pytest.raises(DistGLMError, match=r"'low' on line 5 .*'g17'"):
        ingest(study.table(), study.out, images="genes.csv")


@pytest.mark.parametrize("outcomes", ["g*", "g0:g299"])
def test_one_table_of_covariates_and_outcomes(study, genes, small_blocks, outcomes):
    dataset = ingest(study.table(study.frame.join(genes, on="participant_id")), study.out, outcomes=outcomes)
    assert_array_equal(dataset["y"], genes)
    assert set(dataset.data_vars) == {"y", *study.frame}


@pytest.mark.parametrize("file", ["genes.csv", "genes.parquet"])
def test_types_and_levels_come_from_the_whole_of_a_long_table(tmp_path, small_blocks, file):
    frame = pd.DataFrame({"count": pd.array(range(3000), "Int64"), "site": "b", "arm": 10, "y": 0.0})
    frame.loc[2999] = [None, "a", 9, 0.25]
    frame.loc[5, "site"] = None
    WRITERS[file](frame, tmp_path / file)
    dataset = ingest(tmp_path / file, tmp_path / "long.zarr", factors="arm")
    assert dataset["y"].data.npartitions > 5
    assert_array_equal(dataset["y"], frame["y"])
    assert_array_equal(dataset["count"], [*range(2999), np.nan])
    assert list(dataset["site"].values) == list(frame["site"].fillna(""))
    assert (dataset["site"].attrs["levels"], dataset["arm"].attrs["levels"]) == (["a", "b"], ["9", "10"])


def test_dates_in_parquet_stay_dates(tmp_path):
    frame = pd.DataFrame({"day": pd.to_datetime(["2020-02-29 12:30", None]), "y": [1.0, 2.0]})
    frame.to_parquet(tmp_path / "days.parquet")
    assert_array_equal(
        ingest(tmp_path / "days.parquet", tmp_path / "days.zarr")["day"].values, frame["day"].values
    )
