"""Simulated data, slow and plain answers, and the reference tables."""

import json
import re
from collections import Counter

import dask
import numpy as np
import pandas as pd
import xarray as xr
from zarr.storage import WrapperStore


def cohort(n=60, shape=(7,), seed=0, missing=0.0):
    """Outcomes `y` that depend on `age`, `sex` and `site`, with weights `w`."""
    rng = np.random.default_rng(seed)
    age, sex, site = rng.uniform(20, 80, n), rng.permutation(n) % 2, rng.permutation(n) % 3
    each = (slice(None), *(None,) * len(shape))
    y = rng.standard_normal((n, *shape)) + (0.02 * age + 0.5 * sex - 0.3 * site)[each]
    y[rng.random(y.shape) < missing] = np.nan
    dims = ["u", "v", "k"][: len(shape)]
    variables = {
        "y": (("obs", *dims), y),
        "age": ("obs", age),
        "sex": ("obs", np.array(["F", "M"], object)[sex]),
        "site": ("obs", np.array(["A", "B", "C"], object)[site]),
        "w": ("obs", rng.uniform(0.5, 2, n)),
    }
    return xr.Dataset(variables, {dim: 10 * np.arange(size) for dim, size in zip(dims, shape, strict=True)})


def frame_of(ds, **position):
    """One outcome with its predictors."""
    return ds.isel(position, drop=True).to_dataframe()


def small_blocks(size="16 KiB"):
    """A budget under which a few dozen rows no longer fit in a task, so the design is streamed."""
    return dask.config.set({"distglm.block-size": size})


def assert_same(a, b, rtol=1e-9):
    xr.testing.assert_allclose(a.compute(), b.compute(), rtol=rtol, atol=1e-12, check_dim_order=False)


class CountingStore(WrapperStore):
    def __init__(self, store, reads=None):
        super().__init__(store)
        self.reads = Counter() if reads is None else reads

    def with_read_only(self, read_only=False):
        return CountingStore(self._store.with_read_only(read_only), self.reads)

    async def get(self, key, prototype, byte_range=None):
        self.reads[key] += 1
        return await super().get(key, prototype, byte_range)

    def chunk_reads(self, name):
        return [count for key, count in self.reads.items() if key.startswith(f"{name}/c/")]


def reference_table(reference, case):
    """A case's data, with its factors in their order, and its analyses."""
    folder = reference / "tables" / case
    expected = json.loads((folder / "expected.json").read_text())
    factors = expected["data"].get("factors") or {}
    data = pd.read_csv(
        folder / expected["data"]["file"],
        keep_default_na=False,
        na_values=[""],
        dtype=dict.fromkeys(factors, str),
    )
    for name, levels in factors.items():
        data[name] = pd.Categorical(data[name], levels)
    return data, expected["analyses"]


def analyses(reference, case, *kinds):
    data, everything = reference_table(reference, case)
    chosen = [analysis for analysis in everything if analysis["kind"] in kinds]
    assert chosen, f"{case} has no analysis of the kinds {kinds}"
    return [(data, analysis) for analysis in chosen]


def r_name(name):
    """R's name for one of our coefficients."""
    plain = re.sub(r"\[(?:T\.)?(.*?)\]", r"\1", name).replace(" ** ", "^")
    return "(Intercept)" if name == "Intercept" else plain


def in_our_order(values, fit, default=None):
    names = [r_name(name) for name in fit.coef.term.values]
    return np.array([values[name] if default is None else values.get(name, default) for name in names], float)
