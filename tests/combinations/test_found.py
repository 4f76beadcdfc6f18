"""Combinations that once gave a wrong number or a raw exception."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distglm as dg
from tests.support import cohort, frame_of


@pytest.mark.parametrize("site", "ABC")
@pytest.mark.parametrize(("formula", "weights"), [("y ~ site * age", "own"), ("y ~ site * age + own", None)])
def test_an_own_design_that_keeps_one_level_loses_the_others_df(site, formula, weights):
    ds = cohort(45, (2,))
    ds["own"] = ds.y.copy(data=np.random.default_rng(0).uniform(1, 2, ds.y.shape))
    ds.y[ds.site != site, 0] = np.nan
    fit, alone = (dg.fit(formula, data, weights=weights) for data in (ds, frame_of(ds, u=0)))
    assert fit.df[0] == alone.df == 15 - 2 - (weights is None)
    for name in ("ss", "df_num"):
        assert_allclose(fit.anova(1)[name][:, 0], alone.anova(1)[name])
