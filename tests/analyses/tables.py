"""Ways to fit a reference table, and plain answers on one outcome's own rows."""

import numpy as np
import pandas as pd
import xarray as xr

import distglm as dg
from tests.support import cohort


def among_many(formula, data, folder, **options):
    """A fit of a chunked store whose outcome 7 is the table's. The others are noise with gaps."""
    name = formula.partition("~")[0].strip()
    rng = np.random.default_rng(0)
    y = rng.standard_normal((len(data), 12))
    y[rng.random(y.shape) < 0.1] = np.nan
    y[:, 7] = data[name]
    ds = xr.Dataset({name: (("obs", "k"), y)})
    for column, values in data.drop(columns=name).items():
        if isinstance(values.dtype, pd.CategoricalDtype):
            labels = values.astype(object).fillna("").to_numpy()
            ds[column] = ("obs", labels, {"levels": list(values.cat.categories)})
        elif values.dtype.kind in "if":
            ds[column] = ("obs", values.to_numpy())
    dg.save(ds.chunk(obs=17, k=5), folder / "many.zarr", overwrite=True)
    return dg.fit(formula, folder / "many.zarr", **options)


def both_ways(formula, data, folder, analyse, **options):
    """An analysis of the table alone, and as one of many outcomes."""
    yield analyse(dg.fit(formula, data, **options))
    yield analyse(among_many(formula, data, folder, **options)).isel(k=7)


def gappy(n=90):
    """Outcome 0 is complete, 1 has scattered gaps, 2 loses a cell, 3 a site and 4 a sex."""
    ds = cohort(n, (5,))
    y = ds.y.values
    y[np.random.default_rng(1).random(n) < 0.2, 1:] = np.nan
    y[(ds.sex == "M") & (ds.site == "A"), 2] = np.nan
    y[ds.site == "A", 3] = np.nan
    y[ds.sex == "F", 4] = np.nan
    return ds


def own_rows(ds, k):
    return ds.isel(u=k, drop=True).to_dataframe().dropna(subset="y")
