"""Decide how a fit's rows may be shuffled, and refuse what its errors don't allow."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from distglm.errors import DistGLMError, DistGLMWarning, listing, unknown
from distglm.kernels.gaps import distinct
from distglm.kernels.partition import Partition
from distglm.kernels.shuffles import Shuffles, Swap, count_arrangements, find_swaps, orbits
from distglm.model.data import ModelData
from distglm.model.grouping import has_own_effects

if TYPE_CHECKING:
    from distglm.model.fitted import Fit

EXCHANGES = ("within", "whole", "both")
_LEAK = (
    "With these blocks or weights, Freedman-Lane permutations keep a mean that is tied to the covariates, "
    "so p-values may be far too small. Leave out method and shuffle, or add the blocks to the model."
)


@dataclass(frozen=True)
class Scheme:
    """The choices that were made, and what the kernels need to carry them out.

    Attributes
    ----------
    flipped
        The variable whose blocks change sign as wholes; None if rows do, or nothing does.
    errors, groups
        As on a `ShuffleTest`.
    """

    method: str
    shuffle: str
    blocks: list[str]
    exchange: list[str]
    flipped: str | None
    variance_groups: str | None
    errors: str | None
    groups: np.ndarray
    partition: Partition
    shuffles: Shuffles
    n_shuffles: int


def choose_scheme(
    fit: "Fit",
    data: ModelData,
    partition: Partition,
    n: int,
    seed: int,
    method: str | None,
    shuffle: str | None,
    blocks: str | Sequence[str] | None,
    exchange: str | Sequence[str] | None,
    variance_groups: str | None,
) -> Scheme:
    """The arguments from `n` on are those of `permute`."""
    asked, n_rows = method, partition.used.size
    method = _method(fit, asked, shuffle, exchange, variance_groups)
    subject, absorbed = (
        _modelled_subject(fit, data, partition.used),
        fit.specification.design.formula.absorbed,
    )
    names = _block_names(fit, method, blocks, subject)
    levels = [_codes(data, name, partition.used) for name in names]
    exchanges = [] if method == "wild" else _exchanges(names, exchange)
    groups = (
        np.zeros(n_rows, np.int64)
        if variance_groups is None
        else _variance_groups(data, variance_groups, partition)
    )
    errors, swaps = None if variance_groups is None else "Welch", list[Swap]()
    if method == "wild":
        shuffle, groups = "flip", levels[0] if levels else groups
        errors = "CR1" if levels else fit.specification.vcov or "HC3"
        if levels and groups.max() < partition.n_tested:
            raise DistGLMError(
                f"Testing {partition.n_tested} effects needs more than the {groups.max() + 1} clusters of {names[0]!r}."
            )
    elif shuffle != "flip":
        moves, inner = [each != "within" for each in exchanges], exchanges[-1:] != ["whole"]
        swaps = find_swaps(levels, moves, inner, _kinds(partition.columns, groups))
        reach, weighted = orbits(swaps, n_rows), np.ptp(partition.scale) > 0
        leaks = (weighted or "within" in exchanges) and partition.leaks(reach)
        # Smith's method can leave the leaking part in place; for weighted rows that may be all there is.
        anchors = leaks and not weighted and asked != "freedman-lane"
        shuffle = _checked_shuffle(shuffle, partition, reach, names, leaks and not anchors)
        if anchors and shuffle == "permute":
            method, partition = "smith", partition.anchored_within(reach)
        elif method == "smith":
            swaps = find_swaps(levels, moves, inner, _kinds(partition.tested, groups))
        elif leaks and shuffle == "permute":
            warnings.warn(_LEAK, DistGLMWarning, stacklevel=4)
    flipped, units = None, None
    if shuffle == "permute":
        partition = partition.with_still_columns(orbits(swaps, n_rows))
    else:
        flipped, units = (
            (names[0], groups)
            if method == "wild" and names
            else _flipped(partition, names, levels, exchanges, subject, absorbed)
        )
        swaps = swaps if shuffle == "both" else []
    total = count_arrangements(swaps, 0 if units is None else int(units.max()) + 1)
    if total == 1:
        raise DistGLMError(f"The blocks {listing(names)} leave no way to rearrange the rows.")
    shuffles = Shuffles.of(n_rows, swaps, units, seed, exhaustive=total <= n)
    return Scheme(
        method,
        shuffle,
        names,
        exchanges,
        flipped,
        variance_groups,
        errors,
        groups,
        partition,
        shuffles,
        int(min(total, n)),
    )


def _method(
    fit: "Fit", method: str | None, shuffle: str | None, exchange: object, variance_groups: str | None
) -> str:
    sandwich = fit.features & {"sandwich", "clustered"}
    method = ("wild" if sandwich else "freedman-lane") if method is None else method
    if sandwich and method != "wild":
        raise DistGLMError(
            f"A fit with {min(sandwich)} errors has rows that can't be exchanged, which method={method!r} assumes. "
            "Use the wild bootstrap, its default; or fit without them and give blocks or variance_groups."
        )
    if method == "wild" and (
        shuffle not in (None, "flip") or exchange is not None or variance_groups is not None
    ):
        raise DistGLMError(
            "The wild bootstrap only flips signs, and allows any variances. "
            "Leave out shuffle, exchange and variance_groups."
        )
    if fit.specification.robust is not None and (method == "wild" or variance_groups is not None):
        raise DistGLMError(
            "A robust fit has one scale for all rows, so it takes neither variance_groups nor the wild bootstrap. "
            "shuffle='flip' allows unequal variances."
        )
    return method


def _block_names(
    fit: "Fit", method: str, blocks: str | Sequence[str] | None, subject: str | None
) -> list[str]:
    """Those given; or else the fit's clusters, the subjects that it models, or the factor that it absorbs."""
    names = [] if blocks is None else [blocks] if isinstance(blocks, str) else list(blocks)
    if not all(isinstance(name, str) for name in names):
        raise DistGLMError("blocks must be the name of a variable, or several names from the outermost in.")
    if (cluster := fit.specification.cluster) is not None:
        if names not in ([], [cluster]):
            raise DistGLMError(f"This fit's clusters, {cluster!r}, are its blocks. Leave out blocks.")
        return [cluster]
    if method == "wild" and len(names) > 1:
        raise DistGLMError(
            "The wild bootstrap takes one variable as blocks: the outermost whose rows are dependent."
        )
    if not names and "sandwich" not in fit.features:
        absorbed = None if method == "wild" else fit.specification.design.formula.absorbed
        return [name] if (name := subject or absorbed) else []
    if subject is not None and subject not in names and method != "wild":
        raise DistGLMError(
            f"The id {subject!r} repeats, so its rows can't be shuffled as independent. Use blocks={[*names, subject]}."
        )
    return names


