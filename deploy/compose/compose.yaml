# Prometheus and Grafana for a workstation: docker compose -f deploy/compose/compose.yaml up
# Both share the host's network, to reach an endpoint on its loopback, and listen only there.
name: otel-train
services:
  prometheus:
    image: prom/prometheus:v3.14.0
    network_mode: host
    command:
      - --config.file=/etc/otel-train/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.listen-address=127.0.0.1:9090
      # For metrics that are pushed: by deploy/collector/config.yaml, and straight from the ranks.
      - --web.enable-remote-write-receiver
      - --web.enable-otlp-receiver
    volumes:
      - ../prometheus:/etc/otel-train:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:13.2.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: "3000"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/otel-train/boards/runs.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/otel-train.yaml:ro
      - ./grafana/boards.yaml:/etc/grafana/provisioning/dashboards/otel-train.yaml:ro
      - ../helm/otel-train/files:/etc/otel-train/boards:ro
      - grafana:/var/lib/grafana
volumes:
  prometheus:
  grafana:
