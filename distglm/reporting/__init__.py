"""Figures, the HTML report and the notebook view."""
