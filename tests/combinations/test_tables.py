"""Every cell of the manual's tables: right against the plain answers where it is ticked, else refused."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import distglm as dg
from distglm.engine.design_rows import StreamedDesign
from distglm.engine.summaries import ScratchPart
from tests.combinations import checks, passes
from tests.combinations.cases import SCHEDULES, Case
from tests.combinations.estimators import ESTIMATORS
from tests.combinations.studies import Study, flat

pytestmark = pytest.mark.filterwarnings("ignore:Cluster p-values are NaN")  # the maps are rough

ROWS = {
    "Least squares": ["OLS"],
    "Moderated": ["moderated"],
    "Robust": ["Huber", "bisquare"],
    "HC0 to HC3": ["HC3", "HC0", "HC1", "HC2"],
    "CR1, CR2": ["CR2", "CR1"],
    "Absorbed": ["absorbed"],
    "Own weights": ["own weights"],
    "Own covariate": ["own covariate"],
    "Known or pooled covariance": [
        "known AR",
        "ReML groups",
        "pooled AR",
        "unwhitened",
        "known blocks",
        "ReML blocks",
    ],
    "AR for each outcome": ["AR"],
    "Random effects": ["random intercept"],
    "Welch": ["Welch"],
    "Known variances": ["random variances", "fixed variances"],
}
EVERYWHERE = ["estimates", "t_and_f", "anova", "pairwise", "compare", "corrections", "residuals"]
OPTIONS = {
    "weights": {"weights": "w"},
    "robust": {"robust": "huber"},
    "vcov": {"vcov": "HC1"},
    "absorb": {"absorb": "family"},
    "Own weights": {"weights": "own_w"},
    "Own covariate": {},
    "errors": {"errors": dg.Welch("sex")},
}
AWKWARD = Study(2, gaps=("outcome", "predictor"), masked=True, weighted=True)
OTHERS = [
    Study(3, 9, "deficient", ("outcome", "predictor"), dtype="float32", dims=("v", "obs", "u")),
    Study(4, masked=True, dtype="int16", offset=20_000, dims=("u", "v", "obs")),
]


@cache
def page():
    """{row: {column: ticked}}, without the blank cells."""
    cells = defaultdict(dict)
    text = (Path(__file__).parents[2] / "docs" / "combinations.md").read_text(encoding="utf-8")
    for table in re.findall(r"^\| \|.*?\n\n", text, re.MULTILINE | re.DOTALL):
        plain = re.sub(r"\[(.*?)\]\(.*?\)|`", r"\1", table).strip().splitlines()
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in plain)
        for name, *marks in rows:
            cells[name] |= {
                column: mark == "✓" for column, mark in zip(header[1:], marks, strict=True) if mark
            }
    return dict(cells)


def rows_of(name):
    """An estimator such as "absorbed CR2" belongs to two."""
    parts = [name] if any(name in names for names in ROWS.values()) else name.split(" ", 1)
    return [row for part in parts for row, names in ROWS.items() if part in names]


@cache
def case_of(name, study):
    weighted = study.weighted and all(page()[row].get("weights", True) for row in rows_of(name))
    return Case(name, replace(study, weighted=weighted))


def check(analysis):
    return getattr(checks, analysis, None) or getattr(passes, analysis)


def test_the_page_has_a_row_for_every_estimator():
    assert set(page()) == set(ROWS)
    assert all(rows_of(name) for name in ESTIMATORS)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_analyses(name):
    case = case_of(name, AWKWARD)
    data, fit = case.study.data, case.fit(case.study.data)
    for analysis in EVERYWHERE:
        check(analysis)(case, data, fit)
    for analysis in page()["Moderated"]:
        if all(page()[row][analysis] for row in rows_of(name)):
            check(analysis)(case, data, fit)
        else:
            with pytest.raises(dg.DistGLMError, match=r"not available|can't take more rows"):
                check(analysis)(case, data, fit)


@pytest.mark.parametrize(
    ("row", "option"), [(row, each) for row in ROWS for each in OPTIONS if each in page()[row]]
)
def test_options(row, option):
    case = case_of(ROWS[row][0], OTHERS[1])
    request = case.formula() + " + own_x" * (option == "Own covariate"), case.study.data
    options = case.options | OPTIONS[option]
    if page()[row][option]:
        assert (dg.fit(*request, **options).status == 0).sum() == len(case.answers)
    else:
        with pytest.raises(dg.DistGLMError, match="can't combine"):
            dg.fit(*request, **options)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("schedule", [name for name in SCHEDULES if name != "memory"])
def test_schedules(row, schedule, tmp_path, request):
    if schedule == "cluster":
        request.getfixturevalue("client")
    turn, names = list(SCHEDULES).index(schedule), ROWS[row]
    name = names[0 if schedule == "streamed" else turn % len(names)]
    case = case_of(name, [AWKWARD, *OTHERS][(turn + list(ROWS).index(row)) % 3])
    with case.scheduled(schedule, tmp_path) as (data, fit):
        problem = fit.inputs()[1]
        streamed = isinstance(problem.design, StreamedDesign)
        assert streamed == (schedule == "streamed" and ("Streamed" in page()[row] or row == "Moderated"))
        assert problem.plan().panels == (schedule not in ("split rows", "streamed"))
        assert any(isinstance(part, ScratchPart) for part in fit.summaries.parts) == (schedule == "scratch")
        for analysis in ("estimates", "t_and_f", "residuals"):
            check(analysis)(case, data, fit)
        if row == "Least squares":
            for analysis in ("manova", "diagnostics", "remove", "rft"):
                check(analysis)(case, data, fit)
        if streamed:
            with pytest.raises(dg.DistGLMError, match=r"whole columns|not available"):
                fit.permute("age")
        elif row == "Least squares":
            passes.permute(case, data, fit, ("stat", "tfce"), joint=True)


def test_calibrated_robust_p_ignores_masks_and_dropped_rows():
    case = case_of("Huber", replace(AWKWARD, n_families=7, gaps=("predictor",)))
    found, tidy = (
        flat(case.fit(data, robust="huber", mask=mask).test("age").p)
        for data, mask in ((case.study.data, "inside"), (case.study.data.isel(obs=case.used), None))
    )
    checks.close(case, found, np.where(case.study["inside"], tidy, np.nan), "p")
