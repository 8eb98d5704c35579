#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=4
#SBATCH --requeue
# Two minutes before the time limit, so that the script can save and Prometheus can see the end.
#SBATCH --signal=TERM@120
# Usage: TARGETS_DIR=/shared/prometheus/targets sbatch train.sbatch train.py [arguments]
# TARGETS_DIR is a folder that Prometheus reads through file_sd_configs.
set -euo pipefail
targets=${TARGETS_DIR:?set it to the folder that Prometheus reads targets from}/$SLURM_JOB_ID.json
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# The run id needs no setting: it comes from the job's id, which a requeued job keeps.
export OTEL_EXPORTER_PROMETHEUS_HOST=${OTEL_EXPORTER_PROMETHEUS_HOST:-0.0.0.0}
# A port of the job's own, since jobs may share a node.
export OTEL_EXPORTER_PROMETHEUS_PORT=${OTEL_EXPORTER_PROMETHEUS_PORT:-$((10000 + SLURM_JOB_ID % 10000))}

printf -v list '"%s",' "${nodes[@]/%/:$OTEL_EXPORTER_PROMETHEUS_PORT}"
echo "[{\"targets\": [${list%,}]}]" > "$targets.new"
mv "$targets.new" "$targets"
trap 'rm -f "$targets"' EXIT
# A job that is cancelled stays on the list until its nodes have reported that.
trap : TERM

# Each node's incidents go here as JSON, for `otel-train why`, and stay out of the job's output.
export INCIDENTS_DIR=${INCIDENTS_DIR:-slurm-$SLURM_JOB_ID.incidents}

# SLURM kills what is left of a task as it ends, so the task lasts until the end has been scraped.
on_each_node() {
  (
    mkdir -p "$INCIDENTS_DIR" && exec >> "$INCIDENTS_DIR/$SLURMD_NODENAME.jsonl"
    exec otel-train serve
  ) &
  local endpoint=$! status=0
  torchrun --nproc-per-node "${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-gpu}}" "$@" &
  local training=$!
  trap 'kill "$training" 2> /dev/null' TERM
  # A signal ends a wait early.
  while wait "$training"; status=$?; kill -0 "$training" 2> /dev/null; do :; done
  trap '' TERM
  kill "$endpoint" 2> /dev/null
  wait
  return "$status"
}

srun --kill-on-bad-exit bash -c "$(declare -f on_each_node); on_each_node \"\$@\"" otel-train \
  --nnodes "${#nodes[@]}" --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "${nodes[0]}:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" "$@"
