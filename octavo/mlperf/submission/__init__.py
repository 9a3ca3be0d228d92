"""MLPerf's submission layout and compliance tests."""
