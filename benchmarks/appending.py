"""What an append costs to write and to read, and whether sharding slows a full fit. The data are simulated.

python -m benchmarks.appending [growth] [layout]
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from zarr.storage import LocalStore, WrapperStore

import distglm as dg
from benchmarks.harness import compare, judge, main, timed

FORMULA = "y ~ age + sex"


class Meter(WrapperStore):
    """Counts the bytes read, metadata too."""

    def __init__(self, store: Any, counts: Counter | None = None) -> None:
        super().__init__(store)
        self.counts = Counter() if counts is None else counts

    def with_read_only(self, read_only: bool = False) -> "Meter":
        return Meter(self._store.with_read_only(read_only), self.counts)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        self.counts[key] += 0 if found is None else len(found)
        return found


def add_subjects(folder: Path, start: int, stop: int, n_features: int) -> Path:
    rng = np.random.default_rng(start)
    values = rng.standard_normal((stop - start, n_features), np.float32)
    ids = np.array([f"sub-{number:06}" for number in range(start, stop)])
    xr.Dataset({"v": (("id", "feature"), values)}, {"id": ids}).to_netcdf(folder / "batch.nc")
    people = pd.DataFrame(
        {"id": ids, "age": rng.normal(size=ids.size), "sex": rng.choice(["F", "M"], ids.size)}
    )
    dg.ingest(people, folder / "a.zarr", images=folder / "batch.nc", append=start > 0)
    return folder / "a.zarr"


def outcome_files(store: Path) -> dict[tuple[Path, int], int]:
    found = {path: path.stat() for path in (store / "y/c").rglob("*") if path.is_file()}
    return {(path, status.st_ino): status.st_size for path, status in found.items()}


def growth() -> Iterator[bool]:
    for n_rows, n_features in ((200, 50_000), (4000, 5000), (50_000, 2000)):
        with tempfile.TemporaryDirectory() as temporary:
            path, name = add_subjects(Path(temporary), 0, n_rows, n_features), f"{n_rows} x {n_features}"
            store, read, written = Meter(LocalStore(path, read_only=True)), [], []
            fit = dg.fit(FORMULA, store)
            whole, first_rows = store.counts.total(), n_rows
            for _ in range(20):
                before, old = outcome_files(path), n_rows
                add_subjects(Path(temporary), old, n_rows := old + old // 100, n_features)
                after = outcome_files(path)
                store.counts.clear()
                fit = fit.update(store)
                read.append(store.counts.total() / (whole * old / first_rows))
                written.append(sum(after[key] for key in after.keys() - before.keys()) / sum(before.values()))
            what = f"20 appends of 1%: updates read {min(read):.2%} to {max(read):.2%} (target 2%); "
            yield judge(
                name, what + f"appends wrote {min(written):.1%} to {max(written):.1%}", max(read) <= 0.02
            )


def layout() -> Iterator[bool]:
    """Against the same values in unsharded chunks that hold all rows."""
    with tempfile.TemporaryDirectory() as temporary:
        path, tall = add_subjects(Path(temporary), 0, 4000, 50_000), Path(temporary, "tall.zarr")
        dg.save(dg.open(path).compute().chunk(id=-1, feature=521), tall)
        ours, theirs = (timed(lambda at=at: dg.fit(FORMULA, at).test("age"), 7) for at in (path, tall))
        xr.testing.assert_allclose(ours.result, theirs.result)
        yield compare("4000 x 50000", "tall chunks", ours.wall, theirs.wall, 0.9, "wall")


if __name__ == "__main__":
    main(growth, layout)
