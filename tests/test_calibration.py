"""The calibration command, and the null distributions that it called for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distglm as dg
from benchmarks.calibration import studies
from benchmarks.calibration.__main__ import SECTIONS, main
from benchmarks.calibration.rates import Case

_UNEVEN = studies.clustered([2] * 18 + [40] * 2)


@pytest.mark.parametrize("section", SECTIONS)
def test_every_section_runs(section, capsys):
    only = {"robust": "n = 7"}.get(section, "")  # each robust test takes a second to calibrate
    assert main([section, "--scale", "0.002", "--only", only]) == 0
    printed = capsys.readouterr().out
    assert all(case.name.replace("|", r"\|") in printed for case in SECTIONS[section] if only in case.name)


@pytest.mark.parametrize("judged", [True, False])
def test_a_liberal_default_fails_the_command(judged, monkeypatch, capsys):
    trials = studies.outcomes(studies.plain(10), studies.tested("y ~ x", vcov="HC0"))
    monkeypatch.setitem(SECTIONS, "sandwich", [Case("too small", trials, 5000, judged=judged)])
    assert main(["sandwich"]) == judged
    printed = capsys.readouterr().out
    assert "**" in printed and ("Liberal: too small" in printed) == judged
    main(["sandwich"])
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("h", ["x", "x, third"])
def test_two_large_clusters_are_not_liberal(h):
    trials = studies.outcomes(_UNEVEN, studies.tested("y ~ x + third", h, cluster="id"))
    assert 0.4 < Case("", trials).measure(20_000).ratios[0] < 1.1


@pytest.mark.parametrize(
    ("design", "formula", "options"),
    [
        (_UNEVEN, "y ~ C(x)", {"cluster": "id"}),
        (studies.series(8, 0.5, "runs", 6), "y ~ C(x)", {"errors": "AR(2, by=id)"}),
        (studies.visits(10, "slope"), "y ~ C(x) + time + (time | id)", {}),
    ],
)
def test_intervals_pairs_and_f_agree_with_a_widened_p(design, formula, options):
    fit = dg.fit(
        formula, studies.simulate(design, np.random.default_rng(0), np.full(30, 3.0), None), **options
    )
    result = fit.test("C(x)")
    assert_allclose(fit.anova().p[0], result.p, 1e-6)
    for name in ("p", "ci_low"):
        assert_allclose(fit.pairwise("x")[name][0], result[name], 1e-4)
    for j in np.flatnonzero((result.p < 0.4) & (result.effect > 0)):
        assert_allclose(fit.test("C(x)", level=1 - float(result.p[j])).ci_low[j], 0, atol=1e-5)
