#!/usr/bin/env bash
# Runs examples/train.py on a changing set of machines. Start it on each one, whenever it comes up.
# When a node joins, torchrun stops the ranks with SIGTERM, so they save, and restarts them at the new size.
# When one is lost, the rest restart from the last checkpoint. Any node may become rank 0, so all of
# them must see the root, or a mirror, unless the config sets disk_copies (see local_disks.sh).
set -euo pipefail

if [[ $# -lt 4 || ! $2 =~ ^([1-9][0-9]*):([1-9][0-9]*)$ ]] || ((BASH_REMATCH[1] > BASH_REMATCH[2])) ||
    [[ ! $3 =~ ^([1-9][0-9]*|gpu)$ ]]; then
    cat >&2 <<USAGE
usage: $0 HOST[:PORT] MIN:MAX RANKS CONFIG [NAME=VALUE...]

  HOST[:PORT]    a node that stays for the whole job, where the others meet (default port: 29400)
  MIN:MAX        the fewest and the most nodes to train on
  RANKS          on this node: a number, or "gpu" for one rank per GPU
  JOB_ID         variable: the same on all nodes of one job (default: distckpt)
  NODE_ADDRESS   variable: where the others reach this node (default: its host name)
  GRACE_SECONDS  variable: how long ranks may take to save when torchrun itself is signalled (default: 120;
                 older versions always allow 30, as all do before a restart)
  JOIN_SECONDS   variable: how long to wait for more nodes once MIN have come (default: 30)
  MAX_RESTARTS   variable: how often torchrun restarts a job that fails (default: 10)
  PYTHON         variable: an interpreter that has distckpt[examples] (default: python3)
USAGE
    exit 2
fi

# shellcheck source=launch_scripts/torchrun.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/torchrun.sh"
exec_torchrun --rdzv-backend=c10d --rdzv-endpoint="$1" --rdzv-id="${JOB_ID:-distckpt}" \
    --rdzv-conf="last_call_timeout=${JOIN_SECONDS:-30}" ${NODE_ADDRESS:+--local-addr="$NODE_ADDRESS"} \
    --nnodes="$2" --nproc-per-node="$3" --max-restarts="${MAX_RESTARTS:-10}" -- "${@:4}"
