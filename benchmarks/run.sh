#!/usr/bin/env bash
# Runs the benchmark in a virtual environment of its own. See --help for the sections.
# Afterwards, `python benchmarks/chart.py` draws docs/chart.svg from the results.
set -euo pipefail

# shellcheck source=launch_scripts/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../launch_scripts/environment.sh"
cd "$REPOSITORY"
ensure_environment .venv-benchmark "" test lightning torch-checkpointing torchsnapshot
launch_scripts/install_servers.sh >&2 || echo "Without SeaweedFS, the s3 section is left out." >&2
exec "$ENVIRONMENT_PYTHON" -m benchmarks "$@"
