"""Why an outcome has no result."""

from enum import IntEnum

import numpy as np


class Status(IntEnum):
    """The codes are stored, so they never change."""

    OK = 0
    MASKED = 1
    NO_DATA = 2
    INFINITE = 3
    NO_RESIDUAL_DF = 4
    CONSTANT = 5
    EXACT_FIT = 6
    NOT_ESTIMABLE = 7
    ZERO_SCALE = 8
    NOT_CONVERGED = 9


# NOT_ESTIMABLE on a fit says that missing rows cost the outcome some contrasts; the others can be tested.
TESTABLE = (Status.OK, Status.NOT_ESTIMABLE)


def testable(status: np.ndarray) -> np.ndarray:
    return (status == int(Status.OK)) | (status == int(Status.NOT_ESTIMABLE))
