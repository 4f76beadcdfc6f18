"""Timings beside other programs, and null simulations. See docs/benchmarks.md."""
