"""Cross-validation, near-duplicate grouping and calibration."""
