"""Plots of the observations that stand out over all outcomes."""

from contextlib import suppress

import numpy as np

from distglm.errors import DistGLMError
from distglm.model.fitted import Fit
from distglm.reporting.canvas import (
    BLUE,
    GREY,
    WIDE,
    Figure,
    distinct_points,
    name_ticks,
    new_figure,
    styled,
)
from distglm.reporting.excerpt import (
    Excerpt,
    observation_labels,
    outcomes_of,
    part_of,
    require_fit,
    sample_outcomes,
)

_NAMED = 12


def outliers(fit: Fit) -> Figure:
    """The observations ranked by outlyingness, with the most outlying named.

    After a robust fit this is the mean weight over all outcomes, and needs no data. Otherwise it is the root
    mean square of the residual over `sigma`, in a sample of the outcomes if they are many.
    """
    if "mean_weight" in require_fit(fit).extras:
        weight = fit.mean_weight
        labelled = weight.to_dataset()
        with suppress(DistGLMError):  # the ids may be in the data alone
            labelled = part_of(fit, outcomes_of(fit)[0][:1])[1].variables.dataset
        labels = observation_labels(labelled, fit.specification.dim, weight.size)
        return _draw_ranking(weight.values, labels, "mean robust weight", descending=False)
    if not (sample := sample_outcomes(fit)).size:
        raise DistGLMError("No outcome of this fit has residuals to compare.")
    return draw_residual_sizes(Excerpt.read(fit, sample), sample)


def draw_residual_sizes(excerpt: Excerpt, sample: np.ndarray) -> Figure:
    label = "RMS of residual / sigma" if sample.size > 1 else "|residual| / sigma"
    return _draw_ranking(excerpt.outlyingness(sample), excerpt.labels, label, descending=True)


def _draw_ranking(scores: np.ndarray, labels: np.ndarray, label: str, descending: bool) -> Figure:
    order = np.argsort(-scores if descending else scores, kind="stable")[: np.isfinite(scores).sum()]
    figure = new_figure(WIDE, 2.8)
    everyone, worst = figure.subplots(1, 2, width_ratios=(3, 2))
    ranks, ranked = np.arange(1.0, order.size + 1), scores[order]
    shown = distinct_points(ranks, ranked)
    styled(everyone, "observations, the most outlying first", label).plot(
        ranks[shown], ranked[shown], ".", color=BLUE
    )
    everyone.locator_params(axis="x", integer=True)
    if order.size:
        named, median = order[:_NAMED], np.median(ranked)
        everyone.axhline(median, color=GREY, linestyle="--", linewidth=0.8)
        styled(worst, label).hlines(range(named.size), median, scores[named], color=GREY, linewidth=1)
        worst.axvline(median, color=GREY, linestyle="--", linewidth=0.8)
        worst.plot(scores[named], range(named.size), "o", color=BLUE, markersize=4.5)
        name_ticks(worst.yaxis, labels[named], _NAMED)
        worst.invert_yaxis()
    return figure
