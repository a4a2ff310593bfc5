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
  GRACE_SECONDS  variable: how long ranks may take to save when torchrun itself is signalled (default: 120;
                 older versions always allow 30, as all do before a restart)
USAGE
    exit 2
fi

# shellcheck source=launch_scripts/torchrun.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/torchrun.sh"

# Only the c10d rendezvous restarts all nodes together. It numbers them in the order of their addresses, and
# uses none but the first. So the others go by names that sort after it, and each rank stays with its disk.
name=$1 host=$1
(($3 == 0)) || printf -v name '~node-%06d' "$3"
[[ $host != *:* ]] || host="[$host]"

exec_torchrun --rdzv-backend=c10d --rdzv-endpoint="$host:${MASTER_PORT:-29500}" --rdzv-id=distckpt \
    --rdzv-conf="is_host=$(($3 == 0)),read_timeout=600" --local-addr="$name" \
    --nnodes="$2" --nproc-per-node="$4" --max-restarts="${MAX_RESTARTS:-0}" -- "${@:5}"
