"""Folds records into a snapshot. Nothing here imports torch or OpenTelemetry."""
