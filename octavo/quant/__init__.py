"""Calibration, the artifact, and the passes that lower a float graph to an 8-bit one."""
