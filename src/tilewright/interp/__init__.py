"""The reference meaning of programs, in NumPy."""

from tilewright.interp.machine import run

__all__ = ["run"]
