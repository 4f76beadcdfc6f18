"""The parts of a report: each result's tables and figures, and the figures of the model."""

import base64
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import xarray as xr

from distglm.geometry import TEST_DIMS, WORLD
from distglm.model.fitted import Fit
from distglm.reporting import brains, evidence, maps
from distglm.reporting.canvas import WIDE, Figure
from distglm.reporting.family import (
    Family,
    adjusted_over_pairs,
    columns_of,
    deciding_p,
    level_of,
    stat_label,
)
from distglm.reporting.methods import outcomes_text
from distglm.reporting.overview import reason, span_text
from distglm.reporting.tables import Table, counted, p_text, place_text

_CORRECTIONS = {
    "bonferroni": "Bonferroni",
    "holm": "Holm",
    "hochberg": "Hochberg",
    "fdr": "FDR (Benjamini-Hochberg)",
    "fdr_by": "FDR (Benjamini-Yekutieli)",
    "fdr_bky": "FDR (two-stage)",
    "rft": "random field theory, for peaks",
}
_TOP = 10
_MOST_PEAKS = 20
_MOST_PARTS = 8
_MOST_ROWS = 100
_MOST_VALUES = 50_000_000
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
    family: Family | None = None


@dataclass(frozen=True)
class Options:
    alpha: float | None
    anatomy: brains.Anatomy | None
    clusters: Callable[[xr.Dataset], pd.DataFrame | None]


