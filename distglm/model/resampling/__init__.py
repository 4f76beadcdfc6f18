"""Inference by shuffling the observations."""
