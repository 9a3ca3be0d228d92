"""Logging, file I/O, output directories, hashing, devices and torch.distributed."""
