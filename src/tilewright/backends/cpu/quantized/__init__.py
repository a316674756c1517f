"""Matmuls whose right operand is decoded from small integers, a group of the depth at a time."""
