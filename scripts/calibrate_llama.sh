#!/usr/bin/env bash
# Calibrates a Llama on the first 1,024 tokens of 128 prompts.
# Usage: scripts/calibrate_llama.sh OUT [MODEL] [options of octavo calibrate...]
set -euo pipefail
out=${1:?name a new folder for the artifact}
shift
model=HuggingFaceTB/SmolLM2-135M-Instruct
[[ $# == 0 || $1 == -* ]] || { model=$1; shift; }
exec octavo calibrate "$model" --out "$out" --calibration-samples 128 --max-length 1024 "$@"
