#!/usr/bin/env bash
# Calibrates GPT-J with the classic MLPerf recipe on 1,000 untruncated prompts. Pass MLPerf's checkpoint as a directory.
# Usage: scripts/calibrate_gptj.sh OUT [MODEL] [options of octavo calibrate...]
set -euo pipefail
output_directory=${1:?the first argument must be the output directory}
shift
model=EleutherAI/gpt-j-6b
if [[ $# -gt 0 && $1 != -* ]]; then
  model=$1
  shift
fi
exec octavo calibrate "$model" --out "$output_directory" --recipe mlperf --calibration-samples 1000 --max-length 1919 "$@"
