#!/usr/bin/env bash
# Kills a 2-rank job under torchrun again and again, and checks every resume. Installs what it needs
# into .venv-soak. torchrun reports each kill on stderr, with a traceback; the verdict is on stdout.
#
#   launch_scripts/soak.sh [--kills 1000] [--seed 0] [--directory ON_THE_STORAGE_TO_TEST]
set -euo pipefail

# shellcheck source=launch_scripts/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"

ensure_environment .venv-soak "" test
export PYTHONPATH=$REPOSITORY${PYTHONPATH:+:$PYTHONPATH}
exec "$ENVIRONMENT_PYTHON" -m tests.faults.soak "$@"
