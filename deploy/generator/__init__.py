"""Makes the Prometheus rules from the metric catalogue. Run scripts/generate.py."""
