# An OpenTelemetry Collector (contrib, 0.154 or later) that takes the ranks' metrics, traces and
# logs. The metrics go to Prometheus, which must run with --web.enable-remote-write-receiver.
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
  prometheus_remote_write:
    # The boards need the unit and _total suffixes, which this exporter adds by default.
    endpoint: "${env:PROMETHEUS_URL:-http://127.0.0.1:9090}/api/v1/write"
  # Prints a line for each span and record. To keep them, put an `otlp_http` exporter in its place.
  debug: {verbosity: normal}
service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [prometheus_remote_write]
    # The receiver refuses a signal that has no pipeline.
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug]
    logs:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug]
