"""What each cell of the whole grid has held so far, for each variable.

Cells without any value are not stored. This record lets an append that covers them give the earlier rows
what one ingest of everybody would.
"""

import numpy as np

from distglm.errors import DistGLMError

OUTSIDE, ZERO, MISSING, VALUE = 0, 1, 2, 4  # bits, so that the records of two cohorts merge by "or"


def of_scan(n_zeros: np.ndarray, has_values: np.ndarray, n_frames: int) -> np.ndarray:
    """MISSING is exact only where there is no VALUE, which is where it matters."""
    return (ZERO * (n_zeros > 0) | MISSING * (n_zeros < n_frames) | VALUE * has_values).astype(np.uint8)


def refuse_varying_zeros(merged: np.ndarray) -> None:
    if count := np.count_nonzero(merged & (ZERO | VALUE) == ZERO | VALUE):
        raise DistGLMError(
            f"With the new images, {count} locations inside the mask are zero in some images but not in all. "
            "If 0 marks 'outside this subject's brain', pass --zeros missing; if it is a measurement, pass "
            "--zeros data."
        )


def earlier_values(before: np.ndarray, zeros_missing: bool, name: str, path: object) -> np.ndarray:
    """What all earlier rows held in cells that were not stored."""
    known = (before & VALUE == 0) if zeros_missing else np.isin(before, (ZERO, MISSING))
    if not known.all():
        raise DistGLMError(
            f"The new images have values at {before.size} locations that {path} does not store, and at "
            f"{np.count_nonzero(~known)} of them it can't tell what {name!r} was in each earlier image. Ingest "
            "all the subjects again, with --overwrite instead of --append."
        )
    return np.where(before == ZERO, 0, np.nan)
