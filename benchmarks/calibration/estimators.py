"""The tests of `dg.fit`."""

from dataclasses import replace

import distglm as dg
from benchmarks.calibration import studies
from benchmarks.calibration.rates import CONDITIONS, Case
from benchmarks.calibration.studies import (
    clustered,
    groups,
    outcomes,
    plain,
    series,
    tested,
    visits,
    weighted,
)

_BOTH = "y ~ x + z"


def _moderated(data):
    return dg.fit("y ~ x", data).moderate().test("x").p


def _any_pair(data):
    return dg.fit("y ~ g", data).pairwise("g").p.min("pair")


LEAST_SQUARES = [
    Case("OLS, t, n = 30", outcomes(plain(30), tested(_BOTH)), 1_000_000, CONDITIONS),
    Case("OLS, F, n = 30", outcomes(plain(30), tested(_BOTH, "x, z")), 1_000_000, CONDITIONS),
    Case("WLS, n = 30", outcomes(weighted(30), tested(_BOTH, weights="w")), 1_000_000, CONDITIONS),
    Case(
        "Weights and covariate by outcome",
        outcomes(weighted(30, True), tested(_BOTH, weights="w")),
        conditions=CONDITIONS,
    ),
    Case(
        "20 levels of 3 absorbed",
        outcomes(clustered([3] * 20, within=True), tested(_BOTH, absorb="id")),
        conditions=CONDITIONS,
    ),
    Case(
        "Tukey-Kramer, groups of 4, 6, 8, 12",
        outcomes(groups((4, 6, 8, 12)), _any_pair),
        conditions=CONDITIONS,
    ),
    Case(
        "Moderated, n = 6, 10,000 outcomes",
        outcomes(studies.prior_variances(6), _moderated, 10_000),
        500_000,
        CONDITIONS,
    ),
    Case("Moderated, n = 4, 500 outcomes", outcomes(studies.prior_variances(4), _moderated, 500)),
    Case("Moderated, n = 8, 20 outcomes", outcomes(studies.prior_variances(8), _moderated, 20), 10_000),
]


def _with_gaps(case: Case) -> Case:
    return replace(case, name=f"{case.name}, missing", trials=lambda *args: case.trials(*args[:3], "missing"))


def _robust(psi: str, n: int, what: str = "slope") -> Case:
    design = plain(n, 3 * (what != "slope"))
    formula, h = (_BOTH, "x, z") if what == "F" else ("y ~ x", "x")
    name = f"{psi}, n = {n}" + f", {what}" * (what != "slope")
    return Case(name, outcomes(design, tested(formula, h, robust=None if psi == "OLS" else psi.lower())))


ROBUST = [
    *(
        replace(_robust(psi, n), conditions=CONDITIONS[: 4 if n == 20 else 1])
        for n in (5, 6, 8, 11, 20, 40)
        for psi in ("OLS", "Bisquare", "Huber")
    ),
    _robust("Bisquare", 7, "F"),
    _robust("Bisquare", 100, "group of 3"),
    _with_gaps(_robust("Bisquare", 8)),
    _with_gaps(_robust("Huber", 12, "group of 3")),
]

_EVEN, _UNEVEN = [5] * 20, [1, 1, 2, 2, 3, 3, 5, 8, 20, 40]


def _by_cluster(name: str, design: studies.Design, h: str = "x", conditions: tuple[str, ...] = ()) -> Case:
    vcov, formula = name[:3], "y ~ x + z" + " + third" * ("third" in h)
    return Case(
        name,
        outcomes(design, tested(formula, h, cluster="id", vcov=vcov)),
        100_000,
        conditions,
        vcov == "CR2",
    )


SANDWICH = [
    *(
        Case(
            f"{vcov}, n = 30",
            outcomes(plain(30), tested(_BOTH, vcov=vcov)),
            conditions=CONDITIONS,
            judged=False,
        )
        for vcov in ("HC0", "HC1", "HC2", "HC3")
    ),
    Case("HC3, n = 200", outcomes(plain(200), tested(_BOTH, vcov="HC3")), 100_000, judged=False),
    Case("HC3, a group of 4 in 60", outcomes(plain(60, 4), tested(_BOTH, vcov="HC3")), judged=False),
    _by_cluster("CR1, 20 clusters of 5", clustered(_EVEN), conditions=CONDITIONS),
    _by_cluster("CR1, 10 clusters of 1 to 40", clustered(_UNEVEN)),
    _by_cluster("CR2, 20 clusters of 5", clustered(_EVEN), conditions=CONDITIONS),
    _by_cluster("CR2, 42 clusters of 1 to 6", clustered([1, 2, 3, 4, 5, 6, 2] * 6)),
    _by_cluster("CR2, 4 clusters of 3", clustered([3] * 4)),
    _by_cluster("CR2, 10 clusters of 1 to 40", clustered(_UNEVEN)),
    _by_cluster("CR2, the same, independent errors", clustered(_UNEVEN, 0)),
    _by_cluster("CR2, the same, F", clustered(_UNEVEN), "x, third"),
    _by_cluster("CR2, 30 clusters of 1 to 15, F", clustered([1, 2, 2, 3, 15] * 6), "x, third"),
    _by_cluster(
        "CR2, a group of 4 in 60 single rows",
        studies.extended(plain(60, 4), lambda own, _: {"id": own["z"].argsort()}),
    ),
]


