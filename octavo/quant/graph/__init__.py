"""Tracing, analyzing and rewriting FX graphs."""