def sections_of(result: xr.Dataset, fit: Fit | None, options: Options) -> list[Section]:
    title, kind = str(result.attrs.get("hypothesis", "Result")), _kind(result)
    if "p" not in result:
        return [Section(title, kind, "no tests", tables=[("Values", _values(result, fit))])]
    dims = result["p"].dims
    apart = [dim for dim in dims if (dim not in fit.specification.grid.dims if fit else dim in TEST_DIMS)]
    if all(result.sizes[dim] == 1 for dim in dims if dim not in apart):
        return [_one_outcome(title, kind, result, options)]
    if not apart:
        return [_of_family(title, kind, Family(result, options.alpha), options)]
    p = result[deciding_p(result)].compute()
    others = [dim for dim in dims if dim not in apart]
    counts = xr.Dataset(
        {"tested": p.count(others), "significant": (p <= level_of(result, options.alpha)).sum(others)}
    )
    frame = _rows(counts, tuple(apart))[[*apart, "tested", "significant"]]
    cells = list(itertools.product(*(range(result.sizes[dim]) for dim in apart)))
    shown = np.sort(np.argsort(-frame["significant"].to_numpy(), kind="stable")[:_MOST_PARTS])
    parts = [
        _of_family(
            ", ".join(map(str, frame.loc[k, apart])),
            kind,
            Family(result.isel(dict(zip(apart, cells[k], strict=True))), options.alpha),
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
    if result.attrs.get("hypothesis_kind") == "conjunction":
        return "conjunction"
    name = f"{name} test" if name in ("t", "F") else name
    name += " by permutation" if "p_perm" in result else ""
    return name if side == "two-sided" else f"{name}, one-sided ({side})"


def _rows(result: xr.Dataset, dims: tuple) -> pd.DataFrame:
    sizes = {dim: result.sizes[dim] for dim in dims}
    names = [*dims, *columns_of(result, dims)]
    return pd.DataFrame({name: np.ravel(result[name].variable.set_dims(sizes).values) for name in names})


def _capped(frame: pd.DataFrame, most: int = _MOST_ROWS, caption: str = "", labels: tuple = ()) -> Table:
    cut = f" The first {most} of {len(frame):,} rows." if len(frame) > most else ""
    return Table.of(frame.head(most), (caption + cut).strip(), labels)


def _values(result: xr.Dataset, fit: Fit | None) -> Table:
    """A result that holds no test: in full if it is small, else as quantiles over the outcomes."""
    largest = max(result.values(), key=lambda each: each.size)
    if largest.size <= _MOST_ROWS:
        return Table.of(_rows(result, largest.dims))
    if largest.size > _MOST_VALUES or fit is None or fit.specification.dim in largest.dims:
        sizes = [
            (name, ", ".join(f"{dim} {size:,}" for dim, size in each.sizes.items()))
            for name, each in result.items()
        ]
        return Table.of(
            pd.DataFrame(sizes, columns=["variable", "dimensions"]), "To see the values, export them."
        )
    rows = []
    for name, each in result.items():
        apart = [dim for dim in each.dims if dim not in fit.specification.grid.dims]
        for cell in np.ndindex(*(each.sizes[dim] for dim in apart)) if each.dtype.kind == "f" else ():
            part = each.isel(dict(zip(apart, cell, strict=True)))
            label = ", ".join(map(str, [name, *(part[dim].values for dim in apart)]))
            rows.append([label, *pd.Series(part.values.ravel()).quantile([0, 0.25, 0.5, 0.75, 1])])
    frame = pd.DataFrame(rows, columns=["", "least", "25%", "median", "75%", "greatest"])
    return _capped(frame, caption="Over the outcomes.")


def _one_outcome(title: str, kind: str, result: xr.Dataset, options: Options) -> Section:
    family, name = Family(result, options.alpha), deciding_p(result)
    frame = _rows(result, family.dims).rename(columns={"stat": stat_label(result)})
    section = Section(title, kind, found=bool(family.significant.any()), tables=[("", _capped(frame))])
    if family.size > 1:
        tests = counted(family.tested.sum(), "test")
        section.headline = f"{family.significant.sum()} of {tests} with {family.criterion}"
    elif family.tested.any():
        section.headline = f"{name} = {p_text(family[name][0])}".replace("= <", "<")
        section.family = family
        section.pictures += _null(family)
    else:
        section.headline = "could not be tested"
    return section


def _of_family(title: str, kind: str, family: Family, options: Options) -> Section:
    result, tested, count = family.result, int(family.tested.sum()), int(family.significant.sum())
    section = Section(title, kind, "no outcome could be tested", found=count > 0, details=_untested(family))
    if not tested:
        return section
    section.family = family
    section.headline = f"{count:,} of {outcomes_text(tested, result, family.dims)} with {family.criterion}"
    section.details[:0] = _details(family, tested)
    if (clusters := options.clusters(result)) is not None and len(clusters):
        section.tables.append(("Clusters and peaks", _peaks(clusters, family)))
    section.pictures = [_map(family, options.anatomy)]
    if tested >= _FEWEST_FOR_DISTRIBUTIONS:
        section.pictures += _distributions(family)
    section.pictures += _null(family)
    section.tables.append(
        ("Strongest outcomes", Table.of(family.table(family.strongest(_TOP)), labels=family.dims))
    )
    return section


def _peaks(clusters: pd.DataFrame, family: Family) -> Table:
    """Where each peak lies comes first, since a wide table may have to be scrolled."""
    hidden = {"i", "j", "k", "voxel"} if "volume_mm3" in clusters else set()
    hidden |= {"z", "z_score"} - set(family.dims) if "stat" in clusters else set()
    first = ["cluster", "peak", "size", *family.dims, *WORLD, "region"]
    order = [name for name in dict.fromkeys([*first, *clusters]) if name in clusters and name not in hidden]
    about = f"{clusters.attrs['description']} There are {clusters['cluster'].nunique():,}."
    return _capped(
        clusters[order].rename(columns={"stat": family.label("stat")}), _MOST_PEAKS, about, family.dims
    )


def _distributions(family: Family) -> list[Picture]:
    pictures = []
    if not adjusted_over_pairs(family.result):
        pictures = [
            Picture.of(
                evidence.p_histogram(family),
                "P-values",
                "With no effects, the bars would follow the dashed line.",
            ),
            Picture.of(
                evidence.qq(family),
                "QQ plot",
                "The 95% band assumes independent outcomes; correlated ones stray further.",
            ),
        ]
    if "effect" in family.result:
        pictures.append(
            Picture.of(evidence.volcano(family), "Volcano plot", f"In colour: {family.criterion}.")
        )
    return pictures


def _details(family: Family, tested: int) -> list[str]:
    result, found, details = family.result, family.significant, []
    if "p_adj" in result:
        details.append(
            f"Correction: {_CORRECTIONS.get(name := str(result.attrs.get('correction', 'not recorded')), name)}."
        )
    elif adjusted_over_pairs(result):
        details.append("Adjusted for the pairs of each outcome, but not for the number of outcomes.")
    else:
        details.append(
            f"Not corrected for the number of outcomes: chance alone would give about {family.alpha * tested:,.0f}."
        )
    if found.any() and "effect" in result:
        details.append(
            f"Effects: {(family['effect'][found] > 0).sum():,} positive, "
            f"{(family['effect'][found] < 0).sum():,} negative."
        )
    if "df" in result:
        dfs = [span_text(family[name][family.tested]) for name in ("df_num", "df") if name in result]
        details.append(f"Degrees of freedom: {' and '.join(dfs)}.")
    return details


def _untested(family: Family) -> list[str]:
    if "status" not in family.result:
        return []
    without_p = np.isnan(family["p"])
    counts = np.bincount(family["status"][without_p])
    causes = {reason(code) if code else "no valid test": count for code, count in enumerate(counts)}
    causes["outside the search region"] = (~without_p & ~family.tested).sum()
    listed = ", ".join(f"{count:,} ({cause})" for cause, count in causes.items() if count)
    return [f"Not tested: {listed}."] if listed else []


def _map(family: Family, anatomy: brains.Anatomy | None) -> Picture:
    draw, shading = maps.map_for(family), f"Full colour marks {family.criterion}; the rest is faded."
    if draw is brains.slices:
        under = f" The background is {anatomy.name}." if anatomy else ""
        where = place_text(family.where(np.array([family.peak])))
        return Picture.of(
            draw(family, background=anatomy),
            "Slices",
            f"The cross is at the strongest voxel, {where}. {shading}{under}",
        )
    if draw is maps.profile:
        return Picture.of(draw(family), "Every outcome", f"In stored order. In colour: {family.criterion}.")
    grey = " Grey cells have no result." if draw is not brains.surface and not family.tested.all() else ""
    return Picture.of(draw(family), "Map", shading + grey)


def _null(family: Family) -> list[Picture]:
    if "null_max" not in family.result:
        return []
    caption = (
        f"The largest statistic in each of {counted(family.result['null_max'].size, 'shuffle')}, "
        "the data as observed among them."
    )
    return [Picture.of(evidence.null(family), "Permutation null", caption)]
