"""Fits of more rows, made from the fits of fewer: what `Fit.update` and `dg.merge` share."""
