# An OpenTelemetry Collector (contrib) that takes the ranks' pushes and writes them to Prometheus,
# which must run with --web.enable-remote-write-receiver.
receivers:
  otlp:
    protocols:
      # Beyond one machine, set COLLECTOR_HOST, and add `tls:` to each.
      grpc: {endpoint: "${env:COLLECTOR_HOST:-127.0.0.1}:4317"}
      http: {endpoint: "${env:COLLECTOR_HOST:-127.0.0.1}:4318"}
processors:
  memory_limiter: {check_interval: 1s, limit_percentage: 80}
  batch: {send_batch_max_size: 10000}
exporters:
  prometheusremotewrite:
    # The boards need the unit and _total suffixes, which this exporter adds by default.
    endpoint: "${env:PROMETHEUS_URL:-http://127.0.0.1:9090}/api/v1/write"
service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [prometheusremotewrite]
