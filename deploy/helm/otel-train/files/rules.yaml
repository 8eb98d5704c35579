# Written by scripts/generate.py from deploy/generator.
groups:
- name: otel-train
  interval: ${intervalSeconds}s
  rules:
  - record: run:train_run_info:newest
    expr: |-
      group by (namespace, run_id${keepLabels}, world_size, dp_size, pp_size, tp_size, model, device) (topk by (namespace, run_id${keepLabels}) (1,
        train_run_info{rank=~".{1,3}|.*00"} * on (run_id, rank, host, node, pod, dp_rank, namespace, job, instance) group_left () max by (run_id, rank, host, node, pod, dp_rank, namespace, job, instance) (train_run_start_time_seconds{rank=~".{1,3}|.*00"})))
  - record: rank:train_run_start_time_seconds:current
    expr: |-
      (train_run_state{state="running"} == 1 or last_over_time(train_run_state{state!="running"}[2m]) == 1)
      * ignoring (state) group_left () topk by (namespace, run_id${keepLabels}, rank) (1,
        last_over_time(train_run_start_time_seconds{dp_rank!=""}[2m]) + 0.001
        or last_over_time(train_run_start_time_seconds{dp_rank=""}[2m]))
      unless on (run_id, rank, host, node, pod, dp_rank, namespace, job, instance) (train_run_info unless on (namespace, run_id${keepLabels}, world_size) run:train_run_info:newest and on (namespace, run_id${keepLabels}) run:train_run_info:newest)
  - record: rank:train_run_start_time_seconds:not_running
    expr: train_run_start_time_seconds unless ignoring (state) rank:train_run_start_time_seconds:current{state="running"}
  - record: rank:train_run_start_time_seconds:replaced
    expr: rank:train_run_start_time_seconds:not_running unless ignoring (state) rank:train_run_start_time_seconds:current{state!="running"}
  - record: host:train_ranks:count
    expr: |-
      count by (namespace, run_id${keepLabels}, state, host, node, pod, job, instance) (rank:train_run_start_time_seconds:current)
  - record: run:train_ranks:count
    expr: |-
      sum by (namespace, run_id${keepLabels}, state) (host:train_ranks:count)
  - record: run:train_ranks:large
    expr: |-
      group by (namespace, run_id${keepLabels}) (rank:train_run_start_time_seconds:current{rank=~"..+[05]"})
  - record: run:train_ranks:complete
    expr: |-
      group by (namespace, run_id${keepLabels}) (run:train_run_info:newest and on (namespace, run_id${keepLabels}, world_size)
        count_values by (namespace, run_id${keepLabels}) ("world_size", run:train_ranks:count{state="running"}))
  - record: rank:train_clock_offset_seconds:current
    expr: train_run_start_time_seconds{rank=~".{1,2}|.*00"} + sum without (phase) (train_phase_time_seconds_total{rank=~".{1,2}|.*00"}) + train_telemetry_age_seconds{rank=~".{1,2}|.*00"} - timestamp(train_telemetry_age_seconds{rank=~".{1,2}|.*00"})
  - record: run:train_run_start_time_seconds:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (rank:train_run_start_time_seconds:current)
  - record: run:train_run_restarts:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_run_restarts{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:replaced)
  - record: run:train_global_step:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_global_step{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:replaced)
  - record: run:train_target_steps:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_target_steps{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:replaced)
  - record: run:train_last_step_timestamp_seconds:max
    expr: |-
      max by (namespace, run_id${keepLabels}) ((train_last_step_timestamp_seconds{rank=~".{1,2}|.*00"} - (rank:train_clock_offset_seconds:current and abs(rank:train_clock_offset_seconds:current) > 2) or train_last_step_timestamp_seconds{rank=~".{1,2}|.*00"}) unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_last_checkpoint_timestamp_seconds:max
    expr: |-
      (max by (namespace, run_id${keepLabels}) ((train_last_checkpoint_timestamp_seconds{rank=~".{1,2}"} - (rank:train_clock_offset_seconds:current and abs(rank:train_clock_offset_seconds:current) > 2) or train_last_checkpoint_timestamp_seconds{rank=~".{1,2}"}) unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_last_checkpoint_timestamp_seconds:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_last_idle_timestamp_seconds:max
    expr: |-
      max by (namespace, run_id${keepLabels}) ((train_last_idle_timestamp_seconds{rank=~".{1,2}|.*00"} - (rank:train_clock_offset_seconds:current and abs(rank:train_clock_offset_seconds:current) > 2) or train_last_idle_timestamp_seconds{rank=~".{1,2}|.*00"}) unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_step_duration_seconds:avg
    expr: |-
      avg by (namespace, run_id${keepLabels}) (train_step_duration_seconds{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_step_max_duration_seconds:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_step_max_duration_seconds{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_loss:avg
    expr: |-
      avg by (namespace, run_id${keepLabels}) (train_loss unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_loss_mean:avg
    expr: |-
      avg by (namespace, run_id${keepLabels}) (train_loss_mean unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_loss_max:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_loss_max unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_grad_norm:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_grad_norm{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_grad_norm_max:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_grad_norm_max{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_learning_rate:max
    expr: |-
      max by (namespace, run_id${keepLabels}, group) (train_learning_rate{rank=~".{1,3}|.*00"} unless ignoring (group) rank:train_run_start_time_seconds:not_running)
  - record: run:train_loss_scale:min
    expr: |-
      min by (namespace, run_id${keepLabels}) (train_loss_scale{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_steps_total:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_steps_total{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_skipped_steps_total:max
    expr: |-
      max by (namespace, run_id${keepLabels}) (train_skipped_steps_total{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_nonfinite_steps_total:max
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_nonfinite_steps_total{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_nonfinite_steps_total:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_tokens_per_second:sum
    expr: |-
      sum by (namespace, run_id${keepLabels}) (train_device_tokens_per_second unless rank:train_run_start_time_seconds:not_running) and on (namespace, run_id${keepLabels}) run:train_ranks:complete
  - record: run:train_device_tokens_per_second:min
    expr: |-
      (min by (namespace, run_id${keepLabels}) (train_device_tokens_per_second{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_device_tokens_per_second:min_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_tokens_per_second:max
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_device_tokens_per_second{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_device_tokens_per_second:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_mfu_ratio:avg
    expr: |-
      avg by (namespace, run_id${keepLabels}) (avg by (namespace, run_id${keepLabels}, pp_rank) (train_mfu_ratio{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running))
  - record: run:train_device_memory_allocated_bytes:max
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_device_memory_allocated_bytes{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_device_memory_allocated_bytes:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_memory_peak_allocated_bytes:max
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_device_memory_peak_allocated_bytes{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_device_memory_peak_allocated_bytes:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_memory_peak_reserved_bytes:max
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_device_memory_peak_reserved_bytes{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_device_memory_peak_reserved_bytes:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_memory_capacity_bytes:min
    expr: |-
      (min by (namespace, run_id${keepLabels}) (train_device_memory_capacity_bytes{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_device_memory_capacity_bytes:min_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_host_memory_resident_bytes:max
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_host_memory_resident_bytes{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_host_memory_resident_bytes:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_host_resource_used_ratio:max
    expr: |-
      (max by (namespace, run_id${keepLabels}, resource) (train_host_resource_used_ratio{rank=~".{1,2}"} unless ignoring (resource) rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_host_resource_used_ratio:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_gpu_power_watts:avg
    expr: |-
      avg by (namespace, run_id${keepLabels}) (avg by (namespace, run_id${keepLabels}, pp_rank) (train_gpu_power_watts{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running))
  - record: run:train_gpu_power_watts:min
    expr: |-
      (min by (namespace, run_id${keepLabels}) (train_gpu_power_watts{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_gpu_power_watts:min_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_gpu_power_limit_watts:min
    expr: |-
      (min by (namespace, run_id${keepLabels}) (train_gpu_power_limit_watts{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_gpu_power_limit_watts:min_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_gpu_energy_joules_total:sum
    expr: |-
      (sum by (namespace, run_id${keepLabels}) (train_gpu_energy_joules_total{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:replaced))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_gpu_energy_joules_total:sum_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_gpu_temperature_celsius:avg
    expr: |-
      avg by (namespace, run_id${keepLabels}) (avg by (namespace, run_id${keepLabels}, pp_rank) (train_gpu_temperature_celsius{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running))
  - record: run:train_gpu_temperature_celsius:max
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_gpu_temperature_celsius{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_gpu_temperature_celsius:max_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_custom:avg
    expr: |-
      (avg by (namespace, run_id${keepLabels}, name) (train_custom{rank=~".{1,2}"} unless ignoring (name) rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_custom:avg_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_run_start_time_seconds:measured
    expr: |-
      (max by (namespace, run_id${keepLabels}) (rank:train_run_start_time_seconds:current{rank=~".{1,2}|.*00"} - ignoring (state) rank:train_clock_offset_seconds:current) > last_over_time(run:train_run_start_time_seconds:measured[1h]) + 2 or last_over_time(run:train_run_start_time_seconds:measured[1h]) or max by (namespace, run_id${keepLabels}) (rank:train_run_start_time_seconds:current{rank=~".{1,2}|.*00"} - ignoring (state) rank:train_clock_offset_seconds:current))
      and last_over_time(run:train_run_start_time_seconds:max[1h])
  - record: run:train_run_start_time_seconds:latest
    expr: run:train_run_start_time_seconds:measured or last_over_time(run:train_run_start_time_seconds:max[1h])
  - record: host:train_silence_timestamp_seconds:first
    expr: |-
      bottomk by (namespace, run_id${keepLabels}) (10, (host:train_silence_timestamp_seconds:first unless on (namespace, run_id${keepLabels}, host, node, pod) host:train_ranks:count or (time() * group by (namespace, run_id${keepLabels}, host, node, pod) (last_over_time(host:train_ranks:count{state="running"}[2m])) unless on (namespace, run_id${keepLabels}, host, node, pod) host:train_ranks:count))
        > on (namespace, run_id${keepLabels}) group_left () run:train_run_start_time_seconds:latest)
      unless on (namespace, run_id${keepLabels}) run:train_ranks:complete
  - record: run:train_last_step_timestamp_seconds:latest
    expr: last_over_time(run:train_last_step_timestamp_seconds:max[1h]) > run:train_run_start_time_seconds:latest or run:train_run_start_time_seconds:latest
  - record: host:train_silence_timestamp_seconds:since_last_step
    expr: |-
      host:train_silence_timestamp_seconds:first >= on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest
  - record: rank:train_run_start_time_seconds:ended
    expr: |-
      label_replace((rank:train_run_start_time_seconds:current{state=~"failed|lost"} and on (run_id, rank, host, node, pod, dp_rank, namespace, job, instance) (train_incident_info{kind!="stall", role="effect"} or (last_over_time(train_incident_info{kind!="stall", role="effect"}[2m]) unless on (run_id, rank, host, node, pod, dp_rank, namespace, job, instance) train_incident_info)))
        or (rank:train_run_start_time_seconds:current{state="stopped"} and on (namespace, run_id${keepLabels}, host, node, pod) host:train_ranks:count{state=~"failed|lost"}), "role", "effect", "", "")
      or ignoring (role) rank:train_run_start_time_seconds:current{state!="running"}
  - record: run:train_end_timestamp_seconds:first
    expr: |-
      max by (namespace, run_id${keepLabels}, state, role, rank, host, node, pod) (bottomk by (namespace, run_id${keepLabels}, state, role) (1,
        rank:train_run_start_time_seconds:ended * 0 + ignoring (state, role) group_left () (timestamp(train_telemetry_age_seconds) - train_telemetry_age_seconds)
        and ignoring (state, role) train_run_state{state="running"} == 0))
      or on (namespace, run_id${keepLabels}, state, role) (max by (namespace, run_id${keepLabels}, state, role, rank, host, node, pod) (bottomk by (namespace, run_id${keepLabels}, state, role) (1,
        rank:train_run_start_time_seconds:ended * 0 + on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest))
        unless on (namespace, run_id${keepLabels}, state, role) run:train_end_timestamp_seconds:open)
      or on (namespace, run_id${keepLabels}, state, role) max by (namespace, run_id${keepLabels}, state, role, rank, host, node, pod) (bottomk by (namespace, run_id${keepLabels}, state, role) (1,
        label_replace(host:train_silence_timestamp_seconds:first > time() - ${intervalSeconds} / 2 and on (namespace, pod) last_over_time(kube_pod_deletion_timestamp[2m]), "state", "stopped", "", "")))
  - record: run:train_last_step_timestamp_seconds:complete
    expr: run:train_last_step_timestamp_seconds:max and run:train_ranks:complete
  - record: run:train_end_timestamp_seconds:open
    expr: |-
      max_over_time(run:train_end_timestamp_seconds:first[6h]) >= on (namespace, run_id${keepLabels}) group_left () run:train_run_start_time_seconds:latest
      unless on (namespace, run_id${keepLabels}) run:train_ranks:complete
      unless max_over_time(run:train_end_timestamp_seconds:first[6h]) + 120 < on (namespace, run_id${keepLabels}) group_left () last_over_time(run:train_last_step_timestamp_seconds:complete[6h])
  - record: run:train_end_timestamp_seconds:failed
    expr: |-
      min by (namespace, run_id${keepLabels}) (run:train_end_timestamp_seconds:open{state=~"failed|lost"})
  - record: run:train_incident_timestamp_seconds:open
    expr: |-
      run:train_incident_timestamp_seconds:open and (group by (namespace, run_id${keepLabels}, kind, place, role, rank, host, node, pod) (train_incident_info unless ignoring (kind, place, role) rank:train_run_start_time_seconds:replaced)
        and on (namespace, run_id${keepLabels}, kind, place, role) count by (namespace, run_id${keepLabels}, kind, place, role) (train_incident_info unless ignoring (kind, place, role) rank:train_run_start_time_seconds:replaced) <= 3
        or on (namespace, run_id${keepLabels}, kind, place, role) group by (namespace, run_id${keepLabels}, kind, place, role) (train_incident_info unless ignoring (kind, place, role) rank:train_run_start_time_seconds:replaced))
      or time() * (group by (namespace, run_id${keepLabels}, kind, place, role, rank, host, node, pod) (train_incident_info unless ignoring (kind, place, role) rank:train_run_start_time_seconds:replaced)
        and on (namespace, run_id${keepLabels}, kind, place, role) count by (namespace, run_id${keepLabels}, kind, place, role) (train_incident_info unless ignoring (kind, place, role) rank:train_run_start_time_seconds:replaced) <= 3
        or on (namespace, run_id${keepLabels}, kind, place, role) group by (namespace, run_id${keepLabels}, kind, place, role) (train_incident_info unless ignoring (kind, place, role) rank:train_run_start_time_seconds:replaced))
  - record: run:train_phase_active:paused
    expr: |-
      group by (namespace, run_id${keepLabels}, phase) (train_phase_active{phase=~"startup|eval|generate|checkpoint|idle", rank=~".{1,3}|.*00"} == 1 unless ignoring (phase) rank:train_run_start_time_seconds:not_running or run:train_phase_active:alone > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:max)
  - record: run:train_idle_seconds:current
    expr: |-
      clamp_min(time() - (run:train_last_step_timestamp_seconds:max > run:train_last_idle_timestamp_seconds:max or run:train_last_idle_timestamp_seconds:max or run:train_last_step_timestamp_seconds:max or run:train_run_start_time_seconds:latest), 0) and on (namespace, run_id${keepLabels}) run:train_ranks:count{state="running"}
  - record: run:train_idle_seconds:hung
    expr: |-
      (run:train_idle_seconds:current > ${pausedStallSeconds} or (run:train_idle_seconds:current > ${stallSeconds} unless on (namespace, run_id${keepLabels}) max_over_time(run:train_phase_active:paused[${stallSeconds}s])))
      unless run:train_idle_seconds:current < ${stallSteps} * run:train_step_max_duration_seconds:max
      unless run:train_global_step:max == run:train_target_steps:max
  - record: rank:train_collectives_total:overdue
    expr: |-
      ((train_collectives_total{rank=~".{1,2}"} and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) unless rank:train_run_start_time_seconds:not_running)
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or rank:train_collectives_total:overdue_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_stall:signs
    expr: |-
      (sum by (namespace, run_id${keepLabels}, rank, host, node, pod, sign) ((label_replace(1 * ((train_telemetry_age_seconds{rank=~".{1,2}"} and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) > bool 5), "sign", "silent", "", "")
        or label_replace(8 * ((train_telemetry_age_seconds{rank=~".{1,2}"} and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) > bool 5 and on (run_id, rank, host, node, pod, dp_rank, namespace, job, instance) train_run_info{rank=~".{1,2}", device="cpu"}), "sign", "silent_on_cpu", "", "")
        or label_replace(4 * ((irate(train_busy_time_seconds_total{rank=~".{1,2}"}[${windowSeconds}s]) and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) > bool 0.5), "sign", "working", "", "")
        or label_replace(2 * (rank:train_collectives_total:overdue == bool on (namespace, run_id${keepLabels}, pp_rank) group_left () (min by (namespace, run_id${keepLabels}, pp_rank) (rank:train_collectives_total:overdue) < max by (namespace, run_id${keepLabels}, pp_rank) (rank:train_collectives_total:overdue))), "sign", "behind", "", "")
        or label_replace(2 * ((rank:train_run_start_time_seconds:current{state="running", dp_rank=""} and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) * 0 + on (namespace, run_id${keepLabels}) group_left () (group by (namespace, run_id${keepLabels}) (rank:train_run_start_time_seconds:current{state="running", dp_rank!="", rank=~".{1,2}|.*00"}) or 0 * run:train_idle_seconds:current)), "sign", "early", "", "")) unless ignoring (sign, state) rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or rank:train_stall:signs_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_stall:suspicion
    expr: |-
      sum by (namespace, run_id${keepLabels}, rank, host, node, pod) (rank:train_stall:signs unless (rank:train_stall:signs{sign="working"} and on (namespace, run_id${keepLabels}) rank:train_stall:signs{sign="silent"} > 0
        and on (namespace, run_id${keepLabels}) avg by (namespace, run_id${keepLabels}) (rank:train_stall:signs{sign="working"} > bool 0) > 0.5))
  - record: run:train_stall:culprit
    expr: |-
      time() * group by (namespace, run_id${keepLabels}, rank, host, node, pod) ((run:train_stall:culprit and on (namespace, run_id${keepLabels}) run:train_idle_seconds:hung offset 1s and on (namespace, run_id${keepLabels}) run:train_idle_seconds:hung)
        or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, (rank:train_stall:suspicion > on (namespace, run_id${keepLabels}) group_left () min by (namespace, run_id${keepLabels}) (rank:train_stall:suspicion)
        or (rank:train_stall:suspicion and on (namespace, run_id${keepLabels}) run:train_run_info:newest{world_size="1"}))
        and (rank:train_stall:suspicion >= 4 or (rank:train_stall:suspicion and on (namespace, run_id${keepLabels}) run:train_ranks:complete))
        unless on (namespace, run_id${keepLabels}, rank, host, node, pod) train_incident_info{kind="stall", role="effect"})
        or on (namespace, run_id${keepLabels}) (rank:train_stall:signs{sign="silent"} == 0 and on (namespace, run_id${keepLabels}, rank, host, node, pod) (group by (namespace, run_id${keepLabels}, rank, host, node, pod) (run:train_incident_timestamp_seconds:open{kind="stall", role="cause"}) and on (namespace, run_id${keepLabels}) count by (namespace, run_id${keepLabels}) (group by (namespace, run_id${keepLabels}, rank, host, node, pod) (run:train_incident_timestamp_seconds:open{kind="stall", role="cause"})) == 1 unless run:train_run_start_time_seconds:latest) unless on (namespace, run_id${keepLabels}) host:train_silence_timestamp_seconds:since_last_step))
      unless on (namespace, run_id${keepLabels}) run:train_end_timestamp_seconds:failed
  - record: host:train_host_network_errors:increase
    expr: |-
      sum by (namespace, run_id${keepLabels}, host, node, pod, kind) (increase(train_host_network_errors_total[${windowSeconds}s]))
  - record: run:train_host_network_errors:max_increase
    expr: |-
      max by (namespace, run_id${keepLabels}, kind) (host:train_host_network_errors:increase)
  - record: run:train_host_network_errors:usual
    expr: |-
      quantile by (namespace, run_id${keepLabels}, kind) (0.5, host:train_host_network_errors:increase unless topk by (namespace, run_id${keepLabels}, kind) (3, host:train_host_network_errors:increase))
      or min by (namespace, run_id${keepLabels}, kind) (host:train_host_network_errors:increase)
  - record: host:train_host_network_errors:high
    expr: |-
      (host:train_host_network_errors:increase{kind=~"infiniband_error"} >= 100 or host:train_host_network_errors:increase{kind=~"tcp_retransmission"} >= 100 or host:train_host_network_errors:increase{kind=~"tcp_out_of_order"} >= 30) >= on (namespace, run_id${keepLabels}, kind) group_left () 10 * run:train_host_network_errors:usual
      or host:train_host_network_errors:increase{kind=~"infiniband_link_drop"} > 0
  - record: host:train_host_network_errors:share
    expr: |-
      ((host:train_host_network_errors:increase{kind=~"tcp_retransmission|tcp_out_of_order"} and on (namespace, run_id${keepLabels}, kind) host:train_host_network_errors:high) - on (namespace, run_id${keepLabels}, kind) group_left () 2 * run:train_host_network_errors:usual > 0) / on (namespace, run_id${keepLabels}, kind) group_left () sum by (namespace, run_id${keepLabels}, kind) ((host:train_host_network_errors:increase{kind=~"tcp_retransmission|tcp_out_of_order"} and on (namespace, run_id${keepLabels}, kind) host:train_host_network_errors:high) - on (namespace, run_id${keepLabels}, kind) group_left () 2 * run:train_host_network_errors:usual > 0)
  - record: run:train_host_network_errors:found
    expr: |-
      time() * (group by (namespace, run_id${keepLabels}, host, node, pod) (host:train_host_network_errors:high{kind=~"infiniband_link_drop"}) and on (namespace, run_id${keepLabels}) count by (namespace, run_id${keepLabels}) (host:train_host_network_errors:high{kind=~"infiniband_link_drop"}) == 1
      or group by (namespace, run_id${keepLabels}, host, node, pod) (host:train_host_network_errors:high{kind=~"infiniband_error"}) and on (namespace, run_id${keepLabels}) count by (namespace, run_id${keepLabels}) (host:train_host_network_errors:high{kind=~"infiniband_error"}) == 1 unless on (namespace, run_id${keepLabels}) host:train_host_network_errors:high{kind=~"infiniband_link_drop"}
      or group by (namespace, run_id${keepLabels}, host, node, pod) (sum by (namespace, run_id${keepLabels}, host, node, pod) (host:train_host_network_errors:share) > on (namespace, run_id${keepLabels}) group_left () max by (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}, host, node, pod) (host:train_host_network_errors:share)) - 0.25) and on (namespace, run_id${keepLabels}) count by (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}, host, node, pod) (host:train_host_network_errors:share) > on (namespace, run_id${keepLabels}) group_left () max by (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}, host, node, pod) (host:train_host_network_errors:share)) - 0.25) == 1
        and count by (namespace, run_id${keepLabels}, host, node, pod) (host:train_host_network_errors:share >= 0.3) == 2
        and sum by (namespace, run_id${keepLabels}, host, node, pod) (host:train_host_network_errors:share) <= 1.4
        and on (namespace, run_id${keepLabels}) run:train_ranks:complete unless on (namespace, run_id${keepLabels}) (host:train_host_network_errors:high{kind=~"infiniband_link_drop"} or host:train_host_network_errors:high{kind=~"infiniband_error"} or host:train_ranks:count unless on (namespace, run_id${keepLabels}, host, node, pod) host:train_host_network_errors:increase{kind=~"tcp_retransmission"}))
  - record: run:train_host_network_errors:found_since
    expr: (run:train_host_network_errors:found_since and run:train_host_network_errors:found) or run:train_host_network_errors:found
  - record: run:train_host_network_errors:suspect
    expr: |-
      last_over_time(run:train_host_network_errors:suspect[2m]) > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest
      or on (namespace, run_id${keepLabels}) (run:train_host_network_errors:found and run:train_host_network_errors:found_since < time() - 1.5 * ${intervalSeconds})
  - record: rank:train_incident_timestamp_seconds:fatal
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod, kind, place) ((timestamp(train_incident_info{kind!="stall"}) or last_over_time(train_incident_info{kind!="stall"}[2m]) * (time() - 120)) and on (namespace, run_id${keepLabels}, rank, host, node, pod) run:train_end_timestamp_seconds:first)
  - record: run:train_failure_timestamp_seconds:own
    expr: |-
      (((run:train_end_timestamp_seconds:open{state=~"failed|lost", role=""}) and bottomk by (namespace, run_id${keepLabels}) (1, ((run:train_end_timestamp_seconds:open{state=~"failed|lost", role=""}) and on (namespace, run_id${keepLabels}, rank, host, node, pod) run:train_failure_timestamp_seconds:own) - 1 or (run:train_end_timestamp_seconds:open{state=~"failed|lost", role=""}))) * on (namespace, run_id${keepLabels}, rank, host, node, pod) group_left (kind, place) group by (namespace, run_id${keepLabels}, rank, host, node, pod, kind, place) (topk by (namespace, run_id${keepLabels}, rank, host, node, pod) (1, last_over_time(rank:train_incident_timestamp_seconds:fatal[6h]) >= on (namespace, run_id${keepLabels}) group_left () run:train_run_start_time_seconds:latest))
      or on (namespace, run_id${keepLabels}, rank, host, node, pod) ((run:train_end_timestamp_seconds:open{state=~"failed|lost", role=""}) and bottomk by (namespace, run_id${keepLabels}) (1, ((run:train_end_timestamp_seconds:open{state=~"failed|lost", role=""}) and on (namespace, run_id${keepLabels}, rank, host, node, pod) run:train_failure_timestamp_seconds:own) - 1 or (run:train_end_timestamp_seconds:open{state=~"failed|lost", role=""}))))
  - record: run:train_failure_timestamp_seconds:first
    expr: |-
      max without (attempt) ((run:train_failure_timestamp_seconds:own{state="failed"})
        or on (namespace, run_id${keepLabels}) (label_replace(group by (namespace, run_id${keepLabels}, rank, host, node, pod) ((run:train_failure_timestamp_seconds:first{state="silent"} and on (namespace, run_id${keepLabels}, host, node, pod) (host:train_silence_timestamp_seconds:since_last_step unless on (namespace, run_id${keepLabels}, host, node, pod) run:train_end_timestamp_seconds:open))
          or on (namespace, run_id${keepLabels}) (bottomk by (namespace, run_id${keepLabels}) (1, (host:train_silence_timestamp_seconds:since_last_step unless on (namespace, run_id${keepLabels}, host, node, pod) run:train_end_timestamp_seconds:open)) < time() - ${stallSeconds} / 2 and on (namespace, run_id${keepLabels}) run:train_idle_seconds:hung unless on (namespace, run_id${keepLabels}) (run:train_stall:culprit or run:train_status:code == 5) unless on (namespace, run_id${keepLabels}) run:train_end_timestamp_seconds:open)
          or on (namespace, run_id${keepLabels}) ((host:train_silence_timestamp_seconds:since_last_step unless on (namespace, run_id${keepLabels}, host, node, pod) run:train_end_timestamp_seconds:open) < on (namespace, run_id${keepLabels}) group_left () (run:train_end_timestamp_seconds:failed + 120 or min by (namespace, run_id${keepLabels}) (run:train_end_timestamp_seconds:open{state="stopped"})) < time() - 1.5 * ${intervalSeconds} and on (namespace, run_id${keepLabels}) count by (namespace, run_id${keepLabels}) ((host:train_silence_timestamp_seconds:since_last_step unless on (namespace, run_id${keepLabels}, host, node, pod) run:train_end_timestamp_seconds:open) < on (namespace, run_id${keepLabels}) group_left () (run:train_end_timestamp_seconds:failed + 120 or min by (namespace, run_id${keepLabels}) (run:train_end_timestamp_seconds:open{state="stopped"}))) == 1)) * on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest, "state", "silent", "", ""))
        or on (namespace, run_id${keepLabels}) (label_replace(group by (namespace, run_id${keepLabels}, rank, host, node, pod, place) (((run:train_failure_timestamp_seconds:first{state="stuck"} >= on (namespace, run_id${keepLabels}) group_left () run:train_run_start_time_seconds:latest) or on (namespace, run_id${keepLabels}) (((topk by (namespace, run_id${keepLabels}) (1, last_over_time(run:train_stall:culprit[2m]) > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest)) or on (namespace, run_id${keepLabels}) (group by (namespace, run_id${keepLabels}, rank, host, node, pod) ((last_over_time(run:train_incident_timestamp_seconds:open{kind="stall", role="cause"}[2m]) > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest < on (namespace, run_id${keepLabels}) group_left () run:train_end_timestamp_seconds:failed + ${intervalSeconds})) and on (namespace, run_id${keepLabels}) count by (namespace, run_id${keepLabels}) (group by (namespace, run_id${keepLabels}, rank, host, node, pod) ((last_over_time(run:train_incident_timestamp_seconds:open{kind="stall", role="cause"}[2m]) > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest < on (namespace, run_id${keepLabels}) group_left () run:train_end_timestamp_seconds:failed + ${intervalSeconds}))) == 1 unless run:train_run_start_time_seconds:latest)) * on (namespace, run_id${keepLabels}, rank, host, node, pod) group_left (place) group by (namespace, run_id${keepLabels}, rank, host, node, pod, place) (topk by (namespace, run_id${keepLabels}, rank, host, node, pod) (1, (last_over_time(run:train_incident_timestamp_seconds:open{kind="stall", role="cause"}[2m]) > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest < on (namespace, run_id${keepLabels}) group_left () run:train_end_timestamp_seconds:failed + ${intervalSeconds})))
      or on (namespace, run_id${keepLabels}, rank, host, node, pod) ((topk by (namespace, run_id${keepLabels}) (1, last_over_time(run:train_stall:culprit[2m]) > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest)) or on (namespace, run_id${keepLabels}) (group by (namespace, run_id${keepLabels}, rank, host, node, pod) ((last_over_time(run:train_incident_timestamp_seconds:open{kind="stall", role="cause"}[2m]) > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest < on (namespace, run_id${keepLabels}) group_left () run:train_end_timestamp_seconds:failed + ${intervalSeconds})) and on (namespace, run_id${keepLabels}) count by (namespace, run_id${keepLabels}) (group by (namespace, run_id${keepLabels}, rank, host, node, pod) ((last_over_time(run:train_incident_timestamp_seconds:open{kind="stall", role="cause"}[2m]) > on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest < on (namespace, run_id${keepLabels}) group_left () run:train_end_timestamp_seconds:failed + ${intervalSeconds}))) == 1 unless run:train_run_start_time_seconds:latest)))) and on (namespace, run_id${keepLabels}) run:train_end_timestamp_seconds:failed) * on (namespace, run_id${keepLabels}) group_left () run:train_last_step_timestamp_seconds:latest, "state", "stuck", "", ""))
        or on (namespace, run_id${keepLabels}) (run:train_failure_timestamp_seconds:own unless on (namespace, run_id${keepLabels}) host:train_silence_timestamp_seconds:since_last_step >= time() - 1.5 * ${intervalSeconds})
        or on (namespace, run_id${keepLabels}) ((run:train_end_timestamp_seconds:open{state=~"stopped|finished", role=""} < on (namespace, run_id${keepLabels}) group_left () run:train_end_timestamp_seconds:failed + 1
          or (run:train_end_timestamp_seconds:open{state="stopped"} and on (namespace, run_id${keepLabels}) run:train_idle_seconds:hung unless on (namespace, run_id${keepLabels}) run:train_stall:culprit)) and bottomk by (namespace, run_id${keepLabels}) (1, ((run:train_end_timestamp_seconds:open{state=~"stopped|finished", role=""} < on (namespace, run_id${keepLabels}) group_left () run:train_end_timestamp_seconds:failed + 1
          or (run:train_end_timestamp_seconds:open{state="stopped"} and on (namespace, run_id${keepLabels}) run:train_idle_seconds:hung unless on (namespace, run_id${keepLabels}) run:train_stall:culprit)) and on (namespace, run_id${keepLabels}, rank, host, node, pod) run:train_failure_timestamp_seconds:first) - 1 or (run:train_end_timestamp_seconds:open{state=~"stopped|finished", role=""} < on (namespace, run_id${keepLabels}) group_left () run:train_end_timestamp_seconds:failed + 1
          or (run:train_end_timestamp_seconds:open{state="stopped"} and on (namespace, run_id${keepLabels}) run:train_idle_seconds:hung unless on (namespace, run_id${keepLabels}) run:train_stall:culprit))) unless on (namespace, run_id${keepLabels}) host:train_silence_timestamp_seconds:since_last_step >= time() - 1.5 * ${intervalSeconds})
        or on (namespace, run_id${keepLabels}) (((label_replace(run:train_end_timestamp_seconds:failed < time() - 3 * ${intervalSeconds}, "state", "unknown", "", "")) * on (namespace, run_id${keepLabels}) group_left (host, node, pod) group by (namespace, run_id${keepLabels}, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, run:train_host_network_errors:suspect))
      or on (namespace, run_id${keepLabels}) (label_replace(run:train_end_timestamp_seconds:failed < time() - 3 * ${intervalSeconds}, "state", "unknown", "", ""))) unless on (namespace, run_id${keepLabels}) host:train_silence_timestamp_seconds:since_last_step >= time() - 1.5 * ${intervalSeconds}))
      * on (namespace, run_id${keepLabels}) group_left (attempt) count_values by (namespace, run_id${keepLabels}) ("attempt", floor(run:train_run_start_time_seconds:latest))
  - record: run:train_status:code
    expr: |-
      6 * group by (namespace, run_id${keepLabels}) (run:train_failure_timestamp_seconds:first{state="silent"} unless on (namespace, run_id${keepLabels}) (run:train_end_timestamp_seconds:open{state="stopped"} unless on (namespace, run_id${keepLabels}) (run:train_end_timestamp_seconds:failed or run:train_idle_seconds:hung)))
      or 7 * group by (namespace, run_id${keepLabels}) (run:train_end_timestamp_seconds:failed)
      or 6 * group by (namespace, run_id${keepLabels}) (run:train_failure_timestamp_seconds:first{state="stopped"})
      or 6 * group by (namespace, run_id${keepLabels}) (run:train_idle_seconds:hung and on (namespace, run_id${keepLabels}) run:train_run_info:newest unless run:train_last_step_timestamp_seconds:max unless run:train_ranks:complete unless on (namespace, run_id${keepLabels}) (run:train_stall:culprit or run:train_end_timestamp_seconds:open{state="finished"}))
      or 5 * group by (namespace, run_id${keepLabels}) (run:train_idle_seconds:hung)
      or 2 * group by (namespace, run_id${keepLabels}) (run:train_phase_active:paused{phase="startup"})
      or 4 * group by (namespace, run_id${keepLabels}) (run:train_phase_active:paused)
      or 3 * group by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"})
      or 1 * group by (namespace, run_id${keepLabels}) (run:train_end_timestamp_seconds:open{state="stopped"})
      or 0 * group by (namespace, run_id${keepLabels}) (run:train_end_timestamp_seconds:open{state="finished"})
      or 8 * group by (namespace, run_id${keepLabels}) (run:train_run_start_time_seconds:latest)
  - record: run:train_eta_seconds:estimate
    expr: |-
      clamp_min(run:train_target_steps:max - run:train_global_step:max, 0) * run:train_step_duration_seconds:avg
      and run:train_status:code >= 3 <= 4
  - record: run:train_global_step:rose_at
    expr: |-
      (last_over_time(run:train_global_step:rose_at[1h]) and (run:train_global_step:max or 0 * run:train_run_start_time_seconds:latest) <= last_over_time(run:train_global_step:highest[1h]) unless run:train_status:code == 0)
      or 0 * (run:train_global_step:max or 0 * run:train_run_start_time_seconds:latest) + time()
  - record: run:train_global_step:highest
    expr: (run:train_status:code == 0) - 1 or last_over_time(run:train_global_step:highest[1h]) > (run:train_global_step:max or 0 * run:train_run_start_time_seconds:latest) or (run:train_global_step:max or 0 * run:train_run_start_time_seconds:latest)
  - record: run:train_run_start_time_seconds:first_retry
    expr: last_over_time(run:train_run_start_time_seconds:first_retry[1h]) > run:train_global_step:rose_at or run:train_run_start_time_seconds:latest > run:train_global_step:rose_at
  - record: instance:train_ranks:none
    expr: |-
      group by (namespace, job, instance, node, pod, workload${keepLabels}) (up{endpoint="otel-train"})
      unless on (namespace, job, instance, node, pod) host:train_ranks:count
      unless on (namespace, job, instance, node, pod) (last_over_time(host:train_ranks:count[1h]) and on (namespace, run_id${keepLabels}, host, node, pod) host:train_silence_timestamp_seconds:first)
  - record: workload:train_ranks:none_since
    expr: |-
      time() * group by (namespace, job, workload${keepLabels}) (up{endpoint="otel-train"} and on (namespace, job, instance, node, pod) host:train_ranks:count)
      or (last_over_time(workload:train_ranks:none_since[${restartSeconds}s]) and group by (namespace, job, workload${keepLabels}) (instance:train_ranks:none{pod!=""})) or time() * group by (namespace, job, workload${keepLabels}) (instance:train_ranks:none{pod!=""})
  - record: rank:train_finite_steps:count
    expr: train_steps_total - (train_nonfinite_steps_total > 0) unless rank:train_run_start_time_seconds:not_running
  - record: run:train_loss:not_finite
    expr: |-
      group by (namespace, run_id${keepLabels}) (rank:train_finite_steps:count unless train_loss)
      or 0 * group by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"})
  - record: rank:train_device_ooms_total:nonzero
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (last_over_time(train_device_ooms_total[2m]) > 0 unless rank:train_run_start_time_seconds:replaced)
  - record: rank:train_device_ooms:increase
    expr: |-
      rank:train_device_ooms_total:nonzero - rank:train_device_ooms_total:nonzero offset ${windowSeconds}s > 0 or rank:train_device_ooms_total:nonzero < rank:train_device_ooms_total:nonzero offset ${windowSeconds}s or (rank:train_device_ooms_total:nonzero unless rank:train_device_ooms_total:nonzero offset ${windowSeconds}s)
  - record: rank:train_device_alloc_retries_total:nonzero
    expr: |-
      (max by (namespace, run_id${keepLabels}, rank, host, node, pod) (last_over_time(train_device_alloc_retries_total{rank=~".{1,2}"}[2m]) > 0 unless rank:train_run_start_time_seconds:replaced))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or rank:train_device_alloc_retries_total:nonzero_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_device_alloc_retries:increase
    expr: |-
      rank:train_device_alloc_retries_total:nonzero - rank:train_device_alloc_retries_total:nonzero offset ${windowSeconds}s > 0 or rank:train_device_alloc_retries_total:nonzero < rank:train_device_alloc_retries_total:nonzero offset ${windowSeconds}s or (rank:train_device_alloc_retries_total:nonzero unless rank:train_device_alloc_retries_total:nonzero offset ${windowSeconds}s)
  - record: rank:train_gpu_uncorrected_ecc_errors_total:nonzero
    expr: |-
      (max by (namespace, run_id${keepLabels}, rank, host, node, pod) (last_over_time(train_gpu_uncorrected_ecc_errors_total{rank=~".{1,2}"}[2m]) > 0 unless rank:train_run_start_time_seconds:replaced))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or rank:train_gpu_uncorrected_ecc_errors_total:nonzero_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_gpu_uncorrected_ecc_errors:increase
    expr: |-
      rank:train_gpu_uncorrected_ecc_errors_total:nonzero - rank:train_gpu_uncorrected_ecc_errors_total:nonzero offset ${windowSeconds}s > 0 or rank:train_gpu_uncorrected_ecc_errors_total:nonzero < rank:train_gpu_uncorrected_ecc_errors_total:nonzero offset ${windowSeconds}s or (rank:train_gpu_uncorrected_ecc_errors_total:nonzero unless rank:train_gpu_uncorrected_ecc_errors_total:nonzero offset ${windowSeconds}s)
  - record: rank:train_trouble_timestamp_seconds:current
    expr: |-
      label_replace(min by (namespace, run_id${keepLabels}, rank, host, node, pod) (timestamp(rank:train_device_ooms:increase)), "event", "OOM", "", "")
      or label_replace(min by (namespace, run_id${keepLabels}, rank, host, node, pod) (timestamp(rank:train_device_alloc_retries:increase)), "event", "allocator retry", "", "")
      or label_replace(min by (namespace, run_id${keepLabels}, rank, host, node, pod) (timestamp(rank:train_gpu_uncorrected_ecc_errors:increase)), "event", "ECC error", "", "")
      or label_replace(min by (namespace, run_id${keepLabels}, rank, host, node, pod) (timestamp(rank:train_gpu_throttled:active)), "event", "throttled", "", "")
  - record: run:train_skipped_steps:ratio
    expr: |-
      rate(run:train_skipped_steps_total:max[${windowSeconds}s]) / (rate(run:train_steps_total:max[${windowSeconds}s]) > 0)
  - record: rank:train_device_memory:top_ratio
    expr: |-
      (topk by (namespace, run_id${keepLabels}) (10, train_device_memory_peak_allocated_bytes{rank=~".{1,2}"} / train_device_memory_capacity_bytes{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or rank:train_device_memory:top_ratio_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_device_memory:top_witness_ratio
    expr: |-
      topk by (namespace, run_id${keepLabels}) (1, train_device_memory_peak_allocated_bytes{rank=~".{1,3}|.*00"} / train_device_memory_capacity_bytes{rank=~".{1,3}|.*00"} unless rank:train_run_start_time_seconds:not_running)
  - record: run:train_device_memory_part_bytes:fullest
    expr: |-
      max by (namespace, run_id${keepLabels}, part) (train_device_memory_part_bytes{part!="cache", rank=~".{1,3}|.*00"} and ignoring (part) rank:train_device_memory:top_witness_ratio)
      or label_replace(clamp_min(max by (namespace, run_id${keepLabels}) (train_device_memory_reserved_bytes{rank=~".{1,3}|.*00"} and ignoring (part) rank:train_device_memory:top_witness_ratio) - sum by (namespace, run_id${keepLabels}) (max by (namespace, run_id${keepLabels}, part) (train_device_memory_part_bytes{part!="cache", rank=~".{1,3}|.*00"} and ignoring (part) rank:train_device_memory:top_witness_ratio)), 0), "part", "cache", "", "")
  - record: rank:train_device_memory_time_left_seconds:least
    expr: |-
      bottomk by (namespace, run_id${keepLabels}) (10, min by (namespace, run_id${keepLabels}, rank, host, node, pod, part) (train_device_memory_time_left_seconds unless ignoring (part) rank:train_run_start_time_seconds:not_running))
  - record: rank:train_host_resource_time_left_seconds:least
    expr: |-
      bottomk by (namespace, run_id${keepLabels}) (10, min by (namespace, run_id${keepLabels}, host, node, pod, resource) (label_replace((train_host_checkpoint_disk_room == 0 unless rank:train_run_start_time_seconds:not_running), "resource", "checkpoint_disk", "", "") or (train_host_resource_time_left_seconds{resource!="open_files"} unless ignoring (resource) rank:train_run_start_time_seconds:not_running))
        or min by (namespace, run_id${keepLabels}, rank, host, node, pod, resource) (train_host_resource_time_left_seconds{resource="open_files"} unless ignoring (resource) rank:train_run_start_time_seconds:not_running))
  - record: run:train_layer_ranks:count
    expr: |-
      (count by (namespace, run_id${keepLabels}, pp_rank) (rank:train_run_start_time_seconds:current{state="running"}) and min by (namespace, run_id${keepLabels}, pp_rank) (train_layer_step{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running) == max by (namespace, run_id${keepLabels}, pp_rank) (train_layer_step{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_layer_ranks:count_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_layer_grad_norm:merged
    expr: |-
      (sqrt(sum by (namespace, run_id${keepLabels}, pp_rank, layer) (train_layer_grad_squares{rank=~".{1,2}"} unless ignoring (layer) rank:train_run_start_time_seconds:not_running) and count by (namespace, run_id${keepLabels}, pp_rank, layer) (train_layer_grad_squares{rank=~".{1,2}"} unless ignoring (layer) rank:train_run_start_time_seconds:not_running) == on (namespace, run_id${keepLabels}, pp_rank) group_left () run:train_layer_ranks:count)
      and on (namespace, run_id${keepLabels}) run:train_ranks:complete)
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_layer_grad_norm:merged_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_layer_weight_norm:merged
    expr: |-
      (sqrt(sum by (namespace, run_id${keepLabels}, pp_rank, layer) (train_layer_weight_squares{rank=~".{1,2}"} unless ignoring (layer) rank:train_run_start_time_seconds:not_running) and count by (namespace, run_id${keepLabels}, pp_rank, layer) (train_layer_weight_squares{rank=~".{1,2}"} unless ignoring (layer) rank:train_run_start_time_seconds:not_running) == on (namespace, run_id${keepLabels}, pp_rank) group_left () run:train_layer_ranks:count)
      and on (namespace, run_id${keepLabels}) run:train_ranks:complete)
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or run:train_layer_weight_norm:merged_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_weight_checksum:drifted
    expr: |-
      (group by (namespace, run_id${keepLabels}, rank, host, node, pod) (count_values without () ("weights_sum", train_weight_checksum{rank=~".{1,2}"} * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running)) and on (namespace, run_id${keepLabels}, replica_group, at_step) (2 * count by (namespace, run_id${keepLabels}, replica_group, at_step, weights_sum) (count_values without () ("weights_sum", train_weight_checksum{rank=~".{1,2}"} * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))) > on (namespace, run_id${keepLabels}, replica_group, at_step) group_left () count by (namespace, run_id${keepLabels}, replica_group, at_step) (count_values without () ("weights_sum", train_weight_checksum{rank=~".{1,2}"} * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running)))) unless on (namespace, run_id${keepLabels}, replica_group, at_step, weights_sum) (2 * count by (namespace, run_id${keepLabels}, replica_group, at_step, weights_sum) (count_values without () ("weights_sum", train_weight_checksum{rank=~".{1,2}"} * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running))) > on (namespace, run_id${keepLabels}, replica_group, at_step) group_left () count by (namespace, run_id${keepLabels}, replica_group, at_step) (count_values without () ("weights_sum", train_weight_checksum{rank=~".{1,2}"} * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running)))))
      or on (namespace, run_id${keepLabels}) group by (namespace, run_id${keepLabels}) (count by (namespace, run_id${keepLabels}, replica_group, at_step) (count by (namespace, run_id${keepLabels}, replica_group, at_step, weights_sum) (count_values without () ("weights_sum", train_weight_checksum{rank=~".{1,2}"} * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step{rank=~".{1,2}"} unless rank:train_run_start_time_seconds:not_running)))) > 1))
      unless on (namespace, run_id${keepLabels}) run:train_ranks:large or rank:train_weight_checksum:drifted_swept and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_lifetime:previous
    expr: |-
      (last_over_time(run:train_lifetime:state[10m]) or on (namespace, run_id${keepLabels}) last_over_time(run:train_lifetime:archive[${downtimeSeconds}s]))
      and on (namespace, run_id${keepLabels}) rank:train_run_start_time_seconds:current{rank="0"}
  - record: run:train_lifetime:reading
    expr: |-
      (label_replace(sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}), "of", "start", "", "")
      or label_replace(sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) + sum by (namespace, run_id${keepLabels}) (train_phase_time_seconds_total{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}), "of", "published", "", "")
      or label_replace((max by (namespace, run_id${keepLabels}) (rank:train_clock_offset_seconds:current{rank="0"} and ignoring (state) rank:train_run_start_time_seconds:current{rank="0"}) and abs(max by (namespace, run_id${keepLabels}) (rank:train_clock_offset_seconds:current{rank="0"} and ignoring (state) rank:train_run_start_time_seconds:current{rank="0"})) > 2 or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})), "of", "clock", "", "")
      or label_replace(sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) + sum by (namespace, run_id${keepLabels}) (train_phase_time_seconds_total{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) - sum by (namespace, run_id${keepLabels}) (train_last_step_timestamp_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}), "of", "since_step", "", "")
      or label_replace(sum by (namespace, run_id${keepLabels}) (train_step_max_duration_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}), "of", "longest_step", "", "")
      or label_replace((sum by (namespace, run_id${keepLabels}) (train_steps_total{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})), "of", "steps", "", "")
      or label_replace(clamp_min((sum by (namespace, run_id${keepLabels}) (train_steps_total{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})) - 1, 0), "of", "timed_steps", "", "")
      or label_replace(sum by (namespace, run_id${keepLabels}) (train_global_step{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) and (sum by (namespace, run_id${keepLabels}) (train_steps_total{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})) > 0, "of", "global_step", "", "")
      or label_replace(sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) and run:train_ranks:complete or max by (namespace, run_id${keepLabels}) (label_replace(sum by (namespace, run_id${keepLabels}) (run:train_ranks:count), "of", "seen", "", "") or run:train_lifetime:previous{of="gpus"}), "of", "gpus", "", "")
      or label_replace((sum by (namespace, run_id${keepLabels}) (train_phase_time_seconds_total{rank="0", phase=~"data|forward|backward|optimizer|other"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})), "of", "kept", "", "")
      or label_replace((sum by (namespace, run_id${keepLabels}) (train_phase_time_seconds_total{rank="0", phase=~"startup"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})), "of", "startup", "", "")
      or label_replace((sum by (namespace, run_id${keepLabels}) (train_phase_time_seconds_total{rank="0", phase=~"checkpoint"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})), "of", "checkpoint", "", "")
      or label_replace((sum by (namespace, run_id${keepLabels}) (train_phase_time_seconds_total{rank="0", phase=~"eval|generate"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})), "of", "eval", "", "")
      or label_replace((sum by (namespace, run_id${keepLabels}) (train_phase_time_seconds_total{rank="0", phase=~"idle"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})), "of", "downtime", "", ""))
      and on (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) unless (sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) - (max by (namespace, run_id${keepLabels}) (rank:train_clock_offset_seconds:current{rank="0"} and ignoring (state) rank:train_run_start_time_seconds:current{rank="0"}) and abs(max by (namespace, run_id${keepLabels}) (rank:train_clock_offset_seconds:current{rank="0"} and ignoring (state) rank:train_run_start_time_seconds:current{rank="0"})) > 2 or 0 * sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"})) < sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"start"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"clock"}) and sum by (namespace, run_id${keepLabels}) (train_run_start_time_seconds{rank="0"} and ignoring (state, phase) rank:train_run_start_time_seconds:current{rank="0"}) != sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"start"})))
  - record: run:train_lifetime:change
    expr: |-
      run:train_lifetime:reading{of=~"steps|timed_steps|kept|startup|checkpoint|eval|downtime"} - (run:train_lifetime:previous and on (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"}) == sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"start"})))
      or run:train_lifetime:reading{of=~"steps|timed_steps|kept|startup|checkpoint|eval|downtime"}
  - record: run:train_lifetime:open
    expr: |-
      (clamp_min(sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"since_step"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"startup|checkpoint|eval|downtime"}), 0) < sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"kept"}) or sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"kept"})) and (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"steps"}) > 0)
      or (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"open"}) and (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"}) == sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"start"})) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) + (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"kept"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"}))
  - record: run:train_lifetime:moves
    expr: |-
      label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"kept"}) - run:train_lifetime:open) / (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"timed_steps"}) > 0 == sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"timed_steps"})) < sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"startup"}) or sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"startup"}) and (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"kept"}) - run:train_lifetime:open) / (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"timed_steps"}) > 0 == sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"timed_steps"})), "of", "first_step", "", "")
      or label_replace((run:train_lifetime:open > 10 > ${stallSteps} * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"longest_step"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "of", "stall", "", "")
      or label_replace((run:train_lifetime:open > 10 > ${stallSteps} * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"longest_step"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) - (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"stall"}) and (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"}) == sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"start"})) unless (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"steps"}) > 0) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "of", "new_stall", "", "")
      or label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"open"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"stall"})) unless (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"}) == sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"start"})), "of", "cut_short", "", "")
      or label_replace(clamp_min(sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"published"}) - (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"clock"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"clock"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), 0) unless (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"}) == sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"start"})), "of", "gap", "", "")
      or label_replace(clamp((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"global_step"}) + sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"steps"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"global_step"})) / (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"kept_steps"}) > 0), 0, 1) and (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"steps"}) > 0), "of", "undone", "", "")
  - record: run:train_lifetime_seconds:sum
    expr: |-
      clamp_min(sum by (namespace, run_id${keepLabels}, part) (
        run:train_lifetime:previous{of="seconds"}
        or label_replace(run:train_lifetime:change{of=~"kept|startup|checkpoint|eval|downtime"}, "part", "$1", "of", "(.*)")
        or label_replace(-(sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"first_step"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "part", "startup", "", "")
        or label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"cut_short"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) + (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"undone"}) * (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of="seconds", part="kept"}) - (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"open"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"stall"}))) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "part", "repeated", "", "")
        or label_replace(sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"new_stall"}), "part", "stall", "", "")
        or label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"first_step"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) - ((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"cut_short"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) + (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"undone"}) * (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of="seconds", part="kept"}) - (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"open"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"stall"}))) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) + sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"new_stall"})), "part", "kept", "", "")
        or label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"gap"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "part", "downtime", "", "")), 0)
      and on (namespace, run_id${keepLabels}) run:train_lifetime:reading
  - record: run:train_lifetime_gpu_seconds:sum
    expr: |-
      clamp_min(sum by (namespace, run_id${keepLabels}, part) (
        run:train_lifetime:previous{of="gpu_seconds"}
        or label_replace(run:train_lifetime:change{of=~"kept|startup|checkpoint|eval|downtime"} * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"gpus"}), "part", "$1", "of", "(.*)")
        or label_replace(-(sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"first_step"}) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"gpus"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "part", "startup", "", "")
        or label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"cut_short"}) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"gpus"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) + (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"undone"}) * (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of="gpu_seconds", part="kept"}) - (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"open"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"stall"})) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"gpus"})) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "part", "repeated", "", "")
        or label_replace(sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"new_stall"}) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"gpus"}), "part", "stall", "", "")
        or label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"first_step"}) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"gpus"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) - ((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"cut_short"}) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"gpus"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) + (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"undone"}) * (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of="gpu_seconds", part="kept"}) - (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"open"}) - sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"stall"})) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"gpus"})) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) + sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"new_stall"}) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"gpus"})), "part", "kept", "", "")
        or label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"gap"}) * on (namespace, run_id${keepLabels}) group_left () sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"gpus"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "part", "downtime", "", "")), 0)
      and on (namespace, run_id${keepLabels}) run:train_lifetime:reading
  - record: run:train_lifetime_goodput:ratio
    expr: |-
      sum by (namespace, run_id${keepLabels}) (run:train_lifetime_seconds:sum{part="kept"}) / (sum by (namespace, run_id${keepLabels}) (run:train_lifetime_seconds:sum) > 0)
  - record: run:train_lifetime:state
    expr: |-
      run:train_lifetime:reading
      or label_replace(run:train_lifetime:open, "of", "open", "", "")
      or label_replace(sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"stall"}), "of", "stall", "", "")
      or label_replace((sum by (namespace, run_id${keepLabels}) (run:train_lifetime:previous{of=~"kept_steps"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})) * (1 - (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"undone"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"}))) + sum by (namespace, run_id${keepLabels}) (run:train_lifetime:change{of=~"timed_steps"}) + (count by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of="first_step"}) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_lifetime:reading{of=~"start"})), "of", "kept_steps", "", "")
      or label_replace(run:train_lifetime_seconds:sum, "of", "seconds", "", "")
      or label_replace(run:train_lifetime_gpu_seconds:sum, "of", "gpu_seconds", "", "")
      or (run:train_lifetime:previous{of="global_step"} and on (namespace, run_id${keepLabels}) run:train_lifetime:reading)
  - record: run:train_lifetime:archive
    expr: |-
      last_over_time(run:train_lifetime:state[2m])
      unless on (namespace, run_id${keepLabels}) (run:train_lifetime:state and on (namespace, run_id${keepLabels}) last_over_time(run:train_lifetime:archive[1h]))
  - record: run:train_phase_time_seconds_total:avg
    expr: |-
      avg by (namespace, run_id${keepLabels}, phase) (avg by (namespace, run_id${keepLabels}, phase, pp_rank) (train_phase_time_seconds_total{rank=~".{1,3}|.*00"} unless ignoring (phase) rank:train_run_start_time_seconds:replaced))
  - record: run:train_phase_time:increase
    expr: |-
      ((clamp_min(run:train_phase_time_seconds_total:avg - run:train_phase_time_seconds_total:avg offset ${windowSeconds}s, 0) and on (namespace, run_id${keepLabels}) (run:train_ranks:complete offset ${windowSeconds}s and run:train_run_start_time_seconds:latest - run:train_run_start_time_seconds:latest offset ${windowSeconds}s < 1))
        or (run:train_phase_time_seconds_total:avg and on (namespace, run_id${keepLabels}) run:train_run_start_time_seconds:latest > time() - 2 * ${windowSeconds}))
      and on (namespace, run_id${keepLabels}) run:train_ranks:complete
  - record: run:train_phase_time:ratio
    expr: |-
      run:train_phase_time:increase / on (namespace, run_id${keepLabels}) group_left () (sum by (namespace, run_id${keepLabels}) (run:train_phase_time:increase) > 0)
  - record: run:train_goodput:ratio
    expr: |-
      clamp_min(sum by (namespace, run_id${keepLabels}) (run:train_phase_time_seconds_total:avg{phase=~"data|forward|backward|optimizer|other"})
        - ((run:train_idle_seconds:hung unless on (namespace, run_id${keepLabels}) run:train_phase_active:paused) or (sum by (namespace, run_id${keepLabels}) (run:train_lifetime:moves{of=~"stall"}) unless run:train_idle_seconds:current) or 0 * sum by (namespace, run_id${keepLabels}) (run:train_phase_time_seconds_total:avg)), 0)
      / (sum by (namespace, run_id${keepLabels}) (run:train_phase_time_seconds_total:avg) > 0)
  - record: run:train_padding_tokens:ratio
    expr: |-
      avg by (namespace, run_id${keepLabels}) (avg by (namespace, run_id${keepLabels}, pp_rank) (rate(train_padding_tokens_total{rank=~".{1,3}|.*00"}[${windowSeconds}s]) unless rank:train_run_start_time_seconds:not_running)) / (avg by (namespace, run_id${keepLabels}) (avg by (namespace, run_id${keepLabels}, pp_rank) (rate(train_tokens_total{rank=~".{1,3}|.*00"}[${windowSeconds}s]) unless rank:train_run_start_time_seconds:not_running)) > 0)
  - alert: TrainStalled
    expr: |-
      ((((group by (namespace, run_id${keepLabels}, rank, host, node, pod) (run:train_stall:culprit)
      * on (namespace, run_id${keepLabels}) group_left () (run:train_idle_seconds:current and run:train_status:code == 5)
      or on (namespace, run_id${keepLabels}) (run:train_idle_seconds:current and run:train_status:code == 5)) * on (namespace, run_id${keepLabels}, rank, host, node, pod) group_left (place) group by (namespace, run_id${keepLabels}, rank, host, node, pod, place) (topk by (namespace, run_id${keepLabels}, rank, host, node, pod) (1, ALERTS{alertname="TrainStalled", place!="", rank!=""} or group by (namespace, run_id${keepLabels}, place) (ALERTS{alertname="TrainStalled", place!="", rank=""})
        or on (namespace, run_id${keepLabels}, rank, host, node, pod) ((train_incident_info{kind="stall", place!=""} unless ignoring (kind, place, role) rank:train_run_start_time_seconds:not_running) or count by (namespace, run_id${keepLabels}, place) (train_incident_info{kind="stall", place!=""} unless ignoring (kind, place, role) rank:train_run_start_time_seconds:not_running))))
      or on (namespace, run_id${keepLabels}, rank, host, node, pod) (group by (namespace, run_id${keepLabels}, rank, host, node, pod) (run:train_stall:culprit)
      * on (namespace, run_id${keepLabels}) group_left () (run:train_idle_seconds:current and run:train_status:code == 5)
      or on (namespace, run_id${keepLabels}) (run:train_idle_seconds:current and run:train_status:code == 5)))) * on (namespace, run_id${keepLabels}, rank) group_left (host, node, pod) topk by (namespace, run_id${keepLabels}) (1, group by (namespace, run_id${keepLabels}, host, node, pod) (ALERTS{alertname="TrainStalled", host!="", rank=""} or on (namespace, run_id${keepLabels}) run:train_host_network_errors:suspect))
      or on (namespace, run_id${keepLabels}) (((group by (namespace, run_id${keepLabels}, rank, host, node, pod) (run:train_stall:culprit)
      * on (namespace, run_id${keepLabels}) group_left () (run:train_idle_seconds:current and run:train_status:code == 5)
      or on (namespace, run_id${keepLabels}) (run:train_idle_seconds:current and run:train_status:code == 5)) * on (namespace, run_id${keepLabels}, rank, host, node, pod) group_left (place) group by (namespace, run_id${keepLabels}, rank, host, node, pod, place) (topk by (namespace, run_id${keepLabels}, rank, host, node, pod) (1, ALERTS{alertname="TrainStalled", place!="", rank!=""} or group by (namespace, run_id${keepLabels}, place) (ALERTS{alertname="TrainStalled", place!="", rank=""})
        or on (namespace, run_id${keepLabels}, rank, host, node, pod) ((train_incident_info{kind="stall", place!=""} unless ignoring (kind, place, role) rank:train_run_start_time_seconds:not_running) or count by (namespace, run_id${keepLabels}, place) (train_incident_info{kind="stall", place!=""} unless ignoring (kind, place, role) rank:train_run_start_time_seconds:not_running))))
      or on (namespace, run_id${keepLabels}, rank, host, node, pod) (group by (namespace, run_id${keepLabels}, rank, host, node, pod) (run:train_stall:culprit)
      * on (namespace, run_id${keepLabels}) group_left () (run:train_idle_seconds:current and run:train_status:code == 5)
      or on (namespace, run_id${keepLabels}) (run:train_idle_seconds:current and run:train_status:code == 5)))))
    for: ${confirmSeconds}s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: no step for {{ $value | humanizeDuration }}, and {{ if $labels.rank }}rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} is stuck{{ with $labels.place }} in {{ . }}{{ end }}{{ else }}no rank that reports is seen to hold the others up{{ with $labels.place }}. Most are in {{ . }}{{ end }}{{ end }}.{{ if and $labels.host (not $labels.rank) }} The network errors point to {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }}.{{ end }}'
      description: '{{ if $labels.rank }}Read that rank''s stack.{{ else }}Check the network, and that all ranks call the same collectives.{{ end }} To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-ranks?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainRankFailed
    expr: |-
      max without (attempt) (run:train_failure_timestamp_seconds:first) and on (namespace, run_id${keepLabels}) run:train_status:code == 7
    for: ${restartSeconds}s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: {{ if eq $labels.state "unknown" }}ranks failed on losing touch with a peer{{ else }}rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} {{ if eq $labels.kind "oom" }}ran out of memory{{ else if eq $labels.state "lost" }}was killed or crashed{{ else if eq $labels.state "stuck" }}was stuck{{ else if eq $labels.state "stopped" }}was stopped{{ else if eq $labels.state "finished" }}finished early{{ else }}failed{{ end }}{{ with $labels.place }} in {{ . }}{{ end }}{{ if match "stuck|stopped|finished" $labels.state }}, the others then failed{{ end }}{{ end }}, and the run has not restarted.{{ if and $labels.host (not $labels.rank) }} The network errors point to {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }}.{{ end }}'
      description: '{{ if eq $labels.state "lost" }}Look for the OOM killer or an Xid in dmesg on {{ or $labels.node $labels.host }}.{{ else if eq $labels.state "stopped" }}Ask the scheduler why it was stopped.{{ else if eq $labels.state "unknown" }}No rank shows a cause. Check the network.{{ else }}Read that rank''s own output.{{ end }} To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-ranks?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainRanksMissing
    expr: |-
      ((((sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) or 0 * run:train_run_start_time_seconds:latest) * on (namespace, run_id${keepLabels}) group_left (world_size) group by (namespace, run_id${keepLabels}, world_size) (topk by (namespace, run_id${keepLabels}) (1, group by (namespace, run_id${keepLabels}, world_size) (run:train_run_info:newest or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, last_over_time(run:train_run_info:newest[1h])))))
      or on (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) or 0 * run:train_run_start_time_seconds:latest))
      and on (namespace, run_id${keepLabels}) run:train_status:code == 6 and on (namespace, run_id${keepLabels}) run:train_last_step_timestamp_seconds:latest < time() - ${restartSeconds}) * on (namespace, run_id${keepLabels}) group_left (host, node, pod) group by (namespace, run_id${keepLabels}, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, run:train_failure_timestamp_seconds:first))
      or on (namespace, run_id${keepLabels}) (((sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) or 0 * run:train_run_start_time_seconds:latest) * on (namespace, run_id${keepLabels}) group_left (world_size) group by (namespace, run_id${keepLabels}, world_size) (topk by (namespace, run_id${keepLabels}) (1, group by (namespace, run_id${keepLabels}, world_size) (run:train_run_info:newest or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, last_over_time(run:train_run_info:newest[1h])))))
      or on (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) or 0 * run:train_run_start_time_seconds:latest))
      and on (namespace, run_id${keepLabels}) run:train_status:code == 6 and on (namespace, run_id${keepLabels}) run:train_last_step_timestamp_seconds:latest < time() - ${restartSeconds}))
    for: ${confirmSeconds}s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: no step ends, and only {{ $value }}{{ with $labels.world_size }} of {{ . }}{{ end }} ranks report as running.{{ if $labels.host }} The first to go was {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }}.{{ end }}'
      description: '{{ if $labels.host }}Ask the scheduler what became of {{ or $labels.node $labels.host }}, and restart the job.{{ else }}Read the log of a pod or node that has no rank. It may hang before it calls instrument.{{ end }} To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-ranks?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainScrapeGap
    expr: |-
      ((((sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) or 0 * run:train_run_start_time_seconds:latest) * on (namespace, run_id${keepLabels}) group_left (world_size) group by (namespace, run_id${keepLabels}, world_size) (topk by (namespace, run_id${keepLabels}) (1, group by (namespace, run_id${keepLabels}, world_size) (run:train_run_info:newest or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, last_over_time(run:train_run_info:newest[1h])))))
      or on (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) or 0 * run:train_run_start_time_seconds:latest))
      and on (namespace, run_id${keepLabels}) run:train_status:code >= 2 <= 5 and on (namespace, run_id${keepLabels}) run:train_run_info:newest and on (namespace, run_id${keepLabels}) run:train_last_step_timestamp_seconds:max
      unless on (namespace, run_id${keepLabels}) (run:train_ranks:complete or run:train_end_timestamp_seconds:open or (host:train_silence_timestamp_seconds:since_last_step unless on (namespace, run_id${keepLabels}) run:train_status:code == 5 unless on (namespace, run_id${keepLabels}) ALERTS{alertname="TrainScrapeGap", alertstate="firing"}))) * on (namespace, run_id${keepLabels}) group_left (host, node, pod) group by (namespace, run_id${keepLabels}, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (ALERTS{alertname="TrainScrapeGap"} and on (namespace, run_id${keepLabels}, host, node, pod) host:train_silence_timestamp_seconds:first) or on (namespace, run_id${keepLabels}) bottomk by (namespace, run_id${keepLabels}) (1, host:train_silence_timestamp_seconds:first)))
      or on (namespace, run_id${keepLabels}) (((sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) or 0 * run:train_run_start_time_seconds:latest) * on (namespace, run_id${keepLabels}) group_left (world_size) group by (namespace, run_id${keepLabels}, world_size) (topk by (namespace, run_id${keepLabels}) (1, group by (namespace, run_id${keepLabels}, world_size) (run:train_run_info:newest or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, last_over_time(run:train_run_info:newest[1h])))))
      or on (namespace, run_id${keepLabels}) (sum by (namespace, run_id${keepLabels}) (run:train_ranks:count{state="running"}) or 0 * run:train_run_start_time_seconds:latest))
      and on (namespace, run_id${keepLabels}) run:train_status:code >= 2 <= 5 and on (namespace, run_id${keepLabels}) run:train_run_info:newest and on (namespace, run_id${keepLabels}) run:train_last_step_timestamp_seconds:max
      unless on (namespace, run_id${keepLabels}) (run:train_ranks:complete or run:train_end_timestamp_seconds:open or (host:train_silence_timestamp_seconds:since_last_step unless on (namespace, run_id${keepLabels}) run:train_status:code == 5 unless on (namespace, run_id${keepLabels}) ALERTS{alertname="TrainScrapeGap", alertstate="firing"}))))
    for: ${restartSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: only {{ $value }}{{ with $labels.world_size }} of {{ . }}{{ end }} ranks report as running. This is a gap in the monitoring, and no fault of the run.{{ if $labels.host }} {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} cannot be scraped.{{ end }}'
      description: 'Look at Prometheus''s targets, the bind address and the network policies. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-ranks?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainRunVanished
    expr: |-
      ((run:train_status:code == 8) * on (namespace, run_id${keepLabels}) group_left (host, node, pod) group by (namespace, run_id${keepLabels}, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, bottomk by (namespace, run_id${keepLabels}) (1, host:train_silence_timestamp_seconds:first) and on (namespace, run_id${keepLabels}) count by (namespace, run_id${keepLabels}) (host:train_silence_timestamp_seconds:first) == 1))
      or on (namespace, run_id${keepLabels}) (run:train_status:code == 8))
    for: ${restartSeconds}s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: no rank reports any more, and none was seen to finish.{{ if $labels.host }} It was last seen on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }}.{{ end }}'
      description: 'Ask the scheduler whether the job was preempted, evicted or deleted. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-run?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainRestartLoop
    expr: |-
      changes((max by (namespace, run_id${keepLabels}) (floor(rank:train_run_start_time_seconds:current{rank="0"})))[30m:30s]) >= ${restartLoop}
      and run:train_status:code >= 2 <= 8
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: restarted {{ $value }} times in 30 minutes.'
      description: 'See on the Ranks board whether the same node fails each time, and read the log of the attempt before this one. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-ranks?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainNoProgress
    expr: |-
      run:train_global_step:highest and run:train_global_step:rose_at < time() - ${noProgressSeconds}
      and run:train_run_start_time_seconds:latest > run:train_run_start_time_seconds:first_retry + ${noProgressSeconds} / 6 > time() - ${noProgressSeconds}
      unless max_over_time(run:train_status:code[${restartSeconds}s]) <= 1
      unless on (namespace, run_id${keepLabels}) ALERTS{alertname=~"TrainRestartLoop"}
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: it keeps restarting, and has not got past step {{ $value | printf "%.0f" }}.'
      description: 'See on the Ranks board how each attempt ended. It may need to save more often. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-ranks?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainTargetHasNoRank
    expr: instance:train_ranks:none
    for: ${noRankSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Target {{ or $labels.node $labels.instance }}{{ with $labels.pod }} (pod {{ . }}){{ end }}: no rank has reported from it.'
      description: 'It may hang before it calls instrument, or serve on another address. To learn more, run: {{ if $labels.pod }}kubectl logs {{ $labels.pod }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }} --all-containers{{ else }}otel-train why {{ $labels.instance }}{{ end }}'
      dashboard_url: /d/otel-train-runs?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainNeverStarts
    expr: |-
      (workload:train_ranks:none_since < time() - ${noRankSeconds} - ${intervalSeconds} or (last_over_time(workload:train_ranks:none_since[${restartSeconds}s]) < time() - ${noRankSeconds} - ${intervalSeconds} and on (namespace, job, workload${keepLabels}) ALERTS{alertname="TrainNeverStarts"}))
      unless on (namespace, job, workload${keepLabels}) ALERTS{alertname="TrainTargetHasNoRank", alertstate="firing"}
    labels:
      severity: warning
    annotations:
      summary: 'Job {{ or $labels.workload $labels.job }}: its pods keep being replaced, and no rank has reported from any.'
      description: 'It may never leave its rendezvous, or fail before it calls instrument. To learn more, run: kubectl {{ with $labels.workload }}logs job/{{ . }} --all-containers{{ else }}get pods{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-runs?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainLossNotFinite
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (bottomk by (namespace, run_id${keepLabels}) (1, rank:train_finite_steps:count))
      and on (namespace, run_id${keepLabels}) (run:train_loss:not_finite == 1 or increase(run:train_nonfinite_steps_total:max[${windowSeconds}s]) >= ${nonfiniteSteps})
    for: ${confirmSeconds}s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: the loss is not finite, first on rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }}.'
      description: 'Stop the run and go back to a checkpoint from before the first such step. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-run?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainLossSpike
    expr: |-
      run:train_loss_max:max / (quantile_over_time(0.5, run:train_loss_max:max[1h] offset ${windowSeconds}s) > 0) > ${lossSpikeFactor}
      unless run:train_global_step:max < max_over_time(run:train_global_step:max[1h])
      unless on (namespace, run_id${keepLabels}) ALERTS{alertname=~"TrainLossNotFinite"}
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the highest loss is {{ $value | printf "%.1f" }} times its usual value.'
      description: 'Watch the loss. If it does not fall back within some tens of steps, go back to a checkpoint. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-run?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainStepsSkipped
    expr: |-
      run:train_skipped_steps:ratio > ${skippedShare}
      unless on (namespace, run_id${keepLabels}) ALERTS{alertname=~"TrainLossNotFinite"}
    for: ${persistSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the gradient scaler skips {{ $value | humanizePercentage }} of the steps.'
      description: 'Look at the loss scale. If it keeps falling, train in bf16. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-run?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainOutOfMemory
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (rank:train_device_ooms:increase) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainOutOfMemory"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, rank:train_device_ooms:increase))
      unless on (namespace, run_id${keepLabels}) run:train_status:code == 0
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} ran out of memory.'
      description: 'See on the Memory board whether memory grew steadily, as in a leak, or peaked at once. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-memory?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainGpuEccError
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (rank:train_gpu_uncorrected_ecc_errors:increase) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainGpuEccError"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, rank:train_gpu_uncorrected_ecc_errors:increase))
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the GPU of rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} had a memory error that ECC could not correct.'
      description: 'Drain {{ or $labels.node $labels.host }}, and resume from a checkpoint written before the error. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-memory?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainAllocatorRetries
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (rank:train_device_alloc_retries:increase >= ${allocatorRetries}) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainAllocatorRetries"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, rank:train_device_alloc_retries:increase >= ${allocatorRetries}))
      and on (namespace, run_id${keepLabels}) run:train_status:code >= 3 <= 4
      unless on (namespace, run_id${keepLabels}) ALERTS{alertname=~"TrainOutOfMemory"}
    for: ${persistSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} keeps emptying its memory cache in order to allocate.'
      description: 'Lower the micro-batch, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-memory?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainMemoryGrowing
    expr: |-
      ((-max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (-(rank:train_device_memory_time_left_seconds:least < ${memoryLeftSeconds} unless rank:train_device_memory_time_left_seconds:least > on (namespace, run_id${keepLabels}) group_left () run:train_eta_seconds:estimate)) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainMemoryGrowing"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, -(rank:train_device_memory_time_left_seconds:least < ${memoryLeftSeconds} unless rank:train_device_memory_time_left_seconds:least > on (namespace, run_id${keepLabels}) group_left () run:train_eta_seconds:estimate)))) * on (namespace, run_id${keepLabels}, rank, host, node, pod) group_left (part) group by (namespace, run_id${keepLabels}, rank, host, node, pod, part) (topk by (namespace, run_id${keepLabels}, rank, host, node, pod) (1, rank:train_device_memory_time_left_seconds:least))
      or on (namespace, run_id${keepLabels}, rank, host, node, pod) (-max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (-(rank:train_device_memory_time_left_seconds:least < ${memoryLeftSeconds} unless rank:train_device_memory_time_left_seconds:least > on (namespace, run_id${keepLabels}) group_left () run:train_eta_seconds:estimate)) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainMemoryGrowing"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, -(rank:train_device_memory_time_left_seconds:least < ${memoryLeftSeconds} unless rank:train_device_memory_time_left_seconds:least > on (namespace, run_id${keepLabels}) group_left () run:train_eta_seconds:estimate)))))
      unless on (namespace, run_id${keepLabels}) ALERTS{alertname=~"TrainOutOfMemory"}
    for: ${confirmSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the part {{ $labels.part }} of the memory keeps growing on rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }}, and the device will be full in {{ $value | humanizeDuration }}.'
      description: 'Make sure that there is a recent checkpoint, then look for tensors that are kept. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-memory?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainHostRunningOut
    expr: |-
      min by (namespace, run_id${keepLabels}, rank, host, node, pod, resource) ((rank:train_host_resource_time_left_seconds:least < ${resourceLeftSeconds} unless rank:train_host_resource_time_left_seconds:least > on (namespace, run_id${keepLabels}) group_left () run:train_eta_seconds:estimate) and on (namespace, run_id${keepLabels}, rank, host, node, pod, resource) ALERTS{alertname="TrainHostRunningOut"}
      or on (namespace, run_id${keepLabels}) bottomk by (namespace, run_id${keepLabels}) (1, (rank:train_host_resource_time_left_seconds:least < ${resourceLeftSeconds} unless rank:train_host_resource_time_left_seconds:least > on (namespace, run_id${keepLabels}) group_left () run:train_eta_seconds:estimate)))
    for: ${confirmSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: {{ $labels.resource }} {{ if $value }}will run out in {{ $value | humanizeDuration }}{{ else }}has no room left{{ end }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }}{{ with $labels.rank }}, in rank {{ . }}{{ end }}.'
      description: 'Make sure that there is a recent checkpoint, then find out what grows. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-memory?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainReplicasDrifted
    expr: |-
      (max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (last_over_time(rank:train_weight_checksum:drifted{rank!=""}[10m])) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainReplicasDrifted"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, last_over_time(rank:train_weight_checksum:drifted{rank!=""}[10m])))
      or on (namespace, run_id${keepLabels}) max by (namespace, run_id${keepLabels}, rank, host, node, pod) (last_over_time(rank:train_weight_checksum:drifted[10m])))
      unless on (namespace, run_id${keepLabels}) run:train_status:code == 0
    for: ${confirmSeconds}s
    labels:
      severity: critical
    annotations:
      summary: 'Run {{ $labels.run_id }}: {{ if $labels.rank }}the weights of rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} differ from those of its replicas{{ else }}the replicas'' weights differ, and no majority shows which are right{{ end }}.'
      description: 'Resume from an earlier checkpoint. The run''s logs have the step at which they parted. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-run?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainMemoryNearlyFull
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (rank:train_device_memory:top_ratio > ${memoryShare}) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainMemoryNearlyFull"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, rank:train_device_memory:top_ratio > ${memoryShare}))
      unless on (namespace, run_id${keepLabels}) ALERTS{alertname=~"TrainOutOfMemory|TrainAllocatorRetries|TrainMemoryGrowing"}
    for: ${persistSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} has peaked at {{ $value | humanizePercentage }} of its device''s memory.'
      description: 'Make sure that there is a recent checkpoint, since one longer batch may end the run. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-memory?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainGpuThrottled
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (count_over_time(rank:train_gpu_throttled:active[${windowSeconds}s])) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainGpuThrottled"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, count_over_time(rank:train_gpu_throttled:active[${windowSeconds}s])))
      and on (namespace, run_id${keepLabels}) run:train_status:code >= 3 <= 4
    for: ${persistSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the GPU of rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} is held back by heat or by its power supply.'
      description: 'Move the job off {{ or $labels.node $labels.host }}, and have its cooling and power looked at. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-memory?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainInputBound
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (rank:train_phase_time:high_data_ratio) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainInputBound"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, rank:train_phase_time:high_data_ratio))
      and on (namespace, run_id${keepLabels}) run:train_status:code >= 3 <= 4
    for: ${persistSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} waits for data {{ $value | humanizePercentage }} of the time.'
      description: 'If all ranks wait, add loader workers. If not, look at the storage and CPUs of {{ or $labels.node $labels.host }}. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-run?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainStraggler
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, (rank:train_busy_time:top_excess > ${stragglerShare}) and on (namespace, run_id${keepLabels}, rank, host, node, pod) ALERTS{alertname="TrainStraggler"})
      or on (namespace, run_id${keepLabels}) topk by (namespace, run_id${keepLabels}) (1, rank:train_busy_time:top_excess > ${stragglerShare}))
      and on (namespace, run_id${keepLabels}) run:train_status:code >= 3 <= 4
      unless on (namespace, run_id${keepLabels}, rank) ALERTS{alertname=~"TrainInputBound|TrainGpuThrottled|TrainAllocatorRetries"}
    for: ${persistSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: the others wait for rank {{ $labels.rank }} on {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }} {{ $value | humanizePercentage }} of the time.'
      description: 'Check the token imbalance on the Ranks board, and then what else runs on {{ or $labels.node $labels.host }}. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-ranks?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainThroughputDrop
    expr: |-
      ((1 - (run:train_device_tokens_per_second:sum / quantile_over_time(0.5, run:train_device_tokens_per_second:sum[3h] offset ${windowSeconds}s) or quantile_over_time(0.5, run:train_step_duration_seconds:avg[3h] offset ${windowSeconds}s) / run:train_step_duration_seconds:avg) > ${throughputDrop}) * on (namespace, run_id${keepLabels}, rank) group_left (host, node, pod) topk by (namespace, run_id${keepLabels}) (1, group by (namespace, run_id${keepLabels}, host, node, pod) (ALERTS{alertname="TrainThroughputDrop", host!="", rank=""} or on (namespace, run_id${keepLabels}) run:train_host_network_errors:suspect))
      or on (namespace, run_id${keepLabels}) (1 - (run:train_device_tokens_per_second:sum / quantile_over_time(0.5, run:train_device_tokens_per_second:sum[3h] offset ${windowSeconds}s) or quantile_over_time(0.5, run:train_step_duration_seconds:avg[3h] offset ${windowSeconds}s) / run:train_step_duration_seconds:avg) > ${throughputDrop}))
      and on (namespace, run_id${keepLabels}) run:train_status:code >= 3 <= 4
      unless on (namespace, run_id${keepLabels}) ALERTS{alertname=~"TrainInputBound|TrainStraggler|TrainGpuThrottled|TrainAllocatorRetries"}
    for: ${persistSeconds}s
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: throughput is {{ $value | humanizePercentage }} below its usual value.{{ if and $labels.host (not $labels.rank) }} The network errors point to {{ or $labels.node $labels.host }}{{ with $labels.pod }} (pod {{ . }}){{ end }}.{{ end }}'
      description: 'See on the Run board which phase has grown. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-run?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
  - alert: TrainCheckpointStale
    expr: |-
      (time() - (last_over_time(run:train_last_checkpoint_timestamp_seconds:max[1d]) > run:train_run_start_time_seconds:latest or (run:train_run_start_time_seconds:latest and last_over_time(run:train_last_checkpoint_timestamp_seconds:max[1d])))) > ${checkpointSeconds}
      and on (namespace, run_id${keepLabels}) run:train_status:code >= 3 <= 4
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run_id }}: no checkpoint for {{ $value | humanizeDuration }}.'
      description: 'Look for errors from the checkpoint''s writer, and for a full disk. To learn more, run: otel-train why --prometheus {{ $externalURL }}{{ with $labels.run_id }} --run{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}{{ with $labels.namespace }} --namespace{{ if match `^\w[\w.-]*$` . }} {{ . }}{{ else }}=''{{ reReplaceAll `''` `''\''''` . }}''{{ end }}{{ end }}'
      dashboard_url: /d/otel-train-run?{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
- name: otel-train-trends
  interval: ${trendSeconds}s
  rules:
  - record: run:train_last_checkpoint_timestamp_seconds:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}) ((train_last_checkpoint_timestamp_seconds - (rank:train_clock_offset_seconds:current and abs(rank:train_clock_offset_seconds:current) > 2) or train_last_checkpoint_timestamp_seconds) unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_nonfinite_steps_total:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_nonfinite_steps_total unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_tokens_per_second:min_swept
    expr: |-
      (min by (namespace, run_id${keepLabels}) (train_device_tokens_per_second unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_tokens_per_second:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_device_tokens_per_second unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_memory_allocated_bytes:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_device_memory_allocated_bytes unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_memory_peak_allocated_bytes:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_device_memory_peak_allocated_bytes unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_memory_peak_reserved_bytes:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_device_memory_peak_reserved_bytes unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_device_memory_capacity_bytes:min_swept
    expr: |-
      (min by (namespace, run_id${keepLabels}) (train_device_memory_capacity_bytes unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_host_memory_resident_bytes:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_host_memory_resident_bytes unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_host_resource_used_ratio:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}, resource) (train_host_resource_used_ratio unless ignoring (resource) rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_gpu_power_watts:min_swept
    expr: |-
      (min by (namespace, run_id${keepLabels}) (train_gpu_power_watts unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_gpu_power_limit_watts:min_swept
    expr: |-
      (min by (namespace, run_id${keepLabels}) (train_gpu_power_limit_watts unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_gpu_energy_joules_total:sum_swept
    expr: |-
      (sum by (namespace, run_id${keepLabels}) (train_gpu_energy_joules_total unless rank:train_run_start_time_seconds:replaced))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_gpu_temperature_celsius:max_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}) (train_gpu_temperature_celsius unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_custom:avg_swept
    expr: |-
      (avg by (namespace, run_id${keepLabels}, name) (train_custom unless ignoring (name) rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_collectives_total:overdue_swept
    expr: |-
      ((train_collectives_total and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) unless rank:train_run_start_time_seconds:not_running)
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_stall:signs_swept
    expr: |-
      (sum by (namespace, run_id${keepLabels}, rank, host, node, pod, sign) ((label_replace(1 * ((train_telemetry_age_seconds and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) > bool 5), "sign", "silent", "", "")
        or label_replace(8 * ((train_telemetry_age_seconds and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) > bool 5 and on (run_id, rank, host, node, pod, dp_rank, namespace, job, instance) train_run_info{device="cpu"}), "sign", "silent_on_cpu", "", "")
        or label_replace(4 * ((irate(train_busy_time_seconds_total[${windowSeconds}s]) and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) > bool 0.5), "sign", "working", "", "")
        or label_replace(2 * (rank:train_collectives_total:overdue_swept == bool on (namespace, run_id${keepLabels}, pp_rank) group_left () (min by (namespace, run_id${keepLabels}, pp_rank) (rank:train_collectives_total:overdue_swept) < max by (namespace, run_id${keepLabels}, pp_rank) (rank:train_collectives_total:overdue_swept))), "sign", "behind", "", "")
        or label_replace(2 * ((rank:train_run_start_time_seconds:current{state="running", dp_rank=""} and on (namespace, run_id${keepLabels}) run:train_idle_seconds:current > ${stallSeconds} / 2) * 0 + on (namespace, run_id${keepLabels}) group_left () (group by (namespace, run_id${keepLabels}) (rank:train_run_start_time_seconds:current{state="running", dp_rank!="", rank=~".{1,2}|.*00"}) or 0 * run:train_idle_seconds:current)), "sign", "early", "", "")) unless ignoring (sign, state) rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_device_alloc_retries_total:nonzero_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}, rank, host, node, pod) (last_over_time(train_device_alloc_retries_total[2m]) > 0 unless rank:train_run_start_time_seconds:replaced))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_gpu_uncorrected_ecc_errors_total:nonzero_swept
    expr: |-
      (max by (namespace, run_id${keepLabels}, rank, host, node, pod) (last_over_time(train_gpu_uncorrected_ecc_errors_total[2m]) > 0 unless rank:train_run_start_time_seconds:replaced))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_device_memory:top_ratio_swept
    expr: |-
      (topk by (namespace, run_id${keepLabels}) (10, train_device_memory_peak_allocated_bytes / train_device_memory_capacity_bytes unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_layer_ranks:count_swept
    expr: |-
      (count by (namespace, run_id${keepLabels}, pp_rank) (rank:train_run_start_time_seconds:current{state="running"}) and min by (namespace, run_id${keepLabels}, pp_rank) (train_layer_step unless rank:train_run_start_time_seconds:not_running) == max by (namespace, run_id${keepLabels}, pp_rank) (train_layer_step unless rank:train_run_start_time_seconds:not_running))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_layer_grad_norm:merged_swept
    expr: |-
      (sqrt(sum by (namespace, run_id${keepLabels}, pp_rank, layer) (train_layer_grad_squares unless ignoring (layer) rank:train_run_start_time_seconds:not_running) and count by (namespace, run_id${keepLabels}, pp_rank, layer) (train_layer_grad_squares unless ignoring (layer) rank:train_run_start_time_seconds:not_running) == on (namespace, run_id${keepLabels}, pp_rank) group_left () run:train_layer_ranks:count_swept)
      and on (namespace, run_id${keepLabels}) run:train_ranks:complete)
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_layer_weight_norm:merged_swept
    expr: |-
      (sqrt(sum by (namespace, run_id${keepLabels}, pp_rank, layer) (train_layer_weight_squares unless ignoring (layer) rank:train_run_start_time_seconds:not_running) and count by (namespace, run_id${keepLabels}, pp_rank, layer) (train_layer_weight_squares unless ignoring (layer) rank:train_run_start_time_seconds:not_running) == on (namespace, run_id${keepLabels}, pp_rank) group_left () run:train_layer_ranks:count_swept)
      and on (namespace, run_id${keepLabels}) run:train_ranks:complete)
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: rank:train_weight_checksum:drifted_swept
    expr: |-
      (group by (namespace, run_id${keepLabels}, rank, host, node, pod) (count_values without () ("weights_sum", train_weight_checksum * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step unless rank:train_run_start_time_seconds:not_running)) and on (namespace, run_id${keepLabels}, replica_group, at_step) (2 * count by (namespace, run_id${keepLabels}, replica_group, at_step, weights_sum) (count_values without () ("weights_sum", train_weight_checksum * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step unless rank:train_run_start_time_seconds:not_running))) > on (namespace, run_id${keepLabels}, replica_group, at_step) group_left () count by (namespace, run_id${keepLabels}, replica_group, at_step) (count_values without () ("weights_sum", train_weight_checksum * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step unless rank:train_run_start_time_seconds:not_running)))) unless on (namespace, run_id${keepLabels}, replica_group, at_step, weights_sum) (2 * count by (namespace, run_id${keepLabels}, replica_group, at_step, weights_sum) (count_values without () ("weights_sum", train_weight_checksum * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step unless rank:train_run_start_time_seconds:not_running))) > on (namespace, run_id${keepLabels}, replica_group, at_step) group_left () count by (namespace, run_id${keepLabels}, replica_group, at_step) (count_values without () ("weights_sum", train_weight_checksum * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step unless rank:train_run_start_time_seconds:not_running)))))
      or on (namespace, run_id${keepLabels}) group by (namespace, run_id${keepLabels}) (count by (namespace, run_id${keepLabels}, replica_group, at_step) (count by (namespace, run_id${keepLabels}, replica_group, at_step, weights_sum) (count_values without () ("weights_sum", train_weight_checksum * ignoring (replica_group, at_step) group_left (at_step) count_values without () ("at_step", train_layer_step unless rank:train_run_start_time_seconds:not_running)))) > 1))
      and on (namespace, run_id${keepLabels}) run:train_ranks:large
  - record: run:train_phase_active:alone
    expr: |-
      time() * group by (namespace, run_id${keepLabels}, phase) (train_phase_active{phase=~"eval|checkpoint", rank!~".{1,3}|.*00"} == 1 unless ignoring (phase) rank:train_run_start_time_seconds:not_running)
  - record: rank:train_busy_time:ratio
    expr: |-
      (deriv(train_busy_outside_graphs_time_seconds_total[${windowSeconds}s]) or deriv(train_busy_time_seconds_total[${windowSeconds}s])) and ignoring (state) rank:train_run_start_time_seconds:current{state="running"}
      unless on (namespace, run_id${keepLabels}) changes(run:train_run_start_time_seconds:latest[${windowSeconds}s]) > 0
  - record: rank:train_busy_time:excess
    expr: |-
      rank:train_busy_time:ratio - on (namespace, run_id${keepLabels}, pp_rank) group_left ()
        ((min by (namespace, run_id${keepLabels}, pp_rank) (rank:train_busy_time:ratio{dp_rank=~"[0-2]", tp_rank=~"[0-2]"}) and count by (namespace, run_id${keepLabels}, pp_rank) (rank:train_busy_time:ratio{dp_rank=~"[0-2]", tp_rank=~"[0-2]"}) == 2)
        or quantile by (namespace, run_id${keepLabels}, pp_rank) (0.5, rank:train_busy_time:ratio))
  - record: rank:train_busy_time:top_excess
    expr: |-
      topk by (namespace, run_id${keepLabels}) (10, rank:train_busy_time:excess)
  - record: run:train_busy_time:max_excess
    expr: |-
      max by (namespace, run_id${keepLabels}) (rank:train_busy_time:top_excess)
  - record: rank:train_busy_time:straggler
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod) (topk by (namespace, run_id${keepLabels}) (1, rank:train_busy_time:top_excess) > ${stragglerShare})
      and on (namespace, run_id${keepLabels}) run:train_status:code == 3
  - record: rank:train_phase_time:high_data_ratio
    expr: |-
      rate(train_phase_time_seconds_total{phase="data"}[${windowSeconds}s]) > ${dataShare} unless ignoring (phase) rank:train_run_start_time_seconds:not_running
  - record: rank:train_gpu_throttled:active
    expr: |-
      max_over_time(train_gpu_throttled{reason!="power_cap"}[${trendSeconds}s]) == 1 unless ignoring (reason) rank:train_run_start_time_seconds:not_running
  - record: rank:train_step_part_seconds:increase
    expr: |-
      sum without (sample) ((train_step_part_time_seconds_total{rank=~".{1,3}|.*00"}
        or sum without (axis) (label_replace(train_wait_time_seconds_total{rank=~".{1,3}|.*00"}, "part", "wait_$1", "axis", "(.*)"))
        or label_replace(train_device_starved_time_seconds_total{rank=~".{1,3}|.*00"}, "part", "starved", "", ""))
      or label_replace(-((train_step_part_time_seconds_total{rank=~".{1,3}|.*00"} offset 120s
        or sum without (axis) (label_replace(train_wait_time_seconds_total{rank=~".{1,3}|.*00"} offset 120s, "part", "wait_$1", "axis", "(.*)"))
        or label_replace(train_device_starved_time_seconds_total{rank=~".{1,3}|.*00"} offset 120s, "part", "starved", "", "")) and ignoring (part) train_run_start_time_seconds{rank=~".{1,3}|.*00"} == train_run_start_time_seconds{rank=~".{1,3}|.*00"} offset 120s), "sample", "earlier", "", "")) > 0
      and ignoring (part) (train_run_start_time_seconds{rank=~".{1,3}|.*00"} == train_run_start_time_seconds{rank=~".{1,3}|.*00"} offset 120s or train_run_start_time_seconds{rank=~".{1,3}|.*00"} and on (namespace, run_id${keepLabels}) run:train_run_start_time_seconds:latest > time() - 240)
  - record: rank:train_step_part_seconds:mean
    expr: |-
      (rank:train_step_part_seconds:increase * ignoring (part) group_left () (train_step_duration_seconds{rank=~".{1,3}|.*00"} / sum without (part) (rank:train_step_part_seconds:increase))
      or ignoring (part) (rank:train_step_part_seconds:mean and ignoring (part) train_run_start_time_seconds{rank=~".{1,3}|.*00"} == train_run_start_time_seconds{rank=~".{1,3}|.*00"} offset 120s)) unless ignoring (part) rank:train_run_start_time_seconds:not_running
  - record: stage:train_ranks:with_budget
    expr: |-
      count by (namespace, run_id${keepLabels}, pp_rank) (group without (part) (rank:train_step_part_seconds:mean))
  - record: stage:train_step_part_seconds:mean
    expr: |-
      sum by (namespace, run_id${keepLabels}, pp_rank, part) (rank:train_step_part_seconds:mean) / on (namespace, run_id${keepLabels}, pp_rank) group_left () stage:train_ranks:with_budget
  - record: run:train_step_part_seconds:mean
    expr: |-
      sum by (namespace, run_id${keepLabels}, part) (stage:train_step_part_seconds:mean unless (stage:train_step_part_seconds:mean{part="ideal"} and on (namespace, run_id${keepLabels}) sum by (namespace, run_id${keepLabels}) (stage:train_ranks:with_budget) > count by (namespace, run_id${keepLabels}) (rank:train_step_part_seconds:mean{part="ideal"}))
        or label_replace(label_replace((stage:train_step_part_seconds:mean{part="ideal"} and on (namespace, run_id${keepLabels}) sum by (namespace, run_id${keepLabels}) (stage:train_ranks:with_budget) > count by (namespace, run_id${keepLabels}) (rank:train_step_part_seconds:mean{part="ideal"})), "part", "compute", "", ""), "was", "ideal", "", ""))
      / on (namespace, run_id${keepLabels}) group_left () count by (namespace, run_id${keepLabels}) (stage:train_ranks:with_budget)
      and on (namespace, run_id${keepLabels}) run:train_ranks:complete unless on (namespace, run_id${keepLabels}) (rank:train_run_start_time_seconds:current{rank=~".{1,3}|.*00"} unless on (namespace, run_id${keepLabels}, pp_rank) stage:train_ranks:with_budget)
  - record: rank:train_incidents_total:nonzero
    expr: |-
      max by (namespace, run_id${keepLabels}, rank, host, node, pod, kind) ((train_incidents_total{kind=~"stall|slow_step|loss_spike", rank=~".{1,3}|.*00"} > 0 or train_incidents_total{kind=~"oom|nonfinite|diverged|bug"} > 0 or last_over_time(train_incidents_total{kind="gpu_error"}[2m]) > 0) unless ignoring (kind) rank:train_run_start_time_seconds:replaced)
  - record: rank:train_incidents_total:risen
    expr: |-
      rank:train_incidents_total:nonzero unless rank:train_incidents_total:nonzero == (last_over_time(rank:train_incidents_total:nonzero[10m] offset 1s) and max_over_time(timestamp(rank:train_incidents_total:nonzero)[10m:${intervalSeconds}s] offset 1s) > on (namespace, run_id${keepLabels}) group_left () run:train_run_start_time_seconds:latest)
  - record: run:train_incident_timestamp_seconds:new
    expr: |-
      time() * (group by (namespace, run_id${keepLabels}, kind, place, role, rank, host, node, pod) (rank:train_incidents_total:risen)
        and on (namespace, run_id${keepLabels}, kind, place, role) count by (namespace, run_id${keepLabels}, kind, place, role) (rank:train_incidents_total:risen) <= 3
        or on (namespace, run_id${keepLabels}, kind, place, role) group by (namespace, run_id${keepLabels}, kind, place, role) (rank:train_incidents_total:risen))
      unless on (namespace, run_id${keepLabels}, kind) last_over_time(run:train_incident_timestamp_seconds:open[2m])