def _modelled(
    errors: str, what: str, design: studies.Design, formula: str = "y ~ x", h: str = "x", **options
) -> Case:
    return Case(
        f"`{errors}`, {what}",
        outcomes(design, tested(formula, h, errors=errors)),
        **{"count": 100_000, **options},
    )


_DRIFT, _VISITS, _STRESSED = "y ~ x + t", "y ~ x + C(visit)", {"conditions": CONDITIONS}
_MEAN = {"formula": "y ~ 1", "h": "Intercept", "count": 200_000}
COVARIANCE = [
    _modelled("Covariance(ar=0.4)", "60 scans", series(60, 0.4, "blocks"), _DRIFT, **_STRESSED),
    _modelled("ReML(groups=g)", "groups of 8 and 24", groups((8, 24), (3, 1)), **_STRESSED),
    _modelled("ReML(groups=g, whiten=False)", "the same", groups((8, 24), (3, 1))),
    _modelled("ReML(by=id)", "16 subjects", clustered([3] * 16), _VISITS),
    _modelled("ReML(by=id, time=visit)", "the same", clustered([3] * 16), _VISITS),
    _modelled("ReML(structure=serial)", "32 scans", series(32, 0.4, "blocks"), _DRIFT),
    _modelled("AR(1, pooled=True)", "32 scans", series(32, 0.4, "blocks"), _DRIFT),
    _modelled("AR(1, by=id)", "16 runs of 4", series(4, 0.6, "runs", 16), _DRIFT),
    _modelled("AR(1)", "120 scans", series(120, 0.4, "blocks"), _DRIFT, **_STRESSED),
    _modelled("AR(1)", "32 scans", series(32, 0.4, "blocks"), _DRIFT),
    _modelled("AR(2)", "32 scans", series(32, 0.4, "blocks"), _DRIFT),
    _modelled("AR(1)", "40 scans, F", series(40, 0.4, "white"), _DRIFT, "x, t"),
    _modelled("AR(3)", "50 scans, white x", series(50, 0.2, "white"), _DRIFT, count=50_000),
    _modelled("AR(1)", "trend over 50, rho 0.8", series(50, 0.8, "trend")),
    _modelled(
        "Welch(g)",
        "groups of 30, 60, 90, F",
        groups((30, 60, 90), (3, 1, 1.5)),
        "y ~ g + z",
        "g",
        **_STRESSED,
    ),
    _modelled("Welch(g)", "groups of 10 and 20", groups((10, 20), (3, 1)), judged=False),
    _modelled(
        "Welch(g)", "groups of 5, 10, 15, F", groups((5, 10, 15), (3, 1, 1.5)), "y ~ g + z", "g", judged=False
    ),
    _modelled(
        "Variances(known)", "n = 30, τ² = 1", studies.known_variances(30, 0.7, 1), **_MEAN, **_STRESSED
    ),
    _modelled("Variances(known)", "n = 12, τ² = 0", studies.known_variances(12, 0.7, 0), **_MEAN),
    _modelled(
        "Variances(known)", "n = 30, τ² = 1, very unequal", studies.known_variances(30, 1.2, 1), **_MEAN
    ),
    _modelled("Variances(known, between=False)", "n = 12", studies.known_variances(12, 0.7, 0), **_MEAN),
]

_EFFECTS = {"intercept": "(1 | id)", "slope": "(time | id)", "nested": "(1 | family/id)"}


def _mixed(subjects: int, effects: str, x: str = "group", conditions: tuple[str, ...] = ()) -> Case:
    fixed = {"group": "x + time", "time": "x + group", "growth": "x + group + time", "F": "x + time + z"}[x]
    trials = outcomes(
        visits(subjects, effects, "group" if x == "F" else x),
        tested(f"y ~ {fixed} + {_EFFECTS[effects]}", "x, z" if x == "F" else "x"),
    )
    name = f"`{_EFFECTS[effects]}`, {subjects} subjects, {x.replace('growth', 'time:group')}"
    return Case(name, trials, 200_000 if effects == "intercept" else 100_000, conditions)


MIXED = [
    _mixed(60, "intercept", conditions=CONDITIONS),
    _mixed(10, "intercept"),
    _mixed(10, "intercept", "time"),
    _mixed(10, "intercept", "F"),
    _mixed(20, "nested"),
    _mixed(60, "slope", conditions=CONDITIONS),
    _mixed(20, "slope"),
    _mixed(10, "slope"),
    _mixed(20, "slope", "growth"),
    _mixed(20, "slope", "F"),
]
