#!/usr/bin/env bash
# Installs what the tests marked `servers` need: FUSE from apt, SeaweedFS, MinIO and rclone from conda-forge,
# and Azurite from npm, into .venv-servers/, where the tests look for them. Running it again changes nothing.
set -euo pipefail

prefix="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv-servers"

fail() {
    echo "install_servers.sh: $1" >&2
    exit 1
}

if [[ ! -x "$prefix/bin/weed" || ! -x "$prefix/bin/minio" || ! -x "$prefix/bin/rclone" ]]; then
    command -v micromamba >/dev/null || fail "micromamba is needed to install SeaweedFS, MinIO and rclone."
    action=create
    [[ -d "$prefix/conda-meta" ]] && action=install
    micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels -c conda-forge \
        seaweedfs minio-server rclone
fi

if [[ ! -x "$prefix/bin/azurite-blob" ]]; then
    command -v npm >/dev/null || fail "npm, with Node.js 20 or later, is needed to install Azurite."
    npm install --global --prefix "$prefix" --ignore-scripts --no-audit --no-fund --no-update-notifier \
        --loglevel error azurite@3.35.0
fi

if ! command -v fusermount3 >/dev/null; then
    command -v apt-get >/dev/null || fail "install fuse3 with your system's package manager, then run this again."
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --yes --no-install-recommends fuse3
fi

"$(dirname "${BASH_SOURCE[0]}")/install_cluster.sh"

echo "The servers are in $prefix/bin"
