"""Open image files of any supported format, and check that they share one space."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from distglm.engine.graph import Graph
from distglm.errors import DistGLMError
from distglm.formats.brain import brain_header
from distglm.formats.headers import Header, Layout
from distglm.formats.netcdf import netcdf_header
from distglm.storage.netcdf import is_netcdf

_HEADERS_PER_TASK = 250


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn any failure to read a file into a refusal that names it."""
    try:
        yield
    except (DistGLMError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise DistGLMError(f"{error.filename or path} is missing.") from error
    except Exception as error:  # each format's parser has its own exception types
        raise DistGLMError(f"{path} is unreadable: {error}") from error


@dataclass(frozen=True)
class Opener:
    """How to read headers. The fields are those of `netcdf_header` and `brain_header`.

    `expected` is the space of a store that the files must fit.
    """

    variable: str | None = None
    dim: str | None = None
    stacked: tuple[str, ...] | None = None
    n_vertices: int | None = None
    expected: Layout | None = None

    def header(self, path: Path) -> Header:
        with naming(path):
            path.stat()
            if is_netcdf(path):
                return netcdf_header(path, self.variable, self.dim, self.stacked)
            return brain_header(path, self.n_vertices)

    def headers(self, paths: Sequence[Path]) -> list[Header | str]:
        """Each file's header, or why it has none. Equal layouts are held once."""
        found: list[Header | str] = []
        last = None
        for path in paths:
            try:
                header = self.header(path)
            except DistGLMError as error:
                found.append(str(error))
                continue
            if self.expected and (why := header.layout.difference(self.expected)):
                found.append(f"{path} does not fit the store: it {why}.")
                continue
            if last is None or header.layout.difference(last) or header.layout.order != last.order:
                last = header.layout
            found.append(header if header.layout is last else replace(header, layout=last))
        return found


def read_headers(paths: Sequence[Path], opener: Opener) -> tuple[list[Header], list[str]]:
    """The readable files' headers, all given the commonest layout, and the problems found."""
    graph = Graph("checking files")
    starts = range(0, len(paths), _HEADERS_PER_TASK)
    tasks = [
        graph.work("read-headers", opener.headers, tuple(paths[i : i + _HEADERS_PER_TASK])) for i in starts
    ]
    found = [header for batch in graph.run(tasks) for header in batch] if tasks else []
    headers = [header for header in found if isinstance(header, Header)]
    problems = list(dict.fromkeys(header for header in found if isinstance(header, str)))
    if not headers:
        return [], problems
    common = _majority([header.layout for header in headers])
    differences = {layout: layout.difference(common) for layout in {header.layout for header in headers}}
    problems += [f"{header.path} {why}." for header in headers if (why := differences[header.layout])]
    return [
        header if header.layout is common else replace(header, layout=common) for header in headers
    ], problems


def _majority(layouts: list[Layout]) -> Layout:
    """Boyer and Moore's vote, so that the odd file is blamed even when it comes first."""
    candidate, lead = layouts[0], 0
    for layout in layouts:
        if lead == 0:
            candidate = layout
        lead += -1 if layout.difference(candidate) else 1
    return candidate if lead and layouts[0].difference(candidate) else layouts[0]


def single_frame(header: Header) -> np.ndarray:
    """A mask's or an atlas's values, in its layout's shape."""
    if header.n_frames != 1:
        raise DistGLMError(f"{header.path} holds {header.n_frames} maps; a mask or an atlas must hold one.")
    with naming(header.path):
        (values,) = header.frames()
    return values.reshape(header.layout.shape, order="F" if header.layout.order == "F" else "C")
