"""Repeated measures, MANOVA, rank tests and diagnostics."""

import xarray as xr

import distglm as dg
from benchmarks.calibration.rates import CONDITIONS, Case
from benchmarks.calibration.studies import Analysis, Design, extended, groups, outcomes, plain, repeated


def _repeated(
    what: str, design: Design, sphericity: str = "multivariate", conditions: tuple[str, ...] = ()
) -> Case:
    def analysis(data: xr.Dataset) -> xr.DataArray:
        result = dg.rm_anova("y ~ C(g)", data, within="visit", subject="id", sphericity=sphericity)
        return result.p.sel(term="C(g):visit")

    default = sphericity == "multivariate"
    name = "`rm_anova`" + f", `{sphericity}`" * (not default)
    return Case(f"{name}, {what}", outcomes(design, analysis), 100_000, conditions, default)


def _manova(statistic: str) -> Case:
    def analysis(data: xr.Dataset) -> xr.DataArray:
        wide = xr.Dataset(
            {"y": (("id", "visit", "v"), data.y.values.reshape(30, 3, -1)), "g": ("id", data.g.values[::3])}
        )
        return dg.fit("y ~ C(g)", wide).manova("C(g)", over="visit").p.sel(statistic=statistic)

    # Roy's F is an upper bound, and Hotelling's approximation is R's.
    judged = statistic in ("pillai", "wilks")
    trials = outcomes(repeated(30, 3, True, 3), analysis)
    return Case(f"`manova`, `{statistic}`, 30 x 3", trials, 100_000, CONDITIONS * judged, judged)


MULTIVARIATE = [
    _repeated("24 x 5, walk", repeated(24, 5, True), conditions=CONDITIONS),
    _repeated("24 x 5, spherical", repeated(24, 5, False)),
    _repeated("9 x 10, 3 groups, walk", repeated(9, 10, True, 3)),
    _repeated("24 x 5, walk", repeated(24, 5, True), "gg"),
    _repeated("24 x 5, spherical", repeated(24, 5, False), "gg"),
    _repeated("24 x 5, walk", repeated(24, 5, True), "hf"),
    *map(_manova, ("pillai", "wilks", "hotelling", "roy")),
]


def _ranked(formula: str) -> Analysis:
    return lambda data: dg.rank_test(formula, data, dim="obs").p


_ONE_SAMPLE = extended(plain(20), lambda own, _: {"x": own["x"] ** 0})
RANKS = [
    Case("Signed-rank, n = 20", outcomes(_ONE_SAMPLE, _ranked("y ~ 1")), conditions=CONDITIONS),
    Case("Mann-Whitney, 10 and 20", outcomes(groups((10, 20)), _ranked("y ~ C(x)")), conditions=CONDITIONS),
    Case(
        "Mann-Whitney, the same, rounded",
        outcomes(groups((10, 20)), lambda data: _ranked("y ~ C(x)")(data.assign(y=data.y.round()))),
    ),
    Case(
        "Kruskal-Wallis, 6, 10 and 14", outcomes(groups((6, 10, 14)), _ranked("y ~ g")), conditions=CONDITIONS
    ),
    Case("Spearman, n = 16", outcomes(plain(16), _ranked("y ~ x")), 1_000_000, CONDITIONS),
]


def _diagnosed(statistic: str, n: int, group: int = 0, count: int = 200_000) -> Case:
    def analysis(data: xr.Dataset) -> xr.DataArray:
        return dg.fit("y ~ x + z", data).diagnostics().p.sel(statistic=statistic)

    name = f"`{statistic}`, n = {n}" + f", a group of {group}" * bool(group)
    return Case(name, outcomes(plain(n, group), analysis, power=False), count, CONDITIONS)


DIAGNOSTICS = [
    _diagnosed("normality", 20),
    _diagnosed("normality", 200, count=500_000),
    _diagnosed("variance", 50),
    _diagnosed("variance", 100, 4),
    _diagnosed("outlier", 50),
]
