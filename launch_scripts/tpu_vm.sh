#!/usr/bin/env bash
# Runs examples/tpu_train.py on a TPU VM. Run it again after any stop, and training continues.
# On a slice of several hosts, start it on all of them, with a root that they share.
# Installs what it needs into .venv-tpu.
#
#   launch_scripts/tpu_vm.sh [--root DIRECTORY_OR_URL] [--steps N] [--spmd]
#
#   PJRT_DEVICE   default: TPU. CPU tries it without one.
set -euo pipefail

# shellcheck source=launch_scripts/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"

export PJRT_DEVICE=${PJRT_DEVICE:-TPU}
backend=torch_xla==2.9.0
if [[ $PJRT_DEVICE == TPU ]]; then
    backend='torch_xla[tpu]==2.9.0'
fi
ensure_environment .venv-tpu torch==2.9.0 xla,gcs "$backend"
exec "$ENVIRONMENT_PYTHON" "$REPOSITORY/examples/tpu_train.py" "$@"
