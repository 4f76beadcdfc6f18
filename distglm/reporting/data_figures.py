"""The figures of a report that need the data, all drawn from one small excerpt of them."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from distglm.errors import DistGLMError
from distglm.model.fitted import Fit
from distglm.reporting import designs, observations, outlying
from distglm.reporting.excerpt import Excerpt, outcomes_of, sample_outcomes
from distglm.reporting.family import Family
from distglm.reporting.sections import Picture, Section
from distglm.reporting.tables import counted, place_text

_OUTLIERS = "Outlying observations"


def figures_of_data(
    fit: Fit, sections: list[Section], insist: bool
) -> tuple[list[Picture], list[Picture], str]:
    """Add each section's strongest outcome. Gives the model's figures, the outliers' and what was left out."""
    fitted, testable = outcomes_of(fit)
    outliers = []
    if "mean_weight" in fit.extras:
        caption = (
            "Each observation's robust weight, averaged over the outcomes. "
            "A bad scan or sample stands apart from the rest."
        )
        outliers.append(Picture.of(outlying.outliers(fit), _OUTLIERS, caption))
    sample = fitted[:0] if outliers else sample_outcomes(fit)
    peaks = []
    for section in sections:
        if family := section.family:
            with suppress(DistGLMError):  # a multivariate test spans several outcomes
                peaks.append((section, family, observations.position_in(fit, family, family.peak)))
    try:
        excerpt = Excerpt.read(fit, [*sample, *(index for *_, index in peaks)] or fitted[:1])
    except DistGLMError as error:
        if insist:
            raise
        missing = (
            "the design and of single outcomes"
            if outliers
            else "the design, single outcomes and outlying observations"
        )
        left_out = (
            f"This report leaves out the figures of {missing}, because the data could not be read. "
            f"To include them, give the data with --data (data=). The cause: {error}"
        )
        return [], outliers, left_out
    for section, family, index in peaks:
        with suppress(DistGLMError):  # its first rows may all be missing
            section.pictures += _outcome(excerpt, index, family)
    model = list(_design(excerpt))
    if fit.specification.grid.size == testable.size == 1 and not peaks:
        model += _outcome(excerpt, 0, None)
    if sample.size:
        over = f"{'a sample of ' if sample.size < testable.size else ''}{counted(sample.size, 'outcome')}"
        caption = (
            f"The size of each observation's residuals, over {over}. "
            f"The dashed line is the median.{excerpt.rows_note}"
        )
        outliers.append(Picture.of(outlying.draw_residual_sizes(excerpt, sample), _OUTLIERS, caption))
    return model, outliers, ""


def _design(excerpt: Excerpt) -> Iterator[Picture]:
    x, formula = excerpt.design()[0], excerpt.fit.specification.design.formula
    varying = int((x != x[:1]).any(axis=0).sum())
    absent = ", ".join(filter(None, [*formula.varying, formula.absorbed]))
    note = (f" Without {absent}." if absent else "") + excerpt.rows_note
    if varying:
        caption = f"Each column runs from its least value (light) to its greatest (dark).{note}"
        yield Picture.of(designs.design(excerpt), "Design", caption)
    if varying > 1:
        caption = f"Among the columns of the design.{note}"
        yield Picture.of(designs.correlations(excerpt), "Correlations", caption)


def _outcome(excerpt: Excerpt, index: int, family: Family | None) -> Iterator[Picture]:
    against = None if family is None else observations.tested_variable(excerpt.fit, family.result)
    figure = observations.draw_outcome(excerpt, index, against)
    title, caption = "Fit", "The observations and the model's prediction."
    if family is not None and family.size > 1:
        where = place_text(family.where(np.array([family.peak])))
        title = "Strongest outcome"
        caption = f"At {where}. It was picked for its strength, so it overstates the effect."
    if figure.axes[0].get_ylabel().endswith("adjusted"):
        caption += " Values are adjusted for the other variables."
    yield Picture.of(figure, title, caption + excerpt.rows_note)
    caption = f"Gaussian errors would lie near the dashed line.{excerpt.rows_note}"
    yield Picture.of(observations.draw_residual_qq(excerpt, index), "Its residuals", caption)
