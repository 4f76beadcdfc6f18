"""Generalised least squares: known, pooled and serial covariances."""
