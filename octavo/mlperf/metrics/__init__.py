"""MLPerf's accuracy metrics."""
