"""A job's report, maps and table of clusters: making them, and knowing whose and how fresh they are.

Each has a hidden receipt with the job that owns it, the results that it shows and its files' hashes.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xarray as xr

from distglm.arguments import one_table
from distglm.errors import DistGLMError, listing
from distglm.formats.exporting import write_table
from distglm.jobs.analyses import PER_OBSERVATION, Test
from distglm.jobs.inputs import digest
from distglm.jobs.outputs import Output, Product, maker_of
from distglm.jobs.ownership import Owner
from distglm.jobs.workspace import beside
from distglm.model.fitted import Fit
from distglm.model.persistence import save_analysis
from distglm.storage import files
from distglm.storage.folders import flush, in_parallel
from distglm.storage.publication_local import LocalSite

log = logging.getLogger(__name__)

_RECEIPT = ".distglm-job.json"


class Delivery:
    """One product at its place. A single file is taken as a folder of one."""

    def __init__(self, product: Product, output: Output, owner: Owner) -> None:
        self.product, self._owner, self._overwrite = product, owner, output.overwrite
        self._is_folder, self._options = product.kind == "maps", output.options_for(product.location)
        self._at, self._name = (product.location, "") if self._is_folder else beside(product.location)
        self._folder = files.folder_at(self._at, self._options)
        self._receipt = _RECEIPT if self._is_folder else f".{self._name}{_RECEIPT}"
        self._site = LocalSite(Path(self._at)) if self._is_folder and not files.is_url(self._at) else None

    def __str__(self) -> str:
        return files.public_address(self.product.location)

    def check(self) -> None:
        """Refuse a place that can't be written, or holds what is not this job's."""
        with self.product.options.blamed():
            if not files.is_url(path := self.product.location):
                LocalSite(Path(path)).require_writable()
                if os.path.lexists(path) and os.path.isdir(path) != self._is_folder:
                    raise DistGLMError(f"{self} is {'not ' * self._is_folder}a folder.")
            taken = self._folder.names() if self._is_folder else self._folder.stat(self._name)
            if taken and not (self._overwrite or self._owner.owns(self._read_receipt())):
                raise DistGLMError(
                    f"{self} already exists, and this job did not write it. To replace it, set output.overwrite = true."
                )

    def shows(self, results: str) -> bool:
        """Whether it is whole, and was made from these results with these options."""
        receipt = self._read_receipt()
        return receipt.get("key") == self._key(results) and all(
            in_parallel(lambda item: _hash(self._folder.get(item[0])) == item[1], receipt["files"].items())
        )

    def make(self, folder: Path, fit: Fit | None, tests: Sequence[tuple[Test, xr.Dataset]]) -> Path:
        """Write it into a new folder of that name."""
        kind, options = self.product.kind, self.product.options.values
        shown = [(test, result) for test, result in tests if test.analysis not in PER_OBSERVATION]
        results, make = [result for _, result in shown], maker_of(kind)
        folder.mkdir()
        with self.product.options.blamed():
            if kind == "report":
                make(results, folder / self._name, fit=fit if _all_of(fit, results) else None, **options)
            elif kind == "clusters":
                tables = [(test.name, make(result, **options)) for test, result in shown if test.has_p]
                write_table(one_table(tables), folder / self._name)
            else:
                save_analysis(None, results, store := folder.with_suffix(".zarr"))
                make(store, folder, **options)
        if self._is_folder and not self._overwrite:
            clashes = {*os.listdir(folder)} & {*self._folder.names()} - {
                *self._read_receipt().get("files", ())
            }
            if clashes:
                raise DistGLMError(
                    f"output.maps: {self} has {listing(sorted(clashes), 3)}, which this job did not write."
                )
        return folder

    def put(self, made: Path, results: str) -> None:
        hashes = {path.name: _hash(path.read_bytes()) for path in sorted(made.iterdir())}
        receipt: dict[str, Any] = {**self._owner.recorded, "key": self._key(results), "files": hashes}
        earlier = self._read_receipt()
        stale = [name for name in earlier.get("files", ()) if name not in hashes and name == Path(name).name]
        with files.refusing("write", self.product.location):
            receipt["replaces"] = self._keep_edits(earlier)
            if self._site is not None:
                (made / _RECEIPT).write_text(json.dumps(receipt, indent=1))
                return self._exchange(self._site, made, {*hashes, *stale, _RECEIPT})
            # The receipt comes first, so that what a kill leaves is known to be ours, and to be unfinished.
            pending = receipt | {"files": dict.fromkeys(stale, "removed") | hashes}
            self._folder.put(self._receipt, json.dumps(pending, indent=1).encode())
            in_parallel(lambda name: self._folder.put(name, (made / name).read_bytes()), hashes)
            if stale:
                in_parallel(self._folder.delete, stale)
                self._folder.put(self._receipt, json.dumps(receipt, indent=1).encode())

    def _keep_edits(self, receipt: dict[str, Any]) -> list[str]:
        """Copy aside what has been edited since the job wrote it. Returns the hashes of what is to be replaced."""
        known, found = {*receipt.get("files", {}).values(), *receipt.get("replaces", ())}, []
        for name in receipt.get("files", ()):
            if (content := self._folder.get(name)) and (own := _hash(content)):
                found.append(own)
                if own not in known and not self._overwrite:
                    self._folder.put(aside := f"{name}.edited-{own[:8]}", content)
                    log.warning("%s was edited. That version is kept as %s", name, aside)
        return found

    def tidy(self) -> None:
        if self._site is not None:
            self._site.tidy()

    @staticmethod
    def _exchange(site: LocalSite, made: Path, ours: set[str]) -> None:
        """Replace the folder in one step. Files that others put there stay."""
        with site.writer() as writer:
            staging = site.stage(writer, amending=False)[0]
            writer.take_turn()
            if site.path.is_dir():
                others = lambda at, names: ours & set(names) if at == str(site.path) else ()  # noqa: E731
                shutil.copytree(site.path, staging, symlinks=True, ignore=others)
            staging.mkdir(exist_ok=True)
            written = [shutil.copyfile(path, staging / path.name) for path in made.iterdir()]
            in_parallel(flush, [*written, staging])
            site.commit(writer, amending=False)

    def _key(self, results: str) -> str:
        return digest(results, self.product.options.identity)

    def _read_receipt(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._folder.get(self._receipt) or "{}"))
        return {}


def _all_of(fit: Fit | None, results: Sequence[xr.Dataset]) -> bool:
    """A report describes its fit as the method of every result, so it gets none if some have another."""
    own = {"formula": fit.formula, "estimator": fit.specification.estimator} if fit else {}
    return all(result.attrs.get(name, value) == value for result in results for name, value in own.items())


def _hash(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()
