"""First-level fMRI: from BOLD images and BIDS events to fits, and to a store for the group model."""

from distglm.fmri.analysis import first_level

__all__ = ["first_level"]
