#!/usr/bin/env bash
# Trains a small language model with FSDP2 on 2 ranks, kills it with SIGKILL, resumes it, and checks
# that the final weights equal an uninterrupted run's. Installs what it needs into .venv-demo.
#
#   launch_scripts/demo.sh [NAME=VALUE...]      for example: strategy=ddp format=full
set -euo pipefail

# shellcheck source=launch_scripts/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"

ensure_environment .venv-demo "" examples
exec "$ENVIRONMENT_PYTHON" "$REPOSITORY/examples/demo.py" "$@"
