"""Plans blocks within a memory budget, builds Dask graphs and reduces."""
