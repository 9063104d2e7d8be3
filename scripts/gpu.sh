#!/usr/bin/env bash
# Everything that needs a GPU: the tests that use one when there is one, and then the GPU workloads.
#
#   scripts/gpu.sh GSM8K/train.jsonl [options of benchmarks.compare]
#
# With no network, give --tokenizer a folder that holds SmolLM2's tokenizer files.
set -euo pipefail
gsm8k=$(realpath -e "${1:?give the path of train.jsonl from GSM8K}")
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

$python -c 'import sys; from headway.policy.hardware import Hardware; Hardware.detect().kernels or sys.exit("no GPU here can run the kernels")'
# One failure should not cost the other results.
status=0
$python -m pytest -q tests/policy tests/rollout tests/trainer || status=1
compare=("$python" -m benchmarks.compare --no-peer --gsm8k "$gsm8k" "$@")
"${compare[@]}" gpu-math --synchronous || status=1
"${compare[@]}" gpu-fewshot || status=1
"${compare[@]}" gpu-1.7b || status=1
exit $status
