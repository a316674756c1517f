"""A compiled program as C or CUDA source behind a plain ABI, which needs no Python."""
