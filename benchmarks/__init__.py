"""Measurements against the targets. docs/benchmarks.md has the commands and the results."""
