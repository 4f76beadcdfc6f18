"""The [output] table: where a job writes, and that none of it can harm what the job reads."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distglm import findings
from distglm.errors import DistGLMError
from distglm.jobs.inputs import Input
from distglm.jobs.options import (
    Options,
    check_keys,
    location_in,
    parameters,
    read_options,
    storage_options_in,
)
from distglm.storage.addresses import is_url, is_within, public_address

_SUFFIXES = {"report": (".html", ".htm"), "clusters": (".csv",), "maps": ()}
_SUPPLIED = ("results", "result", "out", "fit", "data", "overwrite")


@dataclass(frozen=True)
class Product:
    """A report, a table of clusters or a folder of maps, with the options of the function that makes it."""

    kind: str
    location: str
    options: Options


@dataclass(frozen=True)
class Output:
    path: str
    products: tuple[Product, ...]
    checkpoints: str | None
    storage_options: dict | None
    overwrite: bool

    @property
    def inputs(self) -> list[Input]:
        """Atlases and the like."""
        return [file for product in self.products for file in product.options.files]

    def options_for(self, location: str | Path) -> dict | None:
        return self.storage_options if is_url(location) else None

    def refuse_overlaps(self, read: Iterable[tuple[str, str]], made: str | None, scratch: str | None) -> None:
        """`read` has the inputs with their keys; `made` is the store of a step under [data]."""
        written = [
            ("output.path", self.path),
            *((each.options.where, each.location) for each in self.products),
        ]
        written += [("the `out` under [data]", made)] if made else []
        # A job writes only folders of its own in these, so they may hold anything.
        shared = [
            (key, at) for key, at in (("output.checkpoints", self.checkpoints), ("scratch", scratch)) if at
        ]
        for other, place in dict.fromkeys(read):
            harmful = [key for key, at in written if is_within(place, at) or is_within(at, place)]
            if harmful := harmful + [key for key, at in shared if is_within(at, place)]:
                raise DistGLMError(
                    f"{harmful[0]}: It would overwrite or alter {other}, {public_address(place)}. Choose another place."
                )
        for (key, inner), (other, outer) in [
            *itertools.permutations(written, 2),
            *itertools.product(shared, written),
        ]:
            if is_within(inner, outer):
                raise DistGLMError(
                    f"{key}: It lies in {other}, which is replaced whole. Choose another place."
                )


def read_output(table: Any, folder: Path) -> Output:
    check_keys(table, "output", ["path", *_SUFFIXES, "checkpoints", "storage_options", "overwrite"])
    if (path := location_in(table, "output", "path", folder)) is None:
        raise DistGLMError("output.path is missing.")
    if not isinstance(overwrite := table.get("overwrite", False), bool):
        raise DistGLMError(f"output.overwrite must be true or false; got {overwrite!r}.")
    products = tuple(_product(kind, table, folder) for kind in _SUFFIXES if kind in table)
    checkpoints = location_in(table, "output", "checkpoints", folder)
    return Output(path, products, checkpoints, storage_options_in(table, "output"), overwrite)


def maker_of(kind: str) -> Callable:
    if kind == "report":
        from distglm.reporting.page import report  # only now, since Matplotlib is slow to import

        return report
    return findings.clusters if kind == "clusters" else findings.export


def _product(kind: str, output: dict[str, Any], folder: Path) -> Product:
    """From a path, or a table with `path` and options."""
    where, table = f"output.{kind}", output[kind]
    if isinstance(table, dict):
        options = read_options(table, where, parameters(maker_of(kind), skip=_SUPPLIED), folder, ["path"])
        location = location_in(table, where, "path", folder)
    else:
        options, location = Options(where), location_in(output, "output", kind, folder)
    if location is None:
        raise DistGLMError(f"{where}.path is missing.")
    if _SUFFIXES[kind] and not public_address(location).lower().endswith(_SUFFIXES[kind]):
        raise DistGLMError(f"{where}: It is one file, whose name ends in {_SUFFIXES[kind][0]}.")
    return Product(kind, location, options)
