"""Some consecutive rows of a Source. A stored array is still read directly, and only where it holds them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distglm.engine.design_rows import Table
from distglm.engine.source import Box, LayeredSource, Source


@dataclass(frozen=True)
class _Range:
    """The positions `rows` along one axis of something that can be sliced."""

    array: Any
    axis: int
    rows: slice

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        size = self.rows.stop - self.rows.start
        return tuple(size if axis == self.axis else each for axis, each in enumerate(self.array.shape))

    def __getitem__(self, box: Box) -> Any:
        own = box[self.axis]
        moved = slice(own.start + self.rows.start, own.stop + self.rows.start)
        return self.array[(*box[: self.axis], moved, *box[self.axis + 1 :])]


def source_rows(source: Source, rows: slice) -> Source:
    if rows.stop - rows.start == source.shape[0]:
        return source
    if isinstance(source, LayeredSource):
        return LayeredSource.stack([source_rows(layer, rows) for layer in source.layers])
    axis = source.axes[0]
    if source.edges is None or not source.streams:
        data = source.data[(*(slice(None),) * axis, rows)]
    else:
        data = _Range(source.data, axis, rows)
    if source.edges is None:
        return replace(source, data=data)
    inner = [edge - rows.start for edge in source.edges[0] if rows.start < edge < rows.stop]
    return replace(source, data=data, edges=((0, *inner, rows.stop - rows.start), *source.edges[1:]))


def table_rows(table: Table, rows: slice) -> Table:
    return Table(
        {name: source_rows(each, rows) for name, each in table.columns.items()}, rows.stop - rows.start
    )
