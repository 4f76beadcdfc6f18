"""Results with several rows for each outcome, as tables for a terminal."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from distglm.cli.printing import ALPHA
from distglm.kernels.status import Status

_HIDDEN = ("mlog10p", "z", "z_score", "status")
_MAX_ROWS = 200


def describe_table(result: xr.Dataset, outcome_dims: Sequence[str]) -> str:
    """One outcome's values; or, of many, each row's medians and its count of significant outcomes."""
    own = [dim for dim in outcome_dims if dim in result.dims]
    n_outcomes = int(np.prod([result.sizes[dim] for dim in own]))
    shown = result.drop_vars(_HIDDEN, errors="ignore").reset_coords(drop=True)
    lines = [": ".join(str(result.attrs[key]) for key in ("test", "hypothesis") if result.attrs.get(key))]
    if n_outcomes == 1:
        shown = shown.squeeze(own, drop=True)
    else:
        if "status" in result:
            inside = (result["status"] != Status.MASKED).reset_coords(drop=True)
            inside = inside.any([dim for dim in inside.dims if dim not in own])
            shown, n_outcomes = shown.where(inside), int(inside.sum())
        lines.append(f"Medians over {n_outcomes} outcomes" + _significance(result))
        shown = _overview(shown, own)
    return "\n".join([*lines, _as_text(shown)])


def _significance(result: xr.Dataset) -> str:
    if "p" not in result:
        return ""
    how = (
        f"after {result.attrs['correction']} correction"
        if "p_adj" in result
        else "uncorrected across outcomes"
    )
    return f"; significant at {ALPHA}, {how}"


def _overview(result: xr.Dataset, dims: Sequence[str]) -> xr.Dataset:
    columns = {}
    for name, values in result.data_vars.items():
        if name not in ("p", "p_adj", "p_unadjusted"):
            present = values.notnull().any(dims)
            columns[name] = values.where(present, 0).median(dims).where(present)
    if "p" in result:
        columns["tested"] = result["p"].count(dims)
        columns["significant"] = (result["p_adj" if "p_adj" in result else "p"] <= ALPHA).sum(dims)
    return xr.Dataset(columns)


def _as_text(result: xr.Dataset) -> str:
    if result.dims:
        frame = result.to_dataframe(list(max(result.data_vars.values(), key=np.ndim).dims))
    else:
        frame = pd.DataFrame({name: [values.item()] for name, values in result.data_vars.items()})
    return frame.to_string(
        index=bool(result.dims), float_format="{:.6g}".format, na_rep="NA", max_rows=_MAX_ROWS
    )
