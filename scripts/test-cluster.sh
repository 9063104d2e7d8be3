#!/usr/bin/env bash
# Start a throw-away cluster, build the image, run tests/cluster in it, and take it down. Arguments go to pytest.
# Needs root, Debian 12 and micromamba. A machine without cgroup v1 gets the API server alone, and skips tests of pods.
set -euo pipefail
cd "$(dirname "$0")/.."
export CLUSTER_HOME=${CLUSTER_HOME:-/var/tmp/test-cluster}
cluster=scripts/cluster.sh

$cluster install
# Debian's Prometheus is built without Kubernetes discovery, and conda-forge's comes without promtool.
command -v promtool >/dev/null || DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends prometheus
servers=$CLUSTER_HOME/servers
[[ -x $servers/bin/minio ]] || micromamba create -y -q -p "$servers" -c conda-forge minio-server prometheus
ln -sf "$servers"/bin/{minio,prometheus} "$CLUSTER_HOME/bin/"

trap '$cluster down' EXIT
if [[ -d /sys/fs/cgroup/memory && -z ${NO_NODE:-} ]]; then
  # The cluster has no route out, so the build installs from these. Its Python, 3.11.2, also needs async-timeout.
  .venv/bin/pip wheel --quiet --constraint constraints.txt --wheel-dir "$CLUSTER_HOME/wheels" . hatchling async-timeout
  $cluster up
  $cluster build headway:test .
else
  $cluster up --no-node
fi
$cluster exec .venv/bin/pytest tests/cluster "$@"
