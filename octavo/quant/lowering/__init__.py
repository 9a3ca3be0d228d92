"""Passes that lower a traced model to a qlevel."""
