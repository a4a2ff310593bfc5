#!/usr/bin/env bash
# Puts SLURM, munge and iproute2 into .venv-servers/cluster/, for the tests in tests/cluster/.
# The Debian packages are only unpacked: installing them would start daemons that listen on every
# interface. Running it again changes nothing.
set -euo pipefail

prefix="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv-servers/cluster"
[[ -e $prefix/complete ]] && exit 0

if ! command -v apt-get >/dev/null; then
    echo "install_cluster.sh: this needs apt, so the cluster tests will be skipped." >&2
    exit 0
fi
apt=(apt-get -qq)
((EUID == 0)) || apt=(sudo "${apt[@]}")

packages=$(mktemp -d)
trap 'rm -rf -- "$packages"' EXIT
chmod a+rx "$packages"
mkdir "$packages/partial"
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --reinstall --no-install-recommends -o Dir::Cache::archives="$packages" \
    slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge iproute2
mkdir -p "$prefix"
for package in "$packages"/*.deb; do
    dpkg-deb --extract "$package" "$prefix"
done
touch "$prefix/complete"
