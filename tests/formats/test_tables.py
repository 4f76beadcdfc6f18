import gzip
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from distglm import DistGLMError, DistGLMWarning
from distglm.formats.tables import read_table

CLEAN = "id,age,site,income\n007,23.5,Zürich,41200.5\n008,,Malmö,1250\n010,45,Zürich,-3\n"
EXPECTED = pd.DataFrame(
    {
        "id": ["007", "008", "010"],
        "age": [23.5, np.nan, 45],
        "site": pd.Categorical(["Zürich", "Malmö", "Zürich"]),
        "income": [41200.5, 1250, -3],
    }
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return read


SAVED_AS = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": CLEAN.replace("23.5", '"23,5"').replace("41200.5", '"41200,5"'),
    "thousands": CLEAN.replace("41200.5", '"41,200.5"').replace("1250", '"1,250"'),
    "european thousands": EUROPEAN.replace("41200", "41.200").replace("1250", "1.250"),
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "n/a": CLEAN.replace(",,", ",n/a,"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "title": "Study data, second wave\n\n" + CLEAN,
    "padded title": "Study data,,,\nExported,today,,\n,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,-,,-\n"),
    "spaces": CLEAN.replace(",", " ,\xa0"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(read, way):
    pd.testing.assert_frame_equal(read(SAVED_AS[way]), EXPECTED)


def test_gzip_parquet_and_excel(read, tmp_path):
    pd.testing.assert_frame_equal(read(gzip.compress(CLEAN.encode()), "table.csv.gz"), EXPECTED)
    pd.testing.assert_frame_equal(read(EXPECTED.to_parquet(), "table.parquet"), EXPECTED)
    book = openpyxl.Workbook()
    rows = [[7, 23.5, "Zürich", 41200.5], [8, None, "Malmö", 1250], [10, 45, "Zürich", -3]]
    for row in [["Study data"], [], list(EXPECTED), *rows]:
        book.active.append(row)
    for cell in book.active["A"]:
        cell.number_format = "000"
    book.save(tmp_path / "table.xlsx")
    pd.testing.assert_frame_equal(read_table(tmp_path / "table.xlsx"), EXPECTED)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("23.5", "23,5"), "Line 2 .* 5 cells.*decimal comma"),
        (CLEAN.replace(",,", ","), "Line 3 .* 3 cells"),
        (CLEAN.replace("income", "age"), "more than one column named 'age'"),
        (CLEAN.replace("site", ""), "Column 3 .* no name"),
        (CLEAN + "Total,68.5,,42447.5\n", "Line 5 .* summary"),
        (CLEAN.replace("Malmö", '"Malmö'), "Line 3"),
        ("id\tincome\na\t1,250\nb\t2,500\n", "'1,250' on line 2 .* thousands"),
        ("age;income\n23,5;1.250\n31;2.500\n", "'1.250' on line 2 .* thousands"),
        ("id,age\na,23,5\nb,31,5\n", "Line 2 .*decimal comma"),
        ("id,,path\na,F,a.nii\nb,M,b.nii\n", "Column 2 .* no name"),
        ("1,2\n3,4\n", "no header"),
        ("id,age\n", "no rows"),
        ("", "empty"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(DistGLMError, match=cause):
        read(content)


def test_the_decimal_sign_settles_thousands(read):
    content = "id\tincome\na\t1,250\n"
    assert read(content, decimal=",")["income"][0] == 1.25
    assert read(content, decimal=".")["income"][0] == 1250


@pytest.mark.parametrize("stray", ["about 30", "30.5"])
def test_stray_text_never_makes_a_factor_of_numbers(read, stray):
    with pytest.warns(DistGLMWarning, match=f"'age' is mostly numbers, but line 4 has '{stray}'"):
        table = read(f"id;age\na;23,5\nb;41\nc;{stray}\n")
    assert table["age"].dtype == "str"


def test_labels_stay_labels(read):
    table = read("sex,drug,site\nF,None,10\nF,aspirin,2\nF,None,2.0\n", factors="site")
    assert list(table["sex"]) == ["F"] * 3
    assert list(table["drug"].cat.categories) == ["None", "aspirin"]
    assert list(table["site"].cat.categories) == ["2", "10"]


def test_na_is_a_label_unless_the_file_or_the_user_makes_it_missing(read):
    with pytest.warns(DistGLMWarning, match="as a label"):
        assert read("region,x\nNA,1\nEU,2\n")["region"][0] == "NA"
    with pytest.warns(DistGLMWarning, match="as missing"):
        assert pd.isna(read("region,x\nNA,1\nEU,NA\n")["region"][0])
    assert read("region,x\nNA,-999.0\nEU,2\n", missing=["NA", "-999"]).iloc[0].isna().all()


def test_one_column_and_r_row_names(read):
    assert list(read("participant_id\nsub-01\nsub-02\n")) == ["participant_id"]
    for content in ('"a" "b"\n"r1" 1 2\n"r2" 3 4\n', '"","a","b"\n"r1",1,2\n"r2",3,4\n'):
        assert read(content, "r.txt").to_dict("list") == {"row_name": ["r1", "r2"], "a": [1, 3], "b": [2, 4]}


def test_the_bids_tables(reference):
    folder = reference / "images" / "bids_tables"
    for case in json.loads((folder / "expected.json").read_text())["analyses"]:
        table, expected = read_table(folder / case["name"]), case["values"]
        assert (len(table), list(table)) == (expected["rows"], expected["columns"])
        assert {name: n for name, n in table.isna().sum().items() if n} == expected["n_missing"]
        assert table[list(expected["means"])].mean().to_dict() == pytest.approx(expected["means"], rel=1e-12)
