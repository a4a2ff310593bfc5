#!/usr/bin/env bash
# Runs examples/train.py on this machine. Run it again after any stop, and training continues.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^([1-9][0-9]*|gpu)$ ]]; then
    cat >&2 <<USAGE
usage: $0 RANKS CONFIG [NAME=VALUE...]

  RANKS          a number, or "gpu" for one rank per GPU
  PYTHON         variable: an interpreter that has distckpt[examples] (default: python3)
  MAX_RESTARTS   variable: how often torchrun restarts a job that fails (default: 0)
  GRACE_SECONDS  variable: how long ranks may take to save when torchrun itself is signalled (default: 120;
                 older versions always allow 30, as all do before a restart)
USAGE
    exit 2
fi

# shellcheck source=launch_scripts/torchrun.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/torchrun.sh"
if [[ -e /sys/class/net/lo ]]; then
    # Otherwise gloo uses the address that the host name resolves to, if it resolves at all.
    export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
fi

exec_torchrun --nnodes=1 --nproc-per-node="$1" --max-restarts="${MAX_RESTARTS:-0}" \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 -- "${@:2}"
