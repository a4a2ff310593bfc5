#!/usr/bin/env bash
# Trains, saves, resumes and compares on this machine's TPU, GPUs or CPU. It checks the software that you
# train with, so it installs nothing: run it where distckpt is installed.
#
#   launch_scripts/check_node.sh [--root DIRECTORY_OR_URL] [--device xla|cuda|cpu]
#
#   PYTHON   the interpreter (default: python3)
set -euo pipefail

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
if [[ -e /sys/class/net/lo ]]; then
    export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
fi
exec "${PYTHON:-python3}" "$(dirname -- "${BASH_SOURCE[0]}")/../examples/check_node.py" "$@"
