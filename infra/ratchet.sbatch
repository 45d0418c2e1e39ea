#!/usr/bin/env bash
# One run on one node, over as many jobs as it takes. The arguments are those of `ratchet run`:
#   sbatch infra/ratchet.sbatch gsm8k-8gpu --store /shared/runs
# Options before the script's name replace these.
#SBATCH --job-name=ratchet
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

if (($# == 0)); then
    echo "Error: No recipe is given. Use: sbatch ratchet.sbatch RECIPE [--name RUN] [--store URL]" >&2
    exit 2
fi
if ! command -v ratchet >/dev/null; then
    echo "Error: ratchet is not on PATH. Activate its environment before sbatch." >&2
    exit 2
fi

# A writer that was killed on another node counts as alive until its heartbeat has been silent for a minute.
if ((${SLURM_RESTART_COUNT:-0} > 0)); then
    sleep 60
fi

# shellcheck disable=SC2317,SC2329  # called by the traps
stop() {
    kill -TERM "$run" 2>/dev/null || true
    wait "$run"
}
# The run gets most of the two minutes of --signal to save a snapshot.
export RATCHET_PREEMPTION_SECONDS="${RATCHET_PREEMPTION_SECONDS:-100}"
trap 'stop || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
# When the job is preempted or cancelled. Slurm would end the run as soon as this script had.
trap 'stop; exit' TERM

# In the background, because a shell runs no trap while it waits for a command in the foreground.
ratchet run "$@" &
run=$!
wait "$run"
