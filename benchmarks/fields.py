"""Random fields: the family-wise error on simulated null studies, and the time that spatial steps take.

    python -m benchmarks.fields                    # everything
    python -m benchmarks.fields speed
    python -m benchmarks.fields errors missing --first 0 --count 250 --tally tally.json

Study k depends on k alone, so pieces can run apart; `--tally` adds them up in a file.
"""

import argparse
import json
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import xarray as xr
from scipy import stats

import distglm as dg
from benchmarks.harness import judge, seconds, timed
from distglm.geometry import Surface, with_geometry
from distglm.model import inference

RATES = ("p_adj", "p_cluster", "p_peak_fdr", "p_cluster_fdr")
SCENARIOS = {
    "nuisance": {},
    "missing": {"missing": 0.05},
    "ragged": {"ragged": True},
    "families": {"families": "cluster"},
    "families-absorbed": {"families": "absorb", "missing": 0.02, "n": 60},
    "F": {"h": "x, w"},
    "small": {"n": 12},
    "rough": {"fwhm": 1.7},
    "plane": {"shape": (96, 96), "fwhm": 8.0, "n": 100},
    "mesh": {"shape": (64, 64), "mesh": True},
    "mesh-missing": {"shape": (64, 64), "mesh": True, "missing": 0.05},
    "robust": {"shape": (64, 64), "robust": "bisquare"},
}


@cache
def _root(size: int, fwhm: float) -> np.ndarray:
    variances, vectors = np.linalg.eigh(0.25 ** (np.subtract.outer(*[np.arange(size)] * 2) / fwhm) ** 2)
    return ((vectors * np.sqrt(variances.clip(0))) @ vectors.T).astype(np.float32)


def smooth_noise(rng: np.random.Generator, n: int, shape: tuple[int, ...], fwhm: float | tuple) -> np.ndarray:
    """Stationary fields of unit variance, with a Gaussian autocorrelation and no wrapping round."""
    values = rng.standard_normal((n, *shape), np.float32)
    for size, width in zip(shape, np.broadcast_to(fwhm, len(shape)), strict=True):
        values = np.tensordot(values, _root(size, width), (1, 0))
    return values


def as_mesh(data: xr.Dataset) -> xr.Dataset:
    """A plane of outcomes as a flat mesh of unit squares, each cut in two."""
    n, rows, columns = data["y"].shape
    cells = np.arange(rows * columns).reshape(rows, columns)
    a, b, c, d = cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]
    points = np.indices((rows, columns, 1), float).reshape(3, -1).T
    mesh = Surface(
        shape=(cells.size,),
        index=cells.ravel(),
        points=points,
        faces=np.stack([a, b, c, b, d, c], -1).reshape(-1, 3),
    )
    return with_geometry(data.assign(y=(("subject", "vertex"), data["y"].values.reshape(n, -1))), mesh)


