# The Helm release of kube-prometheus-stack, whose Prometheus selects only the PodMonitors and
# PrometheusRules that carry it as a label. Left empty, the chart copies the selectors of the
# cluster's Prometheus, for which you must be allowed to list Prometheus objects in all namespaces.
prometheusRelease: ""
# More labels for every object.
labels: {}

podMonitor:
  enabled: true
  # Every pod with a container port of this name is scraped.
  port: otel-train
  # Keep it under the ranks' `linger` (35 s), or a run's end can go unseen.
  interval: 30s
  # Narrow the pods by label, and by namespace. Empty means all.
  matchLabels: {}
  namespaces: []
  # Labels to copy from each pod to its series, its run's series and its alerts, such as a team.
  # All pods of a run must have the same value. `example.com/team` becomes `example_com_team`.
  podLabels: []

rules:
  enabled: true
  # Labels to keep on run-level series and alerts beside namespace and run_id, such as a team.
  keepLabels: []
  # Alerts to leave out, by name.
  disabledAlerts: []
  # Other severities. An entry may leave out `alert` or `namespace`, and the first that fits wins:
  #   - {namespace: sandbox, severity: info}
  #   - {alert: TrainGpuEccError, severity: critical}
  severities: []
  # Grafana's address, such as https://grafana.example.com. Each alert then links to its board.
  grafanaUrl: ""
  # The address at which an on-call reaches Prometheus, for the command that each alert gives.
  # Left empty, it is Prometheus's own external URL.
  prometheusUrl: ""
  # Where your copy of docs/runbook.md is served. Each alert then links to its section.
  runbookUrl: ""

dashboards:
  enabled: true
  # The namespace of the ConfigMaps, if Grafana does not watch this release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

thresholds:
  # The time between evaluations of the rules. The rules on trends use four times this, up to 120.
  intervalSeconds: 30
  # The span of every rate. Keep it at four scrapes or more.
  windowSeconds: 300
  # A run is stalled after this long without a step,
  stallSeconds: 300
  # or this long in start-up, eval, generation or a checkpoint,
  pausedStallSeconds: 1800
  # but never before this many of its longest recent steps have passed.
  stallSteps: 3
  # How long a stall or a non-finite loss must hold before it pages.
  confirmSeconds: 60
  # How long a failed, incomplete or vanished run has to come back before it alerts.
  restartSeconds: 300
  # How long a pod or a SLURM node may go without any rank before it warns.
  noRankSeconds: 1800
  # A run id that comes back within this time goes on with its lifetime goodput.
  downtimeSeconds: 604800
  # This many restarts in 30 minutes raise a page.
  restartLoop: 3
  # How long a run that keeps restarting may go without passing its highest step.
  noProgressSeconds: 3600
  # How long a slowdown or a shortage must hold before it warns.
  persistSeconds: 600
  # This many non-finite losses in one window raise a page, even if the loss has recovered.
  nonfiniteSteps: 3
  # The rest are the levels at which a warning is raised.
  # The highest loss, divided by its median of the last hour.
  lossSpikeFactor: 1.5
  # The share of steps that the gradient scaler skips.
  skippedShare: 0.2
  # The share of throughput lost, against its median of the last three hours.
  throughputDrop: 0.3
  # The share of the time for which one rank is busy beyond its stage's median.
  stragglerShare: 0.1
  # The share of the time for which one rank waits for data.
  dataShare: 0.3
  # Allocator retries on one rank in one window.
  allocatorRetries: 10
  # Peak allocated memory over the device's capacity.
  memoryShare: 0.95
  # The time until memory that keeps growing has filled the device.
  memoryLeftSeconds: 21600
  # The time until a host has run out of memory, /dev/shm, open files or disk for checkpoints.
  resourceLeftSeconds: 21600
  # The time since the last checkpoint.
  checkpointSeconds: 10800
