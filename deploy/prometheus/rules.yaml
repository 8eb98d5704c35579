# Written by scripts/generate.py from deploy/generator.
groups:
- name: otel-train
  interval: 30s
  rules:
  - record: run:train_run_info:newest
    expr: |-
      group by (namespace, run_id, world_size, dp_size, pp_size, tp_size, model, device) (topk by (namespace, run_id) (1,
        train_run_info * on (run_id, rank, dp_rank, host, namespace, job, instance) group_left () max by (run_id, rank, dp_rank, host, namespace, job, instance) (train_run_start_time_seconds)))
  - record: rank:train_run_start_time_seconds:current
    expr: |-
      (train_run_state{state="running"} == 1 or last_over_time(train_run_state{state!="running"}[2m]) == 1)
      * on (run_id, rank, dp_rank, host, namespace, job, instance) group_left () topk by (namespace, run_id, rank) (1,
        last_over_time(train_run_start_time_seconds{dp_rank!=""}[2m]) + 0.001
        or last_over_time(train_run_start_time_seconds{dp_rank=""}[2m]))
      unless on (run_id, rank, dp_rank, host, namespace, job, instance) (last_over_time(train_run_info[2m]) and on (namespace, run_id) run:train_run_info:newest unless on (namespace, run_id, world_size) run:train_run_info:newest)
  - record: rank:train_run_start_time_seconds:not_running
    expr: train_run_start_time_seconds unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:current{state="running"}
  - record: rank:train_run_start_time_seconds:replaced
    expr: rank:train_run_start_time_seconds:not_running unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:current{state!="running"}
  - record: run:train_ranks:count
    expr: |-
      count by (namespace, run_id, state) (rank:train_run_start_time_seconds:current)
  - record: run:train_ranks:complete
    expr: |-
      group by (namespace, run_id) (run:train_run_info:newest and on (namespace, run_id, world_size)
        count_values by (namespace, run_id) ("world_size", run:train_ranks:count{state="running"}))
  - record: run:train_run_start_time_seconds:max
    expr: |-
      max by (namespace, run_id) (rank:train_run_start_time_seconds:current)
  - record: run:train_run_restarts:max
    expr: |-
      max by (namespace, run_id) (train_run_restarts unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:replaced)
  - record: run:train_global_step:max
    expr: |-
      max by (namespace, run_id) (train_global_step unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:replaced)
  - record: run:train_target_steps:max
    expr: |-
      max by (namespace, run_id) (train_target_steps unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:replaced)
  - record: run:train_last_step_timestamp_seconds:max
    expr: |-
      max by (namespace, run_id) (train_last_step_timestamp_seconds unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_last_checkpoint_timestamp_seconds:max
    expr: |-
      max by (namespace, run_id) (train_last_checkpoint_timestamp_seconds unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_step_duration_seconds:avg
    expr: |-
      avg by (namespace, run_id) (train_step_duration_seconds unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_step_max_duration_seconds:max
    expr: |-
      max by (namespace, run_id) (train_step_max_duration_seconds unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_loss:avg
    expr: |-
      avg by (namespace, run_id) (train_loss unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_loss_mean:avg
    expr: |-
      avg by (namespace, run_id) (train_loss_mean unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_loss_max:max
    expr: |-
      max by (namespace, run_id) (train_loss_max unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_grad_norm:max
    expr: |-
      max by (namespace, run_id) (train_grad_norm unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_grad_norm_max:max
    expr: |-
      max by (namespace, run_id) (train_grad_norm_max unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_learning_rate:max
    expr: |-
      max by (namespace, run_id, group) (train_learning_rate unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_loss_scale:min
    expr: |-
      min by (namespace, run_id) (train_loss_scale unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_steps_total:max
    expr: |-
      max by (namespace, run_id) (train_steps_total unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_skipped_steps_total:max
    expr: |-
      max by (namespace, run_id) (train_skipped_steps_total unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_nonfinite_steps_total:max
    expr: |-
      max by (namespace, run_id) (train_nonfinite_steps_total unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_device_tokens_per_second:sum
    expr: |-
      sum by (namespace, run_id) (train_device_tokens_per_second unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running) and on (namespace, run_id) run:train_ranks:complete
  - record: run:train_device_tokens_per_second:min
    expr: |-
      min by (namespace, run_id) (train_device_tokens_per_second unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_device_tokens_per_second:max
    expr: |-
      max by (namespace, run_id) (train_device_tokens_per_second unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_mfu_ratio:avg
    expr: |-
      avg by (namespace, run_id) (train_mfu_ratio unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_device_memory_allocated_bytes:max
    expr: |-
      max by (namespace, run_id) (train_device_memory_allocated_bytes unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_device_memory_peak_allocated_bytes:max
    expr: |-
      max by (namespace, run_id) (train_device_memory_peak_allocated_bytes unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_device_memory_peak_reserved_bytes:max
    expr: |-
      max by (namespace, run_id) (train_device_memory_peak_reserved_bytes unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_device_memory_capacity_bytes:min
    expr: |-
      min by (namespace, run_id) (train_device_memory_capacity_bytes unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_host_memory_resident_bytes:max
    expr: |-
      max by (namespace, run_id) (train_host_memory_resident_bytes unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_gpu_power_watts:avg
    expr: |-
      avg by (namespace, run_id) (train_gpu_power_watts unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_gpu_power_watts:min
    expr: |-
      min by (namespace, run_id) (train_gpu_power_watts unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_gpu_power_limit_watts:min
    expr: |-
      min by (namespace, run_id) (train_gpu_power_limit_watts unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_gpu_energy_joules_total:sum
    expr: |-
      sum by (namespace, run_id) (train_gpu_energy_joules_total unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:replaced)
  - record: run:train_gpu_temperature_celsius:avg
    expr: |-
      avg by (namespace, run_id) (train_gpu_temperature_celsius unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_gpu_temperature_celsius:max
    expr: |-
      max by (namespace, run_id) (train_gpu_temperature_celsius unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_custom:avg
    expr: |-
      avg by (namespace, run_id, name) (train_custom unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_end_timestamp_seconds:first
    expr: |-
      max by (namespace, run_id, state, rank, host) (bottomk by (namespace, run_id, state) (1,
        rank:train_run_start_time_seconds:current{state!="running"} * 0 + on (run_id, rank, dp_rank, host, namespace, job, instance) group_left () max by (run_id, rank, dp_rank, host, namespace, job, instance) (
        timestamp(train_telemetry_age_seconds) - train_telemetry_age_seconds or train_run_start_time_seconds{dp_rank=""} + ignoring (phase) train_phase_time_seconds_total{dp_rank="", phase="startup"})))
      or on (namespace, run_id, state) (max by (namespace, run_id, state, rank, host) (bottomk by (namespace, run_id, state) (1,
        rank:train_run_start_time_seconds:current{state!="running"} * 0 + on (run_id, rank, dp_rank, host, namespace, job, instance) group_left () max by (run_id, rank, dp_rank, host, namespace, job, instance) (
        last_over_time(train_last_step_timestamp_seconds[2m]) or rank:train_run_start_time_seconds:current{state!="running"})))
        unless on (namespace, run_id, state) run:train_end_timestamp_seconds:open)
  - record: run:train_end_timestamp_seconds:open
    expr: |-
      last_over_time(run:train_end_timestamp_seconds:first[6h]) >= on (namespace, run_id) group_left () last_over_time(run:train_run_start_time_seconds:max[1h])
  - record: run:train_phase_active:paused
    expr: |-
      count by (namespace, run_id, phase) (train_phase_active{phase=~"startup|eval|generate|checkpoint"} == 1 unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: run:train_idle_seconds:current
    expr: |-
      clamp_min(time() - (run:train_last_step_timestamp_seconds:max or run:train_run_start_time_seconds:max), 0) and on (namespace, run_id) run:train_ranks:count{state="running"}
  - record: run:train_status:code
    expr: |-
      7 * group by (namespace, run_id) (run:train_end_timestamp_seconds:open{state=~"failed|lost"})
      or 6 * group by (namespace, run_id) (run:train_run_info:newest and on (namespace, run_id) run:train_last_step_timestamp_seconds:max unless on (namespace, run_id) run:train_ranks:complete unless on (namespace, run_id) run:train_end_timestamp_seconds:open{state="finished"})
      or 5 * group by (namespace, run_id) ((run:train_idle_seconds:current > 1800 or (run:train_idle_seconds:current > 300 unless on (namespace, run_id) max_over_time(run:train_phase_active:paused[300s])))
          unless run:train_idle_seconds:current < 3 * run:train_step_max_duration_seconds:max)
      or 2 * group by (namespace, run_id) (run:train_phase_active:paused{phase="startup"})
      or 4 * group by (namespace, run_id) (run:train_phase_active:paused)
      or 3 * group by (namespace, run_id) (run:train_ranks:count{state="running"})
      or 1 * group by (namespace, run_id) (run:train_end_timestamp_seconds:open{state="stopped"})
      or 0 * group by (namespace, run_id) (run:train_end_timestamp_seconds:open{state="finished"})
      or 8 * group by (namespace, run_id) (last_over_time(run:train_run_start_time_seconds:max[1h]))
  - record: run:train_eta_seconds:estimate
    expr: |-
      clamp_min(run:train_target_steps:max - run:train_global_step:max, 0) * run:train_step_duration_seconds:avg
      and run:train_status:code >= 3 <= 4
  - record: run:train_phase_time_seconds_total:avg
    expr: |-
      avg by (namespace, run_id, phase) (train_phase_time_seconds_total unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:replaced)
  - record: run:train_phase_time:increase
    expr: |-
      ((clamp_min(run:train_phase_time_seconds_total:avg - run:train_phase_time_seconds_total:avg offset 300s, 0) and on (namespace, run_id) (run:train_ranks:complete offset 300s and run:train_run_start_time_seconds:max - run:train_run_start_time_seconds:max offset 300s < 1))
        or (run:train_phase_time_seconds_total:avg and on (namespace, run_id) run:train_run_start_time_seconds:max > time() - 300))
      and on (namespace, run_id) run:train_ranks:complete
  - record: run:train_phase_time:ratio
    expr: |-
      run:train_phase_time:increase / on (namespace, run_id) group_left () (sum by (namespace, run_id) (run:train_phase_time:increase) > 0)
  - record: run:train_goodput:ratio
    expr: |-
      clamp_min(sum by (namespace, run_id) (run:train_phase_time_seconds_total:avg{phase=~"data|forward|backward|optimizer|other"})
        - ((run:train_idle_seconds:current and run:train_status:code == 5 unless on (namespace, run_id) run:train_phase_active:paused) or 0 * sum by (namespace, run_id) (run:train_phase_time_seconds_total:avg)), 0)
      / (sum by (namespace, run_id) (run:train_phase_time_seconds_total:avg) > 0)
  - record: run:train_padding_tokens:ratio
    expr: |-
      avg by (namespace, run_id) (rate(train_padding_tokens_total[300s]) unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running) / (avg by (namespace, run_id) (rate(train_tokens_total[300s]) unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running) > 0)
  - record: run:train_skipped_steps:ratio
    expr: |-
      rate(run:train_skipped_steps_total:max[300s]) / (rate(run:train_steps_total:max[300s]) > 0)
  - record: rank:train_busy_time:ratio
    expr: |-
      deriv(train_busy_time_seconds_total[300s]) unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running
      unless on (namespace, run_id) changes(run:train_run_start_time_seconds:max[300s]) > 0
  - record: rank:train_busy_time:excess
    expr: |-
      rank:train_busy_time:ratio - on (namespace, run_id, pp_rank) group_left ()
        ((min by (namespace, run_id, pp_rank) (rank:train_busy_time:ratio{dp_rank=~"[0-2]", tp_rank=~"[0-2]"}) and count by (namespace, run_id, pp_rank) (rank:train_busy_time:ratio{dp_rank=~"[0-2]", tp_rank=~"[0-2]"}) == 2)
        or quantile by (namespace, run_id, pp_rank) (0.5, rank:train_busy_time:ratio))
  - record: rank:train_busy_time:top_excess
    expr: |-
      topk by (namespace, run_id) (10, rank:train_busy_time:excess)
  - record: run:train_busy_time:max_excess
    expr: |-
      max by (namespace, run_id) (rank:train_busy_time:top_excess)
  - record: rank:train_phase_time:high_data_ratio
    expr: |-
      rate(train_phase_time_seconds_total{phase="data"}[300s]) > 0.3 unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running
  - record: rank:train_gpu_throttled:active
    expr: train_gpu_throttled{reason!="power_cap"} == 1 unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running
  - record: rank:train_device_memory:top_ratio
    expr: |-
      topk by (namespace, run_id) (10, train_device_memory_peak_allocated_bytes / train_device_memory_capacity_bytes unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - record: rank:train_device_ooms_total:nonzero
    expr: |-
      max by (namespace, run_id, rank, host) (last_over_time(train_device_ooms_total[2m]) > 0 unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:replaced)
  - record: rank:train_device_ooms:increase
    expr: |-
      rank:train_device_ooms_total:nonzero - rank:train_device_ooms_total:nonzero offset 300s > 0 or rank:train_device_ooms_total:nonzero < rank:train_device_ooms_total:nonzero offset 300s or (rank:train_device_ooms_total:nonzero unless rank:train_device_ooms_total:nonzero offset 300s)
  - record: rank:train_device_alloc_retries_total:nonzero
    expr: |-
      max by (namespace, run_id, rank, host) (last_over_time(train_device_alloc_retries_total[2m]) > 0 unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:replaced)
  - record: rank:train_device_alloc_retries:increase
    expr: |-
      rank:train_device_alloc_retries_total:nonzero - rank:train_device_alloc_retries_total:nonzero offset 300s > 0 or rank:train_device_alloc_retries_total:nonzero < rank:train_device_alloc_retries_total:nonzero offset 300s or (rank:train_device_alloc_retries_total:nonzero unless rank:train_device_alloc_retries_total:nonzero offset 300s)
  - record: rank:train_gpu_uncorrected_ecc_errors_total:nonzero
    expr: |-
      max by (namespace, run_id, rank, host) (last_over_time(train_gpu_uncorrected_ecc_errors_total[2m]) > 0 unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:replaced)
  - record: rank:train_gpu_uncorrected_ecc_errors:increase
    expr: |-
      rank:train_gpu_uncorrected_ecc_errors_total:nonzero - rank:train_gpu_uncorrected_ecc_errors_total:nonzero offset 300s > 0 or rank:train_gpu_uncorrected_ecc_errors_total:nonzero < rank:train_gpu_uncorrected_ecc_errors_total:nonzero offset 300s or (rank:train_gpu_uncorrected_ecc_errors_total:nonzero unless rank:train_gpu_uncorrected_ecc_errors_total:nonzero offset 300s)
  - record: rank:train_stall:suspicion
    expr: |-
      sum by (namespace, run_id, rank, host) ((label_replace(4 * ((train_telemetry_age_seconds and on (namespace, run_id) run:train_idle_seconds:current > 300 / 2) > bool 10), "sign", "silent", "", "")
        or label_replace(2 * ((irate(train_busy_time_seconds_total[300s]) and on (namespace, run_id) run:train_idle_seconds:current > 300 / 2) > bool 0.5), "sign", "working", "", "")
        or label_replace((train_collectives_total and on (namespace, run_id) run:train_idle_seconds:current > 300 / 2) < bool on (namespace, run_id, pp_rank) group_left () max by (namespace, run_id, pp_rank) (train_collectives_total and on (namespace, run_id) run:train_idle_seconds:current > 300 / 2 unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running), "sign", "behind", "", "")
        or label_replace((rank:train_run_start_time_seconds:current{state="running", dp_rank=""} and on (namespace, run_id) run:train_idle_seconds:current > 300 / 2) * 0 + on (namespace, run_id) group_left () (run:train_run_info:newest{dp_size!=""} or on (namespace, run_id) 0 * run:train_idle_seconds:current), "sign", "early", "", "")) unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
  - alert: TrainStalled
    expr: |-
      group by (namespace, run_id, rank, host) (topk by (namespace, run_id) (1, rank:train_stall:suspicion > on (namespace, run_id) group_left () min by (namespace, run_id) (rank:train_stall:suspicion)
        or (rank:train_stall:suspicion and on (namespace, run_id) run:train_run_info:newest{world_size="1"})))
      * on (namespace, run_id) group_left () (run:train_idle_seconds:current and run:train_status:code == 5)
      or on (namespace, run_id) (run:train_idle_seconds:current and run:train_status:code == 5)
    for: 60s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: no step for {{ $value | humanizeDuration }}, and {{ if $labels.rank }}rank {{ $labels.rank }} on {{ $labels.host }} is stuck{{ else }}no rank is behind the others{{ end }}.'
  - alert: TrainRankFailed
    expr: |-
      max by (namespace, run_id, rank, host, state) (bottomk by (namespace, run_id) (1, run:train_end_timestamp_seconds:open{state=~"failed|lost"}))
    for: 300s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ $labels.host }} {{ if eq $labels.state "lost" }}died without a word{{ else }}failed{{ end }}, and the run has not restarted.'
  - alert: TrainRanksMissing
    expr: |-
      sum by (namespace, run_id) (run:train_ranks:count{state="running"}) * on (namespace, run_id) group_left (world_size) run:train_run_info:newest
      and on (namespace, run_id) run:train_status:code == 6
    for: 300s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: only {{ $value }} of {{ $labels.world_size }} ranks report as running.'
  - alert: TrainRunVanished
    expr: run:train_status:code == 8
    for: 300s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: no rank reports any more, and none was seen to finish.'
  - alert: TrainRestartLoop
    expr: |-
      changes((max by (namespace, run_id) (floor(rank:train_run_start_time_seconds:current{rank="0"})))[30m:30s]) >= 3
      and run:train_status:code >= 2 <= 8
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: restarted {{ $value }} times in 30 minutes.'
  - alert: TrainLossNotFinite
    expr: |-
      max by (namespace, run_id, rank, host) (bottomk by (namespace, run_id) (1, train_steps_total - (train_nonfinite_steps_total > 0) unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id) ((train_nonfinite_steps_total > 0 unless train_loss unless on (run_id, rank, dp_rank, host, namespace, job, instance) rank:train_run_start_time_seconds:not_running)
        or increase(run:train_nonfinite_steps_total:max[300s]) >= 3)
    for: 60s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: the loss is not finite, first on rank {{ $labels.rank }} on {{ $labels.host }}.'
  - alert: TrainLossSpike
    expr: |-
      run:train_loss_max:max / (quantile_over_time(0.5, run:train_loss_max:max[1h] offset 300s) > 0) > 1.5
      unless run:train_global_step:max < max_over_time(run:train_global_step:max[1h])
      unless on (namespace, run_id) ALERTS{alertname=~"TrainLossNotFinite"}
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the highest loss is {{ $value | printf "%.1f" }} times its usual value.'
  - alert: TrainStepsSkipped
    expr: |-
      run:train_skipped_steps:ratio > 0.2
      unless on (namespace, run_id) ALERTS{alertname=~"TrainLossNotFinite"}
    for: 600s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the gradient scaler skips {{ $value | humanizePercentage }} of the steps.'
  - alert: TrainOutOfMemory
    expr: |-
      max by (namespace, run_id, rank, host) (topk by (namespace, run_id) (1, (rank:train_device_ooms:increase) and on (namespace, run_id, rank, host) ALERTS{alertname="TrainOutOfMemory"})
      or on (namespace, run_id) topk by (namespace, run_id) (1, rank:train_device_ooms:increase))
      unless on (namespace, run_id) run:train_status:code == 0
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ $labels.host }} ran out of memory.'
  - alert: TrainAllocatorRetries
    expr: |-
      max by (namespace, run_id, rank, host) (topk by (namespace, run_id) (1, (rank:train_device_alloc_retries:increase >= 10) and on (namespace, run_id, rank, host) ALERTS{alertname="TrainAllocatorRetries"})
      or on (namespace, run_id) topk by (namespace, run_id) (1, rank:train_device_alloc_retries:increase >= 10))
      and on (namespace, run_id) run:train_status:code >= 3 <= 4
      unless on (namespace, run_id) ALERTS{alertname=~"TrainOutOfMemory"}
    for: 600s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ $labels.host }} keeps emptying its memory cache in order to allocate.'
  - alert: TrainMemoryNearlyFull
    expr: |-
      max by (namespace, run_id, rank, host) (topk by (namespace, run_id) (1, (rank:train_device_memory:top_ratio > 0.95) and on (namespace, run_id, rank, host) ALERTS{alertname="TrainMemoryNearlyFull"})
      or on (namespace, run_id) topk by (namespace, run_id) (1, rank:train_device_memory:top_ratio > 0.95))
      unless on (namespace, run_id) ALERTS{alertname=~"TrainOutOfMemory|TrainAllocatorRetries"}
    for: 600s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ $labels.host }} has peaked at {{ $value | humanizePercentage }} of its device''s memory.'
  - alert: TrainGpuThrottled
    expr: |-
      max by (namespace, run_id, rank, host) (topk by (namespace, run_id) (1, (count_over_time(rank:train_gpu_throttled:active[300s])) and on (namespace, run_id, rank, host) ALERTS{alertname="TrainGpuThrottled"})
      or on (namespace, run_id) topk by (namespace, run_id) (1, count_over_time(rank:train_gpu_throttled:active[300s])))
      and on (namespace, run_id) run:train_status:code >= 3 <= 4
    for: 600s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the GPU of rank {{ $labels.rank }} on {{ $labels.host }} is held back by heat or by its power supply.'
  - alert: TrainGpuEccError
    expr: |-
      max by (namespace, run_id, rank, host) (topk by (namespace, run_id) (1, (rank:train_gpu_uncorrected_ecc_errors:increase) and on (namespace, run_id, rank, host) ALERTS{alertname="TrainGpuEccError"})
      or on (namespace, run_id) topk by (namespace, run_id) (1, rank:train_gpu_uncorrected_ecc_errors:increase))
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the GPU of rank {{ $labels.rank }} on {{ $labels.host }} had a memory error that ECC could not correct.'
  - alert: TrainInputBound
    expr: |-
      max by (namespace, run_id, rank, host) (topk by (namespace, run_id) (1, (rank:train_phase_time:high_data_ratio) and on (namespace, run_id, rank, host) ALERTS{alertname="TrainInputBound"})
      or on (namespace, run_id) topk by (namespace, run_id) (1, rank:train_phase_time:high_data_ratio))
      and on (namespace, run_id) run:train_status:code >= 3 <= 4
    for: 600s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ $labels.host }} waits for data {{ $value | humanizePercentage }} of the time.'
  - alert: TrainStraggler
    expr: |-
      max by (namespace, run_id, rank, host) (topk by (namespace, run_id) (1, (rank:train_busy_time:top_excess > 0.1) and on (namespace, run_id, rank, host) ALERTS{alertname="TrainStraggler"})
      or on (namespace, run_id) topk by (namespace, run_id) (1, rank:train_busy_time:top_excess > 0.1))
      and on (namespace, run_id) run:train_status:code >= 3 <= 4
      unless on (namespace, run_id, rank) ALERTS{alertname=~"TrainInputBound|TrainGpuThrottled|TrainAllocatorRetries"}
    for: 600s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the others wait for rank {{ $labels.rank }} on {{ $labels.host }} {{ $value | humanizePercentage }} of the time.'
  - alert: TrainThroughputDrop
    expr: |-
      1 - (run:train_device_tokens_per_second:sum / quantile_over_time(0.5, run:train_device_tokens_per_second:sum[3h] offset 300s) or quantile_over_time(0.5, run:train_step_duration_seconds:avg[3h] offset 300s) / run:train_step_duration_seconds:avg) > 0.3
      and on (namespace, run_id) run:train_status:code >= 3 <= 4
      unless on (namespace, run_id) ALERTS{alertname=~"TrainInputBound|TrainStraggler|TrainGpuThrottled|TrainAllocatorRetries"}
    for: 600s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: throughput is {{ $value | humanizePercentage }} below its usual value.'
  - alert: TrainCheckpointStale
    expr: |-
      (time() - (last_over_time(run:train_last_checkpoint_timestamp_seconds:max[1d]) > run:train_run_start_time_seconds:max or (run:train_run_start_time_seconds:max and last_over_time(run:train_last_checkpoint_timestamp_seconds:max[1d])))) > 10800
      and on (namespace, run_id) run:train_status:code >= 3 <= 4
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: no checkpoint for {{ $value | humanizeDuration }}.'
