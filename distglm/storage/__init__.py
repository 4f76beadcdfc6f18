"""Zarr stores: checked reading and all-or-nothing writing. Knows nothing of statistics."""
