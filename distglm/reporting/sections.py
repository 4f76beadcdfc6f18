"""The parts of a report: each result's tables and figures, and the figures of the model."""

import base64
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distglm.geometry import Grid, Surface, Volume
from distglm.model.fitted import Fit
from distglm.reporting import brains, evidence, maps
from distglm.reporting.canvas import WIDE, Figure
from distglm.reporting.findings import APART, Finding, columns_of, deciding_p, level_of, stat_label
from distglm.reporting.methods import outcomes_text
from distglm.reporting.overview import reason, span_text
from distglm.reporting.tables import Table, counted, p_text, place_text

_TOP = 10
_MOST_PARTS = 8
_MOST_ROWS = 100
_FEWEST_FOR_DISTRIBUTIONS = 20


@dataclass(frozen=True)
class Picture:
    source: str
    width: float  # as a share of the page
    pixels: tuple[int, int]
    title: str
    caption: str

    @classmethod
    def of(cls, figure: Figure, title: str, caption: str) -> "Picture":
        source = "data:image/png;base64," + base64.b64encode(figure.png()).decode()
        width, height = figure.get_size_inches()
        return cls(source, width / WIDE, (round(100 * width), round(100 * height)), title, caption)


@dataclass
class Section:
    """One family of tests, or a table of several."""

    title: str
    kind: str
    headline: str = ""
    found: bool = False
    details: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    tables: list[tuple[str, Table]] = field(default_factory=list)
    finding: Finding | None = None


@dataclass(frozen=True)
class Options:
    alpha: float | None
    anatomy: brains.Anatomy | None
    clusters: Callable[[xr.Dataset], pd.DataFrame | None]


def sections_of(result: xr.Dataset, fit: Fit | None, options: Options) -> list[Section]:
    title, kind = str(result.attrs.get("hypothesis", "Result")), _kind(result)
    if "p" not in result:
        return [Section(title, kind, "no tests", tables=[("Values", _values(result))])]
    dims = result["p"].dims
    apart = [dim for dim in dims if (dim not in fit.specification.grid.dims if fit else dim in APART)]
    if all(result.sizes[dim] == 1 for dim in dims if dim not in apart):
        return [_one_outcome(title, kind, result, options)]
    if not apart:
        return [_family(title, kind, Finding(result, options.alpha), options)]
    p = result[deciding_p(result)].compute()
    others = [dim for dim in dims if dim not in apart]
    counts = xr.Dataset(
        {"tested": p.count(others), "significant": (p <= level_of(result, options.alpha)).sum(others)}
    )
    frame = _rows(counts, tuple(apart))[[*apart, "tested", "significant"]]
    cells = list(itertools.product(*(range(result.sizes[dim]) for dim in apart)))
    shown = np.sort(np.argsort(-frame["significant"].to_numpy(), kind="stable")[:_MOST_PARTS])
    parts = [
        _family(
            ", ".join(map(str, frame.loc[k, apart])),
            kind,
            Finding(result.isel(dict(zip(apart, cells[k], strict=True))), options.alpha),
            options,
        )
        for k in shown
    ]
    if len(cells) <= _MOST_PARTS:
        return parts
    headline = (
        f"{len(cells):,} families of tests; the {_MOST_PARTS} with the most significant outcomes follow"
    )
    return [Section(title, kind, headline, tables=[("Families", _capped(frame))]), *parts]


def _kind(result: xr.Dataset) -> str:
    name, side = str(result.attrs.get("test", "")), result.attrs.get("alternative", "two-sided")
    name = f"{name} test" if name in ("t", "F") else name
    return name if side == "two-sided" else f"{name}, one-sided ({side})"


def _rows(result: xr.Dataset, dims: tuple) -> pd.DataFrame:
    sizes = {dim: result.sizes[dim] for dim in dims}
    names = [*dims, *columns_of(result, dims)]
    return pd.DataFrame({name: np.ravel(result[name].variable.set_dims(sizes).values) for name in names})


def _capped(frame: pd.DataFrame, most: int = _MOST_ROWS, caption: str = "") -> Table:
    cut = f" The first {most} of {len(frame):,} rows." if len(frame) > most else ""
    return Table.of(frame.head(most), (caption + cut).strip())


def _values(result: xr.Dataset) -> Table:
    """A result that holds no test: in full if it is small, else each variable's range."""
    largest = max(result.values(), key=lambda each: each.size)
    if largest.size <= _MOST_ROWS:
        return Table.of(_rows(result, largest.dims))
    numeric = {name: each.values.ravel() for name, each in result.items() if each.dtype.kind == "f"}
    quantiles = [
        [name, *pd.Series(values).quantile([0, 0.25, 0.5, 0.75, 1])] for name, values in numeric.items()
    ]
    return Table.of(pd.DataFrame(quantiles, columns=["", "least", "25%", "median", "75%", "greatest"]))


