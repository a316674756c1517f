"""Compiles CUDA C++, and runs a host program on a GPU or in the simulator."""