def null_study(
    seed: int,
    n: int = 40,
    shape: tuple[int, ...] = (24, 24, 24),
    fwhm: float = 5.0,
    missing: float = 0.0,
    ragged: bool = False,
    families: str | None = None,
    mesh: bool = False,
    robust: str | None = None,
    h: str = "x",
) -> xr.Dataset:
    """The result for x, which has no effect but correlates with a nuisance variable that has."""
    rng = np.random.default_rng(seed)
    nuisance, x, w = (np.random.default_rng(0) if robust else rng).standard_normal((3, n))
    y, family = smooth_noise(rng, n, shape, fwhm), np.arange(n) // 2
    if families:
        y += smooth_noise(rng, n // 2, shape, fwhm)[family]
        x = (x + 2 * rng.standard_normal(n // 2)[family]) / 2
    if robust:
        y[:2] *= 5
    y += np.multiply.outer(nuisance, 1 + smooth_noise(rng, 1, shape, fwhm)[0])
    if missing:
        y[rng.random(y.shape) < missing] = np.nan
    if ragged:
        for image, depth in zip(y, rng.integers(0, 9, n), strict=True):
            image[:depth] = np.nan
    predictors = {"nuisance": nuisance, "x": x + nuisance, "w": w, "family": family}
    data = xr.Dataset(
        {"y": (("subject", *"ijk"[: len(shape)]), y), **{k: ("subject", v) for k, v in predictors.items()}}
    )
    options = {families: "family"} if families else {"robust": robust}
    return dg.fit("y ~ x + w + nuisance", as_mesh(data) if mesh else data, **options).rft(h)


def rejections(scenario: str, seeds: range) -> dict[str, list[bool]]:
    curves, calibrate = {}, inference.calibrate

    def once(*args):
        """Robust studies share one design, and so the calibration that takes most of their time."""
        if not curves:
            curves.update(calibrate(*args))
        return curves

    with warnings.catch_warnings(), mock.patch.object(inference, "calibrate", once):
        warnings.simplefilter("ignore", dg.DistGLMWarning)
        results = (null_study(seed, **SCENARIOS[scenario]) for seed in seeds)
        return {
            str(seed): [bool((each[name] <= 0.05).any()) for name in RATES]
            for seed, each in zip(seeds, results, strict=True)
        }


def errors(
    scenarios: tuple[str, ...] = tuple(SCENARIOS), seeds: range = range(1000), tally: Path | None = None
) -> Iterator[bool]:
    for scenario in scenarios:
        studies = rejections(scenario, seeds)
        if tally:
            record = json.loads(tally.read_text()) if tally.exists() else {}
            studies = record[scenario] = record.get(scenario, {}) | studies
            tally.write_text(json.dumps(record))
        rates = np.mean(list(studies.values()), axis=0)
        limit = stats.binom.interval(0.999, len(studies), 0.05)[1] / len(studies)
        found = ", ".join(f"{name} {rate:.1%}" for name, rate in zip(RATES, rates, strict=True))
        yield judge(
            f"rft {scenario}",
            f"{len(studies)} null studies: {found} (at most {limit:.1%})",
            rates.max() <= limit,
        )


def speed() -> Iterator[bool]:
    """No targets of their own: these are the parts of a permutation's and a random field's time."""
    from distglm.geometry import Volume
    from distglm.kernels.clusters import cluster_maxima
    from distglm.kernels.tfce import tfce_maximum
    from distglm.model.fields.adjacency import neighbours_of

    rng, shape = np.random.default_rng(0), (70, 90, 72)
    axes = np.meshgrid(*((np.arange(size) + 0.5) * 2 / size - 1 for size in shape), indexing="ij")
    index = np.flatnonzero(sum(axis**2 for axis in axes) < 1)
    y = smooth_noise(rng, 100, shape, 4.0).reshape(100, -1).take(index, axis=1)
    data = xr.Dataset({"y": (("subject", "voxel"), y), "x": ("subject", rng.standard_normal(100))})
    data = with_geometry(data, Volume(shape=shape, index=index, affine=np.eye(4)))
    graph = neighbours_of(data, ["voxel"], index.shape, np.arange(index.size))
    white, fit = rng.standard_normal(index.size, np.float32), dg.fit("y ~ x", data)
    result = fit.rft("x")
    steps = {
        "TFCE maximum, smooth": lambda: tfce_maximum(y[0], graph, 0.5, 2, True),
        "TFCE maximum, white": lambda: tfce_maximum(white, graph, 0.5, 2, True),
        "largest cluster": lambda: cluster_maxima(y[0], graph, 3.1, True),
        "fit": lambda: dg.fit("y ~ x", data),
        "fit and smoothness": lambda: dg.fit("y ~ x", data).smoothness(),
        "rft after smoothness": lambda: fit.rft("x"),
        "table of clusters": lambda: dg.clusters(result),
    }
    for name, step in steps.items():
        print(f"{name:<22} {index.size} voxels: {seconds(timed(step).wall)}")
    yield from ()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", nargs="?", choices=["speed", "errors"])
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--tally", type=Path)
    args = parser.parse_args()
    met = list(speed()) if args.what != "errors" else []
    if args.what != "speed":
        met += errors(
            tuple(args.scenarios or SCENARIOS), range(args.first, args.first + args.count), args.tally
        )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