def _one_outcome(title: str, kind: str, result: xr.Dataset, options: Options) -> Section:
    finding, name = Finding(result, options.alpha), deciding_p(result)
    frame = _rows(result, finding.dims).rename(columns={"stat": stat_label(result)})
    section = Section(title, kind, found=bool(finding.significant.any()), tables=[("", _capped(frame))])
    if finding.size > 1:
        section.headline = f"{finding.significant.sum()} of {counted(finding.tested.sum(), 'test')} with {name} ≤ {finding.alpha:g}"
    elif finding.tested.any():
        section.headline, section.finding = (
            f"{name} = {p_text(finding[name][0])}".replace("= <", "<"),
            finding,
        )
        section.pictures += _null(finding)
    else:
        section.headline = "could not be tested"
    return section


def _family(title: str, kind: str, finding: Finding, options: Options) -> Section:
    result, tested, count = finding.result, int(finding.tested.sum()), int(finding.significant.sum())
    section = Section(title, kind, "no outcome could be tested", found=count > 0, details=_untested(finding))
    if not tested:
        return section
    section.finding = finding
    section.headline = f"{count:,} of {outcomes_text(tested, result, finding.dims)} with {finding.criterion}"
    section.details[:0] = _details(finding, tested)
    section.pictures = [_map(finding, options.anatomy)]
    if tested >= _FEWEST_FOR_DISTRIBUTIONS:
        section.pictures += [
            Picture.of(
                evidence.p_histogram(finding),
                "P-values",
                "With no effects, the bars would follow the dashed line.",
            ),
            Picture.of(
                evidence.qq(finding),
                "QQ plot",
                "The 95% band assumes independent outcomes; correlated ones stray further.",
            ),
        ]
        if "effect" in result:
            section.pictures.append(
                Picture.of(evidence.volcano(finding), "Volcano plot", f"In colour: {finding.criterion}.")
            )
    section.pictures += _null(finding)
    if (clusters := options.clusters(result)) is not None and len(clusters):
        section.tables.append(("Clusters and peaks", _capped(clusters, 30)))
    section.tables.append(("Strongest outcomes", Table.of(finding.table(finding.strongest(_TOP)))))
    return section


def _details(finding: Finding, tested: int) -> list[str]:
    result, found, details = finding.result, finding.significant, []
    if "p_adj" in result:
        details.append(f"Correction: {result.attrs.get('correction', 'see the methods')}.")
    else:
        details.append(
            f"Not corrected for the number of outcomes: chance alone would give about {finding.alpha * tested:,.0f}."
        )
    if found.any() and "effect" in result:
        details.append(
            f"Effects: {(finding['effect'][found] > 0).sum():,} positive, {(finding['effect'][found] < 0).sum():,} negative."
        )
    if "df" in result:
        dfs = [span_text(finding[name][finding.tested]) for name in ("df_num", "df") if name in result]
        details.append(f"Degrees of freedom: {' and '.join(dfs)}.")
    return details


def _untested(finding: Finding) -> list[str]:
    if "status" not in finding.result:
        return []
    counts = np.bincount(finding["status"][~finding.tested])
    causes = [f"{count:,} ({reason(code)})" for code, count in enumerate(counts) if code and count]
    return [f"Not tested: {', '.join(causes)}."] if causes else []


def _map(finding: Finding, anatomy: brains.Anatomy | None) -> Picture:
    draw, shading = maps.map_for(finding), f"Full colour marks {finding.criterion}; the rest is faded."
    if draw is brains.slices:
        under = f" The background is {anatomy.name}." if anatomy else ""
        where = place_text(finding.places(np.array([finding.peak])))
        return Picture.of(
            draw(finding, background=anatomy),
            "Slices",
            f"The cross is at the strongest voxel, {where}. {shading}{under}",
        )
    if draw is maps.profile:
        return Picture.of(draw(finding), "Every outcome", f"In stored order. In colour: {finding.criterion}.")
    return Picture.of(draw(finding), "Map", f"{shading} Grey has no result.")


def _null(finding: Finding) -> list[Picture]:
    if "null_max" not in finding.result:
        return []
    caption = f"The largest statistic in each of {counted(finding.result['null_max'].size, 'shuffle')}, the data as observed among them."
    return [Picture.of(evidence.null(finding), "Permutation null", caption)]
