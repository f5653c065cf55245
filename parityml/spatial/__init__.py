"""The cell index, the compiled kernels on it, and spatial blocks."""
