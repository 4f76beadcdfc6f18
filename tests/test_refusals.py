"""Bad input is refused with its cause, before the outcome is read."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import distglm as dg
from tests.support import cohort, small_blocks


def never(block):
    raise AssertionError("the outcome was read")


@pytest.fixture
def ds():
    ds = cohort(30, (12,))
    ages = ds.age.values.round(1).astype(str).astype(object)
    return ds.assign(
        y=(ds.y.dims, dask.array.map_blocks(never, ds.y.chunk().data, meta=np.empty((0, 0)))),
        blank=ds.age * np.nan,
        negative=ds.w - 1,
        huge=ds.age.where(ds.obs > 0, np.inf),
        one=("obs", ["a"] * 30),
        typed=("obs", np.where(ds.obs == 4, "n/a", ages)),
        comma=("obs", [age.replace(".", ",") for age in ages]),
        day=("obs", pd.date_range("2020", periods=30)),
        spaced=("obs", ["M ", "M", "F"] * 10),
        half=ds.u / 20,
    )


@pytest.mark.parametrize("budget", ["128 MiB", "2 KiB"])
@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ agee", {}, "Did you mean 'age'"),
        ("y ~ center(agee)", {}, "Did you mean 'age'"),
        ("Y ~ age", {}, "Did you mean 'y'"),
        ("y ~ blank", {}, "No rows are left.*'blank' rules out 30"),
        ("y ~ scale(blank)", {}, "No rows are left"),
        ("y ~ typed", {}, "'typed' holds the text 'n/a' among numbers"),
        ("y ~ comma", {}, "'comma' holds numbers as text"),
        ("y ~ log(site)", {}, "'site' must hold numbers"),
        ("site ~ age", {}, "outcome 'site' must hold numbers"),
        ("y ~ huge", {}, "huge is infinite"),
        ("y ~ log(negative)", {}, r"log\(negative\) is infinite or undefined"),
        ("y ~ spaced", {}, "levels 'M ', 'M'"),
        ("y ~ age + 1|site", {}, "stray"),
        ("y ~ one", {}, "only the level 'a'"),
        ("y ~ day", {}, "datetime"),
        ("y ~ half", {"dim": "obs"}, "must all lie along 'obs'"),
        ("y ~ 1", {}, "dim="),
        ("y ~ age^2", {}, r"I\(x\*\*2\)"),
        ("y ~ age +", {}, "Can't read"),
        ("age + sex", {}, "outcome ~ predictors"),
        ("y ~ lgo(age)", {}, "Did you mean 'log'"),
        ("y ~ C(site, contr.treatment('Z'))", {}, "Can't code"),
        ("y ~ age", {"weights": "negative"}, "not negative"),
        ("y ~ age", {"weights": "ww"}, "Did you mean 'w'"),
        ("y ~ age", {"robust": "bisqaure"}, "Did you mean 'bisquare'"),
        ("y ~ age", {"mask": "half"}, "only True and False"),
        ("y ~ age", {"mask": "age"}, "mask has the dimensions"),
        ("y ~ age", {"mask": xr.DataArray(np.zeros(12, bool), dims="u")}, "leaves no outcomes"),
        ("y ~ age", {"mask": xr.DataArray(np.ones(12, bool), {"u": np.arange(12)})}, "coordinate differs"),
    ],
)
def test_fit(ds, formula, options, cause, budget):
    with small_blocks(budget), pytest.raises(dg.DistGLMError, match=cause):
        dg.fit(formula, ds, **options)


@pytest.mark.parametrize(
    "term",
    [
        "I(__import__('os').mkdir({path!r}))",
        "{{open({path!r}, 'w')}}",
        "np.save({path!r}, age)",
        "age.tofile({path!r})",
        "C(site, open({path!r}, 'w'))",
        "poly(age, open({path!r}, 'w'))",
        "I([open({path!r}, 'w') for a in age])",
        "I((lambda: open({path!r}, 'w'))())",
        "I(age.__class__)",
        "I(9**9**9**9 * age)",
    ],
)
def test_a_formula_runs_no_python(ds, term, tmp_path):
    with pytest.raises(dg.DistGLMError):
        dg.fit("y ~ " + term.format(path=str(tmp_path / "made")), ds)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("h", "options", "cause"),
    [
        ("agee", {}, "Did you mean 'age'"),
        ("age - site[T.A]", {}, r"Unknown coefficient 'site\[T.A\]'"),
        ("age:site", {}, "Unknown term"),
        ("age - age", {}, "tests nothing"),
        ("age * age", {}, "not a linear"),
        ("age = 1, age = 2", {}, "contradict"),
        ([1, 0], {}, "needs 4 weights"),
        ([0, np.nan, 0, 0], {}, "not finite"),
        ("site", {"alternative": "less"}, "no direction"),
        ("age", {"alternative": "grater"}, "Did you mean 'greater'"),
    ],
)
def test_hypotheses(h, options, cause):
    with pytest.raises(dg.DistGLMError, match=cause):
        dg.fit("y ~ age + site", cohort()).test(h, **options)


def test_repeated_ids():
    ds = cohort(20).assign(id=("obs", [f"s{k // 2}" for k in range(20)])).assign_attrs(subject_id="id")
    with pytest.raises(dg.DistGLMError, match=r"'id' repeats \('s0'"):
        dg.fit("y ~ age", ds)
    assert (dg.fit("y ~ age", ds, errors="independent").df == 18).all()
    assert (dg.fit("y ~ age + id", ds).df == 9).all()
    assert (dg.fit("y ~ age", ds.assign(age=ds.age.where(ds.obs % 2))).df == 8).all()
