"""A model loaded on a device: the loader, the `Model` facade and its executables."""
