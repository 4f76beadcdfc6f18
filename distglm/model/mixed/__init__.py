"""Covariances estimated for each outcome: random effects, group variances and a between-subject variance."""
