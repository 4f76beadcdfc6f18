"""Results as lines for a terminal."""

import numpy as np
import xarray as xr

ALPHA = 0.05


def describe_test(result: xr.Dataset) -> str:
    attrs = result.attrs
    title = f"{attrs['hypothesis']}: {attrs['test']} test" + (
        "" if attrs["alternative"] == "two-sided" else f" ({attrs['alternative']})"
    )
    tested = int(result["p"].count())
    if tested == 0:
        return f"{title}; no outcome could be tested"
    if not result["p"].dims:
        return f"{title}, {_values(result)}"
    name, how = (
        ("p_adj", f"after {attrs['correction']} correction") if "p_adj" in result else ("p", "uncorrected")
    )
    peak = result["mlog10p"].argmax(...)
    best = result.isel(peak)  # type: ignore[arg-type]
    place = {name: each.values for name, each in best["p"].coords.items() if result[name].dims}
    place = {**{dim: int(index) for dim, index in peak.items() if dim not in place}, **place}  # type: ignore[union-attr]
    where = ", ".join(f"{label}={value}" for label, value in place.items())
    return (
        f"{title}; {int((result[name] <= ALPHA).sum())} of {tested} outcomes significant at {ALPHA}, {how}\n"
        f"  strongest at {where}: {_values(best)}"
    )


def _values(result: xr.Dataset) -> str:
    names = [name for name in ("effect", "stat", "df_num", "df", "p", "p_adj") if name in result]
    return ", ".join(
        f"{result.attrs['test'] if name == 'stat' else name} = {float(np.asarray(result[name])):.4g}"
        for name in names
    )
