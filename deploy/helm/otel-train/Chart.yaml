apiVersion: v2
name: otel-train
description: Scraping, rules, alerts and Grafana boards for PyTorch runs that use otel-train
type: application
version: 0.3.0
appVersion: "0.3.0"
keywords: [pytorch, prometheus, grafana, opentelemetry]
