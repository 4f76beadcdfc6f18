"""All of the mathematics, on plain arrays. Imports neither Dask nor xarray."""
