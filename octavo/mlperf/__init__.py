"""MLPerf Inference: benchmarks, LoadGen runs, scoring, verdicts and submissions."""
