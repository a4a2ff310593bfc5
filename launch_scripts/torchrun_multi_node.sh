#!/usr/bin/env bash
# Runs examples/train.py on several machines. Start it once on each, with that machine's NODE_RANK.
# The sharded format needs a root that all of them see: a shared file system or an object store.
set -euo pipefail

if [[ $# -lt 5 || ! $2 =~ ^[1-9][0-9]*$ || ! $3 =~ ^(0|[1-9][0-9]*)$ || ! $4 =~ ^([1-9][0-9]*|gpu)$ ]] ||
    (($3 >= $2)); then
    cat >&2 <<USAGE
usage: $0 ADDRESS NODES NODE_RANK RANKS CONFIG [NAME=VALUE...]

  ADDRESS        where the other nodes reach node 0
  NODE_RANK      this node's number, from 0 to NODES - 1
  RANKS          on each node: a number, or "gpu" for one rank per GPU
  MASTER_PORT    variable: a free port on node 0 (default: 29500)
  PYTHON         variable: an interpreter that has distckpt[examples] (default: python3)
  MAX_RESTARTS   variable: how often torchrun restarts a job that fails (default: 0)
USAGE
    exit 2
fi

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

# Fixed node ranks: an elastic rendezvous may deal them out anew, and move rank 0 away from its disk.
exec "${PYTHON:-python3}" -m torch.distributed.run \
    --master-addr="$1" --master-port="${MASTER_PORT:-29500}" \
    --nnodes="$2" --node-rank="$3" --nproc-per-node="$4" --max-restarts="${MAX_RESTARTS:-0}" \
    "$(dirname -- "${BASH_SOURCE[0]}")/../examples/train.py" "${@:5}"
