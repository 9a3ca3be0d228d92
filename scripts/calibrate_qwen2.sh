#!/usr/bin/env bash
# Calibrates a Qwen2 model on the first 1,024 tokens of 128 prompts.
# Usage: scripts/calibrate_qwen2.sh OUT [MODEL] [options of octavo calibrate...]
set -euo pipefail
output_directory=${1:?the first argument must be the output directory}
shift
model=Qwen/Qwen2.5-0.5B-Instruct
if [[ $# -gt 0 && $1 != -* ]]; then
  model=$1
  shift
fi
exec octavo calibrate "$model" --out "$output_directory" --calibration-samples 128 --max-length 1024 "$@"
