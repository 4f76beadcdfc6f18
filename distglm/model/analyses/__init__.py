"""Analyses of a Fit beyond single contrasts."""
