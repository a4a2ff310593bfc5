#!/usr/bin/env bash
# Runs examples/accelerate_train.py under `accelerate launch`. Run it again after any stop, and training continues.
set -euo pipefail

if [[ $# -lt 1 || ! -f $1 ]]; then
    cat >&2 <<USAGE
usage: $0 CONFIG [--root DIRECTORY_OR_URL] [--steps N]

  CONFIG   a file from configs/accelerate/, or your own
  PYTHON   variable: an interpreter that has distckpt[accelerate] (default: python3)
  PORT     variable: where the processes meet (default: 29500)
USAGE
    exit 2
fi

options=(--config_file "$1" --main_process_port "${PORT:-29500}")
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
if grep -Eq "^distributed_type: *[\"']?MULTI_CPU" -- "$1" && ! grep -q '^mpirun_config:' -- "$1"; then
    # Without MPI, accelerate starts one CPU process whatever the config says. Its GPU launcher is
    # plain torchrun, which starts them all, and the variable keeps them on the CPU.
    options+=(--multi_gpu)
    export ACCELERATE_USE_CPU=true USE_TORCH_XLA=0
    if [[ -e /sys/class/net/lo ]]; then
        export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
    fi
fi

exec "${PYTHON:-python3}" -m accelerate.commands.launch "${options[@]}" \
    "$(dirname -- "${BASH_SOURCE[0]}")/../examples/accelerate_train.py" "${@:2}"
