"""Makes the Grafana boards from the metric catalogue. Run scripts/generate.py."""
