#!/usr/bin/env bash
# Print manifests/operator.yaml: the chart with its defaults, less the CRD, which has a file of its own. Needs helm.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "# Generated from the chart by scripts/manifests.sh."
helm template headway charts/headway --namespace headway --kube-version 1.34.0 --set image.repository=headway \
  --show-only templates/rbac.yaml --show-only templates/admission.yaml --show-only templates/operator.yaml
