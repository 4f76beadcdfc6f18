"""First-level fMRI models, and group models of their effects."""
