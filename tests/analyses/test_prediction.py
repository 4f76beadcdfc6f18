"""Predictions for new observations."""

import dask
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import distglm as dg
from tests.analyses.tables import gappy, own_rows
from tests.support import assert_same, cohort, small_blocks

NEW = pd.DataFrame(
    {"age": [25.0, 50, 95], "sex": ["M", "F", "F"], "site": ["A", "A", "C"], "w": [1, 4, 0.5]},
    pd.Index(["p", "q", "r"], name="patient"),
)


@pytest.mark.parametrize("weights", [None, "w"])
def test_intervals_on_each_outcomes_own_rows(weights):
    ds, formula = gappy(), "y ~ center(age) + np.log(age) + sex + site"
    result = dg.fit(formula, ds, weights=weights).predict(NEW, level=0.9)
    assert result.patient.values.tolist() == ["p", "q", "r"]
    for k in range(3):
        frame = own_rows(ds, k)
        plain = smf.wls(formula, frame, weights=frame.w if weights else 1.0).fit()
        expected = plain.get_prediction(NEW, weights=NEW.w.to_numpy() if weights else 1.0).summary_frame(0.1)
        assert_allclose(result.isel(u=k).to_dataarray().T, expected, rtol=1e-8)
    assert result.estimate.isel(u=3).notnull().values.tolist() == [False, False, True]


def test_rows_that_are_incomplete_or_not_estimable_are_nan():
    fit = dg.fit("y ~ age + sex * site", own_rows(gappy(), 2))
    result = fit.predict(NEW.assign(age=[25, 50, np.nan]))
    assert result.to_dataarray().notnull().values.tolist() == [[False, True, False]] * 6


def test_only_valid_intervals_are_given():
    ds = cohort()
    assert list(dg.fit("y ~ age", ds, weights="w").predict({"age": 30})) == [
        "estimate",
        "se",
        "ci_low",
        "ci_high",
    ]
    robust = dg.fit("y ~ age", ds, robust="huber")
    assert list(robust.predict(ds)) == ["estimate", "se"]
    assert_allclose(robust.predict(ds).estimate, robust.fitted)


@pytest.mark.parametrize("shape", [(), (40,), (9, 4, 2)])
@pytest.mark.parametrize("memory", ["1 B", "1 GiB"])
def test_large_predictions_are_lazy(shape, memory):
    ds, new = cohort(shape=shape, missing=0.1), cohort(300, (), seed=1).drop_vars("y")
    with dask.config.set({"distglm.summary-memory": memory}):
        fit = dg.fit("y ~ age + site", ds, mask=ds.u > 40 if shape else None)
    with small_blocks():
        lazy = fit.predict(new)
        with pytest.raises(dg.DistGLMError, match="not among its levels"):
            fit.predict(new.assign(site=new.site.where(new.age < new.age.max(), "D")))
    assert 8 * np.prod(lazy.se.data.chunksize) <= 16 * 1024 and lazy.se.data.npartitions > 1
    expected = fit.predict(new)
    del fit
    assert_same(lazy, expected)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (NEW.drop(columns="age"), "Unknown column 'age'"),
        (NEW.assign(age="old"), "must hold numbers"),
        (NEW.assign(age=np.inf), "infinite"),
        (NEW.assign(w=-1), "not negative"),
        (NEW[:0], "no new observations"),
        (NEW.rename_axis("u"), "Rename"),
        ({"age": [1, 2], "site": ["A", "B", "C"]}, "one length"),
    ],
)
def test_refusals(new, message):
    with pytest.raises(dg.DistGLMError, match=message):
        dg.fit("y ~ age + site", cohort(), weights="w").predict(new)


def test_a_level_may_be_given_as_a_number_or_as_text():
    ds = cohort().assign(dose=("obs", np.arange(60) % 3))
    as_number, as_text = (dg.fit("y ~ C(dose)", each) for each in (ds, ds.assign(dose=ds.dose.astype(str))))
    expected = as_number.predict({"dose": [2, 0]})
    assert_same(as_number.predict({"dose": ["2", "0"]}), expected)
    assert_same(as_text.predict({"dose": [2.0, 0.0]}), expected)
