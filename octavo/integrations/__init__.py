"""Adapters that let other tools run an Octavo model."""
