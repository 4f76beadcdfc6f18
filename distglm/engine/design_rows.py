"""The design as tasks see it: held whole when it is small, else built block by block and never gathered."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import List, Task

from distglm import settings
from distglm.engine.graph import Graph, one_blas_thread
from distglm.engine.plan import MAX_TASKS, even_edges, slices, split
from distglm.engine.source import Source, Window
from distglm.kernels.basis import Basis, Centring, Rows, merge_factors, triangular_factor

Columns = Mapping[str, np.ndarray]
Builder = Callable[[Columns, int], tuple[np.ndarray, np.ndarray]]
"""From some rows' columns and their number to X' and each row's scale, both 0 in rows that are not used."""

_PIECE_BYTES = 4 * 2**20  # of the design at a time, so that it stays in the cache


@dataclass(frozen=True)
class Table:
    """The variables that a design is made from."""

    columns: Mapping[str, Source]
    n_obs: int

    def windows(self, graph: Graph, rows: slice) -> Task:
        """A task argument that arrives as a Window for each column, by name."""
        windows = List(*(source.window(graph, (rows,)) for source in self.columns.values()))
        return Task(None, _by_name, tuple(self.columns), windows)

    def slab_rows(self, n_columns: int) -> int:
        """Enough rows to cover a stored chunk of each column, so that few are decoded twice."""
        stored = [shape[0] for source in self.columns.values() if (shape := source.chunk_shape)]
        return max([settings.block_bytes() // (16 * max(n_columns, 4)), *stored, 1])

    def scan(
        self, phase: str, function: Callable[[Columns, int], Any], merge: Callable[[list[Any]], Any]
    ) -> Any:
        """Reduce a function of the columns and their length over the rows."""
        slabs = slices(even_edges(self.n_obs, self.slab_rows(len(self.columns))))
        if len(slabs) == 1 and all(source.edges is None for source in self.columns.values()):
            return function({name: source.data for name, source in self.columns.items()}, self.n_obs)
        graph = Graph(phase)
        shared = graph.share("function", function)
        parts = [
            graph.work("scan", _scan, shared, merge, self.windows(graph, span(group)), tuple(group))
            for group in split(slabs, MAX_TASKS)
        ]
        return graph.run([graph.reduce("merge-scans", merge, parts)])[0]

    def head(self, n_rows: int) -> Columns:
        rows = slice(0, min(n_rows, self.n_obs))
        if all(source.edges is None for source in self.columns.values()):
            return {name: source.data[rows] for name, source in self.columns.items()}
        graph = Graph("reading the predictors")
        reads = [
            graph.work("read-predictor", Window.read, source.window(graph, (rows,)), (rows,))
            for source in self.columns.values()
        ]
        return dict(zip(self.columns, graph.run(reads), strict=True))

    def read(self) -> Columns:
        return self.head(self.n_obs)

    def column(self, name: str) -> np.ndarray:
        return Table({name: self.columns[name]}, self.n_obs).read()[name]

    def loaded(self) -> "Table":
        return Table({name: Source.of(values) for name, values in self.read().items()}, self.n_obs)


def fits_in_memory(n_obs: int, n_columns: int) -> bool:
    """Whether every task can hold this many whole columns, and a useful panel beside them."""
    return n_obs * 8 * max(n_columns, 128) <= 2 * settings.block_bytes()


def span(slabs: Sequence[slice]) -> slice:
    return slice(slabs[0].start, slabs[-1].stop)


def _by_name(names: tuple[str, ...], windows: list[Window]) -> dict[str, Window]:
    return dict(zip(names, windows, strict=True))


def _read(windows: Mapping[str, Window], rows: slice) -> Columns:
    return {name: window.read((rows,)) for name, window in windows.items()}


def _scan(function: Callable, merge: Callable, windows: Mapping[str, Window], slabs: Sequence[slice]) -> Any:
    return merge([function(_read(windows, slab), slab.stop - slab.start) for slab in slabs])


def in_pieces(columns: Columns, n_rows: int, step: int) -> Iterator[tuple[Columns, int]]:
    """Some rows at a time, as the arguments of a `Builder`."""
    for piece in slices(even_edges(n_rows, step)):
        yield {name: values[piece] for name, values in columns.items()}, piece.stop - piece.start


def _piece_rows(n_columns: int) -> int:
    return max(_PIECE_BYTES // (8 * max(n_columns, 8)), 4 * n_columns)


@dataclass(frozen=True)
class HeldDesign:
    basis: Basis
    rows: Rows
    max_rows = None
    row_bytes = 0

    @property
    def slabs(self) -> list[slice]:
        return [slice(0, self.rows.scale.size)]

    def window(self, graph: Graph, rows: slice) -> Any:
        """A task argument that arrives as an object with `pieces`."""
        return graph.share("design", self)

    def pieces(self, slab: slice) -> Iterator[tuple[slice, Rows]]:
        """Consecutive parts of a slab, each with its place in the slab."""
        size = slab.stop - slab.start
        yield slice(0, size), self.rows if size == self.rows.scale.size else self.rows[slab]


@dataclass(frozen=True)
class StreamedDesign:
    basis: Basis
    table: Table
    build: Builder

    @property
    def max_rows(self) -> int:
        return self.table.slab_rows(len(self.table.columns))

    @property
    def slabs(self) -> list[slice]:
        return slices(even_edges(self.table.n_obs, self.max_rows))

    @property
    def row_bytes(self) -> int:
        return 8 * self.basis.rank

    def window(self, graph: Graph, rows: slice) -> Any:
        shared = graph.share("basis", self.basis), graph.share("design", self.build)
        return Task(None, _DesignWindow, *shared, self.table.windows(graph, rows))


@dataclass(frozen=True)
class _DesignWindow:
    basis: Basis
    build: Builder
    windows: Mapping[str, Window]

    def pieces(self, slab: slice) -> Iterator[tuple[slice, Rows]]:
        start, step = 0, _piece_rows(self.basis.null.shape[1])
        for columns, n_rows in in_pieces(_read(self.windows, slab), slab.stop - slab.start, step):
            yield slice(start, start + n_rows), self.basis.rows(*self.build(columns, n_rows))
            start += n_rows


DesignRows = HeldDesign | StreamedDesign


def design_rows(table: Table, build: Builder, constant: np.ndarray, basis: Basis | None = None) -> DesignRows:
    """Find a basis, unless one is given. `constant` marks the design's columns that add up to 1."""
    with one_blas_thread():
        if not fits_in_memory(table.n_obs, constant.size):
            return StreamedDesign(basis or _streamed_basis(table, build, constant), table, build)
        x, scale = build(table.read(), table.n_obs)
        basis = basis or _basis_of(x.copy(), scale, constant, orthonormal=True)
        return HeldDesign(basis, basis.rows(x, scale))


def _basis_of(x: np.ndarray, scale: np.ndarray, constant: np.ndarray, orthonormal: bool) -> Basis:
    centring = Centring.of(x, scale, constant)
    return Basis.of(centring, triangular_factor(centring.apply(x, scale)), orthonormal)


def _streamed_basis(table: Table, build: Builder, constant: np.ndarray) -> Basis:
    """From the first rows if they have full rank, which saves a pass; else from a blocked QR of them all."""
    n_first = min(max(8192, 8 * constant.size), table.n_obs, table.slab_rows(constant.size))
    pilot = _basis_of(*build(table.head(n_first), n_first), constant, orthonormal=False)
    if pilot.rank == constant.size and pilot.noise < 1e-12:
        return pilot
    factor = factor_design(table, build, pilot.centring)
    return Basis.of(pilot.centring, factor, orthonormal=False)


def factor_design(table: Table, build: Builder, centring: Centring) -> np.ndarray:
    """The triangular factor of the centred design, by a blocked QR."""
    return table.scan("factoring the design", partial(_factor_rows, build, centring), merge_factors)


def _factor_rows(build: Builder, centring: Centring, columns: Columns, n_rows: int) -> np.ndarray:
    pieces = in_pieces(columns, n_rows, _piece_rows(centring.constant.size))
    return merge_factors([triangular_factor(centring.apply(*build(*piece))) for piece in pieces])
