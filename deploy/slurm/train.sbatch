#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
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

srun --kill-on-bad-exit torchrun --nnodes "${#nodes[@]}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "${nodes[0]}:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" "$@"
