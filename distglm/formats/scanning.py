"""The one pass over the images: save them as pieces, and count their zeros."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distglm.engine.graph import Graph, worker_threads
from distglm.errors import DistGLMError
from distglm.formats.headers import Header
from distglm.formats.images import naming
from distglm.formats.participants import refuse
from distglm.formats.transposing import Piece, batch_bytes

# A file, and each frame's row in the store (-1 to leave it out).
Placed = tuple[Header, np.ndarray]

_MOST_ROWS_IN_PIECE = 1024


@dataclass
class Scan:
    """The pieces of some frames, with each column's count of zeros and whether it has any other value."""

    pieces: list[Piece]
    n_zeros: np.ndarray
    has_values: np.ndarray
    problems: list[str]

    @property
    def n_frames(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def add(self, values: np.ndarray, rows: Sequence[int], folder: Path) -> None:
        n_zeros = np.zeros(values.shape[1], np.uint16)
        for frame in values:
            n_zeros += frame == 0
        highest, lowest = np.fmax.reduce(values), np.fmin.reduce(values)
        all_nan, all_zero = np.isnan(highest), n_zeros == len(values)
        self.n_zeros += n_zeros
        self.has_values |= (highest > 0) | (lowest < 0)
        omit, background = (all_nan, np.nan) if all_nan.sum() > all_zero.sum() else (all_zero, 0)
        self.pieces.append(Piece.write(folder, values, np.array(rows), omit=omit, background=background))


def merge(scans: Sequence[Scan]) -> Scan:
    return Scan(
        [piece for scan in scans for piece in scan.pieces],
        sum((scan.n_zeros for scan in scans[1:]), scans[0].n_zeros),
        np.logical_or.reduce([scan.has_values for scan in scans]),
        [problem for scan in scans for problem in scan.problems],
    )


def scan_images(
    files: Sequence[Placed], positions: np.ndarray, dtype: np.dtype, folder: Path, forbid_zeros: bool = False
) -> Scan:
    """Read the cells at `positions` of every frame. With `forbid_zeros`, refuse zeros that vary."""
    height = min(max(batch_bytes() // (positions.size * dtype.itemsize), 1), _MOST_ROWS_IN_PIECE)
    threads, total = worker_threads(), sum(int((rows >= 0).sum()) for _, rows in files)
    jobs = list(_batches(files, min(height, -(-total // threads))))
    # A large cohort is asked about its zeros after the first files, not after them all.
    trial = threads if forbid_zeros and len(jobs) > 16 * threads else 0
    scans: list[Scan] = []
    for wave in filter(None, (jobs[:trial], jobs[trial:])):
        graph = Graph("reading images")
        shared = graph.share("mask", positions)
        tasks = [graph.work("read-images", _scan, job, shared, dtype, height, folder) for job in wave]
        scans = [merge(scans + graph.run([graph.reduce("count-zeros", merge, tasks)]))]
        refuse(scans[0].problems)
        if forbid_zeros:
            _refuse_varying_zeros(scans[0], total)
    return scans[0]


def _batches(files: Sequence[Placed], height: int) -> Iterator[tuple[Placed, ...]]:
    batch: list[Placed] = []
    count = 0
    for header, rows in files:
        batch.append((header, rows))
        count += len(rows)
        if count >= height:
            yield tuple(batch)
            batch, count = [], 0
    if batch:
        yield tuple(batch)


def _scan(files: Sequence[Placed], positions: np.ndarray, dtype: np.dtype, height: int, folder: Path) -> Scan:
    scan = Scan([], np.zeros(positions.size, np.int32), np.zeros(positions.size, bool), [])
    values = np.empty((height, positions.size), dtype)
    held: list[int] = []
    for header, rows in files:
        for row, frame in _frames(header, rows, scan.problems):
            if frame.dtype == dtype:
                frame.take(positions, out=values[len(held)], mode="clip")  # unbuffered, unlike "raise"
            else:
                values[len(held)] = frame.take(positions)
            held.append(row)
            if len(held) == height:
                scan.add(values, held, folder)
                held = []
    if held:
        scan.add(values[: len(held)], held, folder)
    return scan


def _frames(header: Header, rows: np.ndarray, problems: list[str]) -> Iterator[tuple[int, np.ndarray]]:
    try:
        with naming(header.path):
            for row, frame in zip(rows, header.frames(), strict=True):
                if frame.size != header.layout.size:
                    raise ValueError("it changed while it was being read")
                if row >= 0:
                    yield row, frame
    except DistGLMError as error:
        problems.append(str(error))


def _refuse_varying_zeros(scan: Scan, total: int) -> None:
    counts = scan.n_zeros[scan.has_values]
    if counts.any():
        images = f"the {total}" if scan.n_frames == total else f"the first {scan.n_frames} of {total}"
        raise DistGLMError(
            f"In {images} images, {np.count_nonzero(counts)} of the {counts.size} locations inside the "
            f"mask are zero in some images but not in all ({counts.sum()} zeros). If 0 marks 'outside this "
            "subject's brain', pass --zeros missing; if it is a measurement, pass --zeros data."
        )
