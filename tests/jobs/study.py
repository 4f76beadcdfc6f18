"""A folder with simulated data and a job."""

import os
from pathlib import Path

import xarray as xr

import distglm as dg
from distglm.formats.exporting import tests_in as results_in
from tests.support import cohort

AGE = '[[tests]]\nhypothesis = "age"\ncorrect = "fdr"\n'
SHUFFLES = '[[tests]]\nanalysis = "permute"\nhypothesis = "sex"\nn = 200\nseed = 7\n'


class Study:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.store, self.out, self.file = (
            self.folder / n for n in ("cohort.zarr", "results.zarr", "job.toml")
        )
        self.data = cohort(shape=(5, 4))
        dg.save(self.data, self.store)

    def job(
        self, tests=AGE, *, formula="y ~ age + sex + site", model="", data="", output="", rest="", **paths
    ):
        source, out = paths.get("source", "cohort.zarr"), paths.get("out", "results.zarr")
        model = f'[model]\nformula = "{formula}"\n{model}' if formula else model
        self.file.write_text(
            f'{rest}\n[data]\npath = "{source}"\n{data}\n{model}\n{tests}\n'
            f'[output]\npath = "{out}"\n{output}\n'
            + ("" if "[settings]" in rest else '[settings]\nscratch = "scratch"\n')
        )
        return self.file

    def run(self, *args, force=False, **options):
        return dg.run(self.job(*args, **options), force=force)

    @property
    def results(self):
        return [result.compute() for result in results_in(self.out)]

    @property
    def record(self):
        return dg.load(self.out, group="job").attrs

    def files(self):
        """Every file, with what changes when it is written."""
        paths = (Path(at, name) for at, _, names in os.walk(self.folder) for name in names)
        return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in paths if path != self.file}

    def litter(self):
        hidden = [path.name for path in self.folder.glob(".*") if not path.name.endswith("distglm-job.json")]
        return hidden + [path.name for path in self.folder.glob("scratch/*")]


def assert_equal(found, expected):
    """Bit for bit."""
    xr.testing.assert_equal(found.compute(), expected.compute())
