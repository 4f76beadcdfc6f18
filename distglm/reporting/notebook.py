"""A Fit's view in Jupyter."""

from distglm.model.fitted import Fit
from distglm.reporting.overview import Overview
from distglm.reporting.tables import templates


def fit_html(fit: Fit) -> str:
    """The model, what was dropped and the coefficients, from the summaries alone."""
    return templates().get_template("notebook.html").render(overview=Overview.of(fit))
