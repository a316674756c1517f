"""Compiles CUDA C++, and runs a plan on a GPU or in the simulator."""
