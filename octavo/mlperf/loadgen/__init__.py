"""Running MLPerf LoadGen against an engine, and reading its logs."""
