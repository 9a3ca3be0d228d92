#!/usr/bin/env bash
# Calibrates BERT on 100 SQuAD features, as MLPerf does. To use MLPerf's list, add --calibration and --calibration-ids.
# Usage: scripts/calibrate_bert.sh OUT [MODEL] [options of octavo calibrate...]
set -euo pipefail
output_directory=${1:?the first argument must be the output directory}
shift
model=google-bert/bert-large-uncased-whole-word-masking-finetuned-squad
if [[ $# -gt 0 && $1 != -* ]]; then
  model=$1
  shift
fi
exec octavo calibrate "$model" --out "$output_directory" --calibration-samples 100 --max-length 384 "$@"
