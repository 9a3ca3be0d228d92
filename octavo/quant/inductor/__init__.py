"""The CPU compiler backend, which fuses the operators of a qlevel 4 graph with AOTInductor."""
