"""False-positive rates and power on simulated data: python -m benchmarks.calibration."""
