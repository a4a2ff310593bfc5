#!/usr/bin/env bash
# Runs examples/train.py on this machine. Run it again after any stop, and training continues.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^([1-9][0-9]*|gpu)$ ]]; then
    cat >&2 <<USAGE
usage: $0 RANKS CONFIG [NAME=VALUE...]

  RANKS          a number, or "gpu" for one rank per GPU
  PYTHON         variable: an interpreter that has distckpt[examples] (default: python3)
  MAX_RESTARTS   variable: how often torchrun restarts a job that fails (default: 0)
USAGE
    exit 2
fi

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# A store that outlives a restart still holds the addresses of the ranks that are gone.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
if [[ -e /sys/class/net/lo ]]; then
    # Otherwise gloo uses the address that the host name resolves to, if it resolves at all.
    export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
fi

exec "${PYTHON:-python3}" -m torch.distributed.run \
    --nnodes=1 --nproc-per-node="$1" --max-restarts="${MAX_RESTARTS:-0}" \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    "$(dirname -- "${BASH_SOURCE[0]}")/../examples/train.py" "${@:2}"
