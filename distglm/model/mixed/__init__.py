"""Covariances estimated for each outcome: random effects and group variances."""
