"""From NIfTI files to t maps, as whole processes, and the memory of ingest as the cohort grows.

    python -m benchmarks.files [--blm PYTHON] [--uncompressed]
    python -m benchmarks.files --memory

The images are simulated. BLM (`pyblm`) needs an environment of its own; `--blm` names its interpreter.
It runs once, and is compared with the median of three warm runs of the commands.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

SHAPE = (50, 50, 40)
AFFINE = np.diag([2.0, 2.0, 2.0, 1.0])
PREDICTORS = [f"x{number}" for number in range(1, 10)]

SCRIPT = """
import sys, distglm as dg
table, out, formula = sys.argv[1:]
dg.ingest(table, images="path", zeros="missing", out=f"{out}/cohort.zarr")
dg.export(dg.fit(formula, f"{out}/cohort.zarr").test("x1"), out)
"""

# BLM's local cluster would otherwise serve its dashboard on every interface.
BLM = """
import functools, sys, dask.distributed as dd
dd.LocalCluster = functools.partial(dd.LocalCluster, host="127.0.0.1", dashboard_address="127.0.0.1:0")
from blm.blm_cluster import _main
_main(sys.argv[1:])
"""


def simulate(folder: Path, n_files: int, suffix: str) -> Path:
    """Each image lacks a random tenth of its outermost voxels, which it marks with 0."""
    table = folder / f"{n_files}{suffix}.tsv"
    if table.exists():
        return table
    folder.mkdir(parents=True, exist_ok=True)
    edge = np.pad(np.zeros([side - 2 for side in SHAPE], bool), 1, constant_values=True)
    rows = []
    for number in range(n_files):
        rng = np.random.default_rng(number)
        covariates, path = rng.normal(size=len(PREDICTORS)), folder / f"sub-{number:05}{suffix}"
        if not path.exists():
            image = rng.standard_normal(SHAPE, np.float32) + np.float32(10 + 0.1 * covariates[0])
            image[edge] *= rng.random(edge.sum()) > 0.1
            nib.Nifti1Image(image, AFFINE).to_filename(path)
        rows.append([f"sub-{number:05}", path.name, *covariates])
    pd.DataFrame(rows, columns=["participant_id", "path", *PREDICTORS]).to_csv(table, sep="\t", index=False)
    return table


def run(*command: object) -> tuple[float, float]:
    """A process's seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def distglm(*arguments: object) -> tuple[float, float]:
    return run(sys.executable, "-m", "distglm", *arguments)


def ingest(table: Path, store: Path) -> tuple[float, float]:
    return distglm("ingest", table, "--images", "path", "--zeros", "missing", "--out", store)


def ours(table: Path, out: Path) -> tuple[dict[str, float], np.ndarray]:
    shutil.rmtree(out, ignore_errors=True)
    store, results, formula = out / "cohort.zarr", out / "results.zarr", f"y ~ {' + '.join(PREDICTORS)}"
    seconds = {
        "ingest": ingest(table, store)[0],
        "fit": distglm("fit", store, formula, "--test", "x1", "--out", results)[0],
        "export": distglm("export", results, "--out", out)[0],
    }
    return seconds, nib.load(out / "contrast-x1_stat-t_statmap.nii.gz").get_fdata()


def as_script(table: Path, out: Path) -> tuple[float, np.ndarray]:
    """The same work in one process, as BLM does it."""
    shutil.rmtree(out, ignore_errors=True)
    seconds, _ = run(sys.executable, "-c", SCRIPT, table, out, f"y ~ {' + '.join(PREDICTORS)}")
    return seconds, nib.load(out / "contrast-x1_stat-t_statmap.nii.gz").get_fdata()


def blm(python: str, table: Path, out: Path) -> tuple[float, np.ndarray]:
    out.mkdir()
    frame = pd.read_csv(table, sep="\t")
    (out / "Y.txt").write_text("".join(f"{table.parent / name}\n" for name in frame["path"]))
    np.savetxt(out / "X.csv", np.column_stack([np.ones(len(frame)), frame[PREDICTORS]]), delimiter=",")
    nib.Nifti1Image(np.ones(SHAPE, np.float32), AFFINE).to_filename(out / "mask.nii")
    inputs = {
        "Y_files": str(out / "Y.txt"),
        "X": str(out / "X.csv"),
        "analysis_mask": str(out / "mask.nii"),
        "outdir": str(out / "maps"),
        "contrasts": [{"c1": {"name": "x1", "vector": [0, 1] + [0] * 8}}],
        "Missingness": {"MinPercent": 0.5},
        "MAXMEM": "2**32",
        "OutputCovB": False,
        "clusterType": "local",
        "numNodes": os.cpu_count(),
    }
    (out / "inputs.yml").write_text(json.dumps(inputs))
    seconds, _ = run(python, "-c", BLM, out / "inputs.yml")
    return seconds, nib.load(out / "maps" / "blm_vox_conT.nii").get_fdata().reshape(SHAPE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--blm", metavar="PYTHON", help="an interpreter that has pyblm")
    parser.add_argument("--uncompressed", action="store_true", help=".nii instead of .nii.gz")
    parser.add_argument(
        "--memory", action="store_true", help="ingest 1,000 and 10,000 files (needs 12 GB of disk)"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the images here, for later runs")
    args = parser.parse_args()
    suffix = ".nii" if args.uncompressed else ".nii.gz"
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folder = (args.keep or scratch / "images").absolute()
        if args.memory:
            for n_files in (1000, 10000):
                seconds, megabytes = ingest(simulate(folder, n_files, suffix), scratch / f"{n_files}.zarr")
                print(f"ingest of {n_files:,} files: {seconds:.1f} s, peak {megabytes:.0f} MB")
            return
        table = simulate(folder, 1000, suffix)
        compileall.compile_dir(Path(__file__).parents[1] / "distglm", quiet=1)  # as installing it would
        totals = []
        for label in ("first run", "warm", "warm", "warm"):
            steps, t = ours(table, scratch / "distglm")
            totals.append(sum(steps.values()))
            parts = ", ".join(f"{step} {seconds:.2f}" for step, seconds in steps.items())
            print(f"distglm, {label}: {totals[-1]:.2f} s ({parts})", flush=True)
        script, same_t = as_script(table, scratch / "script")
        np.testing.assert_array_equal(same_t, t)
        print(f"distglm, as one script: {script:.2f} s", flush=True)
        if args.blm:
            seconds, peer_t = blm(args.blm, table, scratch / "blm")
            np.testing.assert_allclose(t, peer_t, atol=1e-4, equal_nan=False)
            commands = seconds / np.median(totals[1:])
            print(
                f"BLM: {seconds:.1f} s, {commands:.1f}x the commands and {seconds / script:.1f}x the script"
            )


if __name__ == "__main__":
    main()
