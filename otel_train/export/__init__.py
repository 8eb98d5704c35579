"""Takes snapshots to OpenTelemetry instruments and beyond. Nothing here imports torch."""
