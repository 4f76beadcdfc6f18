"""Files in and out: tables, brain images and NetCDF. Knows nothing of statistics."""