def _modelled_subject(fit: "Fit", data: ModelData, used: np.ndarray) -> str | None:
    """The subject id, if it repeats and is in the model. Unmodelled repeats were declared independent."""
    name = data.variables.subject_id(data.dim)
    if name is None or not has_own_effects(fit.specification.design, name):
        return None
    return name if _codes(data, name, used).max() + 1 < used.size else None


def _codes(data: ModelData, name: str, used: np.ndarray) -> np.ndarray:
    if not isinstance(name, str):
        raise DistGLMError(
            f"Groups of rows are given by the name of a variable, not by a {type(name).__name__}."
        )
    variable = data.variables[name]
    if variable.dims != (data.dim,):
        raise DistGLMError(
            f"{name!r} must have one value for each observation, but it has the dimensions {variable.dims}."
        )
    values = pd.Series(np.asarray(variable.values)[used])
    codes = pd.factorize(values.mask(values.eq("")))[0]
    if n_missing := int((codes < 0).sum()):
        raise DistGLMError(
            f"{name!r} is missing in {n_missing} of the rows fitted, so their group is unknown."
        )
    return codes.astype(np.int64)


def _exchanges(names: list[str], exchange: str | Sequence[str] | None) -> list[str]:
    if exchange is not None and not names:
        raise DistGLMError("exchange says how blocks are shuffled, so it needs blocks.")
    given = ["within"] if exchange is None else [exchange] if isinstance(exchange, str) else list(exchange)
    for each in given:
        if each not in EXCHANGES:
            raise unknown("exchange", each, EXCHANGES)
    if len(given) not in (1, len(names)):
        raise DistGLMError(
            f"Give one exchange, or one for each of the blocks {listing(names)}; got {len(given)}."
        )
    return given * len(names) if len(given) == 1 else given


def _variance_groups(data: ModelData, name: str, partition: Partition) -> np.ndarray:
    groups = _codes(data, name, partition.used)
    freedom = np.bincount(groups, 1 - np.square(partition.columns).sum(axis=0))
    if (poor := (np.bincount(groups) < 2) | (freedom < 1e-6)).any():
        levels = np.asarray(data.variables[name].values)[partition.used][poor[groups]]
        raise DistGLMError(
            f"The variance groups {listing(pd.unique(levels))} of {name!r} have too few rows to estimate a variance."
        )
    return groups


def _kinds(columns: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Equal for rows whose exchange would change nothing."""
    keys = np.column_stack([np.rint(columns.T * 2.0**40).astype(np.int64), groups])
    return distinct(keys)[1]


def _checked_shuffle(
    shuffle: str | None, partition: Partition, reach: np.ndarray, names: list[str], leaks: bool
) -> str:
    """Permutations keep the mean of the rows within each one's `reach`, so they can't test what those decide."""
    testable = partition.rank_within(reach) - partition.rank_within(reach, nuisance_only=True)
    if shuffle is None:
        return "flip" if testable < partition.n_tested or partition.involves_mean() or leaks else "permute"
    if shuffle == "permute" and testable == 0:
        mean = f"means that the blocks {listing(names)} keep" if names else "mean, which permuting keeps"
        raise DistGLMError(f"The hypothesis is about the {mean}. Use shuffle='flip'.")
    return shuffle


def _flipped(
    partition: Partition,
    names: list[str],
    levels: list[np.ndarray],
    exchanges: list[str],
    subject: str | None,
    absorbed: str | None,
) -> tuple[str | None, np.ndarray]:
    """The outermost blocks that are more than strata, whose rows may therefore be dependent.

    Strata stay in place, and either have their means in the model or hold blocks that move.
    """
    nested = np.zeros(partition.used.size, np.int64)
    for k, (name, level) in enumerate(zip(names, levels, strict=True)):
        nested = pd.factorize(nested * (level.max() + 1) + level)[0]
        spanned = len(partition.columns) - partition.rank_within(nested)
        means_tested = spanned > len(partition.nuisance) - partition.rank_within(nested, nuisance_only=True)
        modelled = (name == absorbed or spanned == nested.max() + 1) and (name != subject or means_tested)
        if exchanges[k] != "within" or not (modelled or set(exchanges[k:]) != {"within"}):
            return name, nested
    return None, np.arange(partition.used.size)
