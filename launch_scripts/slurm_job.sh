#!/usr/bin/env bash
# A SLURM job that saves shortly before its time limit and requeues itself until training is done.
# Submit it from the checkout; options to sbatch override the ones below:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 launch_scripts/slurm_job.sh configs/fsdp2.yaml
#
#SBATCH --job-name=distckpt
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

trainer=${TRAINER:-examples/train.py}
if [[ $# -lt 1 || -z ${SLURM_JOB_ID:-} || ! -f $trainer ]]; then
    cat >&2 <<USAGE
usage: sbatch [OPTION...] launch_scripts/slurm_job.sh CONFIG [NAME=VALUE...]

  TRAINER        variable: a script that has SIGTERM in save_on_signals
                 (default: examples/train.py, so submit from the checkout)
  PYTHON         variable: an interpreter that has distckpt[examples] (default: python3)
  MASTER_PORT    variable: a free port on the first node (default: chosen by the job id)
USAGE
    exit 2
fi

job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # one task's own id can also mean the whole array
fi

warned=0 ended=0
trap 'interrupted=1 warned=1; scancel --signal=TERM "$job" || true' USR1
# On scancel and on preemption SLURM signals the ranks itself, and decides whether the job returns.
# This shell only has to outlive them.
trap 'interrupted=1 ended=1' TERM

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${nodes%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

# One task for each rank. With torchrun in between, its own deadline would cut the grace period short.
# No rank exits on the signal before the checkpoint is safe, so the first that does may end the rest.
# shellcheck disable=SC2016 # each task expands these
srun --kill-on-bad-exit=1 bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    export LOCAL_WORLD_SIZE=$(((SLURM_NTASKS + SLURM_JOB_NUM_NODES - 1) / SLURM_JOB_NUM_NODES))
    exec "$@"' rank "${PYTHON:-python3}" "$trainer" "$@" &
step=$!

interrupted=1
while ((interrupted)); do # a trap ends a wait early
    interrupted=0 status=0
    wait "$step" || status=$?
done

# A job that fails by itself is not requeued: it would fail again, without end.
if ((warned && !ended && status != 0)); then
    echo "Stopped ahead of the time limit, with status $status. Requeueing job $job."
    scontrol requeue "$job"
fi
exit "$status"
