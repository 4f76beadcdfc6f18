"""lme4's random-effect terms: from their text to nested groups and standardised columns."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.linalg

from distglm.errors import DistGLMError, listing
from distglm.kernels.reml_blocks import Effects
from distglm.model import grouping
from distglm.model.data import ModelData
from distglm.model.formula import Formula, parse
from distglm.model.survey import learn_design

_NAME = r"`[^`]+`|[^\W\d][\w.]*"
_MOST_PARAMETERS = 36
_PROBES = 3


@dataclass(frozen=True)
class Term:
    """Effects that vary between the combinations of the variables `by`."""

    effects: Formula
    by: tuple[str, ...]
    correlated: bool

    @property
    def group(self) -> str:
        return ":".join(self.by)

    def codes(self, data: ModelData) -> np.ndarray:
        codes = np.zeros(data.table.n_obs, np.intp)
        for name in self.by:
            codes = pd.factorize(codes * data.table.n_obs + grouping.codes(data.table, name))[0]
        return codes


def read_term(text: str) -> list[Term]:
    """The terms in ``1 + time | site/subject``: one for site, and one for site:subject."""
    match = re.fullmatch(rf"((?:`[^`]*`|[^|`~])+)(\|\|?)\s*((?:{_NAME})(?:\s*[:/]\s*(?:{_NAME}))*)\s*", text)
    if not match or not match[1].strip():
        raise DistGLMError(
            f"Can't read the random effects ({text}). The forms are (1 | subject), (1 + time | subject), "
            "(1 + time || subject), (1 | site/subject) and (1 | site:subject)."
        )
    effects, terms, names = parse(f"_ ~ {match[1]}"), [], []
    for name, joint in re.findall(rf"({_NAME})\s*([:/]?)", match[3]):
        names.append(name.strip("`"))
        if joint != ":":
            terms.append(Term(effects, tuple(names), match[2] == "|"))
    return terms


@dataclass(frozen=True)
class Structure:
    """For each effect, its grouping and its name. The weighted columns times `transform` are `effects.z`."""

    effects: Effects
    groups: list[str]
    names: list[str]
    transform: np.ndarray


def build(terms: Sequence[Term], data: ModelData, scale: np.ndarray) -> Structure:
    """`scale` is the root of each row's weight, and 0 outside the fit."""
    used = np.flatnonzero(scale)
    coded = [(term, term.codes(data)) for term in terms]
    counts = {term.group: np.unique(codes[used]).size for term, codes in coded}
    coded.sort(key=lambda pair: (-counts[pair[0].group], pair[0].group))
    for group, count in counts.items():
        if count < 2:
            raise DistGLMError(f"Random effects need at least two groups, but {group!r} has one.")
    for (inner, fine), (outer, coarse) in itertools.pairwise(coded):
        if not grouping.lies_within(fine[used], coarse[used]):
            raise DistGLMError(
                f"The groups of {inner.group!r} and {outer.group!r} are crossed, and random effects must be nested. "
                f"If the labels of {inner.group!r} are only reused, write (1 | {outer.group}/{inner.group}); "
                f"otherwise make {outer.group!r} a fixed factor."
            )
    z, codes, groups, names, transforms = [], [], [], [], []
    for term, own in coded:
        for labels, columns in _correlated_sets(term, data):
            columns = columns * scale
            transforms.append(_standardising(columns[:, used], labels, term.group))
            z.append(transforms[-1].T @ columns)
            codes += [own] * len(labels)
            groups += [term.group] * len(labels)
            names += labels
    free = np.argwhere(scipy.linalg.block_diag(*(np.tri(len(each)) for each in transforms)))
    if len(free) > _MOST_PARAMETERS:
        raise DistGLMError(
            f"The random effects have {len(free)} variances and covariances; the limit is {_MOST_PARAMETERS}."
        )
    effects = Effects(
        np.ascontiguousarray(np.vstack(z)),
        np.array(codes),
        np.ascontiguousarray(free),
        used[np.lexsort([own[used] for _, own in coded])],
        np.random.default_rng(0).standard_normal((_PROBES, data.table.n_obs)),
    )
    return Structure(effects, groups, names, scipy.linalg.block_diag(*transforms))


def _correlated_sets(term: Term, data: ModelData) -> list[tuple[list[str], np.ndarray]]:
    table = data.table
    design = learn_design(term.effects, table, None, data.declared, thorough=True)[0]
    columns = design.build(table.read(), table.n_obs)[0]
    if term.correlated:
        return [(design.names, columns)]
    if design.levels:
        raise DistGLMError(
            f"|| takes numeric predictors, but {listing(design.levels)} is a factor. Use |, or code it as numbers."
        )
    return [(design.names[span], columns[span]) for span in design.spans.values()]


def _standardising(columns: np.ndarray, labels: list[str], group: str) -> np.ndarray:
    """What makes the columns orthogonal with a mean square of 1, so that their units and origin don't matter."""
    triangle = np.linalg.qr(columns.T, mode="r")
    if (
        len(triangle) < len(columns)
        or (np.abs(np.diag(triangle)) <= 1e-10 * np.linalg.norm(columns, axis=1)).any()
    ):
        raise DistGLMError(f"The random effects {listing(labels)} of {group!r} are zero or collinear.")
    return scipy.linalg.solve_triangular(triangle, np.eye(len(columns))) * np.sqrt(columns.shape[1])
