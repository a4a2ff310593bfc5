#!/usr/bin/env bash
# Runs examples/train.py with checkpoints on the nodes' own disks, two copies of each shard.
# Start it on each node, whenever it comes up. The run outlives any one node, whether it is replaced or not.
set -euo pipefail

here=$(dirname -- "${BASH_SOURCE[0]}")
if [[ $# -lt 5 || -z $4 || -z $5 ]]; then
    cat >&2 <<USAGE
usage: $0 HOST[:PORT] MIN:MAX RANKS ROOT MIRROR [NAME=VALUE...]

  ROOT     a directory on each node's own disk or tmpfs
  MIRROR   lasting storage that gets whole checkpoints, such as s3://bucket/run; or "none"

$here/elastic_node.sh explains the other arguments, and the variables.
USAGE
    exit 2
fi

exec "$here/elastic_node.sh" "$1" "$2" "$3" "$here/../configs/local_disks.yaml" "root=$4" "mirror=$5" "${@:6}"
