"""What otel-train costs. docs/benchmarks.md has the commands and the results."""
